"""The weights for one layer's experts: an adapter's own, and those of all slots.

E is experts, H and I the hidden and inner widths, and U that of gate and up together.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .slots import RANK_AXES, Pooled, Shape


@dataclass(frozen=True)
class ExpertWeights:
    """The two products may differ in rank, and one that the adapter leaves alone has rank 0."""

    gate_up_a: Tensor  # [E, parts, r, H]: one part that gate and up share, or one for each
    gate_up_b: Tensor  # [E, U, r]
    down_a: Tensor  # [E, r, I]
    down_b: Tensor  # [E, H, r]
    scale: float

    @property
    def parts(self) -> int:
        return self.gate_up_a.shape[1]

    @property
    def rank(self) -> int:
        return max(self.gate_up_b.shape[2], self.down_b.shape[2])

    def is_finite(self) -> Tensor:
        tensors = self.gate_up_a, self.gate_up_b, self.down_a, self.down_b
        return torch.stack([one.isfinite().all() for one in tensors]).all()

    def joined(self, *, is_interleaved: bool = False) -> ExpertWeights:
        """The same with one A, whose rows are the gate's and then up's."""
        if self.parts == 1:
            return self
        rows = torch.arange(width := self.gate_up_b.shape[1], device=self.gate_up_b.device)[:, None]
        is_up = rows % 2 == 1 if is_interleaved else rows >= width // 2
        b = torch.cat([self.gate_up_b * ~is_up, self.gate_up_b * is_up], dim=2)
        return replace(self, gate_up_a=self.gate_up_a.flatten(1, 2)[:, None], gate_up_b=b)


@dataclass(frozen=True)
class ExpertSlots(Pooled):
    """As `moe.ExpertLora` takes them. A slot has one rank for both products, so what an adapter leaves out is zero."""

    gate_up_a: Tensor
    gate_up_b: Tensor
    down_a: Tensor
    down_b: Tensor
    ranks: Tensor
    scales: Tensor

    @staticmethod
    def empty(shape: Shape, experts: int, hidden: int, inner: int, gate_up: int) -> ExpertSlots:
        count, rank, device = shape.count, shape.rank, shape.device
        matrices = (shape.parts * rank, hidden), (gate_up, rank), (rank, inner), (hidden, rank)
        a, b, c, d = (torch.zeros(count, experts, *sizes, dtype=shape.dtype, device=device) for sizes in matrices)
        ranks, scales = torch.zeros(count, dtype=torch.int32, device=device), a.new_ones(count, dtype=torch.float32)
        return ExpertSlots(shape, a, b, c, d, ranks, scales)

    @property
    def _first_as(self) -> Tensor:
        """[L, E, parts, R, H]. Writing one part there gives gate and up the same A."""
        return torch.unflatten(self.gate_up_a, 2, (self.shape.parts, self.shape.rank))

    @property
    def matrices(self) -> dict[str, Tensor]:
        return {"gate_up_a": self._first_as, "gate_up_b": self.gate_up_b, "down_a": self.down_a, "down_b": self.down_b}

    def like(self, shape: Shape, tensors: Mapping[str, Tensor]) -> ExpertSlots:
        return ExpertSlots(shape, **{**tensors, "gate_up_a": tensors["gate_up_a"].flatten(2, 3)})

    def copy_from(self, smaller: ExpertSlots) -> None:
        super().copy_from(smaller)
        self.gate_up_a.zero_()  # up's rows start at the rank, so they move
        self._first_as[: smaller.shape.count, :, :, : smaller.shape.rank] = smaller._first_as

    def write(self, slot: int, weights: ExpertWeights | None) -> None:
        self.ranks[slot].fill_(weights.rank if weights else 0)
        if not weights:
            return
        self.scales[slot].fill_(weights.scale)
        for name, pool in self.matrices.items():
            own, axis = getattr(weights, name), RANK_AXES[name]
            pool[slot].zero_().narrow(axis, 0, own.shape[axis]).copy_(own)
