"""Sends a dense product to cuBLAS, through torch."""

from collections.abc import Callable, Sequence

import torch

from ..analysis.dense import DenseProduct
from ..ir.nodes import evaluate
from .backend import Geometry

LibraryCall = Callable[[Sequence[torch.Tensor]], None]


def library_call(product: DenseProduct, names: Sequence[str], geometry: Geometry) -> LibraryCall:
    """The call takes the tensors that `names` lists."""
    views = []
    for tensor, is_transposed in zip((product.output, product.left, product.right), (False, *product.transposed)):
        shape, order = [evaluate(size, geometry.sizes) for size in tensor.shape], -1 if is_transposed else 1
        views.append((names.index(tensor.name), shape[::order], geometry.strides[tensor.name][0][::order]))

    def multiply(tensors: Sequence[torch.Tensor]) -> None:
        output, left, right = (tensors[at].detach().as_strided(shape, strides) for at, shape, strides in views)
        torch.addmm(output, left, right, beta=int(product.accumulates), out=output)

    return multiply
