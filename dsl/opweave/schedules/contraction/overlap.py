"""How much of a kernel can run while the one ahead of it still does. It waits where it first needs that one's work.

AT_ROWS: it locates a tile and loads the right operand first.
AT_LEFT: it loads all but the data of the left operand first.
AT_SIDE: only its side sum's left operand waits, so the whole main product runs beside the kernel ahead.
"""

from __future__ import annotations

from collections.abc import Callable

from ...analysis.access import loads_along
from ...analysis.contraction import Contraction
from ...codegen.row_hooks import RowGroups
from ...ir.nodes import Node, find
from ...ir.program import Tensor, tensors_read
from .matrix import Wait


def safe_waits(is_written: Callable[[Tensor], bool], pattern: Contraction, *groups: RowGroups | None) -> set[Wait]:
    """Besides AT_START."""
    if any(group and is_written(group.tensor) for group in groups):
        return set()
    ahead: dict[Wait, set[Tensor]] = {"AT_SIDE" if pattern.side else "AT_LEFT": _read_before_left(pattern)}
    if not (pattern.side or pattern.segments):
        ahead["AT_ROWS"] = _read_before_rows(pattern)
    return {wait for wait, tensors in ahead.items() if not any(map(is_written, tensors))}


def may_be_written(tensor: Tensor) -> bool:
    """By a kernel that we know nothing of."""
    return not tensor.is_frozen


def _read_before_rows(pattern: Contraction) -> set[Tensor]:
    of_tile = [load for load in find("load", pattern.left, *pattern.epilogue) if load.free <= pattern.tile_vars]
    others = [pattern.twin.right] if pattern.twin else []
    others += [pattern.key.source, *pattern.store.guards] if pattern.key else []
    extents = [loop.extent for loop in (*pattern.batch, pattern.row, pattern.column, pattern.depth)]
    return set(tensors_read(pattern.right, *others, pattern.needed, *extents, *of_tile))


def _read_before_left(pattern: Contraction) -> set[Tensor]:
    """All that a stage touches, but for the data of its side sums' left operands, or else of its own."""
    last, roots = pattern.sides or [pattern], list[Node]()
    for one in last:
        streamed = loads_along(one.left, one.depth.var)
        roots += [load for load in find("load", one.left) if load not in streamed]
        roots += [index for load in streamed for index in load.args]
    for one in (pattern, *pattern.sides):
        roots += [one.right, one.depth.extent, one.column.extent, one.needed, *one.epilogue]
        roots += [one.twin.right] if one.twin else []
        roots += [one.left] * (one not in last) + ([one.key.source] if one.key else [])
    return set(tensors_read(*roots))
