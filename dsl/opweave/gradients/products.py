"""Keeps the gradients of a matrix product matrix products, by storing their operands and results as the spec's are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..analysis.exactness import stored_dtype
from ..ir import nodes
from ..ir.dtypes import F32, DType, choices
from ..ir.nodes import Node, all_of, find, flatten, make, substitute
from ..ir.program import Loop, Store, sizes_in
from ..transforms.editing import box_of, over
from .flows import Flow
from .rules import NOTHING
from .stages import Stages


@dataclass(frozen=True)
class Products:
    stages: Stages

    def as_an_operand(self, store: Store, node: Node, flow: Flow) -> Flow:
        """A product's gradient is an operand of further products, so it is rounded as its own operands are.

        What is added to the product, such as a bias, has the same gradient and loads it too.
        """
        terms = (term for term in flatten(node, "add") if (term.op, term.payload) == ("reduce", "sum"))
        dtype = next(filter(None, (operands_dtype(term) for term in terms if term.free == node.free)), None)
        if flow.value.op == "load" or not dtype:
            return self._behind_an_activation(store, node, flow)
        stored = self._stored(store, "d_product", dtype, flow.loops, flow.value, flow.tests)
        return replace(
            flow, value=stored or (flow.value if node.op == "add" else make("cast", flow.value, payload=dtype))
        )

    def _behind_an_activation(self, store: Store, total: Node, flow: Flow) -> Flow:
        """A convolution's gradients are sums too, and each of their terms would compute the convolution again."""
        is_for_each_element = total.op == "reduce" and total.free == {loop.var for loop in store.loops}
        if not (is_for_each_element and total in nodes.walk(flow.value)):
            return flow
        return replace(flow, value=self._stored(store, "d_sum", F32, flow.loops, flow.value, flow.tests) or flow.value)

    def by_key(self, store: Store, load: Node, flow: Flow) -> Flow:
        """Of sum(sum(d[t, j, n] * w[ids[t, j], n, k] for n) for j), the inner sums are a product with rows (t, j)."""
        indices = find("load", *(index for one in find("load", flow.value) for index in one.args))
        keys = frozenset[Node]().union(*(index.free for index in indices if _is_key(index)))
        inner, outer, tests = flow.value, list[Loop](), [*flow.tests]
        while (inner.op == "where" and inner.args[2] is NOTHING) or (inner.op == "reduce" and inner.args[0] in keys):
            if inner.op == "where":
                tests, inner = [*tests, inner.args[0]], inner.args[1]
            else:
                outer, inner = [*outer, Loop(*inner.args[:2])], inner.args[2]
        if not (keys and (inner.op, inner.payload) == ("reduce", "sum") and (dtype := operands_dtype(inner))):
            return flow
        # A test of the whole sum is made after the products, so it cannot guard them.
        guards = [test for test in tests if inner not in nodes.walk(test)]
        rows, columns = ([loop for loop in flow.loops if (loop.var in keys) == side] for side in (True, False))
        if outer:
            stored = self._stored(store, "d_rows", dtype, (*rows, *outer, *columns), inner, guards=guards, summed=outer)
        else:  # rounded, it can wait in shared memory beside a longer product
            stored = make("cast", inner, payload=dtype) if dtype == load.payload.dtype else None
        return flow.map(partial(substitute, replacements={inner: stored})) if stored else flow

    def _stored(
        self, store: Store, name: str, dtype: DType, loops: Sequence[Loop], value: Node,
        masks: Sequence[Node] = (), guards: Sequence[Node] = (), summed: Sequence[Loop] = (),
    ) -> Node | None:  # fmt: skip
        """As in `store_reductions`, scratch grows with the store's own run-time sizes, or with one other."""
        box = [Loop(loop.var, size) for loop, size in zip(loops, box_of(loops)) if size]
        growing = {loop.var for loop in box if any(size.runtime for size in sizes_in(loop.extent))}
        is_quadratic = len(growing) > 1 and not growing <= {loop.var for loop in store.loops}
        if is_quadratic or len(box) < len(loops) or growing.intersection(loop.var for loop in summed):
            return None
        varying = {loop.var: loop.extent for loop in loops if not nodes.is_fixed(loop.extent)}
        outer = (test for test in masks if not test.free.intersection(varying))
        inside = all_of([*outer, *(make("lt", *pair) for pair in varying.items()), *masks])
        temp = self.stages.temp(name, dtype, [loop.extent for loop in box])
        self.stages.add(storing := over(store, box, make("where", inside, value, NOTHING), temp, guards))
        return storing.target


def operands_dtype(total: Node) -> DType | None:
    """Of a sum that is a matrix product, if both operands have one that is no code."""
    term = total.args[2]
    while (term.op, term.payload) == ("reduce", "sum"):
        term = term.args[2]
    factors = flatten(term, "mul")
    if len(factors) != 2 or any(direct_variables(total) <= direct_variables(factor) for factor in factors):
        return None
    left, right = map(stored_dtype, factors)
    return left if left and left == right and not any(one.is_narrow for one in choices(left)) else None


def direct_variables(root: Node) -> frozenset[Node]:
    """Those that it depends on other than through an index from the data, as w[ids[t], n, k] does on n and k."""
    found: dict[Node, frozenset[Node]] = {}
    for node in nodes.walk(root):
        below = frozenset[Node]().union(*(found[arg] for arg in node.args))
        found[node] = frozenset() if _is_key(node) else node.free if node.op == "var" else below & node.free
    return found[root]


def _is_key(node: Node) -> bool:
    return node.op == "segment" or (node.op == "load" and node.kind == "int" and bool(node.payload.refinement))
