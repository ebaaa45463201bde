"""The rules for sums over pairs of rows and keys, as attention has. Their gradients are chains again.

Nothing is stored for a pair, so each chain works out the scores again. For out = sum(p * v) with p = softmax(q . k):

    d_v = sum over rows of p * d_out          d_score = p * (d_out . v - d_out . out)
    d_k = sum over rows of d_score * q        d_q = sum over keys of d_score * k
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..analysis.bounds import Facts
from ..analysis.exactness import stored_dtype
from ..analysis.gather import masks_and_factors
from ..analysis.safety import validity
from ..analysis.softmax import fraction
from ..ir import nodes
from ..ir.dtypes import F32, DType, DTypeVariable, choices
from ..ir.nodes import Node, all_of, const, find, flatten, make, mul, substitute
from ..ir.program import Loop, Store, sizes_in
from .averages import Average, as_average
from .flows import Flow, Shares, opened
from .products import direct_variables
from .ranges import position_in
from .rules import NOTHING
from .sides import summed, summed_for
from .stages import Stages
from .statistics import place_for

Rounding = DType | DTypeVariable | None


def entering(flow: Flow, loop: Loop, term: Node) -> Flow:
    """Into a sum over the loop."""
    inside = flow.passing(flow.value, loop=loop)
    return replace(inside, key=loop.var) if not flow.key and _has_many_pairs(flow, loop, term) else inside


def _has_many_pairs(flow: Flow, keys: Loop, term: Node) -> bool:
    """Whether the term has a product of rows and keys that would take memory quadratic in a length."""
    ceiling = Facts().within(*flow.loops).ceiling_of_extent(keys.extent)
    for product in find("reduce", term):
        left, right = _operands(product, keys.var)
        own = direct_variables(mul(*left)) - direct_variables(mul(*right)) if left and right else frozenset()
        if rows := [loop for loop in flow.loops if loop.var in own | (keys.extent.free & mul(*left).free)]:
            lengths = sizes_in(*(loop.extent for loop in rows))
            return not ceiling or any(size.runtime or size in lengths for size in sizes_in(ceiling))
    return False


def _operands(product: Node, key: Node) -> tuple[list[Node], list[Node]]:
    """The factors of a sum's term that vary along it: those without the key, and those with it."""
    depth, extent, term = product.args
    if (product.payload, product.kind) != ("sum", "float") or not nodes.is_fixed(extent):
        return [], []
    moving = [factor for factor in flatten(term, "mul") if depth in factor.free]
    left, right = ([factor for factor in moving if (key in factor.free) == side] for side in (False, True))
    return (left, right) if left and right else ([], [])


@dataclass(frozen=True)
class Pairs:
    """For one store of the forward."""

    stages: Stages
    store: Store
    is_active: Callable[[Node], bool]
    recalled: Callable[[Node], Node]  # puts loads in the place of the forward's values that are stored

    def shares(self, node: Node, flow: Flow) -> Shares:
        """None where the node is no such sum, and no part of a score."""
        if flow.key and (shares := self._of_a_part(node, flow, flow.key)):
            return shares
        if average := as_average(node):
            return self._of_average(average, node, flow)
        if (node.op, node.payload) != ("reduce", "sum"):
            return []
        return self._of_product(node, flow, flow.key) if flow.key else self._of_weighted_sum(node, flow)

    def _of_a_part(self, node: Node, flow: Flow, key: Node) -> Shares:
        """What a score takes from its row alone or from its key alone gets the sum over the other, from a chain."""
        if key not in node.free:
            of_rows = summed(flow, tuple(loop for loop in flow.loops if loop.var is not key))
            value = self._stored("d_row", F32, of_rows) or of_rows.value
            return [(node, of_rows.passing(value, make("ne", value, NOTHING)))]
        sides = [_operands(product, key) for product in find("reduce", flow.value)]
        lefts, rights = ([factor for side in sides for factor in side[at]] for at in (0, 1))
        rows = frozenset[Node]().union(*(one.free for one in lefts)) - _beside_the_position(key, *rights)
        if rows and not rows & _beside_the_position(key, node):
            return self._side(node, flow)
        return self._of_a_table(node, flow, key) if node.op == "load" else []

    def _of_a_table(self, load: Node, flow: Flow, key: Node) -> Shares:
        """As bias[h, bucket(s - j)] is. Each row adds into a table of its own, so that rows run side by side."""
        flow, tensor = replace(flow, key=None), load.payload
        moving = {at: Loop(nodes.var("entry"), tensor.shape[at]) for at, one in enumerate(load.args) if key in one.free}
        rows = tuple(loop for loop in flow.loops_of(load.free) if loop.var is not key)
        is_short = not any(size.runtime for loop in moving.values() for size in sizes_in(loop.extent))
        is_shared = any(load.args[at] is not position_in(key, load)[0] for at in moving)
        if not (is_short and is_shared and all(nodes.is_fixed(loop.extent) for loop in rows)):
            return [(load, flow)]
        tables = self._stored("d_tables", F32, Flow((*rows, *moving.values()), (), NOTHING))
        assert tables
        own, indices = flow.summed_to(load.free), (*(loop.var for loop in rows), *(load.args[at] for at in moving))
        value = make("add", make("load", *indices, payload=tables.payload), own.value)
        self.stages.add(Store(own.loops, own.tests, tables.payload, indices, value, self.store.line))
        entry = make(
            "load", *(moving[at].var if at in moving else one for at, one in enumerate(load.args)), payload=tensor
        )
        return [(entry, Flow((*rows, *moving.values()), (make("ne", tables, NOTHING),), tables))]

    def _of_average(self, average: Average, node: Node, flow: Flow) -> Shares:
        softmax = average.softmax
        keys = Loop(nodes.var(softmax.loop.var.payload.name), softmax.loop.extent)
        own = partial(substitute, replacements={softmax.loop.var: keys.var})
        (masks, score), value, of_rows = average.unmasked, own(average.value), softmax.weight().free
        flow = self._as_an_operand(flow, of_rows, average.rounding)
        mean = flow.passing(mul(flow.value, self.recalled(node))).summed_to(of_rows)
        mean = replace(mean, value=self._stored("mean", F32, mean) or mean.value)
        weight = own(average.weight_of(score))
        inside = replace(flow.passing(flow.value, own(all_of(masks)), keys), key=keys.var)
        by_weight = _for_each_pair(inside, value, of_rows | {keys.var})
        shares = self._side(value, inside.passing(mul(_rounded(weight, average.rounding), flow.value)))
        shares.append((own(score), by_weight.passing(mul(weight, make("sub", by_weight.value, mean.value)))))
        if softmax.sink:
            shares.append((softmax.sink, mean.passing(make("neg", mul(average.weight_of(softmax.sink), mean.value)))))
        return shares

    def _of_weighted_sum(self, node: Node, flow: Flow) -> Shares:
        keys, term = opened(node)
        masks, factors = masks_and_factors(term)
        weights, values = ([one for one in factors if bool(find("reduce", one)) == side] for side in (True, False))
        of_pairs = frozenset([keys.var]).union(keys.extent.free, *(one.free for one in (*weights, *masks)))
        weights += [one for one in values if one.free <= of_pairs]
        values = [one for one in values if not one.free <= of_pairs]
        if not (values and _has_many_pairs(flow, keys, mul(*weights))):
            return []
        weight, value = mul(*weights), mul(*values)
        flow = self._as_an_operand(flow, of_pairs, stored_dtype(weight))
        inside = replace(flow.passing(flow.value, all_of(masks), keys), key=keys.var)
        by_value = self._side(value, inside.passing(mul(weight, flow.value)))
        return [*by_value, (weight, _for_each_pair(inside, value, of_pairs))]

    def _of_product(self, node: Node, flow: Flow, key: Node) -> Shares:
        if not _operands(node, key)[0]:
            return []
        depth, term = opened(node)
        left, right = (
            mul(*side) for side in _operands(make("reduce", depth.var, depth.extent, term, payload="sum"), key)
        )
        if scales := [factor for factor in flatten(term, "mul") if depth.var not in factor.free]:
            return [(mul(make("reduce", depth.var, depth.extent, mul(left, right), payload="sum"), *scales), flow)]
        dtype = stored_dtype(left) if stored_dtype(left) == stored_dtype(right) else None
        # A factor that all pairs share waits for the sum, where it costs less and takes no f16 weight below its range.
        parts = fraction(flow.value)
        share, scale = (
            _quotient(*([one for one in part if bool(one.free) == varies] for part in parts))
            for varies in (True, False)
        )
        inside = flow.passing(flow.value, loop=depth)
        padding = _masks_of_keys(inside, right)
        by_left = replace(inside, tests=tuple(test for test in inside.tests if test not in padding))
        masked = make("where", all_of(padding), share, NOTHING)
        return [
            *self._side(left, by_left.passing(mul(_rounded(masked, dtype), right)), scale),
            *self._side(right, inside.passing(mul(_rounded(share, dtype), left)), scale),
        ]

    def _side(self, operand: Node, flow: Flow, scale: Node = const(1.0)) -> Shares:
        """A sum that is not the gradient of a tensor's own elements is stored, and goes on elementwise."""
        if not self.is_active(operand):
            return [(operand, flow)]
        if not (side := summed_for(operand, flow.map(self.recalled))):
            return [(operand, replace(flow, value=mul(flow.value, scale), key=None))]
        operand, flow = side
        if scale is not const(1.0):  # it may be 1 / 0 where there are no terms
            flow = flow.passing(make("where", make("ne", flow.value, NOTHING), mul(flow.value, scale), NOTHING))
        if operand.op == "load" and len(operand.args) == len(operand.free.intersection(operand.args)):
            return [(operand, flow)]
        value = self._stored("d_operand", F32, flow) or flow.value
        return [(operand, flow.passing(value, make("ne", value, NOTHING)))]  # the spec may never compute the others

    def _as_an_operand(self, flow: Flow, of_rows: frozenset[Node], dtype: Rounding) -> Flow:
        """The gradient of a sum over the keys meets the values in a product, so it is rounded as the weights are."""
        rows = {loop.var for loop in flow.loops_of(of_rows)}
        of_columns = [test for test in flow.tests if not test.free <= rows]
        value = make("where", all_of(of_columns), flow.value, NOTHING)
        flow = replace(flow, tests=tuple(test for test in flow.tests if test not in of_columns), value=value)
        dtype = dtype if _is_an_operands(dtype) else None
        if value.op == "load" and dtype in (None, value.payload.dtype):
            return flow
        return replace(flow, value=self._stored("d_sum", dtype or F32, flow) or _rounded(value, dtype))

    def _stored(self, name: str, dtype: DType | DTypeVariable, flow: Flow) -> Node | None:
        if not (place := place_for(flow.loops, self.store)):
            return None
        flow, (indices, shape) = flow.map(self.recalled), place
        tensor = self.stages.temp(name, dtype, shape)
        self.stages.add(store := Store(flow.loops, flow.tests, tensor, indices, flow.value, self.store.line))
        return store.target


def _beside_the_position(key: Node, *roots: Node) -> frozenset[Node]:
    """Their variables, without those that only say where a row's keys start."""
    position = position_in(key, *roots)[0]
    return frozenset[Node]().union(*(substitute(root, {position: key}).free for root in roots))


def _for_each_pair(flow: Flow, value: Node, of_pairs: frozenset[Node]) -> Flow:
    """The gradient of a weight."""
    return replace(flow.passing(mul(flow.value, value)).summed_to(of_pairs), key=flow.key)


def _masks_of_keys(flow: Flow, right: Node) -> list[Node]:
    """Tests such as mask[b, j]. They go into the weights, or else no key could be copied as it is stored."""
    if any(flow.key in check.free for check in validity(right, Facts().within(*flow.loops))):
        return []
    own = [test for test in flow.tests if test.free <= right.free]
    return [test for test in own if any(flow.key in load.free for load in find("load", test))]


def _quotient(above: Sequence[Node], below: Sequence[Node]) -> Node:
    whole = mul(*above) if above else const(1.0)
    return make("div", whole, mul(*below)) if below else whole


def _is_an_operands(dtype: Rounding) -> bool:
    return bool(dtype and dtype.kind == "float" and not any(one.is_narrow for one in choices(dtype)))


def _rounded(value: Node, dtype: Rounding) -> Node:
    return make("cast", value, payload=dtype) if _is_an_operands(dtype) else value
