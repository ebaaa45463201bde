"""A softmax as plain reductions, so that the evaluator and `loops` need to know nothing of it."""

from __future__ import annotations

from dataclasses import dataclass

from .nodes import Node, const, make, substitute, var
from .program import Loop

LEAST_TOP = const(-3.4028234663852886e38)  # of f32. As the least maximum, it gives scores of -inf no weight and no NaN
_ONE = const(1.0)


@dataclass(frozen=True)
class Softmax:
    loop: Loop
    score: Node
    sink: Node | None  # one more score, which takes its share and has no term

    def weight(self, twins: tuple[Node, Node] | None = None) -> Node:
        """`twins` are the variables of the maximum and of the total."""
        first, second = twins or (var(self.loop.var.payload.name), var(self.loop.var.payload.name))

        def over(variable: Node, term: Node, how: str) -> Node:
            return make("reduce", variable, self.loop.extent, substitute(term, {self.loop.var: variable}), payload=how)

        least = make("max", self.sink, LEAST_TOP) if self.sink else LEAST_TOP
        top = make("max", over(first, self.score, "max"), least)
        share = make("exp", make("sub", self.score, top))
        total = over(second, share, "sum")
        total = make("add", total, make("exp", make("sub", self.sink, top))) if self.sink else total
        return make("div", share, make("max", total, _ONE))


def as_softmax(weight: Node, loop: Loop) -> Softmax | None:
    if weight.op != "div" or [arg.op for arg in weight.args] != ["exp", "max"]:
        return None
    gap, total = (arg.args[0] for arg in weight.args)
    if gap.op != "sub" or gap.args[1].op != "max":
        return None
    score, (largest, least) = gap.args[0], gap.args[1].args
    total = total.args[0] if total.op == "add" else total
    if largest.op != "reduce" or total.op != "reduce":
        return None
    found = Softmax(loop, score, least.args[0] if least.op == "max" else None)
    return found if found.weight((largest.args[0], total.args[0])) is weight else None
