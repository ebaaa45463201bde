"""A softmax that is written with amax(), sum() and exp() becomes the one that softmax() traces to, which chains match.

    sum(exp(s(j) - c) * r * v(j))    is    r * sum(exp(s(j) - c)) * sum(softmax(s)(j) * v(j))

That holds for any c and r that do not vary with j, so the division may stand inside the sum or outside, and c may be
the maximum or the logsumexp. A chain knows the middle sum from its own statistics.
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.chain import has_nested_reductions, is_chain
from ..analysis.softmax import Scores, exponent_of, fraction
from ..codegen.target import Target
from ..ir import nodes
from ..ir.dtypes import BF16, F16
from ..ir.nodes import ZERO, Node, const, find, make, mul, substitute, walk
from ..ir.program import Body, Loop, Store
from ..ir.softmax import Softmax, as_softmax
from .editing import Editor, each_store


def spell_softmax(body: Body, target: Target) -> Body:
    return each_store(body, _spelled)


def _spelled(store: Store, _: Editor) -> Store:
    for total in find("reduce", store.value) if has_nested_reductions(store) else ():
        if (total.payload, total.kind) == ("sum", "float") and (new := _with_softmax(total, store.value)):
            spelled = replace(store, value=substitute(store.value, {total: new}))
            if is_chain(spelled):  # only a chain rounds the weights before their division, as the spec may have
                return spelled
    return store


def _with_softmax(total: Node, root: Node) -> Node | None:
    keys, term = Loop(*total.args[:2]), total.args[2]
    if any(as_softmax(node, keys) for node in walk(term)):
        return None
    above, below = fraction(term)
    rounding = next(
        (one for one in above if one.op == "cast" and one.payload in (F16, BF16) and find("exp", one)), None
    )
    inner_above, inner_below = fraction(rounding.args[0]) if rounding else ([], [])
    above, below = [*(one for one in above if one is not rounding), *inner_above], [*below, *inner_below]
    powers = [one for one in (inner_above if rounding else above) if one.op == "exp" and keys.var in one.free]
    values = [one for one in above if keys.var in one.free and one not in powers]
    if len(powers) != 1 or above.count(powers[0]) > 1 or not values or set(values) & set(inner_above):
        return None
    scores = Scores(keys, exponent_of(powers[0], keys.var)[0])
    if any(keys.var in one.free for one in below) or not any(map(scores.has, find("reduce", root))):
        return None
    weight, twin = Softmax(keys, scores.score, None).weight(), nodes.var(keys.var.payload.name)
    weight = make("cast", weight, payload=rounding.payload) if rounding else weight
    weighted = make("reduce", keys.var, keys.extent, mul(weight, *values), payload="sum")
    shares = make("reduce", twin, keys.extent, substitute(powers[0], {keys.var: twin}), payload="sum")
    factor = mul(shares, *(one for one in above if keys.var not in one.free))
    factor = make("div", factor, mul(*below)) if below else factor
    return make("where", make("lt", ZERO, keys.extent), mul(factor, weighted), const(0.0))
