"""Memory-bound kernels as one first writes them, each beside what torch computes in float64."""

import torch
from torch.nn import functional

import opweave as ow
from opweave import In, InOut, grid, span

T, N, H = ow.Size(runtime=True, example=8192), ow.Size(example=4096), ow.Size(example=32)
B, SLOTS, F, f32 = ow.Size(runtime=True, example=3), ow.Size(runtime=True, example=16384), ow.DType(), ow.f32


@ow.op
def log_softmax(x: In = F[T, N]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        top = ow.amax(x[t, j] for j in span(N))
        y[t, n] = x[t, n] - top - ow.log(ow.sum(ow.exp(x[t, j] - top) for j in span(N)))
    return y


@ow.op
def logsumexp(x: In = F[T, N]):
    y = ow.empty(f32[T])
    for t in span(T):
        top = ow.amax(x[t, j] for j in span(N))
        y[t] = top + ow.log(ow.sum(ow.exp(x[t, j] - top) for j in span(N)))
    return y


@ow.op
def add_and_norm(x: In = F[T, N], residual: InOut = F[T, N]):
    """In three loops of its own."""
    y, factor = ow.empty(F[T, N]), ow.temp(f32[T])
    for t, n in grid(T, N):
        residual[t, n] += x[t, n]
    for t in span(T):
        factor[t] = ow.rsqrt(ow.sum(residual[t, n] ** 2 for n in span(N)) / N + 1e-6)
    for t, n in grid(T, N):
        y[t, n] = residual[t, n] * factor[t]
    return y


@ow.op
def head_norm(x: In = F[T, H, 64]):
    y = ow.empty(F[T, H, 64])
    for t, h, d in grid(T, H, 64):
        y[t, h, d] = x[t, h, d] * ow.rsqrt(ow.sum(x[t, h, j] ** 2 for j in span(64)) / 64 + 1e-6)
    return y


@ow.op
def centred_groups(x: In = F[T, H * 32], groups: ow.Int = H):
    """A statistic of the row, and one of each group in it."""
    y = ow.empty(F[T, H * 32])
    for t, n in grid(T, H * 32):
        mean = ow.sum(x[t, j] for j in span(H * 32)) / (H * 32)
        y[t, n] = x[t, n] - mean - ow.amax(x[t, n // 32 * 32 + j] - mean for j in span(32))
    return y


@ow.op
def rotate_halves(x: InOut = F[T, H, 64], cos: In = f32[T, 32], sin: In = f32[T, 32]):
    for t, h, d in grid(T, H, 32):
        low, high = x[t, h, d], x[t, h, 32 + d]
        x[t, h, d] = low * cos[t, d] - high * sin[t, d]
        x[t, h, 32 + d] = low * sin[t, d] + high * cos[t, d]


@ow.op
def rotate_pairs(x: InOut = F[T, H, 64], cos: In = f32[T, 32], sin: In = f32[T, 32]):
    for t, h, d in grid(T, H, 32):
        even, odd = x[t, h, 2 * d], x[t, h, 2 * d + 1]
        x[t, h, 2 * d], x[t, h, 2 * d + 1] = even * cos[t, d] - odd * sin[t, d], even * sin[t, d] + odd * cos[t, d]


@ow.op
def centre_in_place(x: InOut = F[T, N]):
    for t in span(T):
        mean = ow.sum(x[t, n] for n in span(N)) / N
        for n in span(N):
            x[t, n] -= mean


@ow.op
def biased(x: In = F[T, N], bias: In = F[N]):
    y, z = ow.empty(F[T, N]), ow.temp(f32[T, N])
    for t, n in grid(T, N):
        z[t, n] = x[t, n] + bias[n]
    for n, t in grid(N, T):
        y[t, n] = ow.maximum(z[t, n], 0)
    return y


@ow.op
def smoothed(x: In = F[T, N], taps: In = F[N, 3]):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = ow.sum(ow.where(t >= i, x[t - i, n], 0) * taps[n, i] for i in span(3))
    return y


@ow.op
def placed(cache: InOut = F[SLOTS, N], x: In = F[T, N], slot: In = ow.index(SLOTS, none=-1, unique=True)[T]):
    for t, n in grid(T, N):
        with ow.when(slot[t] >= 0):
            cache[slot[t], n] = x[t, n]


@ow.op
def histogram(at: In = ow.index(N)[T], bins: ow.Int = N):
    counts = ow.zeros(ow.i32[N])
    for t in span(T):
        counts[at[t]] += 1
    return counts


@ow.op
def scaled_columns(x: In = F[T, N]):
    y = ow.empty(F[T, N])
    for n in span(N):
        top = ow.amax(abs(x[t, n]) for t in span(T))
        for t in span(T):
            y[t, n] = x[t, n] / (1 + top)
    return y


@ow.op
def column_moments(x: In = F[T, N]):
    y, squares = ow.zeros(f32[N]), ow.zeros(f32[N])
    for t, n in grid(T, N):
        y[n] += x[t, n]
        squares[n] += x[t, n] * x[t, n] / 3
    for n in span(N):
        y[n] += squares[n]
    return y


@ow.op
def centred_channels(x: In = F[T, 2 * H, N]):
    y = ow.empty(F[T, 2 * H, N])
    for t, g in grid(T, 2):
        mean = ow.sum(x[t, g * H + h, n] for h, n in grid(H, N)) / (H * N)
        for h, n in grid(H, N):
            y[t, g * H + h, n] = x[t, g * H + h, n] - mean
    return y


@ow.op
def pooled(x: In = F[B, T, N], keep: In = F[B, T]):
    y = ow.empty(F[B, N])
    for b, n in grid(B, N):
        y[b, n] = ow.sum(ow.where(keep[b, t] > 0, x[b, t, n], 0) for t in span(T))
    return y


def _rotated(a, b, cos, sin):
    return a * cos[:, None] - b * sin[:, None], a * sin[:, None] + b * cos[:, None]


def _centred_groups(x, groups):
    parts = x.unflatten(1, (groups, 32))
    return (parts - parts.amax(2, keepdim=True)).flatten(1)


# Each gives the op's result, or else what it leaves in its first argument.
IN_TORCH = {
    column_moments: lambda x: (x + x * x / 3).sum(0),
    centred_channels: lambda x: ((rows := x.view(len(x), 2, -1)) - rows.mean(2, True)).view(x.shape),
    scaled_columns: lambda x: x / (1 + x.abs().amax(0)),
    pooled: lambda x, keep: (x * (keep > 0)[..., None]).sum(1),
    log_softmax: lambda x: x.log_softmax(1),
    logsumexp: lambda x: x.logsumexp(1),
    add_and_norm: lambda x, residual: functional.rms_norm(x + residual, x.shape[1:], eps=1e-6),
    head_norm: lambda x: functional.rms_norm(x, (64,), eps=1e-6),
    centred_groups: _centred_groups,
    rotate_halves: lambda x, cos, sin: torch.cat(_rotated(*x.chunk(2, 2), cos, sin), 2),
    rotate_pairs: lambda x, cos, sin: torch.stack(_rotated(x[..., ::2], x[..., 1::2], cos, sin), 3).flatten(2),
    centre_in_place: lambda x: x - x.mean(1, keepdim=True),
    biased: lambda x, bias: (x + bias).relu(),
    smoothed: lambda x, taps: sum(functional.pad(x, (0, 0, i, 0))[: len(x)] * taps[:, i] for i in range(3)),
    placed: lambda cache, x, slot: cache.index_copy(0, slot[slot >= 0].long(), x[slot >= 0]),
    histogram: lambda at, bins: at.bincount(minlength=bins),
}
