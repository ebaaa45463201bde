"""Grouped-query attention over a cache, as onnxruntime's GroupQueryAttention defines it."""

from collections.abc import Callable
from functools import partial

from .. import (
    DType,
    Float,
    In,
    InOut,
    Int,
    Out,
    Size,
    Static,
    Value,
    broadcast,
    cast,
    empty,
    grid,
    index,
    maximum,
    minimum,
    op,
    optional,
    require,
    softmax,
    span,
    sum,
    tanh,
    temp,
    unit_axis,
    when,
    where,
)  # fmt: skip

# New tokens, sequences, the cache's capacity, and the positions that the rotary tables have.
S, B = Size(runtime=True, example=1), Size(runtime=True, example=2)
C, POSITIONS = Size(runtime=True, example=1024), Size(runtime=True, example=1024)
PAST = Size(runtime=True, example=512)
G, Q, D = Size(example=8), Size(example=4), Size(example=128)  # KV heads, query heads for each, and their size
PAIRS = Size(example=64)  # that rotate
F, TABLE, BIAS, SINK = DType(), DType(), DType(), DType()


def rotated(cos: In, sin: In, position: Value, interleaved: bool, x: Callable[[Value], Value], d: Value) -> Value:
    if cos is None:
        return x(d)

    def turned(pair: Value, other: Value) -> Value:
        return x(d) * cos[position, pair] + other * sin[position, pair]  # type: ignore[no-any-return]

    if interleaved:
        other = where(d % 2 == 0, -x(minimum(d + 1, D - 1)), x(maximum(d - 1, 0)))
        return where(d // 2 < PAIRS, turned(d // 2, other), x(d))
    inside = where(d < PAIRS, turned(d, -x(d + PAIRS)), turned(d - PAIRS, x(d - PAIRS)))
    return where(d < 2 * PAIRS, inside, x(d))


@op
def cached_attention(
    query: In = F[B, S, G * Q, D],
    key: In = optional(F[B, S, G, D]),
    value: In = optional(F[B, S, G, D]),
    key_cache: InOut = F[B, G, C, D],
    value_cache: InOut = F[B, G, C, D],
    seqlens_k: In = unit_axis(index(C)[B], axis=1),
    cos_cache: In = optional(TABLE[POSITIONS, PAIRS]),
    sin_cache: In = optional(TABLE[POSITIONS, PAIRS]),
    position_ids: In = optional(index(POSITIONS)[B, S]),
    attention_bias: In = optional(broadcast(broadcast(BIAS[B, G * Q, S, C], axis=0), axis=1)),
    head_sink: In = optional(SINK[G * Q]),
    positions: Int = POSITIONS,
    pairs: Int = PAIRS,
    scale: Float = 0.125,
    window: Int = -1,
    softcap: Static = 0.0,
    causal: Static = True,
    interleaved: Static = False,
    smooth_softmax: Static = False,
) -> Out:
    """Rotates the queries and the new keys, appends keys and values to the caches, and attends to those."""
    require(S <= C)
    cos_cache = None if sin_cache is None else cos_cache
    if cos_cache is not None:
        require(2 * PAIRS <= D)
        require(position_ids is not None or C <= POSITIONS)
        queries = temp(F[B, G, S, Q, D])
    out = empty(F[B, S, G * Q, D])
    for b, g in grid(B, G):
        total = seqlens_k[b] + 1
        past = maximum(total - S, 0)  # a first prompt may be padded

        for s in span(S):
            position = past + s if position_ids is None else position_ids[b, s]
            # The types say as much. Said here, it is one check for a whole head and not one for each element.
            with when(cos_cache is None or position < POSITIONS):
                turned = partial(rotated, cos_cache, sin_cache, position, interleaved)
                if cos_cache is not None:
                    for q, d in grid(Q, D):
                        queries[b, g, s, q, d] = turned(lambda i: query[b, s, g * Q + q, i], d)
                if key is not None:
                    for d in span(D):
                        key_cache[b, g, past + s, d] = turned(lambda i: key[b, s, g, i], d)
            if value is not None:
                for d in span(D):
                    value_cache[b, g, past + s, d] = value[b, s, g, d]

        for s, q, d in grid(S, Q, D):
            head = g * Q + q

            def score(j: Value) -> Value:
                z = scale * sum(
                    (query[b, s, head, k] if cos_cache is None else queries[b, g, s, q, k]) * key_cache[b, g, j, k]
                    for k in span(D)
                )
                z = softcap * tanh(z / softcap) if softcap > 0 else z
                return z if attention_bias is None else z + attention_bias[b, head, s, j]  # type: ignore[no-any-return]

            last = minimum(past + s + 1, total) if causal else total
            first = where(window < 0, 0, maximum(last - window, 0))
            sink = (0.0 if smooth_softmax else None) if head_sink is None else head_sink[head]
            weights = softmax(score, first, last, sink)
            out[b, s, head, d] = sum(cast(F, p) * value_cache[b, g, j, d] for j, p in weights)
    return out


@op
def grown_cache(
    past: In = F[B, G, PAST, D],
    seqlens_k: In = unit_axis(index(minimum(C, PAST + S))[B], axis=1),
    tokens: Int = S,
    capacity: Int = C,
) -> Out:
    """A cache of that capacity: the rows before the new tokens, then zeros."""
    present = empty(F[B, G, C, D])
    for b, g, j, d in grid(B, G, C, D):
        present[b, g, j, d] = where((j < PAST) & (j <= seqlens_k[b] - S), past[b, g, j, d], 0)
    return present
