"""The formats of `QuantWeight` as views, and the specs that take any of them. docs/quant.md gives the layouts."""

from collections.abc import Callable

from .. import (
    DType,
    In,
    Out,
    Size,
    Static,
    Value,
    View,
    cast,
    cdiv,
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    empty,
    f32,
    fill,
    frozen,
    grid,
    grouped,
    i8,
    i32,
    index,
    one_of,
    op,
    optional,
    packed,
    require,
    span,
    split,
    sum,
    temp,
    u2,
    u4,
    unit_axis,
    view,
)  # fmt: skip
from .lora import COLUMN_SCALE, RANK, SCALE, SLICES, SLOT, F, K, L, N, R, S, T, with_adapters
from .quantizers import MX_GROUP, quantized_groups, quantized_rows

G, B = Size(example=128), Size(example=1)  # the depths and the columns that share a scale
GROUPS = cdiv(K, G)
W_SCALE, W_OFFSET, BIAS, FP8 = DType(), DType(), DType(), DType(e4m3, e5m2)
ACTIVATION_GROUP, NV_GROUP = 128, 16
Element = Callable[[Value, Value], Value]
Decoded = Callable[..., Value]  # of a weight's column and depth, after its expert if it is one of a stack


def interleaved(bits: int) -> tuple[int, ...]:
    """Even elements in a word's low half and odd ones in its high half, so that one shift brings out a pair."""
    return tuple(i // 2 + i % 2 * 16 // bits for i in range(32 // bits))


def in_words(element: In, bits: int, *shape: Value) -> In:
    return frozen(packed(element[shape], axis=len(shape) - 1, word=i32, order=interleaved(bits)))


def of_integers(bits: int, codes: In, scales: In, zeros: In, offsets: In, group: int) -> Decoded:
    def element(*at: Value) -> Value:
        require(G > 0)
        *expert, n, k = at
        shared, middle = (*expert, k // group, n), 2 ** (bits - 1) if bits < 8 else 0
        centred = codes[at] - (zeros[shared] if zeros is not None else middle if offsets is None else offsets[shared])
        # With the scale in the operands' dtype, a GPU decodes two weights at once.
        value: Value = centred * (cast(F, scales[shared]) if bits < 8 else scales[shared])
        return value

    return element


def of_fp8(codes: In, scales: In, group: int, block: int) -> Decoded:
    require((G > 0) & (B > 0))
    return lambda *at: codes[at] * scales[(*at[:-2], at[-1] // group, at[-2] // block)]


def of_mxfp4(codes: In, scales: In) -> Decoded:
    return lambda *at: codes[at] * cast(F, scales[(*at[:-2], at[-1] // MX_GROUP, at[-2])])


def of_nvfp4(codes: In, scales: In, row_scales: In) -> Decoded:
    return lambda *at: codes[at] * scales[(*at[:-2], at[-1] // NV_GROUP, at[-2])] * row_scales[at[:-1]]


def of_nf4(codes: In, scales: In, levels: In, group: int) -> Decoded:
    require(G > 0)
    return lambda *at: cast(F, levels[(*at[:-2], codes[at])]) * cast(F, scales[(*at[:-2], at[-1] // group, at[-2])])


def small_integers(name: str, element: In, bits: int) -> View:
    def decode(
        codes: In = in_words(element, bits, N, K),
        weight_scales: In = frozen(W_SCALE[GROUPS, N]),
        zeros: In = optional(in_words(element, bits, GROUPS, N)),
        offsets: In = optional(frozen(W_OFFSET[GROUPS, N])),
        group: Static = G,
    ) -> Decoded:
        return of_integers(bits, codes, weight_scales, zeros, offsets, group)

    decode.__name__ = name
    return view(F[N, K])(decode)


int2, int4 = small_integers("int2", u2, 2), small_integers("int4", u4, 4)


@view(F[N, K])
def int8(
    codes: In = frozen(i8[N, K]),
    weight_scales: In = frozen(W_SCALE[GROUPS, N]),
    zeros: In = optional(frozen(i8[GROUPS, N])),
    offsets: In = optional(frozen(W_OFFSET[GROUPS, N])),
    group: Static = G,
) -> Decoded:
    return of_integers(8, codes, weight_scales, zeros, offsets, group)


@view(F[N, K])
def fp8(
    codes: In = frozen(FP8[N, K]),
    weight_scales: In = frozen(W_SCALE[GROUPS, cdiv(N, B)]),
    group: Static = G,
    block: Static = B,
) -> Decoded:
    return of_fp8(codes, weight_scales, group, block)


@view(F[N, K])
def mxfp4(codes: In = in_words(e2m1, 4, N, K), weight_scales: In = frozen(e8m0[cdiv(K, MX_GROUP), N])) -> Decoded:
    return of_mxfp4(codes, weight_scales)


@view(F[N, K])
def nvfp4(
    codes: In = in_words(e2m1, 4, N, K),
    weight_scales: In = frozen(e4m3[cdiv(K, NV_GROUP), N]),
    row_scales: In = frozen(f32[N]),
) -> Decoded:
    return of_nvfp4(codes, weight_scales, row_scales)


@view(F[N, K])
def nf4(
    codes: In = in_words(u4, 4, N, K),
    weight_scales: In = frozen(W_SCALE[GROUPS, N]),
    levels: In = frozen(f32[16]),
    group: Static = G,
) -> Decoded:
    return of_nf4(codes, weight_scales, levels, group)


def reordered(x: In, order: In) -> In:
    """An act-order weight is stored with each group's depths together, so x must follow."""
    if order is None:
        return x
    moved = temp(F[T, K])
    for t, k in grid(T, K):
        moved[t, k] = x[t, order[k]]
    return moved


def activation(x: In, kind: str, input_scale: In) -> Element:
    if kind == "none":
        return lambda t, k: x[t, k]
    if kind == "fp8_groups":
        codes, scales = quantized_groups(x, ACTIVATION_GROUP)
        return lambda t, k: cast(F, codes[t, k] * scales[t, k // ACTIVATION_GROUP])
    codes, scales = quantized_rows(x, kind == "int8", None if input_scale is None else lambda _: input_scale[0])
    return lambda t, k: codes[t, k] * scales[t, 0]


@op
def _linear(
    x: In = F[T, K],
    weight: In = F[N, K],
    order: In = optional(index(K)[K]),
    bias: In = optional(BIAS[N]),
    input_scale: In = optional(f32[1]),
    activations: Static = one_of("none", "int8", "fp8", "fp8_groups"),
) -> Out:
    """x W^T + bias, where x may be quantized first."""
    left, y = activation(reordered(x, order), activations, input_scale), empty(F[T, N])
    for t, n in grid(T, N):
        total = sum(left(t, k) * weight[n, k] for k in span(K))
        y[t, n] = total if bias is None else total + bias[n]
    return y


@op
def _lora_linear(
    x: In = F[T, K],
    weight: In = F[N, K],
    order: In = optional(index(K)[K]),
    a: In = unit_axis(split(F[L, S * R, K], axis=1, parts=S), axis=1),
    b: In = unit_axis(split(F[L, N, R], axis=1, parts=SLICES), axis=1),
    plan: In = grouped(SLOT[T]),
    slices: Static = SLICES,
    bias: In = optional(F[N]),
    ranks: In = fill(RANK[L, S], R),
    scales: In = fill(SCALE[L, S], 1),
    column_scales: In = optional(COLUMN_SCALE[L, N]),
    lora_bias: In = optional(F[L, N]),
) -> Out:
    """As lora_linear."""
    left = activation(reordered(x, order), "none", None)
    return with_adapters(x, left, weight, a, b, plan, slices, bias, ranks, scales, column_scales, lora_bias)


@op
def _quantizing_lora_linear(
    x: In = F[T, K],
    weight: In = F[N, K],
    a: In = unit_axis(split(F[L, S * R, K], axis=1, parts=S), axis=1),
    b: In = unit_axis(split(F[L, N, R], axis=1, parts=SLICES), axis=1),
    plan: In = grouped(SLOT[T]),
    slices: Static = SLICES,
    bias: In = optional(F[N]),
    ranks: In = fill(RANK[L, S], R),
    scales: In = fill(SCALE[L, S], 1),
    column_scales: In = optional(COLUMN_SCALE[L, N]),
    lora_bias: In = optional(F[L, N]),
    input_scale: In = optional(f32[1]),
    activations: Static = one_of("fp8_groups", "fp8"),
) -> Out:
    """As lora_linear, where the base product takes x in FP8. The adapters take it as it is."""
    left = activation(x, activations, input_scale)
    return with_adapters(x, left, weight, a, b, plan, slices, bias, ranks, scales, column_scales, lora_bias)


@op
def _dense(weight: In = F[N, K], depth: Static = K, dtype: Static = F) -> Out:
    """The weight's values."""
    values = empty(F[N, K])
    for n, k in grid(N, K):
        values[n, k] = weight[n, k]
    return values


VIEWS = {one.__name__: one for one in (int2, int4, int8, fp8, mxfp4, nvfp4, nf4)}
LINEAR = {name: _linear.with_views(f"linear_{name}", weight=one) for name, one in VIEWS.items()}
LORA_LINEAR = {name: _lora_linear.with_views(f"lora_linear_{name}", weight=one) for name, one in VIEWS.items()}
LORA_LINEAR_W8A8 = _quantizing_lora_linear.with_views("lora_linear_w8a8", weight=fp8)
DENSE = {name: _dense.with_views(f"dequantize_{name}", weight=one) for name, one in VIEWS.items()}
