"""The rules for a softmax's weight and for a logsumexp. Those of their parts would give NaN, and seek a maximum."""

from __future__ import annotations

import math
from dataclasses import replace

from ..analysis.softmax import exponent_of
from ..ir.nodes import ZERO, Node, all_of, const, make, mul
from ..ir.softmax import as_softmax
from .flows import Flow, Shares, opened, total
from .pairs import entering
from .rules import NOTHING


def through_softmax(node: Node, flow: Flow) -> Shares:
    for loop in flow.loops:
        if softmax := as_softmax(node, loop):
            # Every score has a share, also one whose weight is not used.
            own = [test for test in flow.tests if loop.var in test.free]
            gradient = make("where", all_of(own), flow.value, NOTHING)
            flow = replace(flow, tests=tuple(test for test in flow.tests if test not in own))
            mean = total(loop, mul(node, gradient))
            shares = [(softmax.score, flow.passing(mul(node, make("sub", gradient, mean))))]
            if softmax.sink:
                top = node.args[0].args[0].args[1]
                weight = make("div", make("exp", make("sub", softmax.sink, top)), node.args[1])
                shares.append((softmax.sink, flow.passing(make("neg", mul(weight, node, gradient)))))
            return shares
    return []


def through_logsumexp(node: Node, flow: Flow) -> Shares:
    """shift + log(sum(exp(score - shift))) does not move with the shift. At a score of inf its gradient is NaN."""
    if node.op == "where" and node.args[0] is make("eq", node.args[1], const(math.inf)):
        return through_logsumexp(node.args[2], flow)
    for shift, other in (node.args, node.args[::-1]) if node.op == "add" else ():
        summed = other.args[0] if other.op == "log" else ZERO
        if (summed.op, summed.payload) == ("reduce", "sum") and summed.args[2].op == "exp":
            loop, term = opened(summed)
            score, subtracted = exponent_of(term, loop.var)
            if subtracted is shift:
                has_terms = make("ne", summed, NOTHING)
                inside, share = entering(flow, loop, score), mul(make("div", flow.value, summed), term)
                if inside.key:  # a test of the row would keep a chain from copying the rows as they are stored
                    return [(score, inside.passing(make("where", has_terms, share, NOTHING)))]
                return [(score, inside.passing(share, has_terms))]
    return []
