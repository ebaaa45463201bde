"""Sequences in a paged cache whose every unused place is NaN, and attention on them in float64."""

import itertools
from dataclasses import dataclass

import torch

from attending import TOLERANCES

FP8 = torch.float8_e4m3fn


def attended(query, key, value, *, causal=False, scale=None, window=None, softcap=0, sinks=None):
    """One sequence, as [tokens, heads, D]. Returns the output and the logsumexp."""
    query, key, value = (one.cpu().double() for one in (query, key, value))
    groups = key.shape[1], query.shape[1] // key.shape[1]
    scores = torch.einsum("sghd,jgd->sghj", query.unflatten(1, groups), key).flatten(1, 2)
    scores = scores * (query.shape[2] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None, None]
    scores = scores.masked_fill((causal & (ahead > 0)) | (ahead.abs() >= (window or 2**40)), -torch.inf)
    every = scores if sinks is None else torch.cat([scores, sinks.cpu().expand(len(query), -1)[..., None]], 2)
    lse = every.logsumexp(2)
    weights = (scores - lse[..., None]).exp().nan_to_num(0).unflatten(1, groups)
    return torch.einsum("sghj,jgd->sghd", weights, value).flatten(1, 2), lse


def starts_of(counts, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)


def assert_attends(got, expected):
    (out, lse), tolerance = got if isinstance(got, tuple) else (got, None), TOLERANCES
    size = max(1, float(expected[0].abs().max()) / 4) if out.numel() else 1
    torch.testing.assert_close(
        out.cpu().double(), expected[0], rtol=tolerance[out.dtype], atol=size * tolerance[out.dtype] / 2
    )
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.cpu().double(), expected[1], rtol=1e-4, atol=1e-4)


@dataclass
class Paged:
    """`new` and `lengths` are each sequence's new tokens, and all of them. A `groups` of 0 is a latent cache."""

    device: str
    new: list
    lengths: list
    page: int = 16
    heads: int = 6
    groups: int = 2
    size: int = 32
    dtype: torch.dtype = torch.bfloat16
    stored: torch.dtype | None = None

    def __post_init__(self):
        counts = [-(-length // self.page) for length in self.lengths]
        order, shape = iter(torch.randperm(sum(counts) + 2).tolist()), (max(self.groups, 1), self.size)
        table = torch.tensor([-1, 2**30] * max(counts), dtype=torch.int32)[: max(counts) + 1].repeat(len(counts), 1)
        self.rows = [torch.randn(2, length, *shape).to(self.stored or self.dtype).float() for length in self.lengths]
        caches = torch.full((2, (sum(counts) + 2) * self.page, *shape), torch.nan)
        for b, rows in enumerate(self.rows):
            table[b, : counts[b]] = torch.tensor(list(itertools.islice(order, counts[b])))
            at = torch.arange(rows.shape[1])
            caches[:, table[b, at // self.page] * self.page + at % self.page] = rows
        caches = caches.unflatten(1, (-1, self.page)).to(self.stored or self.dtype).to(self.device)
        self.caches = list(caches) if self.groups else [caches[0, :, :, 0]]
        self.query = torch.randn(sum(self.new), self.heads, self.size).to(self.device, self.dtype)
        self.table, self.seq_lens = table.to(self.device), torch.tensor(self.lengths).to(self.device, torch.int32)
        self.starts = None if set(self.new) == {1} else starts_of(self.new, self.device)

    @property
    def arguments(self):
        return self.query, *self.caches, self.table, self.seq_lens, self.starts

    def expected(self, *, k_scale=1, v_scale=1, value_size=None, **options):
        k_scale, v_scale = (torch.as_tensor(one).cpu().reshape(-1, 1) for one in (k_scale, v_scale))
        each = [
            attended(
                query,
                k_scale * key,
                v_scale * (value if self.groups else key[..., :value_size]),
                **{"causal": True} | options,
            )
            for query, (key, value) in zip(self.query.split(self.new), self.rows)
        ]
        return [torch.cat(parts) for parts in zip(*each)]
