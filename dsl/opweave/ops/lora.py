"""Multi-LoRA as specs. `opweave.lora` adapts the callers' signatures to these."""

from collections.abc import Callable

from .. import (
    DType,
    Float,
    In,
    InOut,
    Out,
    Size,
    Static,
    Value,
    bf16,
    broadcast,
    cast,
    empty,
    extent,
    f16,
    f32,
    fill,
    grid,
    grouped,
    index,
    lengths,
    library,
    minimum,
    offsets,
    op,
    optional,
    ragged,
    require,
    span,
    split,
    sum,
    temp,
    unit_axis,
    when,
    where,
    widths,
    zeros,
)

T = Size(runtime=True, example=32)  # tokens
L = Size(runtime=True, example=8)  # slots
G = Size(runtime=True, example=8)  # segments
K, N = Size(example=4096), Size(example=6144)  # input and output widths
R, S = Size(example=16), Size(example=3)  # the pool's rank, and slices
RANK = extent(R, usual=16)  # an adapter's own
C, M = Size(example=48), Size(example=6144)  # the widths of the caller's buffers, which may differ from the weights'
V, OFFSET = Size(example=32000), Size(example=0)  # the vocabulary, and a slice's first column
F, X, W, Y = DType(), DType(), DType(), DType()
SCALE, COLUMN_SCALE = DType(f32, bf16, f16), DType(f32, bf16, f16)
SLICES = widths(N)[S]
SLOT = index(L, none=-1)


def shrunk(x: In, a: In, plan: In, ranks: In, scales: In) -> In:
    """scale * x A^T, for each slice of each row that has an adapter."""
    h = temp(F[T, S, R])
    for t, s in grid(T, S):
        with when((l := plan[t]) >= 0):
            for r in span(ranks[l, s]):
                h[t, s, r] = scales[l, s] * sum(x[t, k] * a[l, s * R + r, k] for k in span(K))
    return h


def expanded(h: In, b: In, ranks: In, t: Value, l: Value, s: Value, n: Value) -> Value:
    return sum(h[t, s, r] * b[l, n, r] for r in span(ranks[l, s]))


def is_adapted(ranks: In, l: Value, s: Value) -> Value:
    """A slice of rank 0 is one that the adapter leaves alone."""
    rank: Value = ranks[l, s]
    return (l >= 0) & (rank > 0)


def with_adapters(
    x: In, base_x: Callable[[Value, Value], Value], weight: In, a: In, b: In, plan: In, slices: Static,
    bias: In, ranks: In, scales: In, column_scales: In, lora_bias: In,
) -> Out:  # fmt: skip
    """The base product of `base_x`, with the expand added before the only store."""
    h, y = shrunk(x, a, plan, ranks, scales), empty(F[T, N])
    for t in span(T):
        for s, n in ragged(slices):
            base = sum(base_x(t, k) * weight[n, k] for k in span(K))
            adapted = base + cast(F, expanded(h, b, ranks, t, l := plan[t], s, n))
            adapted = adapted if lora_bias is None else adapted + scales[l, s] * lora_bias[l, n]
            adapted = adapted if column_scales is None else adapted * column_scales[l, n]
            total = where(is_adapted(ranks, l, s), adapted, base)
            y[t, n] = total if bias is None else total + bias[n]
    return y


@op
def add_lora(
    y: InOut = F[T, N],
    x: In = F[T, K],
    a: In = unit_axis(split(F[L, S * R, K], axis=1, parts=S), axis=1),
    b: In = unit_axis(split(F[L, N, R], axis=1, parts=SLICES), axis=1),
    plan: In = grouped(SLOT[T]),
    slices: Static = SLICES,
    ranks: In = fill(RANK[L, S], R),
    scales: In = fill(SCALE[L, S], 1),
) -> None:
    """y += scale * (x A^T) B^T, with each row's own adapter."""
    h = shrunk(x, a, plan, ranks, scales)
    for t in span(T):
        with when((l := plan[t]) >= 0):
            for s, n in ragged(slices):
                with when(ranks[l, s] > 0):
                    y[t, n] += expanded(h, b, ranks, t, l, s, n)


@op
def lora_linear(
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
) -> Out:
    """column_scale * (x W^T + scale * ((x A^T) B^T + lora_bias)) + bias, with each row's own adapter."""
    return with_adapters(
        x, lambda t, k: x[t, k], weight, a, b, plan, slices, bias, ranks, scales, column_scales, lora_bias
    )


@lora_linear.body
def delta_first(
    x: In, weight: In, a: In, b: In, plan: In, slices: Static,
    bias: In, ranks: In, scales: In, column_scales: In, lora_bias: In,
) -> Out:  # fmt: skip
    """The library adds its product to the delta, so y needs no other pass unless its columns are scaled."""
    h, y = shrunk(x, a, plan, ranks, scales), empty(F[T, N])
    for t in span(T):
        for s, n in ragged(slices):
            delta = expanded(h, b, ranks, t, l := plan[t], s, n)
            delta = where(
                is_adapted(ranks, l, s), delta if lora_bias is None else delta + scales[l, s] * lora_bias[l, n], 0
            )
            y[t, n] = delta if bias is None or column_scales is not None else delta + bias[n]
    for t, n in grid(T, N):
        y[t, n] += library(sum(x[t, k] * weight[n, k] for k in span(K)))
    if column_scales is not None:
        for t in span(T):
            for s, n in ragged(slices):
                total = where(is_adapted(ranks, l := plan[t], s), y[t, n] * column_scales[l, n], y[t, n])
                y[t, n] = total if bias is None else total + bias[n]
    return y


@lora_linear.body
def base_first(
    x: In, weight: In, a: In, b: In, plan: In, slices: Static,
    bias: In, ranks: In, scales: In, column_scales: In, lora_bias: In,
) -> Out:  # fmt: skip
    """The library's product and then `add_lora`, which leaves rows without an adapter alone."""
    y = empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = library(sum(x[t, k] * weight[n, k] for k in span(K)))
    h = shrunk(x, a, plan, ranks, scales)
    for t in span(T):
        for s, n in ragged(slices):
            total = y[t, n] + expanded(h, b, ranks, t, l := plan[t], s, n)
            total = total if lora_bias is None else total + scales[l, s] * lora_bias[l, n]
            total = total if column_scales is None else total * column_scales[l, n]
            if bias is None:
                with when(l >= 0), when(ranks[l, s] > 0):
                    y[t, n] = total
            else:
                y[t, n] = where(is_adapted(ranks, l, s), total, y[t, n]) + bias[n]
    return y


@op
def add_lora_embedding(
    y: InOut = F[T, N],
    tokens: In = index(V)[T],
    a: In = F[L, R, V],
    b: In = F[L, N, R],
    plan: In = grouped(SLOT[T]),
    ranks: In = fill(RANK[L], R),
    scales: In = fill(SCALE[L], 1),
    column_scales: In = optional(COLUMN_SCALE[L, N]),
) -> None:
    """y = column_scale * (y + scale * A[:, token] B^T), with each row's own adapter."""
    h = temp(F[T, R])
    for t, r in grid(T, R):
        with when(((l := plan[t]) >= 0) & (r < ranks[l])):
            h[t, r] = scales[l] * a[l, r, tokens[t]]
    for t, n in grid(T, N):
        with when(((l := plan[t]) >= 0) & (ranks[l] > 0)):
            total = y[t, n] + sum(h[t, r] * b[l, n, r] for r in span(ranks[l]))
            y[t, n] = total if column_scales is None else total * column_scales[l, n]


def shrink_row(x: In, a: In, out: InOut, t: Value, l: Value, scaling: Value) -> None:
    require(R <= C)
    for r in span(R):
        out[t, r] = where(l >= 0, scaling * sum(x[t, k] * a[l, r, k] for k in span(K)), 0)


def expand_row(h: In, b: In, out: InOut, t: Value, l: Value, start: int, width: Value, add_inputs: bool) -> None:
    with when(l >= 0):
        for n in span(width):
            delta = sum(cast(Y, h[t, r]) * b[l, n, r] for r in span(R))
            out[t, start + n] = out[t, start + n] + delta if add_inputs else delta


@op
def bgmv_shrink(
    inputs: In = X[T, K],
    lora_a_weights: In = unit_axis(W[L, R, K], axis=1),
    output_tensor: InOut = Y[T, C],
    lora_indices_tensor: In = grouped(SLOT[T]),
    scaling: Float = 1.0,
) -> None:
    """output = scaling * inputs A^T, with an adapter per row."""
    for t in span(T):
        shrink_row(inputs, lora_a_weights, output_tensor, t, lora_indices_tensor[t], scaling)


@op
def bgmv_expand(
    inputs: In = broadcast(X[T, R], axis=0),
    lora_b_weights: In = unit_axis(W[L, N, R], axis=1),
    output_tensor: InOut = Y[T, M],
    lora_indices_tensor: In = grouped(broadcast(SLOT[T], axis=0)),
    add_inputs: Static = True,
) -> None:
    """output += inputs B^T, with an adapter per row."""
    for t in span(T):
        expand_row(inputs, lora_b_weights, output_tensor, t, lora_indices_tensor[t], 0, minimum(N, M), add_inputs)


@op
def bgmv_expand_slice(
    inputs: In = broadcast(X[T, R], axis=0),
    lora_b_weights: In = unit_axis(W[L, N, R], axis=1),
    output_tensor: InOut = Y[T, M],
    lora_indices_tensor: In = grouped(broadcast(SLOT[T], axis=0)),
    slice_offset: Static = OFFSET,
    slice_size: Static = N,
    add_inputs: Static = True,
) -> None:
    """output[:, slice] += inputs B^T, with an adapter per row."""
    require(OFFSET + N <= M)
    for t in span(T):
        expand_row(inputs, lora_b_weights, output_tensor, t, lora_indices_tensor[t], slice_offset, N, add_inputs)


@op
def sgmv_shrink(
    inputs: In = X[T, K],
    lora_a_weights: In = unit_axis(W[L, R, K], axis=1),
    output_tensor: InOut = Y[T, C],
    seq_len_tensor: In = lengths(T)[G],
    lora_indices_tensor: In = SLOT[G],
    scaling: Float = f32,
) -> None:
    """output = scaling * inputs A^T, with an adapter per sequence."""
    for g, t in ragged(seq_len_tensor):
        shrink_row(inputs, lora_a_weights, output_tensor, t, lora_indices_tensor[g], scaling)


@op
def sgmv_expand(
    inputs: In = X[T, R],
    lora_b_weights: In = unit_axis(W[L, N, R], axis=1),
    output_tensor: InOut = Y[T, M],
    seq_len_tensor: In = lengths(T)[G],
    lora_indices_tensor: In = SLOT[G],
    add_inputs: Static = False,
) -> None:
    """output = inputs B^T, with an adapter per sequence."""
    for g, t in ragged(seq_len_tensor):
        expand_row(inputs, lora_b_weights, output_tensor, t, lora_indices_tensor[g], 0, minimum(N, M), add_inputs)


@op
def sgmv_expand_slice(
    inputs: In = X[T, R],
    lora_b_weights: In = unit_axis(W[L, N, R], axis=1),
    output_tensor: InOut = Y[T, M],
    seq_len_tensor: In = lengths(T)[G],
    lora_indices_tensor: In = SLOT[G],
    slice_offset: Static = OFFSET,
    slice_size: Static = N,
    add_inputs: Static = False,
) -> None:
    """output[:, slice] = inputs B^T, with an adapter per sequence."""
    require(OFFSET + N <= M)
    for g, t in ragged(seq_len_tensor):
        expand_row(inputs, lora_b_weights, output_tensor, t, lora_indices_tensor[g], slice_offset, N, add_inputs)


@op
def sgemm_lora_a_fwd(
    inputs: In = X[T, K],
    weights: In = unit_axis(W[L, S * R, K], axis=1),
    weight_indices: In = SLOT[G],
    seg_len_tensor: In = lengths(T)[G],
    lora_ranks: In = RANK[L],
    scaling_tensor: In = SCALE[L],
    num_slices: Static = S,
) -> Out:
    """scaling * inputs A^T, with an adapter per segment and its slices packed by its own rank."""
    output = zeros(X[T, S * R])
    for g, t in ragged(seg_len_tensor):
        with when((l := weight_indices[g]) >= 0):
            for j in span(S * lora_ranks[l]):
                output[t, j] = scaling_tensor[l] * sum(inputs[t, k] * weights[l, j, k] for k in span(K))
    return output


@op
def sgemm_lora_b_fwd(
    inputs: In = X[T, C],
    weights: In = unit_axis(W[L, N, R], axis=1),
    weight_indices: In = SLOT[G],
    seg_len_tensor: In = lengths(T)[G],
    lora_ranks: In = RANK[L],
    slice_offsets: In = offsets(minimum(N, M))[S + 1],
    base_output: InOut = Y[T, M],
) -> None:
    """base_output += inputs B^T, slice by slice, with an adapter per segment."""
    for g, t in ragged(seg_len_tensor):
        l = weight_indices[g]
        with when(l >= 0), when((rank := lora_ranks[l]) > 0):
            for s, n in ragged(slice_offsets):
                base_output[t, n] += sum(inputs[t, s * rank + r] * weights[l, n, r] for r in span(rank))
