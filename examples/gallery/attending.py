"""Attention: a sum of values whose weights are the softmax of other sums."""

from collections.abc import Callable

import opweave as ow
from opweave import In, Out, Value, grid, span

B, S, T, BLOCKS = (ow.Size(runtime=True, example=count) for count in (2, 2048, 8192, 64))
H, GROUPS, SHARING, D, CHOSEN = (ow.Size(example=count) for count in (32, 8, 4, 128, 8))
F, BLOCK = ow.DType(), 128


def score(query: Callable[[Value], Value], key: Callable[[Value, Value], Value]) -> Callable[[Value], Value]:
    return lambda j: ow.sum(query(d) * key(j, d) for d in span(D)) * ow.rsqrt(D)


@ow.op
def causal(q: In = F[B, H, S, D], k: In = F[B, H, S, D], v: In = F[B, H, S, D]) -> Out:
    """The bound of the keys is the mask. The cast lets the weights reach the tensor cores."""
    y = ow.empty(F[B, H, S, D])
    for b, h, s, d in grid(B, H, S, D):
        weights = ow.softmax(score(lambda i: q[b, h, s, i], lambda j, i: k[b, h, j, i]), s + 1)
        y[b, h, s, d] = ow.sum(ow.cast(F, weight) * v[b, h, j, d] for j, weight in weights)
    return y


@ow.op
def causal_with_logsumexp(q: In = F[B, H, S, D], k: In = F[B, H, S, D], v: In = F[B, H, S, D]) -> tuple[Out, Out]:
    y, logsumexp = ow.empty(F[B, H, S, D]), ow.empty(ow.f32[B, H, S])
    for b, h, s in grid(B, H, S):
        of_key = score(lambda i: q[b, h, s, i], lambda j, i: k[b, h, j, i])
        top = ow.amax(of_key(j) for j in span(s + 1))
        logsumexp[b, h, s] = top + ow.log(ow.sum(ow.exp(of_key(j) - top) for j in span(s + 1)))
        for d in span(D):
            y[b, h, s, d] = ow.sum(ow.cast(F, weight) * v[b, h, j, d] for j, weight in ow.softmax(of_key, s + 1))
    return y, logsumexp


@ow.op
def packed_sequences(
    q: In = F[T, GROUPS * SHARING, D], k: In = F[T, GROUPS, D], v: In = F[T, GROUPS, D],
    starts: In = ow.offsets(T)[B + 1],
) -> Out:  # fmt: skip
    """`ragged` gives each token with its sequence. Several query heads share a head of keys."""
    y = ow.empty(F[T, GROUPS * SHARING, D])
    for b, t in ow.ragged(starts):
        for h, d in grid(GROUPS * SHARING, D):
            weights = ow.softmax(score(lambda i: q[t, h, i], lambda j, i: k[j, h // SHARING, i]), starts[b], t + 1)
            y[t, h, d] = ow.sum(ow.cast(F, weight) * v[j, h // SHARING, d] for j, weight in weights)
    return y


@ow.op
def block_sparse(
    q: In = F[H, BLOCKS * BLOCK, D], k: In = F[H, BLOCKS * BLOCK, D], v: In = F[H, BLOCKS * BLOCK, D],
    chosen: In = ow.index(BLOCKS)[H, BLOCKS, CHOSEN],
) -> Out:  # fmt: skip
    """Each block of queries sees the blocks of keys that were chosen for it."""
    y = ow.empty(F[H, BLOCKS * BLOCK, D])
    for h, s, d in grid(H, BLOCKS * BLOCK, D):

        def place(j: Value) -> Value:
            block: Value = chosen[h, s // BLOCK, j // BLOCK]
            return block * BLOCK + j % BLOCK

        weights = ow.softmax(score(lambda i: q[h, s, i], lambda j, i: k[h, place(j), i]), CHOSEN * BLOCK)
        y[h, s, d] = ow.sum(ow.cast(F, weight) * v[h, place(j), d] for j, weight in weights)
    return y
