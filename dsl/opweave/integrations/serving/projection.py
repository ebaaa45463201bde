"""One of a host's linear layers with its pool of adapters, on our kernels. The tensors stay the host's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...ops import lora as specs
from .batch import Batch
from .handles import handle_for, owner_of
from .opaque import opaque


@dataclass(frozen=True)
class Pool:
    """As `lora.add_lora` takes them. The slices may cover only the first columns of the output."""

    a: Tensor | tuple[Tensor, ...]
    b: Tensor | tuple[Tensor, ...]
    slices: tuple[int, ...]
    ranks: Tensor
    scales: Tensor | None = None


def make_rank_major(b: Tensor) -> None:
    """Reorder b [..., N, R] in its own memory, so that a small adapter's ranks lie together."""
    if b.is_contiguous():
        ordered = b.mT.clone(memory_format=torch.contiguous_format).mT
        b.as_strided_(b.shape, ordered.stride()).copy_(ordered)


def can_fuse(base: Any, plain_method: type, batch: Batch, b: Tensor, shape: tuple[int, int]) -> bool:
    """Whether the layer's weight is a plain matrix like its adapters. On a CPU a host may have packed it.

    A base-only batch takes the host's product, so with batch invariance every batch must.
    """
    if batch.is_invariant or type(base.quant_method) is not plain_method:
        return False
    return (base.weight.shape, base.weight.dtype, base.weight.device) == (shape, b.dtype, b.device)


class Projection:
    """`base` is the host's layer without LoRA."""

    def __init__(self, base: Any, pool: Pool, batch: Batch, is_fused: bool) -> None:
        self.pool, self.is_fused = pool, is_fused
        self._base, self._batch, self._width = base, batch, sum(pool.slices)
        self._dtype = (pool.a if isinstance(pool.a, Tensor) else pool.a[0]).dtype
        self._handle = handle_for(self)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's whole result, where it `is_fused`."""
        if torch.compiler.is_compiling():
            return _opaque_linear(x, bias, self._width, self._handle)  # type: ignore[no-any-return]
        return self._linear(x, bias)

    def add(self, y: Tensor, x: Tensor) -> None:
        """Add the LoRA term to the host's own product."""
        if torch.compiler.is_compiling():
            _opaque_add(y, x, self._handle)
        else:
            self._add(y, x)

    def _linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        base, pool, rows = self._base, self.pool, x if x.dim() == 2 else x.flatten(0, -2)
        if self._batch.is_base_only:
            y: Tensor = base.quant_method.apply(base, rows, bias)
        else:
            # Read at each call, since an offloader moves it. A subclass would go through torch's dispatcher.
            weight = Tensor.as_subclass(base.weight, Tensor)
            y = specs.lora_linear(
                rows, weight, pool.a, pool.b, self._batch.rows, pool.slices, bias, pool.ranks, pool.scales, None, None
            )
        return y if x.dim() == 2 else y.view(*x.shape[:-1], self._width)

    def _add(self, y: Tensor, x: Tensor) -> None:
        if self._batch.is_base_only:
            return
        pool, rows = self.pool, x if x.dim() == 2 and x.dtype == self._dtype else x.flatten(0, -2).to(self._dtype)
        columns = y if y.shape[1:] == (self._width,) else y.view(-1, y.shape[-1])[:, : self._width]
        # A router's output may be wider than its adapters' dtype.
        total = columns if y.dtype == self._dtype else rows.new_zeros(columns.shape)
        with self._batch.mode():
            specs.add_lora(total, rows, pool.a, pool.b, self._batch.rows, pool.slices, pool.ranks, pool.scales)
        if total is not columns:
            columns += total


@opaque("linear", fake=lambda x, bias, width, handle: x.new_empty(*x.shape[:-1], width))
def _opaque_linear(x: Tensor, bias: Tensor | None, width: int, handle: Tensor) -> Tensor:
    projection: Projection = owner_of(handle)
    return projection._linear(x, bias)


@opaque("add", mutates=("y",))
def _opaque_add(y: Tensor, x: Tensor, handle: Tensor) -> None:
    owner_of(handle)._add(y, x)
