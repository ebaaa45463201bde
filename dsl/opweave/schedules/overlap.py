"""How much of a kernel can run while the stage ahead of it still does.

A kernel waits where it first reads what that stage writes. If that is only the data of its left operand, it loads the
right one first. If that is only the left operand of its side sum, its whole main product runs beside the stage.
"""

from __future__ import annotations

from collections.abc import Collection

from ..analysis.contraction import Contraction
from ..codegen.row_hooks import RowGroups
from ..ir.nodes import find
from ..ir.program import Tensor, tensors_read
from .matrix import Wait
from .problem import loads_along


def first_wait(written: Collection[Tensor], form: Contraction, *groups: RowGroups | None) -> Wait:
    if any(group and group.tensor in written for group in groups):
        return "AT_START"
    if form.side and not set(written) & _read_ahead(form, form.side):
        return "AT_SIDE"
    return "AT_START" if form.side or set(written) & _read_ahead(form, form) else "AT_LEFT"


def _read_ahead(form: Contraction, last: Contraction) -> set[Tensor]:
    """All that a stage touches, but for the data of the left operand of `last`."""
    streamed = loads_along(last.left, last.depth.var)
    roots = [load for load in find("load", last.left) if load not in streamed]
    roots += [index for load in streamed for index in load.args]
    for one in filter(None, (form, form.side)):
        roots += [one.right, one.depth.extent, one.column.extent, one.needed, *one.store.inputs, one.store.target]
        roots += [one.left] * (one is not last) + ([one.key.source] if one.key else [])
    return set(tensors_read(*roots))
