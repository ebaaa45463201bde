"""Integers have 64 bits and wrap, and positions may be anywhere in them."""

import itertools

import pytest
import torch

import opweave as ow
from opweave.testing import check

T, K, N = ow.Size(runtime=True), ow.Size(), ow.Size()
f32, i64 = ow.f32, ow.i64
ENDS = [0, 1, -1, 5, -24, 24, -4, 2**31, 2**63 - 1, -(2**63)]


def wrapped(value):
    return (value + 2**63) % 2**64 - 2**63


@pytest.mark.parametrize("factor", [0x5851F42D4C957F2D, -0x61C8864680B583EB, 2**62])
def test_a_hash_that_wraps_stays_in_its_table(any_form, factor):
    @ow.op
    def hashed(table: ow.In = f32[N], count: ow.Int = T) -> ow.Out:
        out = ow.empty(f32[T])
        for t in ow.span(T):
            out[t] = table[t * factor % N]
        return out

    table = torch.arange(-1000.0, 2000, device=any_form)[1000:2000]
    assert hashed(table, 100).tolist() == [wrapped(t * factor) % 1000 for t in range(100)]


def test_a_position_divided_by_more_than_32_bits(any_form):
    @ow.op
    def high_word(y: ow.InOut = i64[T]):
        for t in ow.span(T):
            y[t] = t // 2**32 + T // 2**33

    high_word(y := torch.ones(9, dtype=torch.int64, device=any_form))
    assert not y.any()


def test_arithmetic_at_the_ends(any_form):
    @ow.op
    def several(a: ow.In = i64[T], b: ow.In = i64[T]) -> ow.Out:
        out = ow.empty(i64[T, 6])
        for t in ow.span(T):
            results = ow.cdiv(a[t], b[t]), a[t] // b[t], a[t] % b[t], abs(a[t]) % 7, a[t] + 1 > a[t], ow.cdiv(a[t], 4)
            for at, result in enumerate(results):
                out[t, at] = result
        return out

    def in_python(a, b):
        quotients = [-(-a // b), a // b, a % b] if b else [0, 0, 0]
        return [*map(wrapped, quotients), wrapped(abs(a)) % 7, wrapped(a + 1) > a, -(-a // 4)]

    pairs = list(itertools.product(ENDS, ENDS))
    arguments = torch.tensor(pairs, device=any_form).unbind(1)
    assert several(*arguments).tolist() == [in_python(*pair) for pair in pairs]
    check(several, *arguments)


@ow.op
def ring(q: ow.In = f32[T, K], kv: ow.In = f32[N, K], now: ow.In = i64[T], shift: ow.Int = 0) -> ow.Out:
    out = ow.empty(f32[T, K])
    for t, d in ow.grid(T, K):
        last = now[t] + shift
        weights = ow.softmax(lambda j: ow.sum(q[t, k] * kv[j % N, k] for k in ow.span(K)), last - 4, last)
        out[t, d] = ow.sum(p * kv[j % N, d] for j, p in weights)
    return out


@pytest.mark.parametrize("shift", [0, 2**30 + 16, 2**31 + 1, -(2**45)])
def test_keys_far_from_zero(any_form, shift):
    now, kv = [9, 2**33 + 2], torch.arange(7.0, device=any_form)[:, None].repeat(1, 8)
    out = ring(torch.zeros(2, 8, device=any_form), kv, torch.tensor(now, device=any_form), shift)
    assert out[:, 0].tolist() == [sum((last + shift - back) % 7 for back in range(1, 5)) / 4 for last in now]


def test_a_depth_far_below_zero_is_empty(any_form):
    @ow.op
    def product(x: ow.In = f32[T, K], w: ow.In = f32[N, K], depth: ow.Int = 0) -> ow.Out:
        out = ow.empty(f32[T, N])
        for t, n in ow.grid(T, N):
            out[t, n] = ow.sum(x[t, k] * w[n, k] for k in ow.span(depth))
        return out

    x = torch.ones(2, 8, device=any_form)
    assert [product(x, x, depth)[0, 0].item() for depth in (5, 5 - 2**32)] == [5, 0]


def test_sizes_whose_product_would_wrap_are_refused(device):
    A, B = ow.Size(runtime=True), ow.Size(runtime=True)

    @ow.op
    def counter(y: ow.InOut = i64[T], a: ow.Int = A, b: ow.Int = B):
        for t in ow.span(T):
            y[t] = t * A * B % 7

    counter(y := torch.zeros(4, dtype=torch.int64, device=device), 2**30, 2**30)
    assert y.tolist() == [t * 2**60 % 7 for t in range(4)]
    with pytest.raises(ow.ArgumentError, match=r"t \* A \* B may overflow"):
        counter(y.repeat(4), 2**30, 2**30)


def test_a_loop_longer_than_32_bits(cuda):
    @ow.op
    def number(y: ow.InOut = ow.i8[T, N]):
        for at in ow.span(T * N):
            y[at // N, at % N] = at >> 26

    number(y := torch.full((33, 2**26), -1, dtype=torch.int8, device=cuda))
    assert y.amin(1).tolist() == y.amax(1).tolist() == list(range(33))


@pytest.mark.parametrize("decode", [lambda code: code >> 4, lambda code: code % 5 - 2, lambda code: code ^ 3])
def test_codes_that_arithmetic_decodes(any_form, decode):
    @ow.op
    def linear(x: ow.In = f32[T, K], codes: ow.In = ow.i8[N, K], scales: ow.In = f32[N, K // 8]) -> ow.Out:
        out = ow.empty(f32[T, N])
        for t, n in ow.grid(T, N):
            out[t, n] = ow.sum(x[t, k] * (decode(codes[n, k]) * scales[n, k // 8]) for k in ow.span(K))
        return out

    codes = torch.randint(-128, 128, (8, 32), dtype=torch.int8, device=any_form)
    out = linear(torch.ones(2, 32, device=any_form), codes, torch.full((8, 4), 2.0, device=any_form))
    assert out[1].tolist() == (2 * decode(codes.long())).sum(1).tolist()
