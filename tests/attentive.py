"""Attention in many spellings, each beside the same in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf

import torch

import opweave as ow
from opweave import cast, grid, span
from opweave.attention import attention

B, S, J = (ow.Size(runtime=True) for _ in range(3))
G, Q, H, D, E, C, F = *(ow.Size() for _ in range(6)), ow.DType()


@dataclass(frozen=True)
class Sizes:
    batch: int = 2
    queries: int = 21
    keys: int = 37  # where they may be more
    groups: int = 2
    sharing: int = 3
    depth: int = 32
    columns: int = 16  # likewise
    dtype: torch.dtype = torch.bfloat16
    device: str = "cpu"

    @property
    def heads(self):
        return self.groups * self.sharing

    def floats(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device).requires_grad_()

    def own(self):
        return [self.floats(self.batch, self.queries, n, self.depth) for n in (self.heads, self.groups, self.groups)]

    def crossed(self):
        keys = (self.floats(self.batch, self.keys, self.groups, size) for size in (self.depth, self.columns))
        return [self.floats(self.batch, self.queries, self.heads, self.depth), *keys]

    def packed(self):
        """The second sequence is empty, and the last token is in none."""
        total = self.batch * self.queries
        starts = torch.tensor([0, total // 3, total // 3, total - 1], dtype=torch.int32, device=self.device)
        return [*(self.floats(total, n, self.depth) for n in (self.heads, self.groups, self.groups)), starts]

    def padding(self):
        return (torch.arange(self.batch * self.keys, device=self.device) % 5 > 0).view(self.batch, self.keys)

    def slopes(self):
        return 2.0 ** -torch.arange(2, self.heads + 2, device=self.device)


def in_torch(q, k, v, seen=lambda s, j: j >= 0, change=lambda z, s, j: z, sinks=None, weigh=None, scale=None):
    """On [B, S, heads, D]."""
    k, v = (one.repeat_interleave(q.shape[2] // one.shape[2], 2) for one in (k, v))
    s, j = torch.arange(q.shape[1], device=q.device)[:, None], torch.arange(k.shape[1], device=q.device)
    z = change(torch.einsum("bshd,bjhd->bhsj", q, k) * (scale or q.shape[3] ** -0.5), s, j)
    if weigh:
        return torch.einsum("bhsj,bjhd->bshd", weigh(z) * seen(s, j), v)
    sinks = torch.full((1,), -1e300, dtype=z.dtype, device=z.device) if sinks is None else sinks[:, None, None]
    z = torch.cat([z.masked_fill(~seen(s, j), -inf), sinks.expand(*z.shape[:3], 1)], 3)
    return torch.einsum("bhsj,bjhd->bshd", z.softmax(3)[..., :-1], v)


def causal(s, j):
    return j <= s


def packed_in_torch(q, k, v, starts):
    def seen(s, j):
        segment = partial(torch.bucketize, boundaries=starts.long(), right=True)
        return (j <= s) & (segment(s) == segment(j)) & (s < starts[-1])

    return in_torch(q[None], k[None], v[None], seen)[0]


def _dot(q, k, b, s, h, j, group):
    return ow.sum(q[b, s, h, i] * k[b, j, group, i] for i in span(D))


@ow.op
def alibi(
    q: ow.In = F[B, S, G * Q, D], k: ow.In = F[B, S, G, D], v: ow.In = F[B, S, G, D], slopes: ow.In = ow.f32[G * Q],
    window: ow.Int = 7,
):  # fmt: skip
    out = ow.empty(F[B, S, G * Q, D])
    for b, s, h, d in grid(B, S, G * Q, D):
        weights = ow.softmax(
            lambda j: _dot(q, k, b, s, h, j, h // Q) / ow.sqrt(D) + slopes[h] * (j - s),
            ow.maximum(s - window + 1, 0),
            s + 1,
        )
        out[b, s, h, d] = ow.sum(cast(F, p) * v[b, j, h // Q, d] for j, p in weights)
    return out


def alibi_in_torch(q, k, v, slopes, window):
    return in_torch(
        q, k, v, lambda s, j: (j <= s) & (s - j < window), lambda z, s, j: z + slopes[:, None, None] * (j - s)
    )


@ow.op
def spelled(q: ow.In = F[B, S, H, D], k: ow.In = F[B, S, G, D], v: ow.In = F[B, S, G, D]):
    """A mask for the bound, the softmax in its parts, and the group from two sizes."""
    out = ow.empty(F[B, S, H, D])
    for b, h, s in grid(B, H, S):

        def score(j):
            return ow.where(j <= s, _dot(q, k, b, s, h, j, h // (H // G)) * 0.125, -inf)

        top = ow.amax(score(j) for j in span(S))
        total = ow.sum(ow.exp(score(j) - top) for j in span(S))
        for d in span(D):
            out[b, s, h, d] = (
                ow.sum(cast(F, ow.exp(score(j) - top)) * v[b, j, h // (H // G), d] for j in span(S)) / total
            )
    return out


@ow.op
def padded(
    q: ow.In = F[B, S, G * Q, D], k: ow.In = F[B, J, G, D], v: ow.In = F[B, J, G, E], mask: ow.In = ow.boolean[B, J]
):
    """Cross-attention whose heads take the KV heads in turns."""
    out = ow.empty(F[B, S, G * Q, E])
    for b, s, h, e in grid(B, S, G * Q, E):
        weights = ow.softmax(lambda j: ow.where(mask[b, j], 0.125 * _dot(q, k, b, s, h, j, h % G), -1e9), J)
        out[b, s, h, e] = ow.sum(v[b, j, h % G, e] * cast(F, p) for j, p in weights)
    return out


def padded_in_torch(q, k, v, mask):
    k, v = (one.repeat(1, 1, q.shape[2] // one.shape[2], 1) for one in (k, v))
    return in_torch(q, k, v, change=lambda z, s, j: z.masked_fill(~mask[:, None, None], -1e9), scale=0.125)


@ow.op
def biased(
    q: ow.In = F[B, S, G * Q, D], k: ow.In = F[B, J, G, D], v: ow.In = F[B, J, G, E], bias: ow.In = ow.f32[S, J]
):
    out = ow.empty(F[B, S, G * Q, E])
    for b, s, h, e in grid(B, S, G * Q, E):
        weights = ow.softmax(lambda j: 0.125 * _dot(q, k, b, s, h, j, h // Q) + bias[s, j], J)
        out[b, s, h, e] = ow.sum(cast(F, p) * v[b, j, h // Q, e] for j, p in weights)
    return out


def _bias(sizes):
    """One row's scores are all the lowest that there is, and another's all -inf."""
    bias = torch.randn(sizes.queries, sizes.keys, device=sizes.device)
    bias[1], bias[2] = torch.finfo(torch.float32).min, -inf
    return bias


@ow.op
def without_softmax(
    q: ow.In = F[B, S, G * Q, D], k: ow.In = F[B, S, G, D], v: ow.In = F[B, S, G, D], is_relu: ow.Static = False
):
    out = ow.empty(F[B, S, G * Q, D])
    for b, s, h, d in grid(B, S, G * Q, D):

        def weight(j):
            z = 0.125 * _dot(q, k, b, s, h, j, h // Q)
            return cast(F, ow.maximum(z, 0) if is_relu else ow.sigmoid(z))

        out[b, s, h, d] = ow.sum(weight(j) * v[b, j, h // Q, d] for j in span(s + 1))
    return out


@ow.op
def gated_chunks(qkv: ow.In = F[B, S, 3, H, D], gate: ow.In = F[B, S, H, D]):
    """Fused operands, keys up to the end of a query's chunk of 8 from the start of the one before, and an epilogue."""
    out = ow.empty(F[B, S, H, D])
    for b, s, h, d in grid(B, S, H, D):
        weights = ow.softmax(
            lambda j: ow.sum(qkv[b, s, 0, h, i] * 0.125 * qkv[b, j, 1, h, i] for i in span(D)),
            ow.maximum(s // 8 - 1, 0) * 8,
            ow.minimum(s - s % 8 + 8, S),
        )
        out[b, s, h, d] = ow.sigmoid(gate[b, s, h, d]) * ow.sum(cast(F, p) * qkv[b, j, 2, h, d] for j, p in weights)
    return out


def gated_chunks_in_torch(qkv, gate):
    return gate.sigmoid() * in_torch(
        *qkv.unbind(2), lambda s, j: (j // 8 <= s // 8) & (j // 8 >= s // 8 - 1), scale=0.125
    )


@ow.op
def by_sequence(
    q: ow.In = F[S, G * Q, D], k: ow.In = F[S, G, D], v: ow.In = F[S, G, D], starts: ow.In = ow.offsets(S)[B + 1]
):
    out = ow.zeros(F[S, G * Q, D])
    for b, t in ow.ragged(starts):
        for h, d in grid(G * Q, D):
            weights = ow.softmax(
                lambda j: ow.sum(q[t, h, i] * k[j, h // Q, i] for i in span(D)) * ow.rsqrt(D), starts[b], t + 1
            )
            out[t, h, d] = ow.sum(cast(F, p) * v[j, h // Q, d] for j, p in weights)
    return out


@ow.op
def memory(q: ow.In = F[B, S, H, D], slots: ow.In = F[J, D]):
    """All sequences and heads share the keys, which are the values too."""
    out = ow.empty(F[B, S, H, D])
    for b, s, h, d in grid(B, S, H, D):
        weights = ow.softmax(lambda j: 0.125 * ow.sum(q[b, s, h, i] * slots[j, i] for i in span(D)), J)
        out[b, s, h, d] = ow.sum(cast(F, p) * slots[j, d] for j, p in weights)
    return out


def memory_in_torch(q, slots):
    return in_torch(q, *[slots[None, :, None].expand(len(q), -1, -1, -1)] * 2, scale=0.125)


@ow.op
def paged(
    q: ow.In = F[B, S, G * Q, D], k: ow.In = F[J, 8, G, D], v: ow.In = F[J, 8, G, D], table: ow.In = ow.index(J)[B, C]
):
    out = ow.empty(F[B, S, G * Q, D])
    for b, s, h, d in grid(B, S, G * Q, D):
        weights = ow.softmax(
            lambda j: 0.125 * ow.sum(q[b, s, h, i] * k[table[b, j // 8], j % 8, h // Q, i] for i in span(D)),
            ow.minimum(s + 1, 8 * C),
        )
        out[b, s, h, d] = ow.sum(cast(F, p) * v[table[b, j // 8], j % 8, h // Q, d] for j, p in weights)
    return out


def _pages(sizes):
    """Sequences share some."""
    count = -(-sizes.queries // 8)
    table = (torch.arange(sizes.batch * count, device=sizes.device) * 7 % (count + 2)).view(sizes.batch, count)
    return [sizes.own()[0], *(sizes.floats(count + 2, 8, sizes.groups, sizes.depth) for _ in "kv"), table.int()]


@ow.op
def forgetting(
    q: ow.In = F[B, S, G * Q, D], k: ow.In = F[B, S, G, D], v: ow.In = F[B, S, G, D],
    rates: ow.In = ow.f32[B, S, G * Q], windows: ow.In = ow.i32[G * Q], documents: ow.In = ow.i32[B, S],
):  # fmt: skip
    """Its scores learn from their rows and from their keys. Each head has a window, within the token's document."""
    out = ow.empty(F[B, S, G * Q, D])
    for b, s, h, d in grid(B, S, G * Q, D):

        def score(j):
            z = 0.125 * _dot(q, k, b, s, h, j, h // Q) + rates[b, s, h] * (s - j) / 64 - ow.sigmoid(rates[b, j, h])
            return ow.where(documents[b, s] == documents[b, j], z, -inf)

        weights = ow.softmax(score, ow.maximum(s - windows[h], 0), s + 1)
        out[b, s, h, d] = ow.sum(cast(F, p) * v[b, j, h // Q, d] for j, p in weights)
    return out


def forgetting_in_torch(q, k, v, rates, windows, documents):
    rates, same = rates.transpose(1, 2), documents[:, None, :, None] == documents[:, None, None]
    return in_torch(
        q, k, v, lambda s, j: (j <= s) & (j >= s - windows[:, None, None]) & same,
        lambda z, s, j: z + rates[..., None] * (s - j) / 64 - rates[:, :, None].sigmoid(), scale=0.125,
    )  # fmt: skip


def _forgetting(sizes):
    rows, count = (sizes.batch, sizes.queries), partial(torch.arange, dtype=torch.int32, device=sizes.device)
    windows, documents = count(sizes.heads) * (sizes.queries // 8), count(rows[0] * rows[1]) // (sizes.queries // 2)
    return [*sizes.own(), sizes.floats(*rows, sizes.heads, dtype=torch.float32), windows, documents.view(rows)]


@ow.op
def by_distance(
    q: ow.In = F[B, H, C, D], k: ow.In = F[B, H, C, D], v: ow.In = F[B, H, C, D], table: ow.In = ow.f32[H, 8],
    lengths: ow.In = ow.extent(C)[B],
):  # fmt: skip
    """A learned bias for each distance, on padded rows of a fixed length."""
    out = ow.zeros(F[B, H, C, D])
    for b, h, s, d in grid(B, H, C, D):
        with ow.when(s < lengths[b]):
            weights = ow.softmax(
                lambda j: ow.sum(q[b, h, s, i] * k[b, h, j, i] for i in span(D)) / 8 + table[h, ow.minimum(s - j, 7)],
                s + 1,
            )
            out[b, h, s, d] = ow.sum(cast(F, p) * v[b, h, j, d] for j, p in weights)
    return out


def by_distance_in_torch(q, k, v, table, lengths):
    return in_torch(
        *(one.transpose(1, 2) for one in (q, k, v)), lambda s, j: (j <= s) & (s < lengths[:, None, None, None]),
        lambda z, s, j: z + table[:, (s - j).clamp(0, 7)], scale=0.125,
    ).transpose(1, 2)  # fmt: skip


def _by_distance(sizes):
    operands = (sizes.floats(sizes.batch, sizes.groups, sizes.queries, sizes.depth) for _ in "qkv")
    lengths = sizes.queries // torch.arange(1, sizes.batch + 1, dtype=torch.int32, device=sizes.device)
    return [*operands, sizes.floats(sizes.groups, 8, dtype=torch.float32), lengths]


def with_logsumexp_in_torch(q, k, v):
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    return in_torch(q, k, v), (torch.einsum("bshd,bjhd->bshj", q, k) * q.shape[3] ** -0.5).logsumexp(3)


def _last(q, k, before=inf):
    """The queries are the last tokens."""
    return lambda s, j: (j <= s + k.shape[1] - q.shape[1]) & (j >= s + k.shape[1] - q.shape[1] - before)


@dataclass(frozen=True)
class Spelling:
    ours: Callable
    in_torch: Callable
    arguments: Callable


SPELLINGS = {
    "causal": Spelling(partial(attention, causal=True), partial(in_torch, seen=causal), Sizes.own),
    "crossed": Spelling(attention, in_torch, Sizes.crossed),
    "last tokens": Spelling(
        partial(attention, causal=True), lambda q, k, v: in_torch(q, k, v, _last(q, k)), Sizes.crossed
    ),
    "every option": Spelling(
        lambda q, k, v, sinks: attention(q, k, v, causal=True, window=9, softcap=2.0, sinks=sinks),
        lambda q, k, v, sinks: in_torch(q, k, v, _last(q, k, 8), lambda z, s, j: 2 * (z / 2).tanh(), sinks),
        lambda sizes: [*sizes.crossed(), sizes.floats(sizes.heads, dtype=torch.float32)],
    ),
    "packed": Spelling(
        lambda q, k, v, starts: attention(q, k, v, causal=True, cu_seqlens=starts)[:-1],
        lambda *given: packed_in_torch(*given)[:-1],
        Sizes.packed,
    ),
    "logsumexp": Spelling(partial(attention, return_lse=True), with_logsumexp_in_torch, Sizes.crossed),
    "alibi": Spelling(alibi, alibi_in_torch, lambda sizes: [*sizes.own(), sizes.slopes(), 7]),
    "widest window": Spelling(alibi, alibi_in_torch, lambda sizes: [*sizes.own(), sizes.slopes(), 2**63 - 1]),
    "spelled": Spelling(spelled, partial(in_torch, seen=causal, scale=0.125), Sizes.own),
    "padded": Spelling(padded, padded_in_torch, lambda sizes: [*sizes.crossed(), sizes.padding()]),
    "biased": Spelling(
        biased,
        lambda q, k, v, bias: in_torch(q, k, v, change=lambda z, s, j: z + bias, scale=0.125),
        lambda sizes: [*sizes.crossed(), _bias(sizes)],
    ),
    "sigmoid": Spelling(without_softmax, partial(in_torch, seen=causal, weigh=torch.sigmoid, scale=0.125), Sizes.own),
    "relu": Spelling(
        partial(without_softmax, is_relu=True), partial(in_torch, seen=causal, weigh=torch.relu, scale=0.125), Sizes.own
    ),
    "gated chunks": Spelling(
        gated_chunks,
        gated_chunks_in_torch,
        lambda sizes: [sizes.floats(sizes.batch, sizes.queries, *n, sizes.groups, sizes.depth) for n in ((3,), ())],
    ),
    "forgetting": Spelling(forgetting, forgetting_in_torch, _forgetting),
    "by distance": Spelling(by_distance, by_distance_in_torch, _by_distance),
    "by sequence": Spelling(by_sequence, packed_in_torch, Sizes.packed),
    "memory": Spelling(memory, memory_in_torch, lambda sizes: [sizes.own()[0], sizes.floats(sizes.keys, sizes.depth)]),
    "paged": Spelling(
        paged,
        lambda q, k, v, table: in_torch(q, *(one[table].flatten(1, 2) for one in (k, v)), causal, scale=0.125),
        _pages,
    ),
}
