"""Quantized products on weights [K, N] as they come. `opweave.quant` adapts the callers' signatures to these."""

from collections.abc import Callable

from .. import (
    DType,
    In,
    Out,
    Size,
    Static,
    Value,
    bf16,
    broadcast,
    cast,
    cdiv,
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    empty,
    f16,
    f32,
    grid,
    i8,
    i32,
    i64,
    op,
    optional,
    packed,
    span,
    sum,
    temp,
    u4,
    u8,
    unit_axis,
    where,
)  # fmt: skip
from .lora import F, K, N, T
from .quantizers import MX_GROUP, by_row

H = Size(example=2048)  # K / 2
X, W = DType(i8, u8, bf16, f16, f32), DType(i8, u8)
X8, W8 = DType(e4m3, e5m2, bf16, f16, f32), DType(e4m3, e5m2)
X_SCALE, W_SCALE, BIAS = DType(f32, bf16, f16), DType(f32, bf16, f16), DType()
X_OFFSET, W_OFFSET = DType(i32, i64, i8, u8, f32, bf16, f16), DType(f32, bf16, f16, i32, i64, i8, u8)
Y = DType(bf16, f16, f32, i32, i8)


def by_column(element: In) -> In:
    """[1], [N] or [1, N]."""
    return unit_axis(broadcast(element[N], axis=0), axis=0)


def product(element: Callable[[Value, Value], Value], x_scale: In, w_scale: In, bias: In) -> Out:
    y = empty(Y[T, N])
    for t, n in grid(T, N):
        total = element(t, n)
        total = total if w_scale is None else total * w_scale[n]
        total = total if x_scale is None else total * x_scale[t]
        y[t, n] = cast(Y, total if bias is None else total + bias[n])
    return y


def integer_dot(x: In, w: Callable[[Value, Value], Value], x_offset: In, w_offset: In, t: Value, n: Value) -> Value:
    def term(k: Value) -> Value:
        left = x[t, k] if x_offset is None else x[t, k] - x_offset[t]
        right = w(k, n) if w_offset is None else w(k, n) - w_offset[n]
        return left * (cast(X, right) if x.is_float else right)  # type: ignore[no-any-return]

    return sum(term(k) for k in span(K))


@op
def static_quant_linear(
    x: In = X[T, K],
    w: In = W[K, N],
    w_scale: In = by_column(W_SCALE),
    w_offset: In = optional(by_column(W_OFFSET)),
    x_scale: In = by_row(X_SCALE),
    x_offset: In = by_row(X_OFFSET),
    bias: In = optional(BIAS[N]),
    out_dtype: Static = Y,
) -> Out:
    """((x - x_offset) x_scale) ((w - w_offset) w_scale) + bias, with 8-bit w."""
    return product(lambda t, n: integer_dot(x, lambda k, n: w[k, n], x_offset, w_offset, t, n), x_scale, w_scale, bias)


@static_quant_linear.body
def row_of_ones(x: In, w: In, w_scale: In, w_offset: In, x_scale: In, x_offset: In, bias: In, out_dtype: Static) -> Out:
    """x's offset needs the sums of w's columns. For few rows, one more row finds them without a second pass over w."""
    if x_offset is None or x.is_float:
        return product(
            lambda t, n: integer_dot(x, lambda k, n: w[k, n], x_offset, w_offset, t, n), x_scale, w_scale, bias
        )
    rows, sums = temp(X[T + 1, K]), temp((f32 if w_offset is not None and w_offset.is_float else i64)[T + 1, N])
    for t, k in grid(T + 1, K):
        rows[t, k] = where(t < T, x[t, k], 1)
    for t, n in grid(T + 1, N):
        sums[t, n] = integer_dot(rows, lambda k, n: w[k, n], None, w_offset, t, n)
    return product(lambda t, n: sums[t, n] - x_offset[t] * sums[T, n], x_scale, w_scale, bias)


@op
def static_quant_linear_int4(
    x: In = X[T, K],
    w: In = packed(u4[K, N], axis=0, order=(1, 0)),
    w_scale: In = by_column(W_SCALE),
    w_offset: In = optional(by_column(W_OFFSET)),
    x_scale: In = by_row(X_SCALE),
    x_offset: In = by_row(X_OFFSET),
    bias: In = optional(BIAS[N]),
    out_dtype: Static = Y,
) -> Out:
    """The same with 4-bit w, stored plus 8, even k in the high half of a byte."""
    return product(
        lambda t, n: integer_dot(x, lambda k, n: w[k, n] - 8, x_offset, w_offset, t, n), x_scale, w_scale, bias
    )


@op
def fp8_linear(
    x: In = X8[T, K],
    w: In = W8[K, N],
    x_scale: In = by_row(X_SCALE),
    w_scale: In = by_column(W_SCALE),
    bias: In = optional(BIAS[N]),
    out_dtype: Static = Y,
) -> Out:
    """(x x_scale) (w w_scale) + bias, with FP8 w."""
    return product(lambda t, n: sum(x[t, k] * w[k, n] for k in span(K)), x_scale, w_scale, bias)


def mx_scales(rows: Value, depth: Value) -> In:
    return broadcast(e8m0[rows, cdiv(depth, MX_GROUP)], axis=0)


@op
def mxfp4_linear(
    x: In = packed(e2m1[T, 2 * H], axis=1),
    w: In = packed(e2m1[2 * H, N], axis=0),
    x_scale: In = mx_scales(T, 2 * H),
    w_scale: In = mx_scales(N, 2 * H),
    bias: In = optional(BIAS[N]),
    out_dtype: Static = Y,
) -> Out:
    """x w + bias, with both in MXFP4."""

    def term(t: Value, n: Value, k: Value) -> Value:
        return cast(bf16, x[t, k] * x_scale[t, k // MX_GROUP]) * cast(bf16, w[k, n] * w_scale[n, k // MX_GROUP])

    return product(lambda t, n: sum(term(t, n, k) for k in span(2 * H)), None, None, bias)


@op
def mxfp4_weight_linear(
    x: In = F[T, K],
    w: In = packed(e2m1[K, N], axis=0),
    w_scale: In = mx_scales(N, K),
    bias: In = optional(BIAS[N]),
    out_dtype: Static = Y,
) -> Out:
    """x w + bias, with w in MXFP4."""
    return product(
        lambda t, n: sum(x[t, k] * cast(F, w[k, n] * cast(F, w_scale[n, k // MX_GROUP])) for k in span(K)),
        None,
        None,
        bias,
    )
