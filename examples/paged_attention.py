"""Causal attention over a paged KV cache, with ALiBi."""

from typing import Any

import opweave as ow

B, S, PAGES, SLOTS = (ow.Size(runtime=True, example=size) for size in (2, 1, 64, 32))  # SLOTS pages a sequence
G, Q, D, PAGE = (ow.Size(example=size) for size in (8, 4, 128, 16))  # Q query heads for each of G KV heads
F = ow.DType()


@ow.op
def paged_attention(
    query: ow.In = F[B, S, G * Q, D],
    keys: ow.In = F[PAGES, PAGE, G, D],
    values: ow.In = F[PAGES, PAGE, G, D],
    pages: ow.In = ow.index(PAGES)[B, SLOTS],
    lengths: ow.In = ow.extent(SLOTS * PAGE)[B],
    slopes: ow.In = ow.f32[G * Q],
    scale: ow.Float = 0.125,
) -> ow.Out:
    """The queries are each sequence's last S tokens, which `lengths` counts and the cache already holds."""
    ow.require(PAGE > 0)
    out = ow.empty(F[B, S, G * Q, D])
    for b, s, h, d in ow.grid(B, S, G * Q, D):
        position = lengths[b] - S + s

        def at(cache: ow.In, j: ow.Value, i: ow.Value) -> Any:
            return cache[pages[b, j // PAGE], j % PAGE, h // Q, i]

        def score(j: ow.Value) -> Any:
            return scale * ow.sum(query[b, s, h, k] * at(keys, j, k) for k in ow.span(D)) + slopes[h] * (j - position)

        out[b, s, h, d] = ow.sum(ow.cast(F, p) * at(values, j, d) for j, p in ow.softmax(score, position + 1))
    return out
