"""Passes a store's gradient back through its value, to the loads in it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from itertools import combinations

from ..analysis.softmax import exponent_of
from ..ir import nodes
from ..ir.nodes import ZERO, Node, add, all_of, const, flatten, make, mul, substitute
from ..ir.program import Loop, Tensor
from ..ir.softmax import as_softmax
from ..ir.standings import position_of
from .rules import FLAT, NOTHING, RULES

_ONE = const(1.0)


@dataclass(frozen=True)
class Flow:
    """A node's gradient at each point of `loops`. Where a test fails there is none, and nothing is computed."""

    loops: tuple[Loop, ...]
    tests: tuple[Node, ...]
    value: Node

    @property
    def masked(self) -> Node:
        return make("where", all_of(self.tests), self.value, NOTHING)

    def map(self, rewrite: Callable[[Node], Node]) -> Flow:
        return Flow(self.loops, tuple(map(rewrite, self.tests)), rewrite(self.value))

    def passing(self, value: Node, test: Node | None = None, loop: Loop | None = None) -> Flow:
        tests = dict.fromkeys([*self.tests, *(flatten(test, "and") if test else ())])
        return Flow((*self.loops, loop) if loop else self.loops, tuple(tests), value)

    def summed_to(self, variables: frozenset[Node]) -> Flow:
        """Over the loops that the variables do not need."""
        needed = set(variables)
        for loop in reversed(self.loops):
            needed |= loop.extent.free if loop.var in needed else set()
        tests, value = list(self.tests), self.value
        for loop in (loop for loop in reversed(self.loops) if loop.var not in needed):
            own = [test for test in tests if loop.var in test.free]
            value = total(loop, make("where", all_of(own), value, NOTHING))
            tests = [test for test in tests if test not in own]
        return Flow(tuple(loop for loop in self.loops if loop.var in needed), tuple(tests), value)


def total(loop: Loop, term: Node, how: str = "sum") -> Node:
    """With a variable of its own, since the loop's may still be in use around it."""
    own = nodes.var(loop.var.payload.name)
    return make("reduce", own, loop.extent, substitute(term, {loop.var: own}), payload=how)


def activity(tensors: Container[Tensor]) -> Callable[[Node], bool]:
    """Tells whether a node's value moves with the elements of these tensors."""

    @cache
    def is_active(node: Node) -> bool:
        if node.kind != "float" or node.op in FLAT:
            return False
        return node.payload in tensors if node.op == "load" else any(map(is_active, node.args))

    return is_active


def flows_to_loads(
    root: Node,
    seed: Flow,
    is_active: Callable[[Node], bool],
    at_a_sum: Callable[[Node, Flow], Flow],
    recalled: Callable[[Node], Node],
) -> Iterator[tuple[Node, Flow]]:
    """Each node is visited once, after all its users. `at_a_sum` may put another flow in the place of a sum's.

    `recalled` puts loads in the place of the forward's values that are stored.
    """
    waiting: dict[Node, list[Flow]] = {root: [seed]} if is_active(root) else {}
    while waiting:
        node = max(waiting, key=lambda node: node.depth)
        flow = _joined([_arrived(one, node) for one in waiting.pop(node)])
        if node.op == "load":
            yield node, flow
            continue
        flow = at_a_sum(node, flow) if (node.op, node.payload) == ("reduce", "sum") else flow
        shares = _sigmoid(node, flow) or _softmax(node, flow) or _logsumexp(node, flow) or _by_op(node, flow)
        for operand, share in shares:
            if is_active(operand):
                waiting.setdefault(operand, []).append(share.map(recalled))


def _arrived(flow: Flow, node: Node) -> Flow:
    """Where a mask or an empty loop leaves no terms, the spec never computes the node, and its slope may be NaN."""
    summed = flow.summed_to(node.free)
    is_varying = any(not nodes.is_fixed(loop.extent) for loop in flow.loops if loop not in summed.loops)
    may_have_none = is_varying or len(summed.tests) < len(flow.tests)
    is_plain_load = node.op == "load" and all(index.op in ("var", "const") for index in node.args)
    if not may_have_none or is_plain_load:
        return summed
    return summed.passing(summed.value, make("ne", summed.value, NOTHING))


def _joined(flows: Sequence[Flow]) -> Flow:
    for one, other in combinations(flows, 2):
        if both := _either(one, other) or _either(other, one):
            return _joined([both, *(flow for flow in flows if flow is not one and flow is not other)])
    common = tuple(test for test in flows[0].tests if all(test in flow.tests for flow in flows))
    own = [all_of(test for test in flow.tests if test not in common) for flow in flows]
    value = add(*(make("where", test, flow.value, NOTHING) for test, flow in zip(own, flows)))
    some = reduce(lambda one, other: make("or", one, other), own)
    return Flow(flows[0].loops, common, value).passing(value, None if some is nodes.TRUE else some)


def _either(one: Flow, other: Flow) -> Flow | None:
    """If they come from the two sides of a `where`."""
    common = tuple(test for test in one.tests if test in other.tests)
    own, opposite = ([test for test in flow.tests if test not in common] for flow in (one, other))
    if len(opposite) != 1:
        return None
    negated = opposite[0].args[0] if opposite[0].op == "not" else make("not", opposite[0])
    is_opposite = set(own) == set(flatten(negated, "and")).difference(common)
    return Flow(one.loops, common, make("where", negated, one.value, other.value)) if is_opposite else None


Shares = list[tuple[Node, Flow]]


def _opened(reduction: Node) -> tuple[Loop, Node]:
    variable, extent, term = reduction.args
    own = nodes.var(variable.payload.name)
    return Loop(own, extent), substitute(term, {variable: own})


def _by_op(node: Node, flow: Flow) -> Shares:
    if node.op != "reduce":
        shares = RULES[node.op](flow.value, node, *node.args)
        return [(arg, flow.passing(share[1], share[0])) for arg, share in zip(node.args, shares) if share]
    loop, term = _opened(node)
    if node.payload == "sum":
        return [(term, flow.passing(flow.value, loop=loop))]
    # By position, since a term that is computed again need not equal the maximum to the last bit.
    score = term if node.payload == "max" else make("neg", term)
    best = position_of(total(loop, make("standing", score, loop.var), "max"), loop.extent)
    return [(term, flow.passing(flow.value, make("eq", loop.var, best), loop))]


def _sigmoid(node: Node, flow: Flow) -> Shares:
    """By the rules for its parts, a far negative input would give 0 times infinity."""
    below = node.args[1] if node.op == "div" else ZERO
    powers = [arg for arg in below.args if arg.op == "exp"] if below.op == "add" and _ONE in below.args else []
    if not powers:
        return []
    share = make("div", _ONE, below)
    by_exponent = make("neg", mul(flow.value, node, make("sub", _ONE, share)))
    return [(node.args[0], flow.passing(mul(flow.value, share))), (powers[0].args[0], flow.passing(by_exponent))]


def _softmax(node: Node, flow: Flow) -> Shares:
    for loop in flow.loops:
        if softmax := as_softmax(node, loop):
            # Every score has a share, also one whose weight is not used.
            own = [test for test in flow.tests if loop.var in test.free]
            gradient = make("where", all_of(own), flow.value, NOTHING)
            flow = Flow(flow.loops, tuple(test for test in flow.tests if test not in own), gradient)
            mean = total(loop, mul(node, gradient))
            shares = [(softmax.score, flow.passing(mul(node, make("sub", gradient, mean))))]
            if softmax.sink:
                top = node.args[0].args[0].args[1]
                weight = make("div", make("exp", make("sub", softmax.sink, top)), node.args[1])
                shares.append((softmax.sink, flow.passing(make("neg", mul(weight, node, gradient)))))
            return shares
    return []


def _logsumexp(node: Node, flow: Flow) -> Shares:
    """shift + log(sum(exp(score - shift))) does not move with the shift. At a score of inf its gradient is NaN."""
    if node.op == "where" and node.args[0] is make("eq", node.args[1], const(math.inf)):
        return _logsumexp(node.args[2], flow)
    for shift, other in (node.args, node.args[::-1]) if node.op == "add" else ():
        summed = other.args[0] if other.op == "log" else ZERO
        if (summed.op, summed.payload) == ("reduce", "sum") and summed.args[2].op == "exp":
            loop, term = _opened(summed)
            score, subtracted = exponent_of(term, loop.var)
            if subtracted is shift:
                has_terms = make("ne", node, const(-math.inf))
                return [(score, flow.passing(make("div", mul(flow.value, term), summed), has_terms, loop))]
    return []
