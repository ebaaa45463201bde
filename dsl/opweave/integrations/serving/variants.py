"""The programs that a host's layers can need, for a server's start and for `opweave warm`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from ...codegen.target import Target
from ...ops import lora as specs
from ...runtime.op import Op, program_for
from ...runtime.routing import route_rows
from ...runtime.sorted_rows import SortedRows
from ...schedules.choices import TYPICAL_ROWS, TYPICAL_SLOTS, Overrides, bucket_of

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


Layer = Whole | Sharded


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
        for rows, slots in product(counts, pools):
            for op, arguments in layer.calls(rows, slots):
                found += program_for(op, arguments, target, overrides).units
    for index_dtype in (torch.int32, torch.int64):
        for rows in counts:
            routing = _meta(index_dtype, rows), _meta(torch.int32, 2**30), 1, rows
            found += program_for(route_rows, routing, target).units
    return list(dict.fromkeys(found))
