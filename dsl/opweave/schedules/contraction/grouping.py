"""The kernel that sorts rows by a key, on the device."""

from ...analysis.safety import checked_key
from ...codegen.arguments import Arguments
from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.row_hooks import RowGroups, row_hooks
from ...codegen.target import Target
from ...ir.groups import TILE_HEIGHTS
from ...ir.nodes import ONE, ceil_div, const, make
from ...ir.program import Grouping

_ON_A_GPU = Skeleton("GroupRows", ("common/groups.h", "common/group_rows.h"))
_ON_A_CPU = Skeleton("GroupRowsCpu", ("common/groups.h", "sycl/group_rows_cpu.h"))
_WINDOW = 4096
_MOST_BLOCKS = 64  # each reads all keys


def render(stage: Grouping, target: Target, name: str, arguments: Arguments) -> KernelSource:
    threads = 1 if target.is_cpu else 128 if target.emulates_warps else 512
    key = checked_key(stage.key, stage.loop)
    hooks = row_hooks(arguments, stage.loop, key, RowGroups(stage.tensor, stage.capacity, stage.slots))
    shared_bytes = 4 * (2 * _WINDOW + threads // 32 * (len(TILE_HEIGHTS) + 1))
    blocks = make("max", make("min", ceil_div(stage.capacity, threads), const(_MOST_BLOCKS)), ONE)
    constants = {"THREADS": threads, "WINDOW": _WINDOW}
    return KernelSource(
        name,
        _ON_A_CPU if target.is_cpu else _ON_A_GPU,
        constants,
        "\n".join(hooks),
        Launch(ONE if target.is_cpu else blocks, threads, shared_bytes),
        ["Sorts the rows by their key."],
    )
