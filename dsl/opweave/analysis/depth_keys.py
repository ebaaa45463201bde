"""A key on the summed axis: `sum(where(ids[t] == e, x[t, m] * y[t, n], 0) for t)` takes only the terms of group e."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import nodes
from ..ir.dtypes import I32
from ..ir.groups import NO_KEY
from ..ir.nodes import ONE, Node, add, all_of, find, flatten, make, mul, neutral, substitute
from ..ir.program import Layout, Loop, Refinement, Store, Tensor
from .bounds import Facts
from .limits import declared_range
from .polynomial import Polynomial
from .row_keys import numbered


@dataclass(frozen=True)
class DepthKey:
    items: Loop  # the spec's own summed loop
    source: Node  # an item's key
    groups: tuple[Loop, ...]  # the store's loops, whose variables are the key's digits
    # These stand for the arrays of that name in the layout of `ir/groups.py`.
    order: Tensor
    starts: Tensor

    @property
    def slots(self) -> Node:
        return mul(*(loop.extent for loop in self.groups))

    def members(self) -> tuple[Loop, Node]:
        """The loop over a group's items, and the item at each."""
        number = numbered(self.groups)[0]
        first, last = (make("load", at, payload=self.starts) for at in (number, add(number, ONE)))
        member = Loop(nodes.var("member"), make("sub", last, first))
        return member, make("load", add(first, member.var), payload=self.order)


def with_depth_key(store: Store, total: Node) -> tuple[DepthKey, Node] | None:
    """With the sum as it is for the items of one group, which has no test."""
    items, term = Loop(*total.args[:2]), total.args[2]
    if term.op != "where" or term.args[2] is not neutral("sum", "float") or not nodes.is_fixed(items.extent):
        return None
    tests, own = flatten(term.args[0], "and"), {loop.var: loop for loop in store.loops if nodes.is_fixed(loop.extent)}
    indices: dict[Loop, Node] = {}
    for test in [test for test in tests if test.op == "eq"]:
        for variable, index in (test.args, test.args[::-1]):
            is_of_the_item = index.free == {items.var} and not (index.is_data_free or find("reduce", index))
            if variable in own and own[variable] not in indices and is_of_the_item:
                indices[own[variable]] = index
                tests.remove(test)
    groups = tuple(loop for loop in store.loops if loop in indices)
    if not groups or any(test.free - {items.var} or find("reduce", test) for test in tests):
        return None
    names = {indices[loop]: loop.var for loop in groups}
    tests = [test for test in tests if not Facts().within(*groups, items).proves(substitute(test, names))]
    source = _source([Loop(indices[loop], loop.extent) for loop in groups], tests)
    slots, plain = mul(*(loop.extent for loop in groups)), Layout(0)
    order = Tensor(
        "order", I32, (items.extent,), "temp", Refinement("index", items.extent, is_sorts=True), layout=plain
    )
    places = Refinement("extent", items.extent, is_sorts=True)
    starts = Tensor("starts", I32, (add(slots, ONE),), "temp", places, layout=plain)
    whole = make("reduce", items.var, items.extent, substitute(term.args[1], names), payload="sum")
    return DepthKey(items, source, groups, order, starts), whole


def _source(digits: list[Loop], tests: list[Node]) -> Node:
    """Spelled as the key of rows would be, so that one sort serves both."""
    index, size = digits[0].var, digits[0].extent
    is_key = index.op == "segment" or (index.op == "load" and index.payload.refinement)
    ends = declared_range(index) if is_key and len(digits) == 1 and not tests else None
    if ends and Polynomial.of(ends[1]) + 1 == Polynomial.of(size):
        return index
    number, inside = numbered(digits)
    return make("where", all_of([inside, *tests]), number, nodes.const(NO_KEY))
