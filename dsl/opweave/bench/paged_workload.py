"""One layer's sequences in a cache of shuffled pages, what attention on them gives, and the ways to run it."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ..attention import latent_attention, paged_attention
from .attention_workload import GROUPS, HEADS, SIZE, Run

PAGE, LATENT_PAGE, LATENT, LATENT_VALUES = 16, 64, 576, 512
_CONTEXT = 2**17


@dataclass(frozen=True)
class Sequences:
    name: str
    new: tuple[int, ...]
    lengths: tuple[int, ...]  # with the new tokens

    @staticmethod
    def equal(count: int, length: int) -> Sequences:
        return Sequences("Equal", (1,) * count, (length,) * count)

    @staticmethod
    def skewed(count: int, mean: int) -> Sequences:
        """The nth longest has 1 / n of the longest's keys."""
        longest = count * mean / sum(1 / n for n in range(1, count + 1))
        places = random.Random(0).sample(range(1, count + 1), count)
        return Sequences("Skewed", (1,) * count, tuple(max(1, round(longest / n)) for n in places))

    @property
    def scores(self) -> int:
        """Of one head, under a causal mask."""
        return sum(new * length - new * (new - 1) // 2 for new, length in zip(self.new, self.lengths))


@dataclass(frozen=True)
class Layer:
    """A latent layer has one KV head, and no cache of values."""

    sequences: Sequences
    query: Tensor
    keys: Tensor
    values: Tensor | None
    table: Tensor
    lengths: Tensor
    starts: Tensor

    @staticmethod
    def of_a_model(sequences: Sequences, device: torch.device, latent_heads: int = 0) -> Iterator[Layer]:
        """Any number of them, which share the table. As in a server, that is as wide as the longest context."""
        heads, *row = (latent_heads, LATENT_PAGE, 1, LATENT) if latent_heads else (HEADS, PAGE, GROUPS, SIZE)
        counts = [-(-length // row[0]) for length in sequences.lengths]
        pages = torch.randperm(sum(counts), dtype=torch.int32, device=device).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        table = torch.nn.functional.pad(table, (0, _CONTEXT // row[0] - table.shape[1]))
        whole = partial(torch.tensor, dtype=torch.int32, device=device)
        indices = table, whole(sequences.lengths), whole([0, *itertools.accumulate(sequences.new)])
        randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
        while True:
            query, keys = randn(sum(sequences.new), heads, row[2]), randn(sum(counts), *row)
            yield Layer(sequences, query, keys, None if latent_heads else torch.randn_like(keys), *indices)

    @property
    def scale(self) -> float:
        return float(self.query.shape[2] ** -0.5)

    def in_fp8(self) -> Layer:
        values = None if self.values is None else self.values.to(torch.float8_e4m3fn)
        return replace(self, keys=self.keys.to(torch.float8_e4m3fn), values=values)

    def expected(self) -> Tensor:
        """In f32, one sequence at a time."""
        keys, results = self.keys.float(), []
        values = keys[..., :LATENT_VALUES] if self.values is None else self.values.float()
        for query, pages, length in zip(self.query.split(list(self.sequences.new)), self.table, self.sequences.lengths):
            key, value = (
                cache[pages[: -(-length // cache.shape[1])]].flatten(0, 1)[:length] for cache in (keys, values)
            )
            scores = torch.einsum("sghd,jgd->ghsj", query.float().unflatten(1, (key.shape[1], -1)), key) * self.scale
            is_ahead = scores.new_ones(len(query), length, dtype=torch.bool).triu(length - len(query) + 1)
            weights = scores.masked_fill_(is_ahead, -torch.inf).softmax(3)
            results.append(torch.einsum("ghsj,jgd->sghd", weights, value).flatten(1, 2))
        return torch.cat(results)


def ours(layer: Layer) -> Run:
    indices = layer.table, layer.lengths, layer.starts if max(layer.sequences.new) > 1 else None
    if layer.values is not None:
        return cast(Run, partial(paged_attention, layer.query, layer.keys, layer.values, *indices))
    run = partial(latent_attention, value_size=LATENT_VALUES, scale=layer.scale)
    return cast(Run, partial(run, layer.query, layer.keys[:, :, 0], *indices))


def flash_3(library: Any, splits: int, layer: Layer) -> Run:
    """As vLLM calls it: the schedule is made once for all layers, so it is not timed. None is a feature that is off."""
    longest = max(layer.sequences.new), max(layer.sequences.lengths)
    schedule = library.get_scheduler_metadata(
        len(layer.lengths), *longest, HEADS, GROUPS, SIZE, SIZE, layer.query.dtype, layer.lengths, layer.starts,
        *[None] * 4, PAGE, 0, True, -1, -1, False, splits, None, 0,
    )  # fmt: skip
    tensors = layer.query, layer.keys, layer.values, *[None] * 4, layer.starts, *[None] * 3, layer.lengths
    options = layer.scale, True, -1, -1, 0.0, True, schedule, splits, None, 0, None, 1, 0, None
    return lambda: library.fwd(*tensors, *longest, layer.table, *[None] * 8, *options)[0]


def flash_mla(library: Any, layer: Layer) -> Run:
    """Its first call makes the schedule, which is not timed either."""
    tensors = layer.query[:, None], layer.keys, LATENT_VALUES, layer.lengths, layer.table
    run = partial(library.dense_decode_fwd, *tensors, layer.scale, False)
    schedule = run(None, None, None)[2:]
    return lambda: run(*schedule, None)[0][:, 0]
