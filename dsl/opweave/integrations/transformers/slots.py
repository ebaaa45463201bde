"""One layer's weights: an adapter's own, and those of all slots."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from ...runtime.repeats import Repeats

RANK_AXES = {"a": -2, "b": -2, "gate_up_a": -2, "gate_up_b": -1, "down_a": -2, "down_b": -1}  # of `Pooled.matrices`


@dataclass(frozen=True)
class Weights:
    a: Tensor  # [r, K]
    b: Tensor  # [N, r]
    scale: float
    column_scales: Tensor | None
    bias: Tensor | None

    @property
    def rank(self) -> int:
        return len(self.a)

    def is_finite(self) -> Tensor:
        tensors = (one.flatten() for one in (self.a, self.b, self.column_scales, self.bias) if one is not None)
        return torch.cat([*tensors]).isfinite().all()


@dataclass(frozen=True)
class Shape:
    """All that kernels and captured graphs know of a layer's slots, besides their addresses."""

    count: int
    rank: int
    dtype: torch.dtype
    device: torch.device
    has_column_scales: bool = False
    has_bias: bool = False
    parts: int = 1  # of experts' first A: 2 where gate and up each have their own
    is_copy: bool = False  # one pass's own, whose slots are the adapters in its batch


@dataclass(frozen=True)
class Pooled:
    """What the slots of every kind of layer have. Rank 0 leaves the layer alone."""

    shape: Shape

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def copy_from(self, smaller: Self) -> None:
        for name, tensor in smaller.tensors.items():
            self.tensors[name][tuple(map(slice, tensor.shape))] = tensor

    def write(self, slot: int, weights: Any) -> None:
        raise NotImplementedError

    @property
    def matrices(self) -> dict[str, Tensor]:
        """Contiguous views of the As and Bs."""
        raise NotImplementedError

    def like(self, shape: Shape, tensors: Mapping[str, Tensor]) -> Self:
        """A pass's copy. The As and Bs among the tensors are as in `matrices`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Slots(Pooled):
    """Weights past a slot's rank may hold anything."""

    a: Tensor
    b: Tensor  # a view of rank-major storage, so that a low rank reads no more than its own bytes
    ranks: Tensor
    scales: Tensor
    column_scales: Tensor | None
    bias: Tensor | None
    drops: Tensor | None = None  # each slot's dropout, in a copy
    repeats: Repeats | None = field(default_factory=Repeats)

    @staticmethod
    def empty(shape: Shape, inputs: int, outputs: int) -> Slots:
        count, dtype, device = shape.count, shape.dtype, shape.device
        return Slots(
            shape,
            torch.empty(count, shape.rank, inputs, dtype=dtype, device=device),
            torch.empty(count, shape.rank, outputs, dtype=dtype, device=device).mT,
            torch.zeros(count, dtype=torch.int32, device=device),
            torch.ones(count, dtype=torch.float32, device=device),
            torch.ones(count, outputs, dtype=torch.float32, device=device) if shape.has_column_scales else None,
            torch.zeros(count, outputs, dtype=dtype, device=device) if shape.has_bias else None,
        )

    @property
    def matrices(self) -> dict[str, Tensor]:
        return {"a": self.a, "b": self.b.mT}

    def like(self, shape: Shape, tensors: Mapping[str, Tensor]) -> Slots:
        fields: dict[str, Any] = {**tensors, "b": tensors["b"].mT}
        return replace(self, shape=shape, repeats=None, **fields)

    def write(self, slot: int, weights: Weights | None) -> None:
        self.ranks[slot].fill_(weights.rank if weights else 0)
        if not weights:
            return
        self.a[slot, : weights.rank], self.b[slot, :, : weights.rank] = weights.a, weights.b
        self.scales[slot].fill_(weights.scale)
        if self.column_scales is not None:
            self.column_scales[slot] = 1 if weights.column_scales is None else weights.column_scales
        if self.bias is not None:
            self.bias[slot] = 0 if weights.bias is None else weights.bias
