"""Turns tests into bounds of the loop that is summed, so that a kernel skips the iterations that fail them.

If query s sees the keys in span(max(s - 99, 0), s + 1), then key j is seen by the queries in span(j, min(j + 100, S)).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..analysis.bounds import Facts
from ..analysis.polynomial import Polynomial
from ..ir.nodes import FALSE, ZERO, Node, add, const, find, make, walk
from ..ir.program import Loop

_FAR = 2**58  # beyond any position, with room to add a few
Gap = tuple[Node, Polynomial]  # unless the test holds, the polynomial must not be negative


def position_in(variable: Node, *roots: Node) -> tuple[Node, Node]:
    """The sum as which the roots use a loop's variable, and the start that it adds."""
    position = variable
    while len(users := [node for node in walk(*roots) if position in node.args]) == 1 and position not in roots:
        if users[0].op != "add" or sum(variable in arg.free for arg in users[0].args) > 1:
            break
        if not users[0].free <= frozenset().union(*(root.free for root in roots)):
            break
        position = users[0]
    return position, Polynomial.of(position).split(variable)[1].node()


def without_wrapping(bound: Node, facts: Facts) -> Node:
    """A loop's bound that compares alike with any position, and of which the prover knows that it does not wrap."""
    if bound.op in ("min", "max"):
        return make(bound.op, *(without_wrapping(arg, facts) for arg in bound.args))
    value = Polynomial.of(bound)
    for atom in value.atoms:
        if atom.op in ("min", "max") and _is_far(Polynomial.of(atom), facts):
            factor, rest = value.split(atom)
            value = factor * Polynomial.of(without_wrapping(atom, facts)) + rest
    return _nearer(value, facts).node()


def _is_far(value: Polynomial, facts: Facts) -> bool:
    return max(map(abs, facts.limits.of_polynomial(value))) > 8 * _FAR


def _nearer(value: Polynomial, facts: Facts) -> Polynomial:
    """With the same sign. One term that may be anywhere, such as a window's length, is clamped."""
    far = [atom for atom in value.atoms if _is_far(Polynomial.atom(atom), facts)]
    if len(far) != 1 or value.slope(far[0]) not in (1, -1) or far[0].op not in ("scalar", "load"):
        return value
    factor, rest = value.split(far[0])
    if max(map(abs, facts.limits.of_polynomial(rest))) > _FAR // 4:
        return value
    return factor * Polynomial.of(make("min", make("max", far[0], const(-_FAR)), const(_FAR))) + rest


def narrowed(loop: Loop, tests: Sequence[Node], facts: Facts) -> tuple[Node, Node, list[Node]]:
    """The first and the last value of its variable, as in `span`, and the tests that these do not stand for."""
    first, last, left = ZERO, loop.extent, list[Node]()
    for test in tests:
        gaps = list(_Solver(loop.var, facts).of_test(test))
        if not any(gap.slope(loop.var) for _, gap in gaps) or any(_is_far(gap, facts) for _, gap in gaps):
            left.append(test)
            continue
        for unless, gap in gaps:
            slope, rest = gap.slope(loop.var), gap.split(loop.var)[1]
            if not slope:
                left.append(make("or", unless, make("le", ZERO, gap.node())))
                continue
            steps = Polynomial.of(make("floordiv", rest.node(), const(abs(slope))))
            if slope > 0:
                first = make("max", first, make("where", unless, ZERO, (-steps).node()))
            else:
                last = make("min", last, make("where", unless, loop.extent, (steps + 1).node()))
    return first, last, [test for test in left if not facts.proves(test)]


@dataclass(frozen=True)
class _Solver:
    """Splits a test into gaps that hold together exactly where it does, and that are linear where they can be."""

    variable: Node
    facts: Facts

    def of_test(self, test: Node) -> Iterator[Gap]:
        if test.op in ("lt", "le", "eq") and test.args[0].kind == "int" and not find("reduce", test):
            gap = self.facts.exact(test.args[1]) - self.facts.exact(test.args[0])
            for side in (gap, -gap) if test.op == "eq" else (gap - (test.op == "lt"),):
                yield from self._of_gap(FALSE, side)

    def _of_gap(self, unless: Node, gap: Polynomial) -> Iterator[Gap]:
        gap = _nearer(gap, self.facts)
        moving = [atom for atom in gap.atoms if self.variable in atom.free]
        cases = (self._cases(gap, atom, len(moving) == 1) for atom in moving)
        if not (found := next(filter(None, cases), None)):
            yield unless, gap
            return
        for other, part in found:
            yield from self._of_gap(make("or", unless, other), part)

    def _cases(self, gap: Polynomial, atom: Node, is_alone: bool) -> list[Gap]:
        (factor, rest), exact = gap.split(atom), self.facts.exact
        if factor.constant and atom.op in ("min", "max", "where"):
            one, other = (factor * exact(arg) + rest for arg in atom.args[-2:])
            if atom.op == "where":
                test = atom.args[0]
                return [(make("not", test), one), (test, other)] * (self.variable not in test.free)
            if (atom.op == "min") == (factor.constant > 0):
                return [(FALSE, one), (FALSE, other)]
            for fixed, moving in ((one, other), (other, one)):
                if self.variable not in fixed.node().free and not _is_far(fixed, self.facts):
                    return [(make("le", ZERO, fixed.node()), moving)]
        if atom.op not in ("floordiv", "mod") or not _is_a_count(atom.args[1]):
            return []
        value, count = map(exact, atom.args)
        is_zero = make("le", atom.args[1], ZERO)  # then both give 0. Specialization folds this test
        of_zero = [(make("not", is_zero), rest)] * (is_zero is not FALSE)
        if atom.op == "mod":
            quotient = Polynomial.of(make("floordiv", *atom.args))
            return [(is_zero, factor * (value - count * quotient) + rest), *of_zero]
        for sign in (1, -1) if is_alone and not _is_far(rest, self.facts) else ():
            scale = factor * Polynomial.of(sign)
            if scale == count:
                steps = rest - Polynomial.of(make("mod", rest.node(), atom.args[1]))
            elif (scale.constant or 0) > 0:
                steps = Polynomial.of(make("floordiv", rest.node(), scale.node())) * count
            else:
                continue
            return [(is_zero, value + steps if sign > 0 else steps + count - 1 - value), *of_zero]
        return []


def _is_a_count(node: Node) -> bool:
    return node.op == "size" or (node.op == "const" and 0 < node.payload < 2**31)


def starting_at(first: Node, start: Node, variable: Node) -> Node:
    """A position in the form that `span(start + first, ...)` gives it."""
    return add((Polynomial.of(start) + Polynomial.of(first)).node(), variable)
