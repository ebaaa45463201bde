"""Kernels that choose among a row's positions: a router, and samplers."""

import opweave as ow
from opweave import Float, In, Int, Out, span, steps

T, E, K = ow.Size(runtime=True, example=16), ow.Size(example=128), ow.Size(example=8)
V, F = ow.Size(example=128256), ow.DType()


@ow.op
def router(logits: In = F[T, E], k: Int = K) -> tuple[Out, Out]:
    """Each token's k best experts, with the softmax of their logits."""
    weights, experts = ow.empty(ow.f32[T, K]), ow.empty(ow.index(E)[T, K])
    for t in span(T):
        for j, e in ow.top_k(lambda e: logits[t, e], E, k):
            experts[t, j] = e
        for j, share in ow.softmax(lambda j: logits[t, experts[t, j]], k):
            weights[t, j] = share
    return weights, experts


@ow.op
def best_words(logits: In = F[T, V], k: Int = K) -> tuple[Out, Out]:
    values, words = ow.empty(F[T, K]), ow.empty(ow.i64[T, K])
    for t in span(T):
        for j, word in ow.top_k(lambda word: logits[t, word], V, k):
            values[t, j], words[t, j] = logits[t, word], word
    return values, words


@ow.op
def greedy(logits: In = F[T, V]) -> Out:
    words = ow.empty(ow.i64[T])
    for t in span(T):
        words[t] = ow.argmax(lambda word: logits[t, word], V)
    return words


@ow.op
def sample(logits: In = F[T, V], uniform: In = ow.f32[T], k: Int = K, p: Float = 0.9, temperature: Float = 1.0) -> Out:
    """Draws from the k best words, cut to the fewest whose share reaches p. `uniform` is random in [0, 1)."""
    ow.require(k > 0)
    words, below, chosen = ow.temp(ow.index(V)[T, K]), ow.temp(ow.f32[T, K + 1]), ow.empty(ow.i64[T])
    for t in span(T):
        for j, word in ow.top_k(lambda word: logits[t, word], V, k):
            words[t, j] = word
        below[t, 0] = 0
        for j in steps(k):
            below[t, j + 1] = below[t, j] + ow.exp((logits[t, words[t, j]] - logits[t, words[t, 0]]) / temperature)
        kept = ow.amax(ow.where((j == 0) | (below[t, j] < p * below[t, k]), below[t, j + 1], 0) for j in span(k))
        rank = ow.argmax(lambda j: below[t, j + 1] > uniform[t] * kept, k)
        chosen[t] = words[t, rank]
    return chosen
