"""Proves inequalities between integer expressions. "Not proved" is always a safe answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeVar

from ..ir.nodes import LOWEST, ZERO, Node, const, flatten, is_fixed, make
from ..ir.program import Loop
from .limits import MOST_SIZE, Limits, declared_range, fits, is_last, range_of
from .polynomial import Polynomial

_STEPS, _DEPTH = 400, 24  # the search for one proof gives up here
_LOOSE = 2**30  # a bound with such a constant says less than one with a size
_MODEST_DATA = -(2**47), 2**47
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Facts:
    """What holds at a place in a body: its loops' ranges and the conditions on the way there.

    A value of a refined tensor is taken to be in range; kernels check it where they load it.
    """

    ranges: dict[Node, tuple[Node, Node]] = field(default_factory=dict)  # both ends included
    nonnegative: tuple[Polynomial, ...] = ()
    limits: Limits = field(default_factory=lambda: Limits({}), compare=False)
    _answers: dict[Any, Any] = field(default_factory=dict, compare=False)  # shared by all with these ranges

    def within(self, *loops: Loop) -> Facts:
        return self._with_ranges(self.ranges | {loop.var: range_of(loop) for loop in loops})

    def ranging(self, variable: Node, low: Node, high: Node) -> Facts:
        return self._with_ranges(self.ranges | {variable: (low, high)})

    def _with_ranges(self, ranges: dict[Node, tuple[Node, Node]]) -> Facts:
        return replace(_of_ranges(tuple(ranges.items())), nonnegative=self.nonnegative)

    def _once(self, question: tuple[Any, ...], answer: Callable[[], Answer]) -> Answer:
        """Expressions share their parts, so the same question comes many times."""
        if (key := (self.nonnegative, *question)) not in self._answers:
            self._answers[key] = answer()
        found: Answer = self._answers[key]
        return found

    def exact(self, node: Node) -> Polynomial:
        """A polynomial with the node's value. Arithmetic that may wrap is an atom, of which nothing is known."""
        return Polynomial.atom(node) if self.limits.may_wrap(node) else Polynomial.of(node)

    def given(self, conditions: Iterable[Node]) -> Facts:
        known = self
        for condition in (leaf for whole in conditions for leaf in flatten(whole, "and")):
            if condition.op not in ("lt", "le", "eq", "ne") or condition.args[0].kind != "int":
                continue
            gap = self.exact(condition.args[1]) - self.exact(condition.args[0])
            learned = {"lt": [gap - 1], "le": [gap], "eq": [gap, -gap]}.get(condition.op)
            if learned is None:
                learned = [side - 1 for side in (gap, -gap) if known.proves_nonnegative(side)]
            known = replace(self, nonnegative=tuple(dict.fromkeys([*known.nonnegative, *learned])))
        return known

    def proves(self, condition: Node) -> bool:
        if condition.op == "const":
            return bool(condition.payload)
        if condition.op in ("and", "or"):
            combined = all if condition.op == "and" else any
            return self._once((condition,), lambda: combined(map(self.proves, condition.args)))
        if condition.op not in ("lt", "le", "ne") or condition.args[0].kind != "int":
            return False
        gap = self.exact(condition.args[1]) - self.exact(condition.args[0])
        if condition.op == "ne":
            return self.proves_nonnegative(gap - 1) or self.proves_nonnegative(-gap - 1)
        return self.proves_nonnegative(gap - (condition.op == "lt"))

    def proves_nonnegative(self, value: Polynomial) -> bool:
        steps = iter(range(_STEPS))

        def prove(value: Polynomial, facts: tuple[Polynomial, ...], depth: int) -> bool:
            if next(steps, None) is None or depth > _DEPTH:
                return False
            atom = _innermost(value)
            if atom is None and all(factor >= 0 for factor in value.terms.values()):
                return True
            for fact in facts:
                useful = any(
                    monomial and factor * value.terms.get(monomial, 0) > 0 for monomial, factor in fact.terms.items()
                )
                if useful and prove(value - fact, tuple(other for other in facts if other is not fact), depth + 1):
                    return True
            if atom is None:
                return False
            factor, rest = value.split(atom)
            for upper, sign in ((False, factor), (True, -factor)):
                if atom not in factor.atoms and prove(sign, facts, depth + 1):
                    return any(prove(factor * end + rest, facts, depth + 1) for end in self._ends(atom, upper))
            return False

        return self._once((value,), lambda: prove(value, self.nonnegative, 0))

    def ceiling(self, node: Node) -> Node | None:
        """An upper bound made of sizes alone."""
        bound = self._bound(self.exact(node), upper=True)
        return bound.node() if bound is not None and fits(self.limits.of_polynomial(bound)) else None

    def ceiling_of_extent(self, extent: Node) -> Node | None:
        """A spec promises that a loop's bounds do not wrap, whatever the types of the data in them allow."""
        modest = Facts(self.ranges, self.nonnegative, Limits(self.ranges, data=_MODEST_DATA))
        return self.ceiling(extent) or modest.ceiling(extent)

    def interval(self, node: Node) -> tuple[int, int] | None:
        """Constant bounds, both included."""
        low, high = (end and end.constant for end in (self._bound(self.exact(node), side) for side in (False, True)))
        return (low, high) if isinstance(low, int) and isinstance(high, int) else None

    def _bound(self, value: Polynomial, upper: bool) -> Polynomial | None:
        return self._once((value, upper), lambda: self._find_bound(value, upper))

    def _find_bound(self, value: Polynomial, upper: bool) -> Polynomial | None:
        atom = next((atom for atom in sorted(value.atoms, key=_order, reverse=True) if not is_fixed(atom)), None)
        if atom is None:
            return value
        factor, rest = value.split(atom)
        grows = self.proves_nonnegative(factor)
        if atom in factor.atoms or not (grows or self.proves_nonnegative(-factor)):
            return None
        bounds = (self._bound(factor * end + rest, upper) for end in self._ends(atom, upper == grows))
        found = [bound for bound in bounds if bound is not None]

        def looseness(bound: Polynomial) -> tuple[bool, int, int, int]:
            offset = bound.terms.get((), 0) * (1 if upper else -1)
            weight = sum(abs(factor) for monomial, factor in bound.terms.items() if monomial)
            return offset > _LOOSE, len(bound.atoms), weight, offset

        return min(found, key=looseness, default=None)

    def _ends(self, atom: Node, upper: bool) -> Iterator[Polynomial]:
        """Bounds of an atom, each true by itself."""
        op, args = atom.op, atom.args
        if any(atom in fact.atoms for fact in self.nonnegative):  # or proofs about its operands would come back here
            others = tuple(fact for fact in self.nonnegative if atom not in fact.atoms)
            yield from replace(self, nonnegative=others)._ends(atom, upper)
        elif ends := self.ranges.get(atom) or declared_range(atom):
            yield self.exact(ends[1].args[0]) - 1 if upper and is_last(ends[1]) else self.exact(ends[upper])
        elif op == ("min" if upper else "max"):
            yield from map(self.exact, args)
        elif op in ("min", "max", "where"):
            yield from self._common_bound(args[-2:], upper)
        elif op == "lookup":
            yield Polynomial.of((max if upper else min)(atom.payload))
        elif op == "int" and args[0].kind == "bool":
            yield Polynomial.of(int(upper))
        elif op == "abs" and not upper and self.limits.of(args[0])[0] > LOWEST:
            yield Polynomial.of(0)
        elif op == "and":
            masks = [mask for mask in map(self.exact, args) if self.proves_nonnegative(mask)]
            yield from (mask if upper else Polynomial.of(0) for mask in masks)
        elif op == "mod" and (self.proves(make("lt", ZERO, args[1])) or self._multiples_above(*args)):
            yield self.exact(args[1]) - 1 if upper else Polynomial.of(0)
        elif op == "floordiv" and self.proves(make("le", ZERO, args[1])):
            yield from self._quotient_ends(*args, upper=upper)
        elif op == "shr" and args[1].op == "const" and 0 <= args[1].payload < 63:
            yield from self._quotient_ends(args[0], const(1 << args[1].payload), upper=upper)

    def _quotient_ends(self, value: Node, divisor: Node, *, upper: bool) -> Iterator[Polynomial]:
        end = self._bound(self.exact(value), upper)
        if end is not None and end.constant is not None and divisor.op == "const":
            is_guarded = not upper and end.constant < 0 and self.proves(make("le", ZERO, value))  # from its sentinel
            yield Polynomial.of(0 if is_guarded else divisor.payload and end.constant // divisor.payload)
        elif upper and end is not None and (quotient := _quotient(end, divisor)):
            yield quotient
        elif upper and (count := self._multiples_above(value, divisor)):
            yield count - 1
        elif self.proves(make("le", ZERO, value)):
            yield self.exact(value) if upper else Polynomial.of(0)

    def _multiples_above(self, value: Node, divisor: Node) -> Polynomial | None:
        """A q with 0 <= value < q * divisor, for a divisor of run-time sizes. That one is then not 0."""
        step = self.exact(divisor)
        if {atom.op for atom in step.atoms} != {"size"} or not self.proves(make("le", ZERO, divisor)):
            return None
        end = self._bound(self.exact(value), upper=True)
        return (end + 1).divided_by(step) if end and self.proves(make("le", ZERO, value)) else None

    def _common_bound(self, values: tuple[Node, ...], upper: bool) -> Iterator[Polynomial]:
        ends = [self._bound(self.exact(value), upper) for value in values]
        for end in ends:
            if end is not None and all(
                other is not None and self.proves_nonnegative(end - other if upper else other - end) for other in ends
            ):
                yield end

    def fits_int32(self, node: Node) -> bool:
        for upper in (False, True):
            bound = self._bound(self.exact(node), upper)
            if bound is None or any(atom.op != "size" for atom in bound.atoms):
                return False
            if sum(abs(factor) * MOST_SIZE ** len(monomial) for monomial, factor in bound.terms.items()) >= 2**31:
                return False
        return True


@lru_cache(256)
def _of_ranges(ranges: tuple[tuple[Node, tuple[Node, Node]], ...]) -> Facts:
    """Every pass asks about the same loops, and gets the answers that the others have found."""
    outer = _of_ranges(ranges[:-1]).limits if ranges else Limits({})
    return Facts(dict(ranges), (), outer.within(dict(ranges)))


def _quotient(value: Polynomial, count: Node) -> Polynomial | None:
    """value // count, if all of its terms but the constant one are multiples of the count."""
    step = count.payload if count.op == "const" else 0
    if step < 1 or any(factor % step for monomial, factor in value.terms.items() if monomial):
        return None
    return Polynomial({monomial: factor // step for monomial, factor in value.terms.items() if factor // step})


def _order(atom: Node) -> tuple[int, int]:
    """An atom's bounds name only outer loops and its own operands, so the largest here is replaced first."""
    return max((variable.serial for variable in atom.free), default=-1), atom.depth


def _innermost(value: Polynomial) -> Node | None:
    return max((atom for atom in value.atoms if atom.op != "size"), key=_order, default=None)
