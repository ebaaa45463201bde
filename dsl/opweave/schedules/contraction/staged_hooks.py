"""The hooks of a right operand whose stored tensors pass through shared memory, and are decoded on the way out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ...analysis.blocks import sharing
from ...analysis.boxes import StagedBox
from ...codegen.function import Function
from ...codegen.names import Names, c_type
from ...codegen.structs import corner_of
from ...codegen.vectors import VectorCode
from ...ir.nodes import Node


def staged_names(boxes: Sequence[StagedBox]) -> dict[StagedBox, str]:
    names = Names()
    return {box: names.fresh(box.load.payload.name) for box in boxes}


def staged_struct(names: Mapping[StagedBox, str]) -> list[str]:
    members = "".join(
        f"Boxed<{c_type(box.load.payload.element)}, {box.lines}, {box.length}> {name}; " for box, name in names.items()
    )
    return [f"struct Staged {{ {members}}};", f"static constexpr int STAGED_BYTES = {sum(box.bytes for box in names)};"]


def write_copies(function: Function, names: Mapping[StagedBox, str], first_map: int) -> None:
    for number, (box, name) in enumerate(names.items(), first_map):
        corner = f"Corner<{len(box.axes)}>{corner_of(function, box)}"
        function.line(f"staged.{name}.copy(maps.codes[{number}], {corner}, signal, policy);")


def is_early(load: Node, depth: Node, slab: int) -> bool:
    """Whether a load that makes no box has one value in a slab, so that a thread can start it a slab ahead."""
    return sharing(depth, load) % slab == 0


def staged_reads(code: VectorCode, names: Mapping[StagedBox, str]) -> dict[Node, str]:
    """For lanes along the depth, from `place` in the slab, of the block's column `line`."""
    reads = {}
    for box, name in names.items():
        load = code.settled(box.load)
        column, depth = (
            f"u32({at}) / {repeat}" if repeat > 1 else at for at, repeat in zip(("line", "place"), box.repeats)
        )
        how, at = ("along", f"{column}, {depth}") if box.along_depth else ("across", f"{depth}, {column}")
        reads[load] = f"staged.{name}.{how}<{code.count(load)}>({at})"
    return reads
