"""Kernels that move or combine elements, and small updates of a state."""

import opweave as ow
from opweave import In, InOut, Out, grid, span

T, B, POSITIONS, PAGES = (ow.Size(runtime=True, example=count) for count in (8192, 2, 8192, 1024))
N, H, D, PAGE, TAPS = (ow.Size(example=count) for count in (4096, 32, 128, 16, 4))
F, f32 = ow.DType(), ow.f32


@ow.op
def silu_and_multiply(x: In = F[T, 2 * N]) -> Out:
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = x[t, n] * ow.sigmoid(x[t, n]) * x[t, n + N]
    return y


@ow.op
def transpose(x: In = F[T, N]) -> Out:
    y = ow.empty(F[N, T])
    for t, n in grid(T, N):
        y[n, t] = x[t, n]
    return y


@ow.op
def rotary(x: In = F[T, H, D], position: In = ow.index(POSITIONS)[T], cos_sin: In = f32[POSITIONS, D]) -> Out:
    """The type `index` promises a range, and a kernel skips a row that breaks the promise."""
    y, half = ow.empty(F[T, H, D]), D // 2
    for t, h, d in grid(T, H, half):
        cos, sin = cos_sin[position[t], d], cos_sin[position[t], half + d]
        y[t, h, d] = x[t, h, d] * cos - x[t, h, half + d] * sin
        y[t, h, half + d] = x[t, h, d] * sin + x[t, h, half + d] * cos
    return y


@ow.op
def append_to_cache(
    cache: InOut = F[PAGES, PAGE, H, D], new: In = F[T, H, D], slot: In = ow.index(PAGES * PAGE, none=-1)[T]
) -> None:
    """Where two tokens name one slot, the later one wins."""
    for t in span(T):
        with ow.when(slot[t] >= 0):
            for h, d in grid(H, D):
                cache[slot[t] // PAGE, slot[t] % PAGE, h, d] = new[t, h, d]


@ow.op
def causal_conv1d(x: In = F[B, T, N], taps: In = F[N, TAPS], bias: In = F[N]) -> Out:
    y = ow.empty(F[B, T, N])
    for b, t, n in grid(B, T, N):
        oldest = t - TAPS + 1
        z = bias[n] + ow.sum(ow.where(oldest + i >= 0, x[b, oldest + i, n], 0) * taps[n, i] for i in span(TAPS))
        y[b, t, n] = z * ow.sigmoid(z)
    return y


@ow.op
def gated_delta_step(
    state: InOut = f32[B, H, D, D], q: In = F[B, H, D], k: In = F[B, H, D], v: In = F[B, H, D],
    log_decay: In = f32[B, H], rate: In = f32[B, H],
) -> Out:  # fmt: skip
    y = ow.empty(F[B, H, D])
    for b, h, row in grid(B, H, D):
        decay = ow.exp(log_decay[b, h])
        recalled = decay * ow.sum(state[b, h, row, d] * k[b, h, d] for d in span(D))
        correction = (v[b, h, row] - recalled) * rate[b, h]
        for d in span(D):
            state[b, h, row, d] = decay * state[b, h, row, d] + correction * k[b, h, d]
        y[b, h, row] = ow.sum(state[b, h, row, d] * q[b, h, d] for d in span(D))
    return y
