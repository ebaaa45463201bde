"""The products in a chain's score, which tensor cores work out for a tile of rows and a slab of keys."""

from __future__ import annotations

from typing import NamedTuple

from ..ir.nodes import Node, const, find, flatten, mul, substitute, walk
from ..ir.program import Loop
from .chain_scales import without_scales
from .pattern import NoMatch


class Dot(NamedTuple):
    total: Node
    left: Node  # the factors without keys
    right: Node
    scales: tuple[Node, ...]

    @property
    def depth(self) -> Loop:
        return Loop(*self.total.args[:2])


def products_in(score: Node, key: Node, value: Node, column: Loop) -> tuple[Dot, Dot | None]:
    """The longest, and a second one if its right operand is the value. A slab then holds no third operand."""
    found = sorted(_products(score, key), key=lambda dot: -dot.depth.extent.payload)
    if not found:
        raise NoMatch("no sum in a score has a fixed length, a factor without keys and a factor with them")
    bare = (
        value.args[1] if value.op == "where" and value.args[2] is const(0.0) else value
    )  # its mask is the weight's too
    for dot in found if len(found) > 1 else ():
        if dot.depth.extent is column.extent and substitute(dot.right, {dot.depth.var: column.var}) is bare:
            return next(other for other in found if other is not dot), dot
    return found[0], None


def value_for_a_total(score: Node, key: Node, column: Node) -> tuple[Node, Loop] | None:
    """A total of scores has no values, so the right operand of its second product stands in, along that one's depth."""
    found = _products(score, key)
    if len(found) != 2 or len(find("reduce", score)) > 2:
        return None
    return substitute(found[1].right, {found[1].depth.var: column}), Loop(column, found[1].depth.extent)


def _products(score: Node, key: Node) -> list[Dot]:
    found = []
    for total in find("reduce", score):
        variable, extent, term = total.args
        if (total.payload, total.kind, extent.op) != ("sum", "float", "const") or find("reduce", term):
            continue
        is_inside = any(total in walk(other.args[2]) for other in find("reduce", score))
        sides = [[one for one in flatten(term, "mul") if (key in one.free) == side] for side in (False, True)]
        if all(sides) and variable in term.free and not is_inside:
            (left, of_left), (right, of_right) = (without_scales(mul(*side), {variable}) for side in sides)
            found.append(Dot(total, left, right, (*of_left, *of_right)))
    return found
