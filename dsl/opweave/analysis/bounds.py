"""Proves inequalities between integer expressions. "Not proved" is always a safe answer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..ir.dtypes import DType
from ..ir.nodes import ONE, ZERO, Node, const, flatten, make
from ..ir.program import Loop, Tensor
from .polynomial import Polynomial

MOST_SIZE = 2**31 - 2**16  # leaves an int32 loop counter room to step past the end
_STEPS, _DEPTH = 400, 24  # the search for one proof gives up here


@dataclass(frozen=True)
class Facts:
    """What holds at a place in a body: its loops' ranges and the conditions on the way there.

    A value of a refined tensor is taken to be in range; kernels check it where they load it.
    """

    ranges: dict[Node, tuple[Node, Node]] = field(default_factory=dict)  # both ends included
    nonnegative: tuple[Polynomial, ...] = ()

    def within(self, *loops: Loop) -> Facts:
        ranges = {loop.var: (ZERO, make("sub", loop.extent, ONE)) for loop in loops}
        return Facts(self.ranges | ranges, self.nonnegative)

    def ranging(self, variable: Node, low: Node, high: Node) -> Facts:
        return Facts(self.ranges | {variable: (low, high)}, self.nonnegative)

    def given(self, conditions: Iterable[Node]) -> Facts:
        known = self
        for condition in (leaf for whole in conditions for leaf in flatten(whole, "and")):
            if condition.op not in ("lt", "le", "eq", "ne") or condition.args[0].kind != "int":
                continue
            gap = Polynomial.of(condition.args[1]) - Polynomial.of(condition.args[0])
            learned = {"lt": [gap - 1], "le": [gap], "eq": [gap, -gap]}.get(condition.op)
            if learned is None:
                learned = [side - 1 for side in (gap, -gap) if known.proves_nonnegative(side)]
            known = Facts(self.ranges, (*known.nonnegative, *learned))
        return known

    def proves(self, condition: Node) -> bool:
        if condition.op == "const":
            return bool(condition.payload)
        if condition.op in ("and", "or"):
            return (all if condition.op == "and" else any)(map(self.proves, condition.args))
        if condition.op not in ("lt", "le", "ne") or condition.args[0].kind != "int":
            return False
        gap = Polynomial.of(condition.args[1]) - Polynomial.of(condition.args[0])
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

        return prove(value, self.nonnegative, 0)

    def ceiling(self, node: Node) -> Node | None:
        """An upper bound made of sizes alone."""
        bound = self._bound(Polynomial.of(node), upper=True)
        return None if bound is None else bound.node()

    def interval(self, node: Node) -> tuple[int, int] | None:
        """Constant bounds, both included."""
        low, high = (end and end.constant for end in (self._bound(Polynomial.of(node), side) for side in (False, True)))
        return (low, high) if isinstance(low, int) and isinstance(high, int) else None

    def _bound(self, value: Polynomial, upper: bool) -> Polynomial | None:
        atom = next((atom for atom in sorted(value.atoms, key=_order, reverse=True) if not _is_of_sizes(atom)), None)
        if atom is None:
            return value
        factor, rest = value.split(atom)
        grows = self.proves_nonnegative(factor)
        if atom in factor.atoms or not (grows or self.proves_nonnegative(-factor)):
            return None
        bounds = (self._bound(factor * end + rest, upper) for end in self._ends(atom, upper == grows))
        found = [bound for bound in bounds if bound is not None]
        return min(found, key=lambda bound: len(bound.atoms), default=None)

    def _ends(self, atom: Node, upper: bool) -> Iterator[Polynomial]:
        """Bounds of an atom, each true by itself."""
        op, args = atom.op, atom.args
        if any(atom in fact.atoms for fact in self.nonnegative):  # or proofs about its operands would come back here
            others = tuple(fact for fact in self.nonnegative if atom not in fact.atoms)
            yield from Facts(self.ranges, others)._ends(atom, upper)
        elif ends := self.ranges.get(atom) or declared_range(atom):
            yield Polynomial.of(ends[upper])
        elif op == ("min" if upper else "max"):
            yield from map(Polynomial.of, args)
        elif op in ("min", "max", "where"):
            yield from self._common_bound(args[-2:], upper)
        elif op == "lookup":
            yield Polynomial.of((max if upper else min)(atom.payload))
        elif op == "int" and args[0].kind == "bool":
            yield Polynomial.of(int(upper))
        elif op == "abs" and not upper:
            yield Polynomial.of(0)
        elif op == "and":
            masks = [mask for mask in map(Polynomial.of, args) if self.proves_nonnegative(mask)]
            yield from (mask if upper else Polynomial.of(0) for mask in masks)
        elif op == "mod" and self.proves(make("lt", ZERO, args[1])):
            yield Polynomial.of(args[1]) - 1 if upper else Polynomial.of(0)
        elif op == "floordiv" and self.proves(make("le", ZERO, args[1])):
            end = self._bound(Polynomial.of(args[0]), upper)
            if end is not None and end.constant is not None and args[1].op == "const":
                yield Polynomial.of(make("floordiv", end.node(), args[1]))
            elif upper and end is not None and (quotient := _quotient(end, args[1])):
                yield quotient
            elif self.proves(make("le", ZERO, args[0])):
                yield Polynomial.of(args[0] if upper else 0)

    def _common_bound(self, values: tuple[Node, ...], upper: bool) -> Iterator[Polynomial]:
        ends = [self._bound(Polynomial.of(value), upper) for value in values]
        for end in ends:
            if end is not None and all(
                other is not None and self.proves_nonnegative(end - other if upper else other - end) for other in ends
            ):
                yield end

    def fits_int32(self, node: Node) -> bool:
        for upper in (False, True):
            bound = self._bound(Polynomial.of(node), upper)
            if bound is None or any(atom.op != "size" for atom in bound.atoms):
                return False
            if sum(abs(factor) * MOST_SIZE ** len(monomial) for monomial, factor in bound.terms.items()) >= 2**31:
                return False
        return True


def declared_range(node: Node) -> tuple[Node, Node] | None:
    """The values that a refined load, a segment number or a code can take in a kernel; a bad index reads as -1."""
    if node.op == "segment":
        if isinstance(node.payload, Tensor):
            return const(-1), make("sub", node.payload.segment_count, ONE)
        return ZERO, const(len(node.payload) - 1)
    if node.op == "load" and (refinement := node.payload.refinement):
        if refinement.kind == "index":
            return const(-1), make("sub", refinement.limit, ONE)
        return ZERO, refinement.limit
    if node.op == "bits":
        return ZERO, const(2**node.payload.bits - 1)
    dtype = node.payload.dtype if node.op in ("load", "field") else node.payload
    if node.op in ("load", "field", "cast") and isinstance(dtype, DType) and dtype.is_narrow and dtype.kind == "int":
        return const(dtype.ends[0]), const(dtype.ends[1])
    return None


def _quotient(value: Polynomial, count: Node) -> Polynomial | None:
    """value // count, if all of its terms but the constant one are multiples of the count."""
    step = count.payload if count.op == "const" else 0
    if step < 1 or any(factor % step for monomial, factor in value.terms.items() if monomial):
        return None
    return Polynomial({monomial: factor // step for monomial, factor in value.terms.items() if factor // step})


def _is_of_sizes(node: Node) -> bool:
    return node.op in ("size", "const") or (
        node.op not in ("load", "segment", "reduce", "bits") and bool(node.args) and all(map(_is_of_sizes, node.args))
    )


def _order(atom: Node) -> tuple[int, int]:
    """An atom's bounds name only outer loops and its own operands, so the largest here is replaced first."""
    return max((variable.serial for variable in atom.free), default=-1), atom.depth


def _innermost(value: Polynomial) -> Node | None:
    return max((atom for atom in value.atoms if atom.op != "size"), key=_order, default=None)
