"""Kernels whose steps go in order: a cumulative sum, and the layers of hybrid models."""

import opweave as ow
from opweave import In, InOut, Out, grid, span, steps

B, S = ow.Size(runtime=True, example=2), ow.Size(runtime=True, example=4096)
D, N, H = ow.Size(example=4096), ow.Size(example=16), ow.Size(example=32)
K, V, F = ow.Size(example=128), ow.Size(example=128), ow.DType()


@ow.op
def cumsum(x: In = F[B, D]) -> Out:
    y = ow.empty(F[B, D])
    for b in span(B):
        for d in steps(D):
            y[b, d] = ow.where(d > 0, y[b, d - 1], 0) + x[b, d]
    return y


@ow.op
def selective_scan(
    x: In = F[B, S, D],
    delta: In = F[B, S, D],
    a: In = ow.f32[D, N],
    into: In = F[B, S, N],
    out_of: In = F[B, S, N],
    skip: In = ow.f32[D],
) -> Out:
    """Mamba's scan. `into` and `out_of` are its B and C."""
    y, state = ow.empty(F[B, S, D]), ow.zeros(ow.f32[B, D, N])
    for b, d in grid(B, D):
        for s in steps(S):
            for n in span(N):
                kept = ow.exp(delta[b, s, d] * a[d, n]) * state[b, d, n]
                state[b, d, n] = kept + delta[b, s, d] * x[b, s, d] * into[b, s, n]
            y[b, s, d] = ow.sum(state[b, d, n] * out_of[b, s, n] for n in span(N)) + skip[d] * x[b, s, d]
    return y


@ow.op
def gated_delta_rule(
    q: In = F[B, S, H, K],
    k: In = F[B, S, H, K],
    v: In = F[B, S, H, V],
    log_decay: In = ow.f32[B, S, H],
    rate: In = ow.f32[B, S, H],
    state: InOut = ow.f32[B, H, K, V],
) -> Out:
    """Each token decays the state, corrects what it recalls for the key, and reads it with the query."""
    out, correction = ow.empty(F[B, S, H, V]), ow.temp(ow.f32[B, H, V])
    for b, h in grid(B, H):
        for s in steps(S):
            for i, j in grid(K, V):
                state[b, h, i, j] *= ow.exp(log_decay[b, s, h])
            for j in span(V):
                recalled = ow.sum(state[b, h, i, j] * k[b, s, h, i] for i in span(K))
                correction[b, h, j] = rate[b, s, h] * (v[b, s, h, j] - recalled)
            for i, j in grid(K, V):
                state[b, h, i, j] += k[b, s, h, i] * correction[b, h, j]
            for j in span(V):
                out[b, s, h, j] = ow.sum(state[b, h, i, j] * q[b, s, h, i] for i in span(K)) * ow.rsqrt(K)
    return out
