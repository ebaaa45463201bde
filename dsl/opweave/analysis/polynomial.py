"""Integer expressions as polynomials over their non-polynomial parts, the atoms.

An expression equals its polynomial modulo 2^64. `Facts.exact` gives one that it equals outright.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import gcd

from ..ir.nodes import ZERO, Node, const, make, mul

Monomial = tuple[Node, ...]
_MOST_TERMS, _MOST_DEGREE = 64, 16  # a larger product stays an atom


@dataclass(frozen=True)
class Polynomial:
    terms: dict[Monomial, int]

    @staticmethod
    def of(node: Node | int) -> Polynomial:
        return Polynomial({(): node} if node else {}) if isinstance(node, int) else _expanded(node)

    @staticmethod
    def atom(node: Node) -> Polynomial:
        return Polynomial({(node,): 1})

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: Polynomial | int) -> Polynomial:
        terms = dict(self.terms)
        for monomial, factor in (Polynomial.of(other) if isinstance(other, int) else other).terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Polynomial({monomial: factor for monomial, factor in terms.items() if factor})

    def __neg__(self) -> Polynomial:
        return Polynomial({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        product = Polynomial({})
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                product += Polynomial({tuple(sorted(left + right, key=lambda atom: atom.serial)): a * b})
        return product

    @property
    def atoms(self) -> list[Node]:
        return list(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @property
    def degree(self) -> int:
        return max(map(len, self.terms), default=0)

    @property
    def constant(self) -> int | None:
        return None if self.atoms else self.terms.get((), 0)

    def split(self, atom: Node) -> tuple[Polynomial, Polynomial]:
        """(c, r) with self = c * atom + r, and no `atom` in r."""
        factor, rest = {}, {}
        for monomial, coefficient in self.terms.items():
            if atom in monomial:
                at = monomial.index(atom)
                factor[monomial[:at] + monomial[at + 1 :]] = coefficient
            else:
                rest[monomial] = coefficient
        return Polynomial(factor), Polynomial(rest)

    def divided_by(self, other: Polynomial) -> Polynomial | None:
        """If the other is one term, which divides each of these."""
        if len(other.terms) != 1:
            return None
        ((atoms, step),), quotient = other.terms.items(), self
        for atom in atoms:
            quotient, rest = quotient.split(atom)
            if rest.terms:
                return None
        if any(factor % step for factor in quotient.terms.values()):
            return None
        return Polynomial({monomial: factor // step for monomial, factor in quotient.terms.items()})

    def slope(self, variable: Node) -> int | None:
        """The constant step as `variable` grows by one, if there is one."""
        factor, rest = self.split(variable)
        return None if any(variable in atom.free for atom in rest.atoms) else factor.constant

    def divisor(self, multiples: dict[Node, int]) -> int:
        """A number that always divides the value, given that some atoms are multiples. 0 divides only 0."""
        common = 0
        for monomial, factor in self.terms.items():
            for atom in monomial:
                factor *= _divisor_of(atom, multiples)
            common = gcd(common, factor)
        return common

    def node(self) -> Node:
        total = ZERO
        for monomial, factor in sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0])):
            total = make("add" if factor > 0 else "sub", total, mul(*monomial, const(abs(factor))))
        return total


def _divisor_of(atom: Node, multiples: dict[Node, int]) -> int:
    if atom.op == "mod" and atom.args[1].op == "const":
        return gcd(_expanded(atom.args[0]).divisor(multiples), int(atom.args[1].payload), 2**64)
    return gcd(*atom.payload) if atom.op == "lookup" else multiples.get(atom, 1)


@lru_cache(8192)
def _expanded(node: Node) -> Polynomial:
    if node.op == "const":
        return Polynomial.of(int(node.payload))
    if node.op == "neg":
        return -_expanded(node.args[0])
    if node.op in ("add", "sub", "mul"):
        left, right = map(_expanded, node.args)
        if node.op != "mul":
            return left + (right if node.op == "add" else -right)
        if len(left.terms) * len(right.terms) <= _MOST_TERMS and left.degree + right.degree <= _MOST_DEGREE:
            return left * right
    return Polynomial.atom(node)
