"""Which further sums can go through the ring of a product on warpgroups."""

from __future__ import annotations

from dataclasses import replace

from ..ir.nodes import Node
from .access import loads_along, repeat_along, run_along
from .async_left import is_gathered
from .blocks import block_scales
from .boxes import PANEL, box_of, staged_box
from .contraction import Contraction, as_twin
from .exactness import reads_codes

_LONGEST_SIDE = 1024


def paired(pattern: Contraction) -> Contraction | None:
    """With its side sum as a twin, if that has the same left operand and asynchronous copies can bring all three."""
    twin = pattern.twin or (pattern.side and as_twin(pattern, pattern.side))
    if not twin or pattern.dtype.size != 2:
        return None
    depth, column = pattern.depth, pattern.column.var

    def way(operand: Node) -> str | None:
        if reads_codes(operand):
            loads = loads_along(operand, column, depth.var)
            return "staged" if loads and all(_may_be_staged(load, pattern) for load in loads) else None
        lines = {"by column": (depth.var, column), "by depth": (column, depth.var)}
        return next((name for name, both in lines.items() if box_of(operand, pattern.dtype, *both, [depth])), None)

    is_narrow = pattern.column_ceiling.op == "const" and pattern.column_ceiling.payload < PANEL
    is_long = depth.extent.op == "const" and depth.extent.payload >= PANEL and not is_narrow
    if not (is_long and way(twin.right) and way(twin.right) == way(pattern.right)):
        return None
    both = replace(pattern, side=pattern.side if pattern.twin else None, twin=twin)
    if pattern.key:
        return both if (is_gathered(both) or block_scales(both)) and all(map(joins_the_ring, both.sides)) else None
    return both if not both.sides and box_of(both.left, both.dtype, depth.var, both.row.var, [depth]) else None


def joins_the_ring(side: Contraction) -> bool:
    """Whether a side sum's operands can follow the main product's as further slabs, whose products are just added."""
    lanes = (run_along(load, side.depth.var) for load in loads_along(side.right, side.depth.var, side.column.var))
    is_short = side.depth_ceiling and side.depth_ceiling.op == "const" and side.depth_ceiling.payload <= _LONGEST_SIDE
    is_plain = side.is_added and side.dtype.size == 2 and not side.segments
    return bool(is_short) and is_plain and all(run and run.contiguous for run in lanes)


def _may_be_staged(load: Node, pattern: Contraction) -> bool:
    """Or it is a scale, which is small enough to come from global memory."""
    is_rare = any(
        (repeat := repeat_along(load, loop.var)) and repeat.count >= 32 for loop in (pattern.depth, pattern.column)
    )
    return is_rare or bool(staged_box(load, pattern, PANEL, 2 * PANEL))
