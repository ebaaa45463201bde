"""The programs that a host's layers can need, for a server's start and for `opweave warm`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from ...codegen.target import Target
from ...ops import lora as specs
from ...ops import moe as expert_specs
from ...ops import quant_experts
from ...runtime.op import Op, program_for
from ...runtime.routing import route_rows
from ...runtime.sorted_rows import SortedRows
from ...runtime.variants import first_of_each_program
from ...schedules.choices import TYPICAL_ROWS, TYPICAL_SLOTS, Overrides, bucket_of
from .experts import FP8_BLOCK, Activation, Experts

Host = Literal["vllm", "sglang"]
Call = tuple[Op, tuple[Any, ...]]


def _meta(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _plan(slots: int) -> SortedRows:
    return SortedRows(_meta(torch.int32, 1), slots, 1, _padded=True, _length=0)


@dataclass(frozen=True)
class Whole:
    """A layer whose shrink and expand are one call."""

    host: Host
    dtype: torch.dtype
    width: int
    slices: tuple[int, ...]
    rank: int
    is_fused: bool
    has_bias: bool = False

    def calls(self, rows: int, slots: int) -> Iterator[Call]:
        dtype, count, columns = self.dtype, len(self.slices), sum(self.slices)
        a: Tensor | tuple[Tensor, ...]
        b: Tensor | tuple[Tensor, ...]
        if self.host == "vllm":
            a = tuple(_meta(dtype, slots, 1, self.rank, self.width) for _ in self.slices)
            b = tuple(_meta(dtype, slots, 1, self.rank, size).mT for size in self.slices)
            ranks, scales = _meta(torch.int32, slots, count), None
        else:
            a, b = _meta(dtype, slots, count * self.rank, self.width), _meta(dtype, slots, self.rank, columns).mT
            ranks, scales = _meta(torch.int32, slots), _meta(torch.float32, slots)
        x = _meta(dtype, rows, self.width)
        if self.is_fused:
            weight, bias = _meta(dtype, columns, self.width), _meta(dtype, columns) if self.has_bias else None
            yield specs.lora_linear, (x, weight, a, b, _plan(slots), self.slices, bias, ranks, scales)
        else:
            yield specs.add_lora, (_meta(dtype, rows, columns), x, a, b, _plan(slots), self.slices, ranks, scales)


@dataclass(frozen=True)
class Sharded:
    """A layer of vLLM's fully sharded layout, which communicates between its shrink and its expand."""

    dtype: torch.dtype
    width: int
    slices: tuple[int, ...]
    rank: int
    own_rank: int  # this shard's part of A
    start: int  # its first column
    columns: int

    def calls(self, rows: int, slots: int) -> Iterator[Call]:
        x, a = _meta(self.dtype, rows, self.width), _meta(self.dtype, slots, 1, self.own_rank, self.width)
        yield specs.bgmv_shrink, (x, a, _meta(torch.float32, rows, self.own_rank), _plan(slots), 1.0)
        h, y, start = _meta(torch.float32, rows, self.rank), _meta(self.dtype, rows, self.columns), self.start
        for size in self.slices:
            b = _meta(self.dtype, slots, 1, self.rank, size).mT
            yield specs.bgmv_expand_slice, (h, b, y, _plan(slots), start, size, True)
            start += size


@dataclass(frozen=True)
class Routed:
    """An expert layer. `experts` and `inner` are this shard's."""

    dtype: torch.dtype
    experts: int
    top: int
    hidden: int
    inner: int
    rank: int
    activation: Activation
    gate_up_as: int = 2  # 1 where gate and up share their A
    is_split: bool = False  # whether gate and up have tensors of their own in the pool, as in vLLM
    shares_outer: bool = False  # whether all experts share gate_up's A and down's B
    has_bias: bool = False
    is_fp8: bool = False
    mapped_from: int | None = None  # the experts of all shards, if there is an expert_map

    @staticmethod
    def of(layer: Experts, top: int) -> Routed:
        weights, (a, _, down_a, down_b, _) = layer.weights(), layer.pool
        _, experts, rank, inner = down_a.shape
        return Routed(
            down_a.dtype, experts, top, down_b.shape[2], inner, rank, layer.activation,
            gate_up_as=a.shape[2] // rank if isinstance(a, Tensor) else len(a), is_split=not isinstance(a, Tensor),
            shares_outer=down_b.shape[1] < experts, has_bias=weights.down_bias is not None, is_fp8=bool(weights.scales),
            mapped_from=None if weights.expert_map is None else len(weights.expert_map),
        )  # fmt: skip

    def calls(self, rows: int, slots: int) -> Iterator[Call]:
        """With adapters, and for a batch without any."""
        experts, hidden, activation, up = self.experts, self.hidden, self.activation, self._up
        stacks = *self._stack(up, hidden), *self._stack(hidden, self.inner)
        choices = _meta(torch.int32, rows, self.top), _meta(torch.float32, rows, self.top), self.mapped_from or experts
        first = _meta(self.dtype, rows, hidden), *stacks, *choices
        biases = [_meta(self.dtype, experts, width) if self.has_bias else None for width in (up, hidden)]
        expert_map = _meta(torch.int32, self.mapped_from) if self.mapped_from else None
        quantizing = "fp8_groups" if self.is_fp8 else "none"
        last = activation.name, *biases, expert_map, activation.alpha, activation.limit, quantizing
        for op, pool in ((expert_specs.experts, ()), (expert_specs.experts_with_lora, self._pool(slots))):
            yield quant_experts.declared("fp8", "fp8", bool(pool)) if self.is_fp8 else op, (*first, *pool, *last)

    @property
    def _up(self) -> int:
        return self.inner if self.activation.name == "relu2" else 2 * self.inner

    def _stack(self, columns: int, depth: int) -> tuple[Any, ...]:
        if not self.is_fp8:
            return (_meta(self.dtype, self.experts, columns, depth),)
        # The arguments of the view `fp8`, since a QuantWeight needs data.
        scales = _meta(torch.float32, self.experts, columns // FP8_BLOCK, depth // FP8_BLOCK)
        return (depth,), _meta(torch.float8_e4m3fn, self.experts, columns, depth), scales.mT, FP8_BLOCK, FP8_BLOCK

    def _pool(self, slots: int) -> tuple[Any, ...]:
        stack, experts, rank = partial(_meta, self.dtype, slots), self.experts, self.rank
        outer = 1 if self.shares_outer else experts
        a: Tensor | tuple[Tensor, ...] = stack(outer, self.gate_up_as * rank, self.hidden)
        b: Tensor | tuple[Tensor, ...] = stack(experts, self._up, rank)
        if self.is_split:
            a = (stack(outer, rank, self.hidden).expand(-1, experts, -1, -1),) * 2
            b = (stack(experts, self.inner, rank),) * 2
        down = stack(experts, rank, self.inner), stack(outer, self.hidden, rank)
        return a, b, *down, _plan(slots), _meta(torch.int32, slots), None


@dataclass(frozen=True)
class Declined:
    """An expert layer that stays the host's."""

    reason: str

    def calls(self, rows: int, slots: int) -> Iterator[Call]:
        return iter(())


Layer = Whole | Sharded | Routed | Declined


def _token_counts(top: int, most_rows: int | None) -> list[int]:
    """One for each program of an expert layer, which has kernels over tokens and kernels over their choices."""
    return [rows for rows in first_of_each_program(top) if most_rows is None or rows <= most_rows]


def sources(
    layers: Iterable[Layer],
    target: Target,
    is_invariant: bool,
    most_rows: int | None = None,
    pools: Sequence[int] = TYPICAL_SLOTS,
) -> list[str]:
    """`pools` are the numbers of slots to plan for."""
    counts = [rows for rows in TYPICAL_ROWS if most_rows is None or bucket_of(rows)[0] <= most_rows]
    overrides = Overrides(batch_invariant=is_invariant)
    found: list[str] = []
    for layer in dict.fromkeys(layers):
        if is_invariant and isinstance(layer, Whole) and layer.is_fused:
            continue  # no host fuses then
        for rows, slots in product(_token_counts(layer.top, most_rows) if isinstance(layer, Routed) else counts, pools):
            for op, arguments in layer.calls(rows, slots):
                found += program_for(op, arguments, target, overrides).units
    for index_dtype in (torch.int32, torch.int64):
        for rows in counts:
            routing = _meta(index_dtype, rows), _meta(torch.int32, 2**30), 1, rows
            found += program_for(route_rows, routing, target).units
    return list(dict.fromkeys(found))
