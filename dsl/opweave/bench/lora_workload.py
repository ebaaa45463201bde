"""The LoRA projections of a model's layers, and the ways of running them that are compared."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from .. import batch_invariant, lora
from ..schedules.contraction.traffic import Traffic
from .peers import Sglang, Vllm

Shape = tuple[int, tuple[int, ...]]  # a projection's input width and its slices
# The hidden size, the widths of q and of k, and the MLP's, of one shard.
_WIDTHS = {
    "Qwen3-0.6B": (1024, 2048, 1024, 3072),
    "Llama-3.2-1B": (2048, 2048, 512, 8192),
    "Qwen2.5-1.5B": (1536, 1536, 256, 8960),
    "Llama-3.2-3B": (3072, 3072, 1024, 8192),
    "Qwen3-4B": (2560, 4096, 1024, 9728),
    "Qwen2.5-7B": (3584, 3584, 512, 18944),
    "Llama-3-8B": (4096, 4096, 1024, 14336),
    "Gemma-2-9B": (3584, 4096, 2048, 14336),
    "Qwen3-14B": (5120, 5120, 1024, 17408),
    "Qwen3-32B / 4": (5120, 2048, 256, 6400),
    "Llama-3-70B / 8": (8192, 1024, 128, 3584),
    "Llama-3-70B / 4": (8192, 2048, 256, 7168),
}
MODELS: dict[str, tuple[Shape, ...]] = {
    name: ((hidden, (query, key, key)), (query, (hidden,)), (hidden, (inner, inner)), (inner, (hidden,)))
    for name, (hidden, query, key, inner) in (_WIDTHS | {"width 2049": (2049,) * 4}).items()
}
MOST_DECODE_TOKENS = 256
_T = TypeVar("_T")


@dataclass(frozen=True)
class Batch:
    indices: Tensor

    @staticmethod
    def of(tokens: int, adapters: int, device: torch.device, *, is_skewed: bool = False) -> Batch:
        """Decode comes in shuffled order, and prefill as one run per adapter. Skewed traffic follows Zipf's law."""
        indices = torch.arange(tokens, dtype=torch.int32) % adapters
        if is_skewed:
            counts = torch.tensor(Traffic.zipf(tokens, adapters).counts)
            indices = torch.arange(len(counts), dtype=torch.int32).repeat_interleave(counts)
        order = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))
        return Batch((indices[order] if tokens <= MOST_DECODE_TOKENS else indices.sort().values).to(device))

    @cached_property
    def segments(self) -> tuple[Tensor, Tensor]:
        """The slots and lengths of the sequences: one token each in decode."""
        if len(self.indices) <= MOST_DECODE_TOKENS:
            return self.indices, torch.ones_like(self.indices)
        slots, lengths = self.indices.unique_consecutive(return_counts=True)
        return slots, lengths.int()

    @cached_property
    def rows_by_slot(self) -> list[tuple[int, Tensor]]:
        return [(slot, (self.indices == slot).nonzero().flatten()) for slot in self.indices.unique().tolist()]


@dataclass(frozen=True)
class Projection:
    a: Tensor
    b: Tensor
    slices: tuple[int, ...]

    @staticmethod
    def random(shape: Shape, slots: int, rank: int, device: torch.device) -> Projection:
        width, slices = shape
        a = torch.randn(slots, len(slices) * rank, width, dtype=torch.bfloat16, device=device).mul_(width**-0.5)
        return Projection(
            a, torch.randn(slots, sum(slices), rank, dtype=a.dtype, device=device).mul_(rank**-0.5), slices
        )

    @property
    def rank(self) -> int:
        return self.b.shape[2]

    @cached_property
    def per_slice(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """As vLLM keeps them."""
        a, b = (
            tuple(part.unsqueeze(1).contiguous() for part in parts)
            for parts in (self.a.split(self.rank, 1), self.b.split(list(self.slices), 1))
        )
        return a, b

    @cached_property
    def rank_major(self) -> Tensor:
        return self.b.mT.contiguous().mT

    @cached_property
    def offsets(self) -> tuple[int, ...]:
        return (0, *itertools.accumulate(self.slices))

    def delta(self, x: Tensor, batch: Batch, ranks: Sequence[int] | None = None) -> Tensor:
        """In f32, one adapter at a time."""
        result = x.new_zeros(len(x), sum(self.slices), dtype=torch.float32)
        for slot, rows in batch.rows_by_slot:
            rank = ranks[slot] if ranks else self.rank
            pairs = zip(self.a[slot].float().split(self.rank), self.b[slot].float().split(list(self.slices)))
            result[rows] = torch.cat([x[rows].float() @ a[:rank].T @ b[:, :rank].T for a, b in pairs], 1)
        return result


Contender = Callable[[Projection, Tensor, Tensor], object]  # adds the LoRA term of x to y


class WithBase(Protocol):
    def __call__(self, pool: Projection, x: Tensor, base: Callable[[Tensor], Tensor]) -> Tensor:
        """The base product of x, with its LoRA term."""


def after_base(add: Contender) -> WithBase:
    def run(pool: Projection, x: Tensor, base: Callable[[Tensor], Tensor]) -> Tensor:
        add(pool, x, y := base(x))
        return y

    return run


def add_lora(
    batch: Batch, slots: int, *, ranks: Sequence[int] | None = None, tuples: bool = False, rank_major: bool = False
) -> Contender:
    plan = lora.route(batch.indices, slots)
    own_ranks = None if ranks is None else batch.indices.new_tensor(ranks)

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        a, b = projection.per_slice if tuples else (projection.a, projection.rank_major if rank_major else projection.b)
        lora.add_lora(y, x, a, b, plan, slices=projection.slices, ranks=own_ranks)

    return run


def invariant(run: Callable[[Projection, Tensor, Tensor], _T]) -> Callable[[Projection, Tensor, Tensor], _T]:
    def invariantly(projection: Projection, x: Tensor, other: Tensor) -> _T:
        with batch_invariant():
            return run(projection, x, other)

    return invariantly


def bgmv(batch: Batch) -> Contender:
    """Slice by slice through an f32 buffer, as vLLM's wrappers call these functions."""

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        for a, b, start, width in zip(*projection.per_slice, projection.offsets, projection.slices):
            h = x.new_empty(len(x), projection.rank, dtype=torch.float32)
            lora.bgmv_shrink(x, a, h, batch.indices)
            lora.bgmv_expand_slice(h, b, y, batch.indices, start, width)

    return run


def sgmv(batch: Batch) -> Contender:
    slots, lengths = batch.segments
    sequences = lengths.cumsum(0) - lengths, lengths, slots, len(slots), int(lengths.max()), len(batch.indices)

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        for a, b, start, width in zip(*projection.per_slice, projection.offsets, projection.slices):
            h = x.new_empty(len(x), projection.rank, dtype=torch.float32)
            lora.sgmv_shrink(x, a, h, *sequences, 1.0)
            lora.sgmv_expand_slice(h, b, y, *sequences, start, width, True)

    return run


def sgemm(batch: Batch, slots: int, rank: int, shapes: Sequence[Shape]) -> Contender:
    ranks = batch.indices.new_full((slots,), rank)
    scales = torch.ones_like(ranks, dtype=torch.float32)
    offsets = {slices: ranks.new_tensor([0, *itertools.accumulate(slices)]) for _, slices in shapes}

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        h = lora.sgemm_lora_a_fwd(x, projection.a, *batch.segments, ranks, scales, len(projection.slices))
        lora.sgemm_lora_b_fwd(h, projection.b, *batch.segments, ranks, offsets[projection.slices], y)

    return run


def vllm(peer: Vllm, batch: Batch, slots: int) -> Contender:
    for cache in peer.pointer_caches:
        cache.clear()
    metadata = peer.metadata.make(slots, len(batch.indices), batch.indices.device)
    metadata.prepare_tensors(batch.indices)
    routing = metadata.meta_args(len(batch.indices), True)

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        a, b = projection.per_slice
        h = x.new_empty(len(a), len(x), projection.rank, dtype=torch.float32)
        peer.shrink(x, a, h, *routing, 1.0)
        peer.expand(h, b, y, *routing, 0, True)

    return run


def _sglang_planner(
    peer: Sglang, batch: Batch, slots: int, rank: int
) -> tuple[Any, Callable[[Projection, Tensor], Any]]:
    """Its runner for the batch, and the plan that its own table has for a projection."""
    tokens, ranks = len(batch.indices), batch.indices.new_full((slots,), rank)
    runner = peer.runner(peer.workspace(), max_loras=slots, device=ranks.device)
    runner.begin_batch(
        token_slots=batch.indices,
        lora_ranks=ranks,
        scalings=torch.ones_like(ranks, dtype=torch.float32),
        num_tokens=tokens,
        phase=peer.phases.DECODE if tokens <= MOST_DECODE_TOKENS else peer.phases.PREFILL,
        graph_mode=True,
    )
    return runner, lambda pool, x: runner.plan_for(peer.linear, rank, x.shape[1], pool.offsets[-1], num_tokens=tokens)


def sglang(peer: Sglang, batch: Batch, slots: int, rank: int) -> Contender:
    runner, plan_for = _sglang_planner(peer, batch, slots, rank)

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        h = runner.run_a(x, projection.a, stack=len(projection.slices), plan=(plan := plan_for(projection, x)))
        runner.run_b(h, projection.b, y, offsets=projection.offsets, plan=plan)

    return run


def sglang_linear(peer: Sglang, batch: Batch, slots: int, rank: int) -> WithBase:
    """Its plan may overlap the base product on a second stream."""
    runner, plan_for = _sglang_planner(peer, batch, slots, rank)
    return lambda pool, x, base: runner.apply(
        x, lambda: base(x), plan_for(pool, x), a=pool.a, b=pool.b, offsets=pool.offsets
    )


def torch_loop(batch: Batch) -> Contender:
    groups = batch.rows_by_slot

    def run(projection: Projection, x: Tensor, y: Tensor) -> None:
        for slot, rows in groups:
            hs = (x[rows] @ projection.a[slot].T).split(projection.rank, 1)
            y.index_add_(
                0, rows, torch.cat([h @ b.T for h, b in zip(hs, projection.b[slot].split(list(projection.slices)))], 1)
            )

    return run
