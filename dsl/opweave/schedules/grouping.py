"""The kernel that sorts rows by a key, on the device."""

from ..analysis.bounds import Facts
from ..analysis.safety import validity
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource, Launch
from ..codegen.row_hooks import RowGroups, row_hooks
from ..codegen.target import Target
from ..ir.groups import BAD_KEY, TILE_HEIGHTS
from ..ir.nodes import ONE, all_of, const, make
from ..ir.program import Grouping

_WINDOW = 256


def render(stage: Grouping, target: Target, name: str, arguments: Arguments) -> KernelSource:
    threads = 1 if target.is_cpu else 128 if target.emulates_warps else 512
    key = make("where", all_of(validity(stage.key, Facts().within(stage.loop))), stage.key, const(BAD_KEY))
    hooks = row_hooks(arguments, stage.loop, key, RowGroups(stage.tensor, stage.capacity, stage.slots))
    shared_bytes = 4 * _WINDOW * (threads // 32 + len(TILE_HEIGHTS) + 2)
    constants = {"THREADS": threads, "WINDOW": _WINDOW}
    return KernelSource(
        name,
        "GroupRowsCpu" if target.is_cpu else "GroupRows",
        constants,
        "\n".join(hooks),
        Launch(ONE, threads, shared_bytes),
        ["Sorts the rows by their key."],
    )
