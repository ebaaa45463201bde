"""YOSO's LSH attention: a hash of vectors, and sums over the keys that share a query's buckets."""

from collections.abc import Callable
from typing import Any

from .. import (
    DType,
    Float,
    In,
    Int,
    Out,
    Size,
    Static,
    Value,
    bucket_sort,
    cdiv,
    empty,
    f32,
    grid,
    i32,
    i64,
    index,
    minimum,
    op,
    require,
    span,
    sum,
    temp,
    when,
    where,
    zeros,
)  # fmt: skip

B, Q, K = (Size(runtime=True, example=size) for size in (2, 128, 128))  # sequences, their queries and their keys
H, L, C = Size(example=32), Size(example=9), Size(example=512)  # hashes, the bits of a code, and the buckets of a table
D, W, WIDTH = Size(example=64), Size(example=32), Size(example=64)  # of a vector, of a weight, and of the transform
F, WEIGHT, Q_MASK, K_MASK = DType(), DType(), DType(i32, i64), DType(i32, i64)
ROUNDS, PER_PART = 3, WIDTH // L
PARTS = cdiv(H, PER_PART)
MOST_BUCKETS = 8192  # a larger table folds onto these
CROWDS, FEWEST_CROWDED_KEYS = 8, 1024


@op
def hash_codes(
    mask: In = K_MASK[B, K],
    vector: In = F[B, K, D],
    signs: In = i32[B, ROUNDS, PARTS, WIDTH],
    hashes: Int = H,
    bits: Int = L,
    width: Static = WIDTH,
) -> Out:
    """The sign bits of three rounds of sign flips and Hadamard transforms. A flip is where `signs` is 0."""
    require((WIDTH > 0) & (WIDTH & (WIDTH - 1) == 0) & (D <= WIDTH) & (L > 0) & (minimum(WIDTH, 31) >= L))
    strides = [width >> step for step in range(1, width.bit_length())]
    steps = iter([temp(f32[B, K, PARTS, WIDTH]) for _ in range(1 + ROUNDS * (1 + len(strides)))])
    codes = empty(i32[B, K, H])
    for b, k, part in grid(B, K, PARTS):
        y = next(steps)
        for i in span(WIDTH):
            y[b, k, part, i] = where(i < D, vector[b, k, i], 0)
        for turn in range(ROUNDS):
            x, y = y, next(steps)
            for i in span(WIDTH):
                y[b, k, part, i] = where(signs[b, turn, part, i] != 0, x[b, k, part, i], -x[b, k, part, i])
            for stride in strides:
                x, y = y, next(steps)
                for pair, half, j in grid(width // stride // 2, 2, stride):
                    low, high = (x[b, k, part, (2 * pair + side) * stride + j] for side in (0, 1))
                    y[b, k, part, (2 * pair + half) * stride + j] = where(half == 0, low + high, low - high)
        for slot in span(PER_PART):
            with when((h := part * PER_PART + slot) < H):
                code = sum(where(y[b, k, part, slot * L + bit] > 0, 1 << bit, 0) for bit in span(L))
                codes[b, k, h] = where(mask[b, k] != 0, code, 0)
    return codes


def mean_over_hashes(query_mask: In, total: Callable[[Value, Value, Value], Value], scale: Any = 1) -> Out:
    require(H > 0)
    out = empty(F[B, Q, D])
    for b, q, d in grid(B, Q, D):
        out[b, q, d] = where(query_mask[b, q] != 0, total(b, q, d) * scale / H, 0)
    return out


def over_pairs(query_codes: In, key_mask: In, key_codes: In, b: Value, q: Value, term: Callable[..., Value]) -> Value:
    def counted(k: Value) -> Value:
        hits = sum(query_codes[b, q, h] == key_codes[b, k, h] for h in span(H))
        return where((key_mask[b, k] != 0) & (hits > 0), hits * term(k), 0)

    return sum(counted(k) for k in span(K))


class Buckets:
    """Each hash's keys, sorted by their code."""

    def __init__(self, key_mask: In, key_codes: In, capacity: int) -> None:
        self.codes, self.count, self.are_folded = key_codes, min(capacity, MOST_BUCKETS), capacity > MOST_BUCKETS
        self.order, self.starts = bucket_sort(
            lambda b, h, k: where(key_mask[b, k] != 0, self.of(key_codes[b, k, h]), -1), (B, H, K), self.count
        )

    def of(self, code: Value) -> Value:
        return code % MOST_BUCKETS if self.are_folded else code

    def ends(self, b: Value, h: Value, code: Value) -> tuple[Value, Value]:
        return self.starts[b, h, self.of(code)], self.starts[b, h, self.of(code) + 1]

    def total(self, b: Value, h: Value, code: Value, term: Callable[[Value], Value]) -> Value:
        """Over the keys with that code."""

        def own(k: Value) -> Value:
            return where(self.codes[b, k, h] == code, term(k), 0) if self.are_folded else term(k)

        return sum(own(self.order[b, h, place]) for place in span(*self.ends(b, h, code)))


@op
def bucket_sums(
    query_mask: In = Q_MASK[B, Q],
    query_codes: In = index(C)[B, Q, H],
    key_mask: In = K_MASK[B, K],
    key_codes: In = index(C)[B, K, H],
    value: In = F[B, K, D],
    capacity: Static = C,
) -> Out:
    """For each query, the mean over the hashes of the sum of the values in its bucket."""
    buckets = Buckets(key_mask, key_codes, capacity)
    return mean_over_hashes(
        query_mask,
        lambda b, q, d: sum(buckets.total(b, h, query_codes[b, q, h], lambda k: value[b, k, d]) for h in span(H)),
    )


@bucket_sums.body
def through_tables(query_mask: In, query_codes: In, key_mask: In, key_codes: In, value: In, capacity: Static) -> Out:
    """Its time does not grow with the keys in a bucket."""
    tables = zeros(f32[B, H, C, D])
    for b, h, k, d in grid(B, H, K, D):
        with when(key_mask[b, k] != 0):
            tables[b, h, key_codes[b, k, h], d] += value[b, k, d]
    return mean_over_hashes(query_mask, lambda b, q, d: sum(tables[b, h, query_codes[b, q, h], d] for h in span(H)))


@bucket_sums.body
def pair_by_pair(query_mask: In, query_codes: In, key_mask: In, key_codes: In, value: In, capacity: Static) -> Out:
    return mean_over_hashes(
        query_mask, lambda b, q, d: over_pairs(query_codes, key_mask, key_codes, b, q, lambda k: value[b, k, d])
    )


def weighed(query_weight: In, key_weight: In, value: In, b: Value, q: Value, d: Value) -> Callable[[Value], Value]:
    return lambda k: sum(query_weight[b, q, w] * key_weight[b, k, w] for w in span(W)) * value[b, k, d]


@op
def weighted_bucket_sums(
    query_mask: In = Q_MASK[B, Q],
    query_codes: In = index(C)[B, Q, H],
    query_weight: In = WEIGHT[B, Q, W],
    key_mask: In = K_MASK[B, K],
    key_codes: In = index(C)[B, K, H],
    key_weight: In = WEIGHT[B, K, W],
    value: In = F[B, K, D],
    capacity: Static = C,
    scale: Float = 1.0,
) -> Out:
    """As bucket_sums, with each value times the dot product of the query's and the key's weights."""
    buckets = Buckets(key_mask, key_codes, capacity)
    # A crowded bucket would take quadratic time, so its keys' outer products are summed once for all its queries.
    # It has `crowd` keys or more, so it is the only such bucket to start within its stretch of that many places.
    has_crowds = (K > FEWEST_CROWDED_KEYS) & (not buckets.are_folded)
    slots, crowd = where(has_crowds, CROWDS, 0), where(has_crowds, cdiv(K, CROWDS), K + 1)
    products = temp(f32[B, H, slots, W, D])
    for b, h, slot in grid(B, H, slots):
        place = (slot + 1) * crowd - 1
        with when((place >= 0) & (place < buckets.starts[b, h, buckets.count])):
            first, last = buckets.ends(b, h, code := key_codes[b, buckets.order[b, h, place], h])
            with when((last - first >= crowd) & (first >= slot * crowd)):
                for w, d in grid(W, D):
                    products[b, h, slot, w, d] = buckets.total(
                        b, h, code, lambda k: key_weight[b, k, w] * value[b, k, d]
                    )

    def by_members(b: Value, q: Value, d: Value, h: Value) -> Value:
        first, last = buckets.ends(b, h, code := query_codes[b, q, h])
        return where(
            last - first < crowd, buckets.total(b, h, code, weighed(query_weight, key_weight, value, b, q, d)), 0
        )

    def by_products(b: Value, q: Value, d: Value, h: Value) -> Value:
        first, last = buckets.ends(b, h, query_codes[b, q, h])
        total = sum(query_weight[b, q, w] * products[b, h, first // crowd, w, d] for w in span(W))
        return where((last - first >= crowd) & (first // crowd >= 0) & (first // crowd < slots), total, 0)

    out = mean_over_hashes(query_mask, lambda b, q, d: sum(by_members(b, q, d, h) for h in span(H)), scale)
    for b, q, d in grid(B, where(has_crowds, Q, 0), D):
        with when(query_mask[b, q] != 0):
            out[b, q, d] += sum(by_products(b, q, d, h) for h in span(H)) * scale / H
    return out


@weighted_bucket_sums.body
def weighted_pair_by_pair(
    query_mask: In, query_codes: In, query_weight: In, key_mask: In, key_codes: In, key_weight: In, value: In,
    capacity: Static, scale: Float,
) -> Out:  # fmt: skip
    def total(b: Value, q: Value, d: Value) -> Value:
        return over_pairs(query_codes, key_mask, key_codes, b, q, weighed(query_weight, key_weight, value, b, q, d))

    return mean_over_hashes(query_mask, total, scale)
