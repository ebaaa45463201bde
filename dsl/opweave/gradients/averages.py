"""An average of values by the softmax of scores that hold a product, however the spec spells it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ..analysis.keys import mask_of
from ..analysis.softmax import Scores, exponent_of, fraction, logsumexp_of
from ..ir import nodes
from ..ir.dtypes import DType, DTypeVariable
from ..ir.nodes import Node, add, anonymous, const, find, flatten, make, mul, substitute
from ..ir.program import Loop
from ..ir.softmax import LEAST_TOP, Softmax, as_softmax

_SHIFTING = ("add", "sub", "where", "min", "max")


@dataclass(frozen=True)
class Average:
    softmax: Softmax
    rounding: DType | DTypeVariable | None  # of the weights
    value: Node

    @cached_property
    def unmasked(self) -> tuple[tuple[Node, ...], Node]:
        """The tests under which a key counts, and its score then."""
        tests, score = list[Node](), self.softmax.score
        while masked := mask_of(score, const(-math.inf)):
            tests, score = [*tests, *flatten(masked[0], "and")], masked[1]
        return tuple(tests), score

    @cached_property
    def shifts(self) -> tuple[Node, ...]:
        """A row's logsumexp, which is finite even without keys, and what its rounding loses if that can matter.

        A bias of -1e30 on all of a row's scores leaves the logsumexp no bits for their count.
        """
        keys, score, sink = self.softmax.loop, self.softmax.score, self.softmax.sink
        top = make("max", _over(keys, score, "max"), LEAST_TOP)
        of_total = make("log", _over(keys, make("exp", make("sub", score, top)), "sum"))
        whole = _with_sink(add(top, of_total), sink)
        if not _may_be_shifted(self.unmasked[1], keys.var):
            return (whole,)
        return whole, _with_sink(add(make("sub", top, whole), of_total), sink and make("sub", sink, whole))

    def weight_of(self, score: Node) -> Node:
        for shift in self.shifts:
            score = make("sub", score, shift)
        return make("exp", score)


def _over(keys: Loop, term: Node, how: str) -> Node:
    own = _twin(keys.var, how)
    return make("reduce", own, keys.extent, substitute(term, {keys.var: own}), payload=how)


@lru_cache(1024)
def _twin(key: Node, how: str) -> Node:
    """The same each time, so that the backward finds the shifts among what the forward stores."""
    return nodes.var(key.payload.name)


def _with_sink(logsumexp: Node, sink: Node | None) -> Node:
    if sink:
        top = make("max", make("max", logsumexp, sink), LEAST_TOP)
        logsumexp = add(top, make("log", add(*(make("exp", make("sub", one, top)) for one in (logsumexp, sink)))))
    return make("max", logsumexp, LEAST_TOP)


def _may_be_shifted(score: Node, key: Node) -> bool:
    if score.kind != "float" or score.op == "reduce" or key not in score.free:
        return False
    return score.op in _SHIFTING or any(_may_be_shifted(arg, key) for arg in score.args)


def as_average(node: Node) -> Average | None:
    summed, *outside = node.args if node.op == "div" else (node,)
    if (summed.op, summed.payload, summed.kind) != ("reduce", "sum", "float"):
        return None
    keys, (above, below) = Loop(*summed.args[:2]), fraction(summed.args[2])
    rounded = next((one for one in above if one.op == "cast" and one.kind == "float" and find("exp", one)), None)
    inner_above, inner_below = fraction(rounded.args[0]) if rounded else ([], [])
    above, below = [*inner_above, *(one for one in above if one is not rounded)], [*inner_below, *below]
    for power in (one for one in above if one.op == "exp" and keys.var in one.free):
        candidates: list[Node | None] = [*outside] or [None, *below]
        for divisor in candidates:
            if not (softmax := _normalized(power, divisor, keys)):
                continue
            others, divisors = _without(above, power), below if outside else _without(below, divisor)
            has_product = any(keys.var in one.free for one in find("reduce", softmax.score))
            if not (has_product and others and mul(*others).free - softmax.weight().free):
                return None
            value = make("div", mul(*others), mul(*divisors)) if divisors else mul(*others)
            return Average(softmax, rounded.payload if rounded and inner_above == [power] else None, value)
    return None


def _without(factors: list[Node], one: Node | None) -> list[Node]:
    at = factors.index(one) if one else len(factors)
    return [*factors[:at], *factors[at + 1 :]]


def _normalized(power: Node, divisor: Node | None, keys: Loop) -> Softmax | None:
    score, shift = exponent_of(power, keys.var)
    if divisor is None:
        top, shares = nodes.var("top", "float"), nodes.var("total", "float")
        is_whole = Scores(keys, score).in_terms_of(shift, top, shares) in logsumexp_of(top, shares)
        return Softmax(keys, score, None) if is_whole else None
    if divisor.op == "reduce" and (divisor.payload, divisor.args[1]) == ("sum", keys.extent):
        is_whole = anonymous(substitute(divisor.args[2], {divisor.args[0]: keys.var})) is anonymous(power)
        return Softmax(keys, score, None) if is_whole else None
    return as_softmax(make("div", power, divisor), keys)
