"""Attention over a cache in pages, as servers keep it. A real value is the stored one times its scales."""

from collections.abc import Iterator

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
    bf16,
    broadcast,
    e4m3,
    empty,
    extent,
    f16,
    f32,
    fill,
    grid,
    index,
    minimum,
    offsets,
    op,
    optional,
    ragged,
    require,
    span,
    sum,
    when,
)  # fmt: skip
from .attention import SINK, B, D, F, G, Q
from .plain_attention import DV, Head, capped, within_reach

T = Size(runtime=True, example=2)  # the new tokens of all sequences
PAGES, TABLE = Size(runtime=True, example=256), Size(runtime=True, example=64)  # in the cache, and for one sequence
PAGE = Size(example=16)  # positions
HEADS, LATENT, VALUES = Size(example=16), Size(example=576), Size(example=512)
CACHE, SCALE = DType(bf16, f16, f32, e4m3), DType(f32, bf16, f16)
BY_HEAD = fill(broadcast(SCALE[G], axis=0), 1)


def new_tokens(seq_lens: In, cu_seqlens_q: In) -> Iterator[tuple[Value, Value, Value]]:
    """Each one's sequence, its row, and its position in that sequence."""
    if cu_seqlens_q is None:
        require(T == B)
        for b in span(B):
            yield b, b, seq_lens[b] - 1
    else:
        for b, t in ragged(cu_seqlens_q):
            yield b, t, seq_lens[b] - (cu_seqlens_q[b + 1] - t)


@op
def append_kv(
    key: In = F[T, G, D],
    value: In = optional(F[T, G, DV]),
    key_cache: InOut = CACHE[PAGES, PAGE, G, D],
    value_cache: InOut = optional(CACHE[PAGES, PAGE, G, DV]),
    slots: In = index(PAGES * PAGE, none=-1, unique=True)[T],
    value_size: Int = DV,
    k_scale: In = BY_HEAD,
    v_scale: In = BY_HEAD,
    k_factor: Float = 1.0,
    v_factor: Float = 1.0,
) -> None:
    """Each token goes to its slot, which counts positions across pages."""
    for new, cache, scale, factor in (key, key_cache, k_scale, k_factor), (value, value_cache, v_scale, v_factor):
        if new is not None and cache is not None:
            for t, g, d in grid(*new.shape):
                with when(slots[t] >= 0):
                    cache[slots[t] // PAGE, slots[t] % PAGE, g, d] = new[t, g, d] / (scale[g] * factor)


@op
def paged_attention(
    query: In = F[T, G * Q, D],
    key_cache: In = CACHE[PAGES, PAGE, G, D],
    value_cache: In = CACHE[PAGES, PAGE, G, DV],
    block_table: In = index(PAGES)[B, TABLE],
    seq_lens: In = extent(TABLE * PAGE)[B],
    cu_seqlens_q: In = optional(offsets(T)[B + 1]),
    sinks: In = optional(SINK[G * Q]),
    k_scale: In = BY_HEAD,
    v_scale: In = BY_HEAD,
    scale: Float = 0.125,
    v_factor: Float = 1.0,
    before: Int = -1,
    after: Int = 0,
    softcap: Static = 0.0,
    return_lse: Static = False,
) -> tuple[Out, Out]:
    """The new tokens are each sequence's last, and are in the cache already."""
    out, lse = empty(F[T, G * Q, DV]), empty(f32[T, G * Q * return_lse])
    for b, t, position in new_tokens(seq_lens, cu_seqlens_q):
        for h in span(G * Q):

            def cached(cache: In, j: Value, d: Value) -> Value:
                found: Value = cache[block_table[b, j // PAGE], j % PAGE, h // Q, d]
                return found

            def score(j: Value) -> Value:
                dot = sum(query[t, h, k] * cached(key_cache, j, k) for k in span(D))
                return capped(scale * k_scale[h // Q] * dot, softcap)

            head = Head(score, *within_reach(position, seq_lens[b], before, after), None if sinks is None else sinks[h])
            for d in span(DV):
                out[t, h, d] = v_factor * v_scale[h // Q] * head.weighted(lambda j: cached(value_cache, j, d))
            if return_lse:
                lse[t, h] = head.logsumexp()
    return out, lse


@op
def latent_attention(
    query: In = F[T, HEADS, LATENT],
    cache: In = CACHE[PAGES, PAGE, LATENT],
    block_table: In = index(PAGES)[B, TABLE],
    seq_lens: In = extent(TABLE * PAGE)[B],
    cu_seqlens_q: In = optional(offsets(T)[B + 1]),
    value_size: Int = VALUES,
    kv_scale: In = fill(SCALE[1], 1),
    scale: Float = 0.04,
    v_factor: Float = 1.0,
    return_lse: Static = False,
) -> tuple[Out, Out]:
    """All heads share one row for each position: it is the key, and its start is the value."""
    require(VALUES <= LATENT)
    out, lse = empty(F[T, HEADS, VALUES]), empty(f32[T, HEADS * return_lse])
    for b, t, position in new_tokens(seq_lens, cu_seqlens_q):

        def cached(j: Value, d: Value) -> Value:
            found: Value = cache[block_table[b, j // PAGE], j % PAGE, d]
            return found

        for h in span(HEADS):

            def score(j: Value) -> Value:
                found: Value = scale * kv_scale[0] * sum(query[t, h, k] * cached(j, k) for k in span(LATENT))
                return found

            head = Head(score, 0, minimum(position + 1, seq_lens[b]))
            for d in span(VALUES):
                out[t, h, d] = v_factor * kv_scale[0] * head.weighted(lambda j: cached(j, d))
            if return_lse:
                lse[t, h] = head.logsumexp()
    return out, lse
