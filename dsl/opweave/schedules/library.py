"""`library`: a dense product that the spec lets cuBLAS take."""

from __future__ import annotations

from ..analysis.contraction import NoMatch
from ..analysis.dense import DenseProduct
from .choices import Overrides
from .problem import BYTES_PER_MICROSECOND, Problem

_LAUNCH_MICROSECONDS = 3.5


def match(product: DenseProduct, problem: Problem, overrides: Overrides) -> None:
    tensors = product.output, product.left, product.right
    if overrides.schedule:
        raise NoMatch(f"{overrides.schedule} was asked for")
    if overrides.batch_invariant:
        raise NoMatch("cuBLAS orders its sums by the number of rows")
    if problem.target.dialect != "cuda":
        raise NoMatch("cuBLAS is for CUDA")
    if len({tensor.element for tensor in tensors}) > 1 or product.output.element.size != 2:
        raise NoMatch("cuBLAS takes only tensors of one 16-bit dtype, since torch's settings may round f32 to TF32")
    if product.output.role == "temp":
        raise NoMatch("a temp() is no torch tensor")
    if any(tensor.parts or tensor.layout.unit_axis is None for tensor in tensors):
        raise NoMatch("torch would copy a tensor that has no axis of stride 1")


def microseconds(product: DenseProduct, problem: Problem) -> float:
    return _LAUNCH_MICROSECONDS + problem.floor + problem.output_bytes / BYTES_PER_MICROSECOND * product.accumulates
