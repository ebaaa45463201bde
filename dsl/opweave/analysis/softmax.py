"""A softmax's two statistics, however a spec spells them: the largest score, and the sum of exp(score - that)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ..ir.nodes import MOST_OPERANDS, ZERO, Node, anonymous, const, make, rewriter, substitute
from ..ir.program import Loop
from ..ir.softmax import LEAST_TOP

_STATISTICS = (("max", False), ("max", True), ("sum", True))  # the reduction, and whether its term is an exp()


@dataclass(frozen=True)
class Scores:
    loop: Loop
    score: Node

    @staticmethod
    def of(reduction: Node) -> Scores | None:
        """Those of which it is a statistic."""
        variable, extent, term = reduction.args
        if reduction.kind != "float" or (reduction.payload, term.op == "exp") not in _STATISTICS:
            return None
        return Scores(Loop(variable, extent), term if reduction.payload == "max" else exponent_of(term, variable)[0])

    def has(self, node: Node) -> bool:
        """Whether it is one of their statistics."""
        other = Scores.of(node) if node.op == "reduce" and node.args[1] is self.loop.extent else None
        return bool(
            other and anonymous(substitute(other.score, {other.loop.var: self.loop.var})) is anonymous(self.score)
        )

    def in_terms_of(self, root: Node, top: Node, total: Node) -> Node:
        """`top` is the largest score, and `total` the sum that is shifted by it."""

        def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
            if not self.has(node):
                return None
            if node.payload == "max":
                return top
            return total_after(top, total, rewrite(exponent_of(node.args[2], node.args[0])[1]), self.loop.extent)

        return (rewrite := rewriter(rule))(root)


def exponent_of(term: Node, variable: Node) -> tuple[Node, Node]:
    """The score and the shift of exp(score - shift), where the shift does not vary along the variable."""
    (exponent,) = term.args
    is_shifted = exponent.op == "sub" and variable not in exponent.args[1].free
    return (exponent.args[0], exponent.args[1]) if is_shifted else (exponent, const(0.0))


def total_after(top: Node, total: Node, shift: Node, count: Node) -> Node:
    """The sum of exp(score - shift) over `count` scores, from the largest and the sum that is shifted by that."""
    safe = make("max", top, LEAST_TOP)
    if shift is safe:
        return total
    return make("where", make("lt", ZERO, count), make("mul", total, make("exp", make("sub", safe, shift))), const(0.0))


def logsumexp_of(top: Node, total: Node) -> tuple[Node, Node]:
    """From the statistics: as `logsumexp` traces it, and the part of that which serves unless a score is inf."""
    shifted = make("add", make("max", top, LEAST_TOP), make("log", total))
    return make("where", make("eq", top, const(math.inf)), top, shifted), shifted


def fraction(term: Node) -> tuple[list[Node], list[Node]]:
    """Its factors and its divisors."""
    above, below, waiting = list[Node](), list[Node](), [term]
    while waiting:
        last = waiting.pop()
        if last.op not in ("mul", "div") or len(above) + len(waiting) >= MOST_OPERANDS:
            above.append(last)
        elif last.op == "div":
            below.append(last.args[1])
            waiting.append(last.args[0])
        else:
            waiting += last.args[::-1]
    return above, below
