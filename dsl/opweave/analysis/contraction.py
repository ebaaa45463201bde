"""The pattern that matrix schedules match: output axes, a contraction and an epilogue.

    store[...] = epilogue(sum over depth of left(row, depth) * right(column, depth))

Both operands may also depend on batch axes, on the row's key, and on the column's segment. Rows that share a key
share the right operand, so they are grouped by it; columns that share a segment share the left one.

The epilogue may use a second, shorter sum over the same rows and columns. That side sum has its own depth and key.
A second sum with the same left operand may run as a twin instead, and both may have a side sum added to them.
Further stores may follow from the same sums.

If the depth has a key instead, that is a batch axis, and a tile's depth is the items that have it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from ..ir import nodes
from ..ir.dtypes import BF16, F16, F32, FP8, I8, I32, DType
from ..ir.groups import NO_KEY
from ..ir.nodes import ONE, TRUE, ZERO, Node, all_of, find, flatten, make, mul, neutral, rewriter, substitute, walk
from ..ir.program import Loop, Store, Tensor
from ..ir.text import text
from .access import run_along
from .bounds import Facts
from .conflicts import colliding_loops
from .depth_keys import DepthKey, with_depth_key
from .exactness import holds, magnitude, reads_codes
from .factors import hoist_factors
from .limits import declared_range
from .nests import boxed, ceiling_of, in_storage_order
from .pattern import NoMatch, Product
from .reach import tests_before
from .row_keys import CombinedKey, RowKey, combined_key, follows_from, plain_keys
from .safety import checked_key, store_validity
from .teams import Group

_EXACT_SUM = 2**23  # tensor cores add whole numbers in f32 exactly up to here
_SHORTEST_EXACT_DEPTH = 128
_FULL_COLUMNS = 64
LONGEST_MASKED = 256  # of a depth whose parts have lengths from the data


@dataclass(frozen=True)
class ColumnSegments:
    var: Node
    source: Tensor | tuple[int, ...]


@dataclass(frozen=True)
class Twin:
    right: Node
    result: Node
    side: Contraction | None = None  # with the key and the depth of the main product's


@dataclass(frozen=True)
class Follower:
    """A further store, in terms of the row, the column and the sum. It has its own checks for bad values."""

    store: Store
    group: Group | None  # a reduction over neighbouring columns, which it stores once for them all


@dataclass(frozen=True, eq=False)
class Contraction(Product):
    """The extents of its columns and its depth may vary between tiles."""

    row: Loop
    column_ceiling: Node
    depth_ceiling: Node | None
    key: RowKey | None
    segments: ColumnSegments | None
    needed: Node  # whether a tile's epilogue uses the sum at all
    byte_dtype: DType | None = None  # an 8-bit one that does too
    exact_depth: int = 0  # if the sum is an i32: so many terms at a time are exact in f32
    side: Contraction | None = None  # its `result` is in this one's `store`
    sum_dtype: DType = F32  # narrower for a side sum that the spec rounds before any use
    is_added: bool = False  # a side sum that, in the tiles that need it, is used only added to the main one
    depth_key: DepthKey | None = None
    twin: Twin | None = None
    followers: tuple[Follower, ...] = ()
    is_stored: bool = True  # otherwise only the followers use the value of `store`

    @property
    def epilogue(self) -> list[Node]:
        """All that it computes and touches."""
        stores = [self.store, *(follower.store for follower in self.followers)]
        terms = [follower.group.term for follower in self.followers if follower.group]
        return [*(node for store in stores for node in (*store.inputs, store.target)), *terms]

    def map_epilogue(self, rewrite: Callable[[Node], Node]) -> Contraction:
        followers = tuple(
            Follower(one.store.map(rewrite), one.group and replace(one.group, term=rewrite(one.group.term)))
            for one in self.followers
        )
        return replace(self, store=self.store.map(rewrite), followers=followers)

    @property
    def written(self) -> list[Tensor]:
        return [self.store.tensor] * self.is_stored + [follower.store.tensor for follower in self.followers]

    @property
    def group_length(self) -> int:
        return max((follower.group.length for follower in self.followers if follower.group), default=0)

    @property
    def total(self) -> DType:
        return I32 if self.exact_depth else F32

    @property
    def sides(self) -> list[Contraction]:
        return [one.side for one in (self, self.twin) if one and one.side]

    @property
    def is_decoded(self) -> bool:
        return reads_codes(self.left) or reads_codes(self.right)

    @property
    def tile_vars(self) -> frozenset[Node]:
        return super().tile_vars | {part.var for part in (self.key, self.segments) if part}


def as_contraction(store: Store) -> Contraction:
    reductions = find("reduce", *store.inputs)
    if len(reductions) == 1 and reductions[0].payload == "sum" and (found := with_depth_key(store, reductions[0])):
        with suppress(NoMatch):
            return _by_groups(
                _as_product(replace(store, value=substitute(store.value, {reductions[0]: found[1]}))), found[0]
            )
    return _as_product(store)


def _by_groups(pattern: Contraction, key: DepthKey) -> Contraction:
    if pattern.key or pattern.exact_depth or not set(key.groups) <= set(pattern.batch):
        raise NoMatch("the key of its depth is no batch axis")
    member, item = key.members()
    left, right = (substitute(operand, {pattern.depth.var: item}) for operand in (pattern.left, pattern.right))
    facts = pattern.facts.within(member)
    return replace(pattern, depth=member, left=left, right=right, facts=facts, depth_key=key, byte_dtype=None)


def _as_product(store: Store) -> Contraction:
    store = store.map(rewriter(hoist_factors))
    reductions = find("reduce", *store.inputs)
    if len(reductions) not in (1, 2, 4):
        raise NoMatch(f"the stage has {len(reductions) or 'no'} reductions, not one, two or two pairs")
    for total in reductions:
        if total.payload != "sum" or total in walk(*store.inputs[:-1]):
            raise NoMatch("a reduction is not a sum in the stored value")
        if find("reduce", *total.args):
            raise NoMatch("one reduction is inside another")
        if total.kind == "int" and len(reductions) > 1:
            raise NoMatch("a sum of integers is one of two")
    if colliding_loops(store):
        raise NoMatch("two iterations may store to one element")
    loops = in_storage_order(store)[::-1]
    pairs = [(row, column) for column, row in itertools.permutations(loops, 2) if nodes.is_data_free(row.extent)]
    # Token counts make the best rows: kernels are specialized on their columns.
    pairs.sort(key=lambda pair: (pair[0].extent.op == "const", _is_narrow(pair[0], pair[1], reductions[0])))
    for combines, (row, column) in itertools.product((False, True), pairs):
        for segment in [None, *(node for node in find("segment", *reductions) if node.args[0] is column.var)]:
            patterns = [_pattern_of(store, total, row, column, segment, combines) for total in reductions]
            if found := all(patterns) and _joined(*filter(None, patterns)):
                return found
    raise NoMatch(_why_no_product(reductions, loops))


def _is_narrow(row: Loop, column: Loop, total: Node) -> bool:
    """Where both operands lie across the depth, either may be the left one, and tiles come lower than narrow."""
    if any(loop.extent.op != "const" for loop in (row, column)) or column.extent.payload >= _FULL_COLUMNS:
        return False
    loads = [load for load in find("load", total) if load.kind == "float" and total.args[0] in load.free]
    is_across = not any((run := run_along(load, total.args[0])) and run.contiguous for load in loads)
    return is_across and bool(row.extent.payload >= _FULL_COLUMNS)


def _why_no_product(reductions: list[Node], loops: list[Loop]) -> str:
    variables = {loop.var for loop in loops}
    for total in reductions:
        _, extent, term = total.args
        used = [factor for factor in flatten(term, "mul") if factor.free & variables]
        if len(total.free & variables) < 2:
            return f"the sum over {text(total.args[0])} depends on fewer than two loops, so it has no rows and columns"
        for index in (index for load in find("load", term) for index in load.args if len(index.free & variables) > 1):
            if plain := [one.payload.name for one in find("load", index) if not one.payload.refinement]:
                return f"{text(index)} mixes {plain[0]} with another loop; give it the type index(...), or its own axis"
        if mixed := [factor for factor in used if factor.free >= term.free & variables]:
            return f"{text(mixed[0])} depends on both the rows and the columns; make each factor depend on one of them"
        if extent.free:
            return f"the sum's length, {text(extent)}, differs between rows or columns; mask an operand with where()"
    return "no loop with fixed bounds serves as the rows of every sum"


def _pattern_of(
    store: Store, total: Node, row: Loop, column: Loop, segment: Node | None, combines: bool
) -> Contraction | None:
    keys = [
        None,
        *plain_keys(total, row, store),
        *filter(None, [combined_key(total, row, column, store) if combines else None]),
    ]
    return next(filter(None, (_with_roles(store, total, row, column, key, segment) for key in keys)), None)


def _joined(*patterns: Contraction) -> Contraction | None:
    """From the pattern of each of a store's sums."""

    def weight(at: int) -> tuple[bool, float]:
        ceiling = patterns[at].depth_ceiling
        return patterns[at].key is None, ceiling.payload if ceiling and ceiling.op == "const" else math.inf

    order = sorted(range(len(patterns)), key=weight)
    main = patterns[last := order[-1]]
    # Its store has the other sums in their first order.
    totals = dict(zip([at for at in range(len(patterns)) if at != last], find("reduce", main.store.value), strict=True))
    value, others = main.store.value, []
    for at in order[:-1]:
        value, other = _beside(value, totals[at], patterns[at])
        others.append(other)
    main = replace(main, store=replace(main.store, value=value))
    if len(others) < 2:
        return replace(main, side=_added_to(main.result, value, others[0])) if others else main
    *sides, second = others
    if not (twin := as_twin(main, second)):
        return None
    for one, other in (sides, sides[::-1]):
        one, other = _added_to(main.result, value, one), _added_to(twin.result, value, other)
        if one.is_added and other.is_added and _is_alike(one, other):
            return replace(main, side=one, twin=replace(twin, side=other))
    return None


def _beside(value: Node, total: Node, side: Contraction) -> tuple[Node, Contraction]:
    """The main product's value with a stand-in for that sum, and the sum's pattern with that as its result."""
    stand_in = nodes.var("side", "float")
    casts = [node for node in find("cast", value) if node.args[0] is total and node.kind == "float"]
    is_rounded = bool(casts) and total not in walk(substitute(value, {casts[0]: stand_in}))
    key, facts = side.key, side.facts
    if key and facts.given([side.needed]).proves(make("le", ZERO, key.var)):
        key, facts = replace(key, stores_unkeyed=False), facts.ranging(key.var, ZERO, facts.ranges[key.var][1])
    # A test that varies within one of its tiles could leave a row the main sum alone.
    tests = tests_before(side.store.value, side.result)
    is_uniform = all(test.free <= side.tile_vars or (key and follows_from(key, test)) for test in tests)
    return substitute(value, {casts[0] if is_rounded else total: stand_in}), replace(
        side,
        key=key,
        facts=facts,
        result=stand_in,
        store=replace(side.store, value=stand_in),
        sum_dtype=casts[0].payload if is_rounded else F32,
        is_added=is_uniform,
    )


def _added_to(main: Node, value: Node, side: Contraction) -> Contraction:
    """It stays `is_added` only if each use of either sum is a term beside the other."""

    def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
        terms = flatten(node, "add") if node.op == "add" else []
        rest = [term for term in terms if term not in (main, side.result)]
        is_pair = main in terms and side.result in terms and len(rest) == len(terms) - 2
        return nodes.add(nodes.var("total", "float"), *map(rewrite, rest)) if is_pair else None

    rewrite = rewriter(rule)
    merged = rewrite(substitute(value, dict.fromkeys(tests_before(value, side.result), TRUE)))
    return replace(side, is_added=side.is_added and not merged.free & {main, side.result})


def in_terms_of(pattern: Contraction, other: Contraction, root: Node) -> Node:
    """An expression of the other product's depth and key."""
    keys = {other.key.var: pattern.key.var} if pattern.key and other.key else {}
    return substitute(root, keys | {other.depth.var: pattern.depth.var})


def _is_alike(one: Contraction, other: Contraction) -> bool:
    """Whether the two have the same tiles, and the same depth in each."""
    sources = [pattern.key and (pattern.key.source, pattern.key.stores_unkeyed) for pattern in (one, other)]
    if sources[0] != sources[1] or one.segments or other.segments or one.dtype != other.dtype:
        return False
    return (one.needed, one.depth.extent) == tuple(
        in_terms_of(one, other, root) for root in (other.needed, other.depth.extent)
    )


def as_twin(main: Contraction, second: Contraction) -> Twin | None:
    """If both have the same left operand. Any rounding of the second sum is skipped."""
    if main.key and second.key:  # the second has lost the rows that its tests leave out
        second = replace(second, key=replace(second.key, stores_unkeyed=main.key.stores_unkeyed))
    if not _is_alike(main, second) or in_terms_of(main, second, second.left) is not main.left:
        return None
    return None if second.sum_dtype.is_narrow else Twin(in_terms_of(main, second, second.right), second.result)


def _operands(term: Node, row: Node, column: Node) -> tuple[Node, Node] | None:
    zero = neutral("sum", term.kind)
    if term.op == "where" and term.args[2] is zero and not term.args[0].free & {row, column}:
        inner = _operands(term.args[1], row, column)
        return inner and (make("where", term.args[0], inner[0], zero), make("where", term.args[0], inner[1], zero))
    right = [factor for factor in flatten(term, "mul") if column in factor.free]
    left = [factor for factor in flatten(term, "mul") if column not in factor.free]
    if not right or any(row in factor.free for factor in right) or not any(row in factor.free for factor in left):
        return None
    return mul(*left), mul(*right)


def _with_roles(
    original: Store, total: Node, row: Loop, column: Loop, chosen: Node | CombinedKey | None, segment: Node | None
) -> Contraction | None:
    key, combined = (None, chosen) if isinstance(chosen, CombinedKey) else (chosen, None)
    if combined:
        keyed = substitute(total, combined.in_a_sum)
        original, total = replace(original, value=substitute(original.value, {total: keyed})), keyed
    stand_ins = {node: nodes.var(name) for node, name in ((key, "key"), (segment, "segment")) if node}
    total = substitute(total, stand_ins)
    depth = Loop(*total.args[:2])
    operands = _operands(total.args[2], row.var, column.var)
    if operands is None or depth.extent.free & {row.var, column.var} or row.extent.free:
        return None

    # A row has a key only if it lies in the segment that the key is read from.
    implied = [make("le", ZERO, node) for node in find("segment", *key.args)] if key else []
    store = replace(original, guards=tuple(guard for guard in original.guards if guard not in implied))
    store = store.map(lambda node: substitute(node, stand_ins))
    facts = Facts().within(*store.loops)
    for node, variable in stand_ins.items():
        low, high = declared_range(node) or (ZERO, ZERO)
        may_be_none = node is key and (node.op == "segment" or node.payload.refinement.has_none)
        facts = facts.ranging(variable, low if may_be_none else ZERO, high)
    if combined:
        facts = facts.ranging(combined.var, nodes.const(NO_KEY), make("sub", combined.slots, ONE))
    guards = [leaf for guard in store.guards for leaf in flatten(guard, "and")] + store_validity(store, facts)
    if not all(map(_checks_few_extents, find("reduce", *guards))):
        raise NoMatch("an operand is gathered along the summed axis, so every term needs a check")

    row_key = None
    if combined:
        key, stand_ins[combined.source] = combined.source, combined.var
        guards += [make("le", ZERO, combined.var)] * (make("le", ZERO, next(iter(combined.digits.values()))) in guards)
    if key:
        variable, highest = stand_ins[key], facts.ranges[stand_ins[key]][1]
        stores_unkeyed = not facts.given(guards).proves(make("le", ZERO, variable))
        facts = facts if stores_unkeyed else facts.ranging(variable, ZERO, highest)
        checked = checked_key(key, row)
        row_key = RowKey(variable, key, checked, Facts().ceiling(make("add", highest, ONE)) or ZERO, stores_unkeyed)
    tests = tests_before(store.value, total)
    if combined and row_key:
        row_key = replace(row_key, implied=tuple(make("le", ZERO, index) for index in combined.digits))
        tests += [make("le", ZERO, combined.var)] * any(follows_from(row_key, test) for test in tests)

    extents = {loop.var: loop.extent for loop in store.loops}
    others = [loop for loop in in_storage_order(original) if loop not in (row, column)]
    batch, box_guards = boxed(others, original)
    column_ceiling, column_extent = ceiling_of(column, original), extents[column.var]
    if row.var in column_extent.free:
        box_guards.append(make("lt", column.var, column.extent))
        column_extent = column_ceiling
    column = Loop(column.var, column_extent)
    facts = facts.within(*batch, column, depth)
    guards += [substitute(guard, stand_ins) for guard in box_guards]

    left, right = (operand if operand.kind == "float" else make("float", operand) for operand in operands)
    dtype = next((one for one in (F16, BF16) if holds(one, left, facts) and holds(one, right, facts)), F32)
    byte_dtype = next((one for one in (I8, *FP8) if holds(one, left, facts) and holds(one, right, facts)), None)
    is_alone = len(find("reduce", original.value)) == 1
    exact_depth = _exact_depth(left, right, depth, facts) if is_alone and dtype != F32 else 0
    if total.kind == "int" and not exact_depth:
        raise NoMatch("a sum of integers needs factors of about 8 bits, and a total that fits 32")
    result = nodes.var("sum", "int" if exact_depth else "float")
    facts = facts.ranging(result, nodes.const(1 - 2**31), nodes.const(2**31 - 1)) if exact_depth else facts
    tile_vars = {*stand_ins.values(), *(loop.var for loop in batch)}
    return Contraction(
        batch=tuple(batch),
        row=row,
        column=column,
        depth=depth,
        column_ceiling=column_ceiling,
        depth_ceiling=facts.ceiling(depth.extent),
        key=row_key,
        segments=ColumnSegments(stand_ins[segment], segment.payload) if segment else None,
        left=left,
        right=right,
        dtype=dtype,
        byte_dtype=byte_dtype if (byte_dtype == I8) == bool(exact_depth) else None,
        exact_depth=exact_depth,
        needed=all_of(test for test in tests if test.free <= tile_vars),
        result=result,
        store=replace(
            store,
            guards=tuple(guard for guard in dict.fromkeys(guards) if not facts.proves(guard)),
            value=substitute(store.value, {total: result if result.kind == total.kind else make("float", result)}),
        ),
        facts=facts,
    )


def _checks_few_extents(check: Node) -> bool:
    """As those of a mask along a short depth, which a tile or a row can go through."""
    varying = [load.payload.refinement for load in find("load", check) if check.args[0] in load.free]
    is_short = check.args[1].op == "const" and check.args[1].payload <= LONGEST_MASKED
    return is_short and bool(varying) and all(promise and promise.kind == "extent" for promise in varying)


def _exact_depth(left: Node, right: Node, depth: Loop, facts: Facts) -> int:
    most = magnitude(left, facts), magnitude(right, facts), magnitude(depth.extent, facts)
    if not (most[0] and most[1] and most[2]) or most[0] * most[1] * most[2] >= 2**31:
        return 0
    terms = min(4096, _EXACT_SUM // (most[0] * most[1]))
    return 1 << terms.bit_length() - 1 if terms >= _SHORTEST_EXACT_DEPTH else 0


def describe(pattern: Contraction) -> str:
    roles = [f"rows {text(pattern.row.var)}", f"columns {text(pattern.column.var)}", f"depth {text(pattern.depth.var)}"]
    roles += [f"batch {text(loop.var)}" for loop in pattern.batch]
    roles += [f"rows grouped by {text(pattern.key.source)}"] if pattern.key else []
    roles += [f"depth grouped by {text(pattern.depth_key.source)}"] if pattern.depth_key else []
    roles += ["columns in segments"] if pattern.segments else []
    names = " or ".join(dtype.name for dtype in (pattern.byte_dtype, pattern.dtype) if dtype)
    roles += ["a twin product with the same left operand"] if pattern.twin else []
    described = f"{', '.join(roles)}; {names} operands" + ", summed in i32" * (pattern.total == I32)
    return f"{described}; beside it a sum with {describe(pattern.side)}" if pattern.side else described
