"""Each feature of the language, as a kernel, against torch and against the evaluator."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, indices, integers
from opweave.testing import check

T, B, G = (ow.Size(runtime=True) for _ in range(3))
K, N, R = ow.Size(), ow.Size(), ow.Size()
F = ow.DType()


def run(op, *arguments):
    """Checks against the evaluator too, which a wrong spec would satisfy."""
    check(op, *(value.clone() if isinstance(value, torch.Tensor) else value for value in arguments))
    return op(*arguments)


@ow.op
def softmax(x: ow.In = F[T, N]) -> ow.Out:
    out, lowest = ow.empty(F[T, N]), ow.empty(ow.f32[T])
    for t in ow.span(T):
        top = ow.amax(x[t, k] for k in ow.span(N))
        total = ow.sum(ow.exp(x[t, k] - top) for k in ow.span(N))
        lowest[t] = ow.amin(x[t, k] for k in ow.span(N))
        for n in ow.span(N):
            out[t, n] = ow.exp(x[t, n] - top) / total
    return lowest, out


@pytest.mark.parametrize("width", [5, 1001])
def test_nested_reductions_and_two_outputs(any_form, width):
    x = torch.randn(3, width, device=any_form).half()
    lowest, out = run(softmax, x)
    assert_exact(lowest, x.amin(1))
    torch.testing.assert_close(out, x.softmax(1))


@ow.op
def maths(x: ow.In = ow.f32[N]) -> ow.Out:
    out = ow.empty(ow.f32[14, N])
    for n in ow.span(N):
        v = x[n]
        plain = ow.exp, ow.tanh, ow.erf, ow.sin, ow.cos, ow.floor, ow.rint, ow.sigmoid
        values = [*(f(v) for f in plain), *(f(abs(v)) for f in (ow.log, ow.sqrt, ow.rsqrt))]
        for row, value in enumerate([*values, ow.maximum(v, 0), ow.minimum(-v, 1) ** 3, ow.cast(ow.bf16, v)]):
            out[row, n] = value
    return out


def test_maths(device):
    x = torch.cat([torch.randn(40) * 3, torch.tensor([0.5, 2.5, -1.5, torch.nan])]).to(device)
    expected = [x.exp(), x.tanh(), x.erf(), x.sin(), x.cos(), x.floor(), x.round(), x.sigmoid(), x.abs().log()]
    expected += [x.abs().sqrt(), x.abs().rsqrt(), x.relu(), (-x).clamp(max=1) ** 3, x.bfloat16().float()]
    torch.testing.assert_close(run(maths, x), torch.stack(expected), equal_nan=True)


@ow.op
def integer_ops(a: ow.In = ow.i64[N], b: ow.In = ow.i32[N], x: ow.In = ow.f32[N], shift: ow.Int = 1) -> ow.Out:
    out = ow.empty(ow.i64[N, 8])
    for n in ow.span(N):
        p, q = a[n], b[n]
        values = (
            p // q,
            p % q,
            (p ^ q) | (~p & 12),
            p << shift,
            p >> 2,
            q * q,
            (p > q) + ~(q == 3),
            ow.cast(ow.i32, x[n]),
        )
        for column, value in enumerate(values):
            out[n, column] = value
    return out


def test_integers_follow_python(device):
    a, b = [7, -7, 7, -7, 2**40, 5], [2, 2, -2, -2, 2**31 - 1, 3]
    x, casts = [1.9, -1.9, 1e20, -1e20, torch.nan, 0], [1, -1, 2**31 - 1, -(2**31), 0, 0]
    expected = [
        [p // q, p % q, (p ^ q) | (~p & 12), p << 3, p >> 2, q * q, (p > q) + (q != 3), c]
        for p, q, c in zip(a, b, casts)
    ]
    assert (
        run(
            integer_ops, indices(a, device, torch.int64), indices(b, device), torch.tensor(x, device=device), 3
        ).tolist()
        == expected
    )


@ow.op
def embedding_gradient(grad: ow.In = F[T, N], ids: ow.In = ow.index(R, none=-1)[T], rows: ow.Int = R) -> ow.Out:
    table = ow.zeros(ow.f32[rows, N])
    for t, n in ow.grid(T, N):
        with ow.when(ids[t] != -1):
            table[ids[t], n] += grad[t, n]
    return table


def test_colliding_additions_accumulate(any_form):
    grad, ids = integers(50, 20, device=any_form), torch.randint(-1, 4, (50,), device=any_form)
    assert_exact(
        run(embedding_gradient, grad, ids, 4), torch.zeros(5, 20).index_add(0, ids.cpu() + 1, grad.cpu().float())[1:]
    )


@ow.op
def masked_product(y: ow.InOut = F[T, N], x: ow.In = F[T, K], w: ow.In = F[K, N], used: ow.In = ow.extent(K)[1]):
    for k, n, t in ow.grid(K, N, T):
        with ow.when(k < used[0]):
            y[t, n] -= 2 * w[k, n] * x[t, k]


def test_a_product_written_as_colliding_additions(scheduled):
    y, x, w = (integers(*shape, device=scheduled) for shape in ((20, 24), (20, 40), (40, 24)))
    x[:, 29:], w[29:] = torch.nan, torch.nan
    expected = y - 2 * x[:, :29].float() @ w[:29].float()
    run(masked_product, y, x, w, indices([29], scheduled))
    assert_exact(y, expected)


@ow.op
def segment_sums(x: ow.In = F[T, N], lengths: ow.In = ow.lengths(T)[G]) -> ow.Out:
    by_store, by_sum = ow.zeros(F[G, N]), ow.empty(F[N])
    for g, t in ow.ragged(lengths):
        for n in ow.span(N):
            by_store[g, n] += x[t, n]
    for n in ow.span(N):
        by_sum[n] = ow.sum(x[t, n] * g for g, t in ow.ragged(lengths))
    return by_store, by_sum


def test_ragged_loops_in_stores_and_sums(device):
    x = integers(12, 8, device=device)
    expected = torch.stack([part.sum(0) for part in x[:10].split([4, 0, 6])])
    by_store, by_sum = run(segment_sums, x, indices([4, 0, 6], device))
    assert_exact(by_store, expected)
    assert_exact(by_sum, 2 * expected[2])


@ow.op
def cumulative(x: ow.In = F[N], mode: ow.Static = ow.one_of("sum", "shift"), bias: ow.In = ow.optional(F[N])) -> ow.Out:
    out = ow.empty(F[N])
    for n in ow.span(N):
        value = ow.sum(x[k] for k in ow.span(n + 1)) if mode == "sum" else ow.where(n > 0, x[n - 1], 0)
        out[n] = value if bias is None else value + bias[n]
    return out


def test_static_and_optional_arguments(device):
    x = integers(37, device=device)
    assert_exact(run(cumulative, x), x.cumsum(0))
    assert_exact(cumulative(x, bias=x, mode="shift"), x + torch.cat([x[:1] * 0, x[:-1]]))
    with pytest.raises(ow.ArgumentError, match="mode is 'max', expected one of 'sum', 'shift'"):
        cumulative(x, "max")


@ow.op
def batched(
    x: ow.In = F[B, T, K], gain: ow.In = F[K], w: ow.In = F[B, K, N], bias: ow.In = F[N], keep: ow.In = ow.i32[B, T]
) -> ow.Out:
    out = ow.zeros(F[B, T, N])
    for b, t, n in ow.grid(B, T, N):
        with ow.when((keep[b, t] != 0) & (n <= t)):
            out[b, t, n] = bias[n] + ow.sum(ow.cast(F, x[b, t, k] * gain[k] + 1) * w[b, k, n] for k in ow.span(K))
    return out


def test_a_batched_product_with_a_decoded_operand_and_masks(scheduled):
    x, gain, w, bias = (integers(*shape, device=scheduled) for shape in ((2, 70, 43), (43,), (2, 43, 24), (24,)))
    keep = torch.randint(0, 2, (2, 70), device=scheduled, dtype=torch.int32)
    assert_exact(
        run(batched, x, gain, w, bias, keep), ((x * gain + 1).float() @ w.float() + bias).tril() * keep[..., None]
    )


@ow.op
def experts_in_segments(
    x: ow.In = F[T, K], w: ow.In = F[G, N, K], rows: ow.In = ow.index(T)[T], edges: ow.In = ow.offsets(T)[G + 1]
) -> ow.Out:
    out = ow.zeros(F[T, N])
    for g, t in ow.ragged(edges):
        for n in ow.span(N):
            out[t, n] = ow.sum(x[rows[t], k] * w[g, n, k] for k in ow.span(K))
    return out


def test_gathered_rows_in_segments(scheduled):
    x, w, rows = (
        integers(80, 64, device=scheduled),
        integers(3, 40, 64, device=scheduled),
        torch.randperm(80, device=scheduled),
    )
    expected = torch.zeros(80, 40)
    expected[2:70], expected[70:77] = x[rows[2:70]].float() @ w[0].float().T, x[rows[70:77]].float() @ w[2].float().T
    assert_exact(run(experts_in_segments, x, w, rows, indices([2, 70, 70, 77], scheduled)), expected)


def test_names_that_mean_something_to_a_compiler(device):
    @ow.op
    def größe(
        default: ow.In = F[N], half: ow.In = F[N], threadIdx: ow.In = F[N], größe: ow.Float = 2.0, args: ow.Int = 1
    ) -> ow.Out:
        """*/ {{ 1 / 0 }} {% raw %} \\"""
        int = ow.empty(F[N])
        for NULL in ow.span(N):
            int[NULL] = default[NULL] + half[NULL] * größe + threadIdx[NULL] * args  # */ {{ größe \
        return int

    x = integers(9, device=device)
    assert_exact(größe(x, x, x), 4 * x)
    assert_exact(torch.ops.opweave.__getattr__(größe.torch_op._schema.name.split("::")[1])(x, x, x, 3.0, 2), 6 * x)
