"""`library`: a dense product that the spec lets cuBLAS take."""

from __future__ import annotations

from ...analysis.dense import DenseProduct
from ...analysis.pattern import NoMatch
from ..choices import Overrides
from .estimates import Counts
from .problem import MatrixProblem

_COLUMNS_THAT_FILL_A_DEVICE = 8192


def match(product: DenseProduct, problem: MatrixProblem, overrides: Overrides) -> None:
    tensors = product.output, product.left, product.right
    if overrides.schedule:
        raise NoMatch(f"{overrides.schedule} was asked for")
    if overrides.batch_invariant:
        raise NoMatch("cuBLAS orders its sums by the number of rows")
    if not problem.target.has_tensor_cores:
        raise NoMatch("cuBLAS is for CUDA")
    if len({tensor.element for tensor in tensors}) > 1 or product.output.element.size != 2:
        raise NoMatch("cuBLAS takes only tensors of one 16-bit dtype, since torch's settings may round f32 to TF32")
    if product.output.role == "temp":
        raise NoMatch("a temp() is no torch tensor")
    if any(tensor.parts or tensor.layout.unit_axis is None for tensor in tensors):
        raise NoMatch("torch would copy a tensor that has no axis of stride 1")


def counts(product: DenseProduct, problem: MatrixProblem) -> Counts:
    target = problem.target
    limits = {
        "memory": problem.right_bytes / target.bytes_per_microsecond,
        "tensor_cores": problem.operations / target.operations_per_microsecond,
    }
    extras = {
        "launch": 1,
        "both_limits": min(limits.values()),
        "streaming": problem.floor,
        "accumulation": product.accumulates * problem.output_bytes / target.bytes_per_microsecond,
        "thousand_depths": problem.depth / 1024 * (problem.columns < _COLUMNS_THAT_FILL_A_DEVICE),
    }
    return Counts("library", limits, extras=extras)
