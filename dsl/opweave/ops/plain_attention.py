"""Attention on the keys and values that a call brings: a batch of equal lengths, or sequences end to end."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from .. import (
    Float,
    In,
    Int,
    Out,
    Size,
    Static,
    Value,
    amax,
    amin,
    boolean,
    broadcast,
    cast,
    empty,
    exp,
    extent,
    f32,
    grid,
    log,
    logsumexp,
    maximum,
    minimum,
    offsets,
    op,
    optional,
    ragged,
    softmax,
    span,
    sum,
    tanh,
    where,
)  # fmt: skip
from .attention import BIAS, SINK, B, D, F, G, Q

S, J = Size(runtime=True, example=512), Size(runtime=True, example=512)  # a sequence's queries and keys
T, KEYS = Size(runtime=True, example=512), Size(runtime=True, example=512)  # the same, of all sequences
H, DV = Size(example=1), Size(example=128)  # a mask's heads, and the size of a value
_FAR, _LOWEST = 2**31, -3.4028234663852886e38


def within_reach(position: Value, count: Value, before: Value, after: Value) -> tuple[Value, Value]:
    """Which of `count` keys a token sees: so many before and after its own, or all where that is negative."""
    back, ahead = (where(keys < 0, _FAR, minimum(maximum(keys, 0), _FAR)) for keys in (before, after))
    return maximum(position - back, 0), minimum(position + ahead + 1, count)


def capped(score: Value, softcap: float) -> Value:
    return softcap * tanh(score / softcap) if softcap > 0 else score


@dataclass(frozen=True)
class Head:
    """One head of one token."""

    score: Callable[[Value], Value]
    first: Value | int
    last: Value
    sink: Value | None = None

    def weighted(self, value: Callable[[Value], Value]) -> Value:
        return sum(cast(F, p) * value(j) for j, p in softmax(self.score, self.first, self.last, self.sink))

    def logsumexp(self) -> Value:
        own = logsumexp(self.score(j) for j in span(self.first, self.last))
        if self.sink is None:
            return own
        top = maximum(maximum(own, self.sink), _LOWEST)
        return top + log(exp(own - top) + exp(self.sink - top))


def _for_each_head(kind: In) -> In:
    return optional(broadcast(broadcast(broadcast(kind, axis=0), axis=1), axis=2))


@op
def dense_attention(
    query: In = F[B, S, G * Q, D],
    key: In = F[B, J, G, D],
    value: In = F[B, J, G, DV],
    sinks: In = optional(SINK[G * Q]),
    lengths: In = optional(extent(J)[B]),
    bounds: In = _for_each_head(extent(J)[B, G * Q, S, 2]),
    mask: In = _for_each_head(boolean[B, G * Q, S, J]),
    bias: In = _for_each_head(BIAS[B, G * Q, S, J]),
    scale: Float = 0.125,
    before: Int = -1,
    after: Int = 0,
    shift: Int = 0,
    softcap: Static = 0.0,
    return_lse: Static = False,
) -> tuple[Out, Out]:
    """The queries are each sequence's last tokens, moved on by `shift`. A row sees no key outside its `bounds`."""
    out, lse = empty(F[B, S, G * Q, DV]), empty(f32[B, S, G * Q * return_lse])
    for b, s, h in grid(B, S, G * Q):

        def score(j: Value) -> Value:
            z = capped(scale * sum(query[b, s, h, k] * key[b, j, h // Q, k] for k in span(D)), softcap)
            z = z if bias is None else z + bias[b, h, s, j]
            return z if mask is None else where(mask[b, h, s, j], z, -inf)

        count = J if lengths is None else lengths[b]
        first, last = within_reach(count - S + s + minimum(maximum(shift, -_FAR), _FAR), count, before, after)
        if bounds is not None:
            first, last = maximum(first, bounds[b, h, s, 0]), minimum(last, bounds[b, h, s, 1])
        head = Head(score, first, last, None if sinks is None else sinks[h])
        for d in span(DV):
            out[b, s, h, d] = head.weighted(lambda j: value[b, j, h // Q, d])
        if return_lse:
            lse[b, s, h] = head.logsumexp()
    return out, lse


@op
def packed_attention(
    query: In = F[T, G * Q, D],
    key: In = F[KEYS, G, D],
    value: In = F[KEYS, G, DV],
    cu_seqlens: In = offsets(T)[B + 1],
    cu_seqlens_k: In = offsets(KEYS)[B + 1],
    sinks: In = optional(SINK[G * Q]),
    scale: Float = 0.125,
    before: Int = -1,
    after: Int = 0,
    softcap: Static = 0.0,
    return_lse: Static = False,
) -> tuple[Out, Out]:
    """Sequences end to end. The queries are each one's last tokens."""
    out, lse = empty(F[T, G * Q, DV]), empty(f32[T, G * Q * return_lse])
    for b, t in ragged(cu_seqlens):
        start, stop = cu_seqlens_k[b], cu_seqlens_k[b + 1]
        first, last = within_reach(stop - (cu_seqlens[b + 1] - t), stop, before, after)
        for h in span(G * Q):

            def score(j: Value) -> Value:
                return capped(scale * sum(query[t, h, k] * key[j, h // Q, k] for k in span(D)), softcap)

            head = Head(score, maximum(first, start), last, None if sinks is None else sinks[h])
            for d in span(DV):
                out[t, h, d] = head.weighted(lambda j: value[j, h // Q, d])
            if return_lse:
                lse[t, h] = head.logsumexp()
    return out, lse


@op
def mask_bounds(mask: In = boolean[B, H, S, J]) -> tuple[Out, Out]:
    """Each row's first true element and the end of its last, and the false ones between them."""
    bounds, holes = empty(extent(J)[B, H, S, 2]), empty(extent(J)[B, H, S])
    for b, h, s in grid(B, H, S):
        last = minimum(maximum(amax(where(mask[b, h, s, j], j + 1, 0) for j in span(J)), 0), J)
        first = maximum(minimum(amin(where(mask[b, h, s, j], j, J) for j in span(J)), last), 0)
        bounds[b, h, s, 0], bounds[b, h, s, 1] = first, last
        holes[b, h, s] = minimum(maximum(last - first - sum(mask[b, h, s, j] * 1 for j in span(J)), 0), J)
    return bounds, holes
