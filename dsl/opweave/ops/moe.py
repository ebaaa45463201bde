"""A mixture of experts as specs. `opweave.moe` adapts the callers' signatures to these."""

from collections.abc import Callable
from functools import partial
from math import pi

from .. import (
    DType,
    Float,
    In,
    Int,
    Out,
    Size,
    Static,
    Value,
    amax,
    bf16,
    broadcast,
    cast,
    empty,
    erf,
    exp,
    extent,
    f16,
    f32,
    fill,
    grid,
    grouped,
    index,
    logsumexp,
    maximum,
    minimum,
    one_of,
    op,
    optional,
    require,
    sigmoid,
    softmax,
    span,
    split,
    sum,
    tanh,
    temp,
    top_k,
    when,
    where,
)  # fmt: skip
from .quantizers import ACTIVATION_GROUP, quantized_groups

T, L = Size(runtime=True, example=32), Size(runtime=True, example=8)  # tokens, and slots of adapters
E, ALL, TOP = Size(example=128), Size(example=128), Size(example=8)  # experts: here, on all shards, and of a token
H, INNER, UP = Size(example=2048), Size(example=768), Size(example=1536)  # widths; UP is gate and up together
R, S = Size(example=16), Size(example=2)  # the pool's rank, and the As of gate and up
GROUPS, TOP_GROUPS = Size(example=1), Size(example=1)
F, SHARE, BIAS, SCALE = DType(), DType(f32, bf16, f16), DType(f32, bf16, f16), DType(f32, bf16, f16)
ACTIVATION = one_of("silu", "gelu", "gelu_tanh", "relu2", "swigluoai")
QUANTIZED = one_of("none", "fp8_groups")

# Of a token and one of its choices: at a depth; and for an expert, at a part of the columns and a column.
Row = Callable[[Value, Value, Value], Value]
Projection = Callable[[Value, Value, Value, Value | int, Value], Value]


@op
def choose_experts(
    logits: In = F[T, ALL],
    k: Int = TOP,
    scoring: Static = one_of("softmax", "sigmoid"),
    renormalize: Static = True,
    bias: In = optional(BIAS[ALL]),
    groups: Static = GROUPS,
    top_groups: Static = TOP_GROUPS,
) -> tuple[Out, Out]:
    """Each token's k best experts, from its best groups, and their weights."""
    require((GROUPS > 0) & (ALL % GROUPS == 0) & (TOP_GROUPS <= GROUPS) & (TOP * GROUPS <= TOP_GROUPS * ALL))
    weights, ids = empty(f32[T, TOP]), empty(index(ALL)[T, TOP])
    members, is_limited = ALL // max(groups, 1), top_groups < groups

    def score(t: Value, e: Value) -> Value:
        if scoring == "sigmoid":
            return sigmoid(logits[t, e])
        return exp(logits[t, e] - logsumexp(logits[t, other] for other in span(ALL)))

    def merit(t: Value, e: Value) -> Value:
        """Logits rank as their scores do, and do not tie where those saturate."""
        own: Value = logits[t, e] if bias is None else score(t, e) + bias[e]
        return own

    def candidate(t: Value, at: Value) -> Value:
        return kept[t, at // members] * members + at % members if is_limited else at

    if is_limited:
        merits, kept = temp(f32[T, GROUPS]), temp(index(GROUPS)[T, TOP_GROUPS])
        for t, g in grid(T, GROUPS):
            merits[t, g] = _of_group(lambda e: merit(t, g * members + e), members, has_bias=bias is not None)
        for t in span(T):
            for j, g in top_k(lambda g: merits[t, g], GROUPS, TOP_GROUPS):
                kept[t, j] = g
    for t in span(T):
        for j, at in top_k(lambda at: merit(t, candidate(t, at)), top_groups * members, k):
            ids[t, j] = candidate(t, at)
        if renormalize and scoring == "softmax":
            for j, share in softmax(lambda j: logits[t, ids[t, j]], k):
                weights[t, j] = share
        else:
            whole = sum(score(t, ids[t, j]) for j in span(k)) + 1e-20 if renormalize else 1
            for j in span(k):
                weights[t, j] = score(t, ids[t, j]) / whole
    return weights, ids


def _of_group(merit: Callable[[Value], Value], members: Value, *, has_bias: bool) -> Value:
    """DeepSeek-V3 adds a group's two best, and V2 takes its best."""
    if has_bias:
        return sum(merit(e) for _, e in top_k(merit, members, minimum(members, 2)))
    return amax(merit(e) for e in span(members))


def activated(column: Callable[[Value], Value], i: Value, activation: str, alpha: Value, limit: Value) -> Value:
    if activation == "relu2":
        return maximum(column(i), 0) ** 2
    if activation == "swigluoai":
        gate, up = minimum(column(2 * i), limit), maximum(minimum(column(2 * i + 1), limit), -limit)
        return gate * sigmoid(alpha * gate) * (up + 1)
    gate, up = column(i), column(INNER + i)
    if activation == "silu":
        return gate * sigmoid(gate) * up
    if activation == "gelu":
        return 0.5 * gate * (1 + erf(gate * 0.5**0.5)) * up
    return 0.5 * gate * (1 + tanh((2 / pi) ** 0.5 * (gate + 0.044715 * gate**3))) * up


def local(ids: In, expert_map: In, t: Value, j: Value) -> Value:
    expert: Value = ids[t, j] if expert_map is None else where(ids[t, j] >= 0, expert_map[ids[t, j]], -1)
    return expert


def rows_of(x: In, quantized: str = "none") -> Row:
    """Of [T, H], which a token's choices share, or of [T, TOP, I]."""
    axes = len(x.shape) - 1
    if quantized == "none":
        return lambda t, j, k: x[(*(t, j)[:axes], k)]
    codes, scales = quantized_groups(x, ACTIVATION_GROUP)
    code, scale = rows_of(codes), rows_of(scales)
    return lambda t, j, k: cast(F, code(t, j, k) * scale(t, j, k // ACTIVATION_GROUP))


def projected(x: In, weight: In, bias: In, quantized: str) -> Projection:
    row = rows_of(x, quantized)

    def column(t: Value, j: Value, e: Value, _: Value | int, n: Value) -> Value:
        total = sum(row(t, j, k) * weight[e, n, k] for k in span(x.shape[-1]))
        return total if bias is None else total + bias[e, n]

    return column


def hidden(
    up: Projection, parts: Value | int, ids: In, expert_map: In, activation: str, alpha: Value, limit: Value
) -> In:
    """With two `parts`, gate and up each have columns of their own."""
    require((INNER if activation == "relu2" else 2 * INNER) == UP)
    if expert_map is None:
        require(ALL == E)
    width, is_interleaved = UP // parts, activation == "swigluoai"
    both, h = temp(F[T, TOP, parts, width]), temp(F[T, TOP, INNER])
    for t, j, s, i in grid(T, TOP, parts, width):
        with when((e := local(ids, expert_map, t, j)) >= 0):
            both[t, j, s, i] = up(t, j, e, s, i * parts + s if is_interleaved else s * width + i)

    def column(n: Value) -> Value:
        found: Value = both[t, j, n % parts, n // parts] if is_interleaved else both[t, j, n // width, n % width]
        return found

    for t, j, i in grid(T, TOP, INNER):
        with when(local(ids, expert_map, t, j) >= 0):
            h[t, j, i] = activated(column, i, activation, alpha, limit)
    return h


def combined(down: Projection, ids: In, expert_map: In, weights: In) -> Out:
    each, y = temp(F[T, TOP, H]), empty(F[T, H])
    for t, j, n in grid(T, TOP, H):
        with when((e := local(ids, expert_map, t, j)) >= 0):
            each[t, j, n] = down(t, j, e, 0, n)
    for t, n in grid(T, H):
        y[t, n] = sum(where(local(ids, expert_map, t, j) >= 0, weights[t, j] * each[t, j, n], 0) for j in span(TOP))
    return y


@op
def experts(
    x: In = F[T, H],
    gate_up: In = F[E, UP, H],
    down: In = F[E, H, INNER],
    ids: In = index(ALL, none=-1)[T, TOP],
    weights: In = SHARE[T, TOP],
    all_experts: Int = ALL,
    activation: Static = ACTIVATION,
    gate_up_bias: In = optional(F[E, UP]),
    down_bias: In = optional(F[E, H]),
    expert_map: In = optional(index(E, none=-1)[ALL]),
    alpha: Float = 1.702,
    limit: Float = 7.0,
    activations: Static = QUANTIZED,
) -> Out:
    """The weighted sum of each token's experts."""
    h = hidden(projected(x, gate_up, gate_up_bias, activations), 1, ids, expert_map, activation, alpha, limit)
    return combined(projected(h, down, down_bias, activations), ids, expert_map, weights)


def adapted(
    base: Projection, x: In, a: In, b: In, parts: Value | int, expert_of: Callable[[Value, Value], Value],
    plan: In, ranks: In, scales: In,
) -> Projection:  # fmt: skip
    """With scale * (x A^T) B^T. A has R rows for each part of the columns."""
    row, h = rows_of(x), temp(F[T, TOP, parts, R])
    for t, j in grid(T, TOP):
        with when(((l := plan[t]) >= 0) & ((e := expert_of(t, j)) >= 0)):
            for at in span(parts * ranks[l]):  # as one loop, the parts read x once
                s, r = at % parts, at // parts
                h[t, j, s, r] = scales[l] * sum(row(t, j, k) * a[l, e, s * R + r, k] for k in span(x.shape[-1]))

    def column(t: Value, j: Value, e: Value, s: Value | int, n: Value) -> Value:
        l = plan[t]
        return base(t, j, e, s, n) + where(l >= 0, sum(h[t, j, s, r] * b[l, e, n, r] for r in span(ranks[l])), 0)

    return column


@op
def experts_with_lora(
    x: In = F[T, H],
    gate_up: In = F[E, UP, H],
    down: In = F[E, H, INNER],
    ids: In = index(ALL, none=-1)[T, TOP],
    weights: In = SHARE[T, TOP],
    all_experts: Int = ALL,
    gate_up_a: In = broadcast(split(F[L, E, S * R, H], axis=2, parts=S), axis=1),
    gate_up_b: In = broadcast(split(F[L, E, UP, R], axis=2, parts=S), axis=1),
    down_a: In = broadcast(F[L, E, R, INNER], axis=1),
    down_b: In = broadcast(F[L, E, H, R], axis=1),
    plan: In = grouped(index(L, none=-1)[T]),
    ranks: In = fill(extent(R, usual=16)[L], R),
    scales: In = fill(SCALE[L], 1),
    activation: Static = ACTIVATION,
    gate_up_bias: In = optional(F[E, UP]),
    down_bias: In = optional(F[E, H]),
    expert_map: In = optional(index(E, none=-1)[ALL]),
    alpha: Float = 1.702,
    limit: Float = 7.0,
    activations: Static = QUANTIZED,
) -> Out:
    """As `experts`, with each token's own adapter on both products."""
    require((S == 1) | (S * INNER == UP))
    pool = partial(local, ids, expert_map), plan, ranks, scales
    up = adapted(projected(x, gate_up, gate_up_bias, activations), x, gate_up_a, gate_up_b, S, *pool)
    h = hidden(up, S, ids, expert_map, activation, alpha, limit)
    back = adapted(projected(h, down, down_bias, activations), h, down_a, down_b, 1, *pool)
    return combined(back, ids, expert_map, weights)
