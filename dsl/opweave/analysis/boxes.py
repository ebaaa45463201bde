"""Which operands a copy engine can fetch as boxes of a tensor, with zeros past its ends."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.nodes import Node, is_data_free
from ..ir.program import Tensor
from .contraction import Contraction
from .polynomial import Polynomial

_MOST_AXES = 5
_ALIGNMENT_BYTES = 16


@dataclass(frozen=True)
class Box:
    load: Node
    axes: tuple[int, ...]  # the contiguous one, the other one that the box spans, then the rest


def box_of(operand: Node, inner: Node, outer: Node, form: Contraction) -> Box | None:
    """The box whose lines run along the variable `inner`, one for each value of `outer`."""
    if operand.op != "load":
        return None
    tensor: Tensor = operand.payload
    if tensor.parts or tensor.dtype != form.dtype or len(tensor.shape) > _MOST_AXES:
        return None
    spanned = []
    for variable in (inner, outer):
        axes = [axis for axis, index in enumerate(operand.args) if variable in index.free]
        if len(axes) != 1 or Polynomial.of(index := operand.args[axes[0]]).slope(variable) != 1:
            return None
        # Only the tensor's own end gives the zeros that must follow the last depth.
        if variable is form.depth.var and (index, tensor.shape[axes[0]]) != (variable, form.depth.extent):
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
