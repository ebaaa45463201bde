"""A gradient on its way through a store's value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations

from ..ir import nodes
from ..ir.nodes import Node, add, all_of, flatten, make, substitute
from ..ir.program import Loop
from .rules import NOTHING


@dataclass(frozen=True)
class Flow:
    """A node's gradient at each point of `loops`. Where a test fails there is none, and nothing is computed."""

    loops: tuple[Loop, ...]
    tests: tuple[Node, ...]
    value: Node
    key: Node | None = None  # the loop whose iterations each meet many rows in a product; see `pairs.py`

    @property
    def masked(self) -> Node:
        return make("where", all_of(self.tests), self.value, NOTHING)

    def map(self, rewrite: Callable[[Node], Node]) -> Flow:
        return replace(self, tests=tuple(map(rewrite, self.tests)), value=rewrite(self.value))

    def passing(self, value: Node, test: Node | None = None, loop: Loop | None = None) -> Flow:
        tests = dict.fromkeys([*self.tests, *(flatten(test, "and") if test else ())])
        return Flow((*self.loops, loop) if loop else self.loops, tuple(tests), value, self.key)

    def loops_of(self, variables: frozenset[Node]) -> tuple[Loop, ...]:
        """Theirs, and those that their extents need."""
        needed = set(variables)
        for loop in reversed(self.loops):
            needed |= loop.extent.free if loop.var in needed else set()
        return tuple(loop for loop in self.loops if loop.var in needed)

    def summed_to(self, variables: frozenset[Node]) -> Flow:
        """Over the loops that the variables do not need."""
        kept, tests, value = self.loops_of(variables), list(self.tests), self.value
        for loop in (loop for loop in reversed(self.loops) if loop not in kept):
            own = [test for test in tests if loop.var in test.free]
            value = total(loop, make("where", all_of(own), value, NOTHING))
            tests = [test for test in tests if test not in own]
        return Flow(kept, tuple(tests), value)


Shares = list[tuple[Node, Flow]]  # what a rule passes on to each operand


def total(loop: Loop, term: Node, how: str = "sum") -> Node:
    """With a variable of its own, since the loop's may still be in use around it."""
    own = nodes.var(loop.var.payload.name)
    return make("reduce", own, loop.extent, substitute(term, {loop.var: own}), payload=how)


def opened(reduction: Node) -> tuple[Loop, Node]:
    variable, extent, term = reduction.args
    own = nodes.var(variable.payload.name)
    return Loop(own, extent), substitute(term, {variable: own})


def arrived(flow: Flow, node: Node) -> Flow:
    """Where a mask or an empty loop leaves no terms, the spec never computes the node, and its slope may be NaN."""
    summed = flow.summed_to(node.free)
    is_varying = any(not nodes.is_fixed(loop.extent) for loop in flow.loops if loop not in summed.loops)
    may_have_none = is_varying or len(summed.tests) < len(flow.tests)
    is_plain_load = node.op == "load" and all(index.op in ("var", "const") for index in node.args)
    if not may_have_none or is_plain_load:
        return summed
    return summed.passing(summed.value, make("ne", summed.value, NOTHING))


def joined(flows: Sequence[Flow]) -> Flow:
    for one, other in combinations(flows, 2):
        if both := _either(one, other) or _either(other, one):
            return joined([both, *(flow for flow in flows if flow is not one and flow is not other)])
    common = tuple(test for test in flows[0].tests if all(test in flow.tests for flow in flows))
    own = [all_of(test for test in flow.tests if test not in common) for flow in flows]
    value = add(*(make("where", test, flow.value, NOTHING) for test, flow in zip(own, flows)))
    some = reduce(lambda one, other: make("or", one, other), own)
    return replace(flows[0], tests=common).passing(value, None if some is nodes.TRUE else some)


def _either(one: Flow, other: Flow) -> Flow | None:
    """If they come from the two sides of a `where`."""
    common = tuple(test for test in one.tests if test in other.tests)
    own, opposite = ([test for test in flow.tests if test not in common] for flow in (one, other))
    if len(opposite) != 1:
        return None
    negated = opposite[0].args[0] if opposite[0].op == "not" else make("not", opposite[0])
    is_opposite = set(own) == set(flatten(negated, "and")).difference(common)
    return replace(one, tests=common, value=make("where", negated, one.value, other.value)) if is_opposite else None
