"""Products and attention with more around them, each beside what torch computes in float64."""

import torch
from torch.nn import functional

import opweave as ow
from opweave import In, grid, span

T, B, L = (ow.Size(runtime=True, example=count) for count in (2048, 2, 4))
K, N, E, H, D = (ow.Size(example=count) for count in (4096, 4096, 8, 8, 128))
F, f32 = ow.DType(), ow.f32


def dot(x, w, t, n):
    return ow.sum(x[t, k] * w[n, k] for k in span(K))


@ow.op
def two_weights(x: In = F[T, K], gate: In = F[N, K], up: In = F[N, K], bias: In = F[N]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.maximum(dot(x, gate, t, n) + bias[n], 0) - dot(x, up, t, n)
    return y


@ow.op
def stored_halves(x: In = F[T, K], w: In = F[2 * N, K]):
    z, y = ow.temp(f32[T, 2 * N]), ow.empty(f32[T, N])
    for t, n in grid(T, 2 * N):
        z[t, n] = dot(x, w, t, n)
    for t, n in grid(T, N):
        y[t, n] = ow.maximum(z[t, n], 0) * z[t, N + n]
    return y


@ow.op
def coded_halves(x: In = F[T, K], codes: In = ow.packed(ow.u4[2 * N, K], axis=1), scales: In = F[2 * N, K // 64]):
    def total(t, n):
        return ow.sum(x[t, k] * ow.cast(F, (codes[n, k] - 8) * scales[n, k // 64]) for k in span(K))

    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.maximum(total(t, n), 0) - total(t, N + n)
    return y


@ow.op
def with_its_input(x: In = F[B, T, K], w: In = F[N, K], residual: In = F[B, T, N]):
    z, y = ow.empty(F[B, T, N]), ow.empty(F[B, T, N])
    for b, t, n in grid(B, T, N):
        z[b, t, n] = ow.sum(x[b, t, k] * w[n, k] for k in span(K))
        y[b, t, n] = ow.maximum(z[b, t, n], 0) + residual[b, t, n]
    return z, y


@ow.op
def loss(x: In = F[T, K], w: In = F[N, K], label: In = ow.index(N)[T]):
    losses, lse = ow.empty(f32[T]), ow.empty(f32[T])
    for t in span(T):
        top = ow.amax(dot(x, w, t, n) / 8 for n in span(N))
        lse[t] = total = top + ow.log(ow.sum(ow.exp(dot(x, w, t, n) / 8 - top) for n in span(N)))
        losses[t] = total - dot(x, w, t, label[t]) / 8
    return losses, lse


@ow.op
def stored_logits(x: In = F[T, K], w: In = F[N, K], label: In = ow.index(N)[T]):
    z, y = ow.temp(f32[T, N]), ow.empty(f32[T])
    for t, n in grid(T, N):
        z[t, n] = dot(x, w, t, n)
    for t in span(T):
        y[t] = ow.amax(z[t, n] for n in span(N)) + ow.sum(z[t, n] for n in span(N)) - z[t, label[t]]
    return y


@ow.op
def padded(x: In = F[T, D], w: In = F[N, 3, D]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(ow.where(t >= i, x[t - i, d], 0) * w[n, i, d] for i, d in grid(3, D))
    return y


@ow.op
def two_keys(x: In = F[T, K], w: In = F[L, E, N, K], slot: In = ow.index(L, none=-1)[T], ids: In = ow.i32[T, 2]):
    y = ow.zeros(F[T, 2, N])
    for t, j, n in grid(T, 2, N):
        with ow.when(slot[t] >= 0):
            y[t, j, n] = ow.sum(x[t, k] * w[slot[t], ids[t, j] % E, n, k] for k in span(K))
    return y


@ow.op
def masked_keys(x: In = F[T, K], w: In = F[L, E, N, K], slot: In = ow.index(L)[T], ids: In = ow.index(E, none=-1)[T]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = 1 + ow.sum(ow.where(ids[t] >= 0, x[t, k] * w[slot[t], ids[t], n, k], 0) for k in span(K))
    return y


@ow.op
def keyed_sequences(x: In = F[B, T, K], w: In = F[E, K, N], ids: In = ow.index(E)[B, T]):
    y = ow.empty(F[B, T, N])
    for b, t, n in grid(B, T, N):
        y[b, t, n] = ow.sum(x[b, t, k] * w[ids[b, t], k, n] for k in span(K))
    return y


@ow.op
def mixture(x: In = F[T, K], w: In = F[E, N, K], ids: In = ow.index(E)[T, 3], shares: In = f32[T, 3]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(shares[t, j] * ow.sum(x[t, k] * w[ids[t, j], n, k] for k in span(K)) for j in span(3))
    return y


@ow.op
def by_blocks(x: In = F[E * 32, K], w: In = F[E, N, K]):
    y = ow.empty(F[E * 32, N])
    for t, n in grid(E * 32, N):
        y[t, n] = ow.sum(x[t, k] * w[t // 32, n, k] for k in span(K))
    return y


def attention(spelling):
    @ow.op
    def attend(q: In = F[T, 2 * H, D], k: In = F[T, H, D], v: In = F[T, H, D]):
        y, lse = ow.empty(F[T, 2 * H, D]), ow.empty(f32[2 * H, T])
        for t, h in grid(T, 2 * H):
            keys = T if spelling == "masked" else t + 1

            def score(j):
                z = ow.sum(q[t, h, d] * k[j, h // 2, d] for d in span(D)) / 8
                return ow.where(j <= t, z, -torch.inf) if spelling == "masked" else z

            top = ow.amax(score(j) for j in span(keys))
            total = ow.sum(ow.exp(score(j) - top) for j in span(keys))
            lse[h, t] = top + ow.log(total)
            weight = {
                "outside": lambda j: ow.exp(score(j) - top),
                "logsumexp": lambda j: ow.exp(score(j) - (top + ow.log(total))),
                "stored": lambda j: ow.exp(score(j) - lse[h, t]),
            }.get(spelling, lambda j: ow.exp(score(j) - top) / total)
            for d in span(D):
                mixed = ow.sum(ow.cast(F, weight(j)) * v[j, h // 2, d] for j in span(keys))
                y[t, h, d] = mixed / total if spelling == "outside" else mixed
        return y, lse

    return attend


ATTENTION = {name: attention(name) for name in ("inside", "outside", "logsumexp", "masked", "stored")}


def attention_in_torch(q, k, v):
    k, v = (one.repeat_interleave(2, 1) for one in (k, v))
    future = torch.ones(len(q), len(q), dtype=torch.bool, device=q.device).triu(1)
    scores = (torch.einsum("thd,jhd->htj", q, k) / 8).masked_fill(future, -torch.inf)
    return torch.einsum("htj,jhd->thd", scores.softmax(2), v), scores.logsumexp(2)


def _coded_halves(x, codes, scales):
    w = (torch.stack([codes & 15, codes >> 4], 2).flatten(1) - 8.0) * scales.repeat_interleave(64, 1)
    gate, up = (x @ w.T).chunk(2, 1)
    return gate.relu() - up


def _loss(x, w, label):
    return functional.cross_entropy(z := x @ w.T / 8, label.long(), reduction="none"), z.logsumexp(1)


def _two_keys(x, w, slot, ids):
    chosen = w[slot[:, None].long(), ids.long() % w.shape[1]]
    return torch.einsum("tk,tjnk->tjn", x, chosen) * (slot >= 0)[:, None, None]


IN_TORCH = {
    two_weights: lambda x, gate, up, bias: (x @ gate.T + bias).relu() - x @ up.T,
    stored_halves: lambda x, w: (x @ w.chunk(2)[0].T).relu() * (x @ w.chunk(2)[1].T),
    coded_halves: _coded_halves,
    with_its_input: lambda x, w, residual: (x @ w.T, (x @ w.T).relu() + residual),
    loss: _loss,
    stored_logits: lambda x, w, label: (z := x @ w.T).amax(1) + z.sum(1) - z.gather(1, label[:, None].long())[:, 0],
    masked_keys: lambda x, w, slot, ids: 1 + torch.einsum("tk,tnk->tn", x, w[slot, ids]) * (ids >= 0)[:, None],
    keyed_sequences: lambda x, w, ids: torch.einsum("btk,btkn->btn", x, w[ids]),
    mixture: lambda x, w, ids, shares: torch.einsum("tj,tk,tjnk->tn", shares, x, w[ids]),
    padded: lambda x, w: sum(functional.pad(x, (0, 0, i, 0))[: len(x)] @ w[:, i].T for i in range(3)),
    two_keys: _two_keys,
    by_blocks: lambda x, w: (x.unflatten(0, (len(w), 32)) @ w.mT).flatten(0, 1),
}
