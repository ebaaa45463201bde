"""Activation quantizers as specs, with a scale for each row or for each group of a row."""

from collections.abc import Sequence

from .. import (
    DType,
    In,
    Out,
    Static,
    Value,
    amax,
    bits,
    broadcast,
    cast,
    cdiv,
    e2m1,
    e4m3,
    e8m0,
    empty,
    f32,
    grid,
    i8,
    i32,
    i64,
    maximum,
    one_of,
    op,
    optional,
    rint,
    span,
    u8,
    unit_axis,
    where,
)  # fmt: skip
from .lora import SCALE, F, K, T

MX_GROUP, ACTIVATION_GROUP = 32, 128
OFFSET = DType(i32, i64, i8, f32)
_LEAST_RANGE, _LEAST_GROUP_RANGE = 1e-30, 1e-4  # the second is DeepSeek's


def largest(x: In, row: Sequence[Value], g: Value, group: int) -> Value:
    return amax(where((k := g * group + j) < x.shape[-1], abs(x[(*row, k)]), 0) for j in span(group))


def int8_code(value: Value, offset: Value | None = None) -> Value:
    """A cast to an integer saturates."""
    return cast(i8, rint(value) if offset is None else rint(rint(value) + offset))


def quantized_rows(x: In, is_int: bool, given: In, offset: In = None) -> tuple[In, In]:
    """Codes [T, K] and scales [T, 1]. Without `given` scales, a row's largest value takes the largest code."""
    codes, scales = empty((i8 if is_int else e4m3)[T, K]), empty(f32[T, 1])
    for t in span(T):
        if given is None:
            scales[t, 0] = maximum(amax(abs(x[t, k]) for k in span(K)), _LEAST_RANGE) / (127 if is_int else 448)
        else:
            scales[t, 0] = given(t)
        for k in span(K):
            value = x[t, k] / scales[t, 0]
            codes[t, k] = int8_code(value, None if offset is None else offset[t]) if is_int else value
    return codes, scales


def quantized_groups(x: In, group: int) -> tuple[In, In]:
    """Along the last axis."""
    *rows, depth = x.shape
    codes, scales = empty(e4m3[x.shape]), empty(f32[(*rows, cdiv(depth, group))])
    for *at, g in grid(*scales.shape):
        scales[(*at, g)] = maximum(largest(x, at, g, group), _LEAST_GROUP_RANGE) / 448
    for *at, k in grid(*x.shape):
        codes[(*at, k)] = x[(*at, k)] / scales[(*at, k // group)]
    return codes, scales


def by_row(element: In) -> In:
    """Absent, [1], [T] or [T, 1]."""
    return optional(unit_axis(broadcast(element[T], axis=0), axis=1))


@op
def quantize_int8(x: In = F[T, K], scale: In = by_row(SCALE), offset: In = by_row(OFFSET)) -> Out:
    """clamp(round(x / scale) + offset) and the scales. By default a row's scale is its largest magnitude / 127."""
    return quantized_rows(x, True, None if scale is None else scale.__getitem__, offset)


@op
def quantize_fp8(x: In = F[T, K], scale: In = by_row(SCALE)) -> Out:
    """x / scale in E4M3, and the scales. By default a row's scale is its largest magnitude / 448."""
    return quantized_rows(x, False, None if scale is None else scale.__getitem__)


@op
def quantize_fp8_groups(x: In = F[T, K], group: Static = one_of(128, 32, 64, 256)) -> Out:
    """The same with a scale for each group of a row."""
    return quantized_groups(x, group)


@op
def quantize_mxfp4(x: In = F[T, K]) -> Out:
    """Pairs of E2M1 codes, even k in the low half, and an E8M0 scale for each 32 by the OCP rule."""
    pairs, scales = empty(u8[T, cdiv(K, 2)]), empty(e8m0[T, cdiv(K, MX_GROUP)])
    for t, g in grid(T, cdiv(K, MX_GROUP)):
        scales[t, g] = largest(x, [t], g, MX_GROUP) * 0.25  # the largest code is 1.5 * 4
    for t, j in grid(T, cdiv(K, 2)):
        low, high = (where(k < K, x[t, k] / scales[t, j // (MX_GROUP // 2)], 0) for k in (2 * j, 2 * j + 1))
        pairs[t, j] = bits(e2m1, low) | bits(e2m1, high) << 4
    return pairs, scales
