"""Layers as one first writes them, each beside what torch computes."""

import torch

import opweave as ow
from opweave import grid, span

B, S, T = (ow.Size(runtime=True, example=count) for count in (64, 1, 2048))
K, N, H, D, G = (ow.Size(example=count) for count in (4096, 4096, 32, 128, 128))
F, f32 = ow.DType(), ow.f32


@ow.op
def linear(x: ow.In = F[T, K], w: ow.In = F[N, K]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(x[t, k] * w[n, k] for k in span(K))
    return y


@ow.op
def on_sequences(x: ow.In = F[B, S, K], w: ow.In = F[N, K]):
    y = ow.empty(F[B, S, N])
    for n, s, b in grid(N, S, B):
        y[b, s, n] = ow.sum(w[n, k] * x[b, s, k] for k in span(K))
    return y


@ow.op
def into_heads(x: ow.In = F[T, K], w: ow.In = F[H * D, K], heads: ow.Int = H):
    y = ow.empty(F[T, H, D])
    for t, h, d in grid(T, H, D):
        y[t, h, d] = ow.sum(x[t, k] * w[h * D + d, k] for k in span(K))
    return y


@ow.op
def from_heads(x: ow.In = F[T, H, D], w: ow.In = F[N, H, D]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(x[t, h, d] * w[n, h, d] for h, d in grid(H, D))
    return y


@ow.op
def gated(x: ow.In = F[T, K], w: ow.In = F[2 * N, K]):
    y = ow.empty(f32[T, N])
    for t, n in grid(T, N):
        gate, up = (ow.sum(x[t, k] * w[first + n, k] for k in span(K)) for first in (0, N))
        y[t, n] = ow.maximum(gate, 0) * up
    return y


@ow.op
def with_activation(x: ow.In = F[T, K], w: ow.In = F[N, K]):
    z, y = ow.empty(f32[T, N]), ow.empty(f32[T, N])
    for out, function in (z, lambda z: z), (y, abs):
        for t, n in grid(T, N):
            out[t, n] = function(ow.sum(x[t, k] * w[n, k] for k in span(K)))
    return z, y


@ow.op
def scaled_by_its_row(x: ow.In = F[T, K], w: ow.In = F[N, K]):
    y = ow.empty(f32[T, N])
    for t, n in grid(T, N):
        most = ow.amax(x[t, k] for k in span(K))
        y[t, n] = ow.sum(x[t, k] * most * w[n, k] for k in span(K))
    return y


@ow.op
def best_logit(x: ow.In = F[T, K], w: ow.In = F[N, K]):
    y = ow.empty(f32[T])
    for t in span(T):
        y[t] = ow.amax(ow.sum(x[t, k] * w[n, k] for k in span(K)) for n in span(N))
    return y


@ow.op
def weighted_columns(x: ow.In = F[T, K]):
    y = ow.zeros(f32[K])
    for t, k in grid(T, K):
        y[k] += x[t, k] * ow.amax(x[t, j] for j in span(K))
    return y


@ow.op
def less_the_largest(x: ow.In = F[T, K]):
    y = ow.empty(f32[T, K])
    for t, k in grid(T, K):
        y[t, k] = x[t, k] - ow.amax(x[u, j] for u, j in grid(T, K))
    return y


@ow.op
def group_sums(x: ow.In = F[T, K], group: ow.Int = G):
    y = ow.zeros(f32[T, ow.cdiv(K, G)])
    for t, k in grid(T, K):
        y[t, k // G] += x[t, k]
    return y


@ow.op
def append(x: ow.In = F[T, K], slot: ow.In = ow.index(N, none=-1)[T], cache: ow.InOut = F[N, K]):
    for t, k in grid(T, K):
        with ow.when(slot[t] >= 0):
            cache[slot[t], k] = x[t, k]


@ow.op
def moving_average(x: ow.In = F[T, K], slot: ow.In = ow.index(N, none=-1)[T], cache: ow.InOut = f32[N, K]):
    for t, k in grid(T, K):
        with ow.when(slot[t] >= 0):
            cache[slot[t], k] += (x[t, k] - cache[slot[t], k]) / 2


def product(x, w):
    return x @ w.T


IN_TORCH = {
    on_sequences: product,
    into_heads: lambda x, w, heads: product(x, w).unflatten(1, (heads, -1)),
    from_heads: lambda x, w: product(x.flatten(1), w.flatten(1)),
    gated: lambda x, w: product(x, w.chunk(2)[0]).relu() * product(x, w.chunk(2)[1]),
    with_activation: lambda x, w: torch.stack([product(x, w), product(x, w).abs()]),
    scaled_by_its_row: lambda x, w: product(x, w) * x.amax(1, keepdim=True),
    best_logit: lambda x, w: product(x, w).amax(1),
    weighted_columns: lambda x: x.amax(1) @ x,
    less_the_largest: lambda x: x - x.max(),
    group_sums: lambda x, group: torch.stack([part.sum(1) for part in x.split(group, 1)], 1),
}
