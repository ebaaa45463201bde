"""The pattern that `chain` matches: a contraction, a softmax or any function of its sums, and a contraction.

    dot(row, key)   = sum over depth of left(row, depth) * right(key, depth)
    store[...]      = epilogue(sum over keys in [first(row), last(row)) of weight(row, key) * value(key, column))

A weight is the score, an expression of the dot, or the softmax of the scores. The rows are all the loops that neither
`right` nor `value` depends on, so query heads that share keys are rows of one tile, as are a segment's positions.
A score may also use a second dot, of `second` with the values, as the gradients of queries and keys do.
The epilogue, and further stores of one element for each row, may use the softmax's statistics, as a logsumexp does.
"""

from __future__ import annotations

import itertools
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..ir import nodes
from ..ir.dtypes import BF16, F16, F32
from ..ir.nodes import ONE, ZERO, Node, add, anonymous, const, find, flatten, make, mul, substitute
from ..ir.program import Loop, Store
from ..ir.softmax import Softmax
from ..ir.text import text
from .axes import divides, group_lengths, split
from .bounds import Facts
from .chain_products import products_in, value_for_a_total
from .chain_scales import without_scales
from .chain_terms import Parts, is_a_total, parts_of, unrounded
from .conflicts import colliding_loops
from .exactness import holds, stored_dtype
from .keys import numbered, within_masks
from .limits import MOST_SIZE
from .nests import boxed, in_storage_order
from .pattern import NoMatch, Product
from .rounds import without_rounds
from .safety import store_validity
from .segmented import Segments, with_segment_loop
from .softmax import Scores, logsumexp_of

MOST_LENGTH = 1024  # of the depth and of the columns, which a GPU's block keeps in registers
_LONGEST_SCORE = 256  # the statistics of a longer product are a contraction's, if all its rows have the same keys
_NOTHING, _NO_SCORE = const(0.0), const(-math.inf)


@dataclass(frozen=True, eq=False)
class Chain(Product):
    rows: tuple[Loop, ...]  # the slowest first
    key: Node
    first: Node
    last: Node
    most_keys: Node | None  # a ceiling of `last`
    reach: tuple[Node, ...]  # see `Keys`
    value: Node
    value_scale: Node | None  # of a key's value. Its weight takes that on before it is rounded
    dot: Node  # stands for the first sum in `score`
    second: Node | None  # a left operand along the columns
    second_dot: Node  # stands for its product with a value
    rounds: tuple[Loop, ...]  # see `rounds.py`
    score: Node
    rounds_weights: bool  # to 16 bits, which hides a quicker exp()
    is_softmax: bool
    sink: Node | None
    top: Node  # stands for a row's largest score
    total: Node  # and for its sum of exp(score - top), or without a softmax of the scores
    has_values: bool  # otherwise `store` is of statistics alone, and a product's depth and keys stand in for them
    statistics: tuple[Store, ...] = ()  # further stores of those, with their own checks for bad values
    segments: Segments | None = None  # of the slowest rows

    @property
    def tile_loops(self) -> tuple[Loop, ...]:
        return (*self.batch, self.segments.loop) if self.segments else self.batch

    @property
    def tile_vars(self) -> frozenset[Node]:
        return frozenset(loop.var for loop in self.tile_loops)

    @property
    def row_count(self) -> Node:
        return mul(*(loop.extent for loop in self.rows))

    @property
    def round_count(self) -> Node:
        return mul(*(loop.extent for loop in self.rounds))

    @property
    def rows_of_a_position(self) -> Node:
        return mul(*(loop.extent for loop in self.rows[1:]))

    @property
    def rows_sharing_keys(self) -> Node:
        """At most, if no segment is empty. So one prefill among many decoded tokens still gets tall tiles."""
        if not self.segments:
            return self.row_count
        spare = make("max", make("sub", self.segments.positions.extent, self.segments.loop.extent), ZERO)
        return mul(add(spare, ONE), self.rows_of_a_position)

    @property
    def may_leave_gaps(self) -> bool:
        """Whether the data give each row keys of its own, so that some between those of a tile's rows are nobody's."""
        rows = {loop.var for loop in self.rows}
        return bool(self.first.free & rows) and any(load.free & rows for load in find("load", self.first, self.last))

    @property
    def looks_up_keys(self) -> bool:
        """Whether it takes a load to find where a key lies, as in a table of pages."""
        return any(self.key in inner.free for load in find("load", self.right) for inner in find("load", *load.args))

    @property
    def values_are_keys(self) -> bool:
        """Whether each value is the start of its key's row, so that one load serves both."""
        is_short = self.column.extent.payload <= self.depth.extent.payload
        return is_short and substitute(self.value, {self.column.var: self.depth.var}) is self.right

    @property
    def top_may_lag(self) -> bool:
        """Whether a softmax's statistics serve at most a logsumexp, which any shift of the scores gives."""
        wholes = logsumexp_of(self.top, self.total)
        top, of_total = wholes[1].args

        def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
            """(top - c) + log(total) is the logsumexp less c."""
            is_less = node.op == "add" and args[1] is of_total and args[0].op == "sub" and args[0].args[0] is top
            return _NOTHING if node in wholes else args[0].args[1] if is_less else None

        rest = map(nodes.rewriter(rule), (store.value for store in (self.store, *self.statistics)))
        return self.is_softmax and not any(value.free & {self.top, self.total} for value in rest)

    @property
    def factor(self) -> Node | None:
        """If a softmax's scores are just the dots times something that a whole tile shares."""
        factors = flatten(self.score, "mul")
        others = [factor for factor in factors if factor is not self.dot]
        used = [store.value.free for store in (self.store, *self.statistics)]
        if any(self.top in free and self.total not in free for free in used):  # scaling would round the maximum
            return None
        if not self.is_softmax or len(others) != len(factors) - 1 or any(one.free - self.tile_vars for one in others):
            return None
        return mul(*others) if others else const(1.0)


def has_nested_reductions(store: Store) -> bool:
    return any(find("reduce", total.args[2]) for total in find("reduce", store.value))


def as_chain(store: Store, owns_output: bool) -> Chain:
    """With `owns_output`, the elements that it does not store may hold anything."""
    if not has_nested_reductions(store):
        raise NoMatch("no reduction is inside another")
    if colliding_loops(store):
        raise NoMatch("two iterations may store to one element")
    store = _split_quotients(store)
    if in_segments := with_segment_loop(store):
        with suppress(NoMatch):
            return _chain_of(*in_segments, owns_output)
    return _chain_of(store, None, owns_output)


def _chain_of(store: Store, segments: Segments | None, owns_output: bool) -> Chain:
    own = {loop.var for loop in store.loops}
    outermost = [one for one in find("reduce", store.value) if one.free <= own]
    whole, result = max(reversed(outermost), key=lambda one: len(one.free)), nodes.var("sum", "float")
    rounds, total = without_rounds(whole, Facts().within(*store.loops))
    around, of_rounds = Facts().within(*store.loops, *rounds), {loop.var for loop in rounds}
    keys, alone = Loop(*total.args[:2]), Scores.of(total)
    if alone:
        parts = Parts(Loop(nodes.var("column"), ONE), [], _NOTHING, _NOTHING, Softmax(keys, alone.score, None))
    elif is_a_total(store, total):
        parts = Parts(Loop(nodes.var("column"), ONE), [], total.args[2], _NOTHING, None)
    else:
        parts = parts_of(store, total)
    column, outside, weight, value, softmax = parts
    has_values, top, shares = value is not _NOTHING, nodes.var("top", "float"), nodes.var("total", "float")
    epilogue = store.value if alone else substitute(store.value, {whole: result if has_values else shares})
    epilogue = Scores(keys, softmax.score).in_terms_of(epilogue, top, shares) if softmax else epilogue
    if find("reduce", *store.inputs[:-1], epilogue):
        raise NoMatch("the stored value needs more than one sum over the keys, and the statistics of its softmax")
    counted = numbered(keys, around, softmax.score if softmax else unrounded(weight), value)
    key, (score, value) = counted.var, counted.roots
    unbounded = around.ranging(key, counted.first, make("sub", counted.last, ONE))
    first, last, score = within_masks(counted, score, _NO_SCORE if softmax else _NOTHING, unbounded)
    value, of_keys, of_all = _value_and_scales(value, weight, key, column)
    if not (has_values or softmax):
        if not (stand_in := value_for_a_total(score, key, column.var)):
            raise NoMatch("it has no columns, and is no total of scores with two products")
        (value, column), weight = stand_in, _NOTHING
    product, other = products_in(score, key, value, column)
    depth, left, right = product.depth, product.left, product.right
    second = substitute(other.left, {other.depth.var: column.var}) if other else None
    lefts, dots = [*filter(None, [left, second])], (nodes.var("dot", "float"), nodes.var("second_dot", "float"))
    if not has_values:
        longest = _LONGEST_SCORE if nodes.is_fixed(keys.extent) else MOST_LENGTH
        if depth.extent.payload > longest or not left.free & own - right.free:
            raise NoMatch("it takes statistics of a long product, or of one without rows")
        if softmax:
            column, value = Loop(column.var, depth.extent), substitute(right, {depth.var: column.var})

    box, box_guards = boxed([loop for loop in in_storage_order(store) if loop is not column], store)
    of_operands = right.free.union(*(one.free for one in (value, *of_keys)))
    batch, rows = _batch_and_rows(box, of_operands | _listed_apart(first), first.free | last.free, segments)
    if rounds:
        if softmax or not rows or any(one.free & of_rounds for one in (first, last, *lefts, *outside, *of_all)):
            raise NoMatch("in a sum of sums over keys, only the keys and their scores may vary with the outer loops")
        if max(depth.extent.payload, column.extent.payload) > MOST_LENGTH:
            raise NoMatch("it sums several long products")
        last = make("where", make("lt", ZERO, mul(*(loop.extent for loop in rounds))), last, first)
    facts = Facts().within(*box, *rounds, column, depth)
    most_keys = facts.ceiling(counted.last)
    if most_keys and most_keys.op == "const":
        most_keys = const(min(most_keys.payload, MOST_SIZE))
    lowest = ZERO if facts.proves(make("le", ZERO, counted.first)) else const(-MOST_SIZE)
    facts = facts.ranging(key, lowest, make("sub", most_keys or const(MOST_SIZE), ONE))

    guards = [leaf for guard in (*box_guards, *store.guards) for leaf in flatten(guard, "and")]
    checks = store_validity(store, Facts())
    if find("reduce", *checks) and not owns_output:
        raise NoMatch("an operand is gathered along the keys, so every key needs a check before the store")
    guards += [check for check in checks if not find("reduce", check)]
    named = {one.total: mul(*one.scales, dot) for one, dot in zip((product, other), dots) if one}
    score, outside = substitute(score, named), [*outside, *of_all]
    rounds_weights = unrounded(weight) is not weight
    if (has_values or shares in epilogue.free) if softmax else (rounds_weights and find("exp", score)):
        score = _without_divisions(score, {*dots}, {key, *of_rounds})
    summed = make("where", make("lt", first, last), mul(*outside, result), _NOTHING) if outside else result
    return Chain(
        batch=tuple(batch),
        rows=tuple(rows),
        column=column,
        depth=depth,
        key=key,
        first=first,
        last=last,
        most_keys=most_keys,
        reach=(*counted.reach, most_keys or ZERO),
        left=left,
        right=right,
        value=value,
        value_scale=mul(*of_keys) if of_keys else None,
        dot=dots[0],
        second=second,
        second_dot=dots[1],
        rounds=rounds,
        score=score,
        rounds_weights=rounds_weights,
        is_softmax=bool(softmax),
        sink=softmax.sink if softmax else None,
        dtype=next(
            (one for one in (F16, BF16) if all(holds(one, x, facts) for x in (*lefts, right, weight, value))), F32
        ),
        top=top,
        total=shares,
        has_values=has_values,
        result=result,
        store=replace(
            store,
            guards=tuple(guard for guard in dict.fromkeys(guards) if not facts.proves(guard)),
            value=substitute(epilogue, {result: summed}),
        ),
        facts=facts,
        segments=segments,
    )


def _value_and_scales(value: Node, weight: Node, key: Node, column: Loop) -> tuple[Node, list[Node], list[Node]]:
    """With the scales that vary from key to key, and those that do not."""
    bare, scales = without_scales(value, {key, column.var})
    of_keys = [scale for scale in scales if key in scale.free]
    # A small scale would take an f16 weight below its range.
    if stored_dtype(weight) not in ((BF16,) if of_keys else (BF16, F16)):
        return value, [], []
    return bare, of_keys, [scale for scale in scales if key not in scale.free]


def _listed_apart(first: Node) -> frozenset[Node]:
    """The loops whose iterations each have a run of keys to themselves, between neighbouring offsets."""
    loads = [
        load for load in find("load", first) if load.payload.refinement and load.payload.refinement.kind == "offsets"
    ]
    return frozenset(index for load in loads for index in load.args if index.op == "var")


def _batch_and_rows(
    box: list[Loop], of_keys: frozenset[Node], of_bounds: frozenset[Node], segments: Segments | None
) -> tuple[list[Loop], list[Loop]]:
    batch = [loop for loop in box if loop.var in of_keys]
    # Rows with the same bounds are neighbours, so that a tile's keys are few.
    rows = sorted((loop for loop in box if loop not in batch), key=lambda loop: loop.var not in of_bounds)
    if not segments:
        return batch, rows
    own = [loop for loop in rows if loop.var is segments.positions.var]
    decides_keys = segments.loop.var in of_keys | of_bounds
    if not (own and decides_keys and any(loop.var is segments.loop.var for loop in box)):
        raise NoMatch("the positions of a segment do not share their keys")
    batch, rows = ([loop for loop in one if loop.var is not segments.loop.var] for one in (batch, rows))
    return batch, [*own, *(loop for loop in rows if loop not in own)]


def _without_divisions(score: Node, dots: set[Node], keys: set[Node]) -> Node:
    """dot / sqrt(D) becomes a product, which errs less than the exponential that takes it."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (node.op == "div" and dots & args[0].free and not args[1].free & (dots | keys)):
            return None
        is_known = args[1].op == "const" and 2**-100 < abs(args[1].payload) < 2**100
        return mul(args[0], const(1 / args[1].payload) if is_known else make("div", const(1.0), args[1]))

    return nodes.rewriter(rule)(score)


def is_chain(store: Store) -> bool:
    with suppress(NoMatch):
        return bool(as_chain(store, owns_output=True))
    return False


def with_statistics(pattern: Chain, other: Chain) -> Chain | None:
    """With the store of a chain without values, if that has the same scores."""
    loops = [*pattern.batch, *pattern.rows]
    if (
        other.has_values
        or not (pattern.is_softmax and other.is_softmax)
        or (len(other.batch), len(other.rows)) != (len(pattern.batch), len(pattern.rows))
    ):
        return None
    fixed = {other.key: pattern.key, other.depth.var: pattern.depth.var, other.dot: pattern.dot}
    fixed |= {other.top: pattern.top, other.total: pattern.total}
    if pattern.segments and other.segments and pattern.segments.tensor is other.segments.tensor:
        fixed |= {one.var: ours.var for one, ours in zip(other.segments.loops, pattern.segments.loops)}
    elif pattern.segments or other.segments:
        return None
    for batch, rows in itertools.product(itertools.permutations(other.batch), itertools.permutations(other.rows)):
        if [loop.extent for loop in (*batch, *rows)] != [loop.extent for loop in loops]:
            continue
        names = fixed | {theirs.var: ours.var for theirs, ours in zip((*batch, *rows), loops)}
        if not fixed.items() <= names.items():
            continue
        store = replace(other.store, loops=()).map(partial(substitute, replacements=names))
        needed = {guard for guard in pattern.store.guards if pattern.column.var not in guard.free}
        if [anonymous(substitute(one, names)) for one in _scoring(other)] == [*map(anonymous, _scoring(pattern))]:
            return replace(pattern, statistics=(*pattern.statistics, store)) if needed <= set(store.guards) else None
    return None


def _scoring(pattern: Chain) -> tuple[Node, ...]:
    return pattern.first, pattern.last, pattern.depth.extent, pattern.left, pattern.right, pattern.score


def _split_quotients(store: Store) -> Store:
    """A loop that is used as h // c becomes two, or its iterations could not share what the quotient selects."""
    for loop in store.loops:
        quotients = [node for node in find("floordiv", store.value) if node.args[0] is loop.var]
        for count in group_lengths(loop, *quotients):
            if divides(count, loop.extent):
                return _split_quotients(split(store, loop, count))
    return store


def describe(pattern: Chain) -> str:
    roles = [
        f"rows {' and '.join(text(loop.var) for loop in pattern.rows) or 'none'}",
        f"depth {text(pattern.depth.var)}",
    ]
    roles += [
        f"{'a softmax over ' * pattern.is_softmax}keys {text(pattern.key)}",
        f"columns {text(pattern.column.var)}",
    ]
    roles += ["a second product with the values"] * bool(pattern.second)
    roles += [f"a round for each {text(loop.var)}" for loop in pattern.rounds]
    roles += [f"batch {text(loop.var)}" for loop in pattern.batch]
    roles += [f"rows grouped by {pattern.segments.tensor.name}"] if pattern.segments else []
    return f"{', '.join(roles)}; {pattern.dtype.name} operands"
