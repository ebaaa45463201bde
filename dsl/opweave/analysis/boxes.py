"""What a copy engine can move as boxes of a tensor. Past the tensor's ends it reads zeros and writes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.nodes import Node, find, is_data_free
from ..ir.program import Loop, Tensor
from .access import run_along
from .contraction import Contraction
from .polynomial import Polynomial

_MOST_AXES = 5
_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Box:
    load: Node
    axes: tuple[int, ...]  # the contiguous one, the other one that the box spans, then the rest


def box_of(operand: Node, inner: Node, outer: Node, exact: Sequence[Loop]) -> Box | None:
    """The box whose lines run along the variable `inner`, one for each value of `outer`.

    The `exact` loops must each run over a whole axis, since only the tensor's own end stops a box.
    """
    if operand.op != "load":
        return None
    tensor: Tensor = operand.payload
    if tensor.parts or tensor.element.size != 2 or len(tensor.shape) > _MOST_AXES:
        return None
    spanned = []
    for variable in (inner, outer):
        axes = [axis for axis, index in enumerate(operand.args) if variable in index.free]
        if len(axes) != 1 or Polynomial.of(index := operand.args[axes[0]]).slope(variable) != 1:
            return None
        if any(loop.var is variable and (index, tensor.shape[axes[0]]) != (variable, loop.extent) for loop in exact):
            return None
        spanned += axes
    step = _ALIGNMENT_BYTES // tensor.element.size
    is_aligned = (
        tensor.layout.alignment == step and Polynomial.of(operand.args[spanned[0]]).divisor({inner: step}) % step == 0
    )
    if spanned[0] == spanned[1] or spanned[0] != tensor.layout.unit_axis or not is_aligned:
        return None
    if not is_data_free(*operand.args):
        return None
    return Box(operand, (*spanned, *(axis for axis in range(len(tensor.shape)) if axis not in spanned)))


def output_box(form: Contraction, width: int, *, may_store_anything: bool) -> Box | None:
    """For an epilogue that loads nothing per element, and whose columns go in runs of `width`."""
    store, column = form.store, form.column.var
    widths = form.segments.source if form.segments else ()
    if not isinstance(widths, tuple) or any(one % width for one in widths[:-1]):
        return None
    if (store.guards and not may_store_anything) or Polynomial.of(form.column.extent).divisor({}) % 8:
        return None
    by_column = [load for load in find("load", store.value) if column in load.free]
    if any(form.row.var in load.free or not run_along(load, column) for load in by_column):
        return None
    if form.side and form.side.sum_dtype != store.tensor.dtype:
        return None
    return box_of(store.target, column, form.row.var, (form.row, form.column))
