"""LoRA with dropout on the adapters' input.

The mask is a hash of a seed and a position, so neither it nor the masked input is saved for the backward.
Slot l drops `drops[l]` of every `LEVELS` inputs on average, and scales the others up to match.
"""

from .. import (
    In,
    InOut,
    Out,
    Static,
    Value,
    extent,
    fill,
    grid,
    grouped,
    i64,
    index,
    op,
    optional,
    ragged,
    span,
    temp,
    when,
    where,
)
from .lora import COLUMN_SCALE, RANK, SCALE, SLICES, SLOT, F, K, L, N, R, S, T, expanded, shrunk, with_adapters
from .quant_weights import VIEWS, activation, reordered

LEVELS = 2**16
DROPS = extent(LEVELS - 1)


def draw(seed: In, t: Value, k: Value) -> Value:
    """In [0, LEVELS). One output of SplitMix64 serves four inputs, and a vector of eight needs just two."""
    z = seed[0] + (t * 2**32 + k % 8 // 4 * 2**31 + k // 8) * _signed(0x9E3779B97F4A7C15)
    z = _folded(z, 30) * _signed(0xBF58476D1CE4E5B9)
    z = _folded(z, 27) * _signed(0x94D049BB133111EB)
    return (_folded(z, 31) >> (k % 4 * 16)) & (LEVELS - 1)


def _signed(word: int) -> int:
    return word - 2**64


def _folded(z: Value, bits: int) -> Value:
    folded: Value = z ^ ((z >> bits) & (2 ** (64 - bits) - 1))
    return folded


def dropped(x: In, plan: In, seed: In, drops: In) -> In:
    """In rows that have an adapter. As a temp, it keeps the backward's products on tensor cores."""
    kept = temp(F[T, K])
    for t, k in grid(T, K):
        with when((l := plan[t]) >= 0):
            kept[t, k] = where(draw(seed, t, k) >= drops[l], x[t, k] * (LEVELS / (LEVELS - drops[l])), 0)
    return kept


@op
def add_lora_dropout(
    y: InOut = F[T, N],
    x: In = F[T, K],
    a: In = F[L, S * R, K],
    b: In = F[L, N, R],
    plan: In = grouped(SLOT[T]),
    slices: Static = SLICES,
    ranks: In = fill(RANK[L, S], R),
    scales: In = fill(SCALE[L, S], 1),
    seed: In = i64[1],
    drops: In = DROPS[L],
) -> None:
    """As add_lora, with dropout on x."""
    h = shrunk(dropped(x, plan, seed, drops), a, plan, ranks, scales)
    for t in span(T):
        for s, n in ragged(slices):
            with when((l := plan[t]) >= 0), when(ranks[l, s] > 0):
                y[t, n] += expanded(h, b, ranks, t, l, s, n)


@op
def lora_linear_dropout(
    x: In = F[T, K],
    weight: In = F[N, K],
    order: In = optional(index(K)[K]),
    a: In = F[L, S * R, K],
    b: In = F[L, N, R],
    plan: In = grouped(SLOT[T]),
    slices: Static = SLICES,
    bias: In = optional(F[N]),
    ranks: In = fill(RANK[L, S], R),
    scales: In = fill(SCALE[L, S], 1),
    column_scales: In = optional(COLUMN_SCALE[L, N]),
    lora_bias: In = optional(F[L, N]),
    seed: In = i64[1],
    drops: In = DROPS[L],
) -> Out:
    """As lora_linear, with dropout on the adapters' x. `order` is that of an act-order weight's depths."""
    kept, left = dropped(x, plan, seed, drops), activation(reordered(x, order), "none", None)
    return with_adapters(kept, left, weight, a, b, plan, slices, bias, ranks, scales, column_scales, lora_bias)


LORA_LINEAR = {
    name: lora_linear_dropout.with_views(f"lora_linear_dropout_{name}", weight=one) for name, one in VIEWS.items()
}
