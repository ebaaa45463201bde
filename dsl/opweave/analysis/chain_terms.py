"""Takes the term of a chain's sum apart, into a weight for each row and key, and a value for each key and column."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from ..ir.dtypes import BF16, F16
from ..ir.nodes import TRUE, Node, all_of, const, find, make, mul, walk
from ..ir.program import Loop, Store
from ..ir.softmax import Softmax, as_softmax
from .gather import masks_and_factors
from .keys import beside_the_start
from .nests import in_storage_order
from .pattern import NoMatch

_NOTHING = const(0.0)


class Parts(NamedTuple):
    column: Loop
    outside: list[Node]  # factors that do not vary with the key
    weight: Node
    value: Node
    softmax: Softmax | None


def parts_of(store: Store, total: Node) -> Parts:
    if (total.payload, total.kind) != ("sum", "float"):
        raise NoMatch("its outermost reduction is no sum of floats")
    keys, column = Loop(*total.args[:2]), _column(store, total)
    outside, weight, value = _factors(total, column)
    softmax = as_softmax(unrounded(weight), keys)
    if not softmax and any(as_softmax(node, keys) for node in walk(weight)):
        raise NoMatch("a softmax's weight is changed before it meets the values; change the scores instead")
    return Parts(column, outside, weight, value, softmax)


def unrounded(weight: Node) -> Node:
    if weight.op == "where" and weight.args[2] is _NOTHING:
        return make("where", weight.args[0], unrounded(weight.args[1]), _NOTHING)
    return weight.args[0] if weight.op == "cast" and weight.payload in (F16, BF16) else weight


def _loops_of_values(store: Store, total: Node) -> list[Loop]:
    inner = frozenset().union(*(node.free for node in find("reduce", total.args[2])), total.args[1].free)
    return [loop for loop in in_storage_order(store) if loop.var in total.free - inner]


def is_a_total(store: Store, total: Node) -> bool:
    """Of a row's scores. With a known number of keys, their products are a contraction's."""
    is_sum = (total.payload, total.kind) == ("sum", "float")
    return is_sum and total.args[1].op != "const" and not _loops_of_values(store, total)


def _column(store: Store, total: Node) -> Loop:
    fitting = _loops_of_values(store, total)
    if not fitting or fitting[-1].extent.op != "const":
        raise NoMatch("it has no columns: a loop of a fixed length that the values depend on and the scores do not")
    return fitting[-1]


def _factors(total: Node, column: Loop) -> tuple[list[Node], Node, Node]:
    """Those that do not vary with the key, the weight and the value."""
    key, _, term = total.args
    masks, factors = masks_and_factors(term)
    outside = [factor for factor in factors if not (key in factor.free or masks or find("reduce", factor))]
    free = partial(beside_the_start, Loop(*total.args[:2]), term)
    shared = frozenset([key]).union(*(free(factor) for factor in factors if column.var in factor.free))
    inside = [factor for factor in factors if factor not in outside]
    values = [factor for factor in inside if free(factor) <= shared and not find("reduce", factor)]
    weights = [factor for factor in inside if factor not in values]
    if not (values and weights) or any(column.var in node.free for node in (*weights, *masks)):
        raise NoMatch("a summed term is not a product of a weight without columns and a value")
    weight, value = mul(*weights), mul(*values)
    if of_keys := [mask for mask in masks if free(mask) <= shared and not find("reduce", mask)]:
        value = make("where", all_of(of_keys), value, _NOTHING)
    if (mask := all_of(masks)) is not TRUE:
        weight = make("where", mask, weight, _NOTHING)
    return outside, weight, value
