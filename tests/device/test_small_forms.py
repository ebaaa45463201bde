"""Sentinels, booleans, steps in spans, powers, computed indices, ops inside ops, and one view for several tensors."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, indices, integers
from opweave import In, InOut, Static, f32, grid, span
from opweave.testing import Case, check, fuzz

T, N, K, E, G = ow.Size(runtime=True), ow.Size(), ow.Size(), ow.Size(), ow.Size()
F = ow.DType()


@ow.op
def labelled(x: In = f32[T, N], label: In = ow.index(N, none=-100)[T]):
    picked, seen = ow.zeros(f32[T]), ow.empty(ow.i64[T, 3])
    for t in span(T):
        with ow.when(label[t] != -100):
            picked[t] = x[t, label[t]]
        seen[t, 0], seen[t, 1], seen[t, 2] = label[t], label[t] == -1, label[t] < -50
    return picked, seen


def test_any_negative_sentinel(any_form):
    x = torch.arange(6.0, device=any_form).view(2, 3)
    picked, seen = labelled(x, indices([-100, 2], any_form))
    assert picked.tolist() == [0, 5] and seen.tolist() == [[-100, 0, 1], [2, 0, 0]]
    check(labelled, *Case(labelled, T=40, N=5).arguments(any_form))


def test_minus_one_is_then_a_bad_value(cpu):
    with pytest.raises(ow.BadValueError, match=r"label\[0\] is -1, expected a value from 0 to 2, or -100"):
        labelled(torch.zeros(1, 3), indices([-1]))


@ow.op
def masked(x: In = F[T, N], mask: In = ow.bool[T, N]):
    kept, positive, count = ow.empty(F[T, N]), ow.empty(ow.boolean[T, N]), ow.empty(ow.i32[T])
    for t, n in grid(T, N):
        kept[t, n], positive[t, n] = ow.where(mask[t, n], x[t, n], 0), ~mask[t, n] & (x[t, n] > 0)
    for t in span(T):
        count[t] = ow.sum(positive[t, n] for n in span(N))
    return kept, positive, count


def test_booleans_are_conditions(any_form):
    x, mask = Case(masked, T=5, N=48, mask="padded").arguments(any_form)
    kept, positive, count = masked(x, mask)
    assert_exact(kept, x * mask)
    assert torch.equal(positive, ~mask & (x > 0)) and torch.equal(count, positive.sum(1).int())
    check(masked, x, mask)


@pytest.mark.parametrize("bounds", [(0, 10, 3), (9, -1, -2), (2, 2, 1), (7, 3, 2), (3, 7, -1), (1, 10, 20)], ids=str)
def test_a_span_takes_the_values_of_a_range(device, bounds):
    @ow.op
    def visits(y: InOut = ow.i32[2, N], start: ow.Int = 0, stop: ow.Int = 0, step: ow.Int = 1):
        for n in span(*bounds):
            y[0, n] += 1
        y[1, 0] = ow.sum(1 << n for n in span(start, stop, step))

    visits(y := torch.zeros(2, 10, dtype=torch.int32, device=device), *bounds)
    assert y[0].tolist() == [int(n in range(*bounds)) for n in range(10)]
    assert y[1, 0] == sum(1 << n for n in range(*bounds))


def test_powers_and_logarithms(device):
    powers = [0, -2, 0.5, -0.5, 1.7, 3.0]

    @ow.op
    def functions(x: In = f32[T]):
        y, whole = ow.empty(f32[T, 13]), ow.empty(ow.i64[T])
        for t in span(T):
            values = [x[t] ** power for power in powers] + [10000 ** x[t], x[t] ** x[t], 2**-t]
            for at, value in enumerate([*values, *(one(x[t]) for one in (ow.exp2, ow.expm1, ow.log2, ow.log1p))]):
                y[t, at] = value
            whole[t] = 3**t
        return y, whole

    x = torch.tensor([1e-9, 0.3, 1, 2.5], device=device)
    wide, counts = x.double(), torch.arange(4, device=device)
    wanted = [wide**power for power in powers] + [10000**wide, wide**wide, 0.5**counts]
    y, whole = functions(x)
    wanted = torch.stack([*wanted, wide.exp2(), wide.expm1(), wide.log2(), wide.log1p()], 1)
    torch.testing.assert_close(y.double(), wanted, rtol=1e-5, atol=0)
    assert whole.tolist() == [1, 3, 9, 27]
    check(functions, x)


@ow.op
def routed(x: In = F[T, K], gate: In = f32[T, E], w: In = F[E, N, K], shift: ow.Int = 0):
    expert, y = ow.temp(ow.index(E)[T]), ow.empty(F[T, N])
    for t in span(T):
        expert[t] = ow.argmax(lambda e: gate[t, e], E) + shift
    for t, n in grid(T, N):
        y[t, n] = ow.sum(x[t, k] * w[expert[t], n, k] for k in span(K))
    return y


def test_a_computed_index_is_a_key(any_form):
    x, gate, w = (
        integers(40, 64, device=any_form),
        torch.randn(40, 4, device=any_form),
        integers(4, 32, 64, device=any_form),
    )
    assert_exact(routed(x, gate, w), (w[gate.argmax(1)].float() @ x.float()[..., None]).squeeze(2))


def test_a_computed_index_out_of_its_range_is_a_bad_value(cpu):
    with pytest.raises(ow.BadValueError, match="expert is given 4, and its type takes values from 0 to 3"):
        routed(integers(1, 64), torch.eye(4)[3:], integers(4, 32, 64), 1)


def test_computed_offsets_give_segments(any_form):
    @ow.op
    def numbered(counts: In = ow.i32[E], y: InOut = ow.i32[T]):
        starts = ow.zeros(ow.offsets(T)[E + 1])
        for e in ow.steps(E):
            starts[e + 1] = starts[e] + counts[e]
        for e, t in ow.ragged(starts):
            y[t] = e

    numbered(indices([2, 0, 3], any_form), y := indices([9] * 6, any_form))
    assert y.tolist() == [0, 0, 2, 2, 2, 9]


@ow.op
def linear(x: In = F[T, K], w: In = F[N, K], bias: In = ow.optional(F[N]), scale: ow.Float = 1.0):
    y = ow.empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = scale * ow.sum(x[t, k] * w[n, k] for k in span(K)) + (0 if bias is None else bias[n])
    return y


@ow.op
def clipped(y: InOut = F[T, N], low: Static = 0):
    for t, n in grid(T, N):
        y[t, n] = ow.maximum(y[t, n], low)


@ow.op
def two_layers(x: In = F[T, K], up: In = F[N, K], down: In = F[K, N], bias: In = F[K], gain: ow.Float = 2.0):
    hidden = linear(x, up)
    clipped(hidden, low=-1)
    return linear(hidden, down, bias, scale=gain)


@ow.view(F[N, K])
def scaled(codes: In = ow.i8[N, K], scale: In = F[N, ow.cdiv(K, G)], group: Static = G):
    return lambda n, k: codes[n, k] * scale[n, k // group]


def two_layers_in_torch(x, up, down, bias):
    return 2 * (x @ up.T).clamp(min=-1) @ down.T + bias


def test_an_op_inside_another(any_form):
    given = [integers(*shape, device=any_form, dtype=torch.float32) for shape in [(5, 24), (40, 24), (24, 40), (24,)]]
    assert_exact(two_layers(*given), two_layers_in_torch(*given))


def test_one_view_for_two_tensors(device):
    quantized = two_layers.with_views("two_scaled_layers", up=scaled, down=scaled)
    x, up, down, bias = (integers(*shape, dtype=torch.float32) for shape in [(5, 24), (40, 24), (24, 40), (24,)])
    scales = [torch.randint(1, 3, shape).float() for shape in [(40, 3), (24, 2)]]
    got = quantized(
        x.to(device), up_codes=up.to(device, torch.int8), up_scale=scales[0].to(device), up_group=8,
        down_codes=down.to(device, torch.int8), down_scale=scales[1].to(device), down_group=20, bias=bias.to(device),
    )  # fmt: skip
    up, down = up * scales[0].repeat_interleave(8, 1), down * scales[1].repeat_interleave(20, 1)
    assert_exact(got, two_layers_in_torch(x, up, down, bias))


def test_sizes_that_the_inner_op_needs_equal_are_checked_at_the_call(cpu):
    @ow.op
    def outer(x: In = F[T, K], w: In = F[N, E]):
        return linear(x, w)

    assert outer(torch.ones(1, 3), torch.ones(2, 3)).tolist() == [[3, 3]]
    with pytest.raises(ow.ArgumentError, match="linear takes w with E for its K, which must be K, and here"):
        outer(torch.ones(1, 3), torch.ones(2, 4))


@pytest.mark.parametrize("op", [labelled, masked, two_layers], ids=lambda op: op.__name__)
def test_the_fuzzer_draws_them(device, op):
    fuzz(op, device=device, variants=2)
