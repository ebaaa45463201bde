"""The normal form that `chain` matches: a contraction, a softmax or any function of its sums, and a contraction.

    dot(row, key)   = sum over depth of left(row, depth) * right(key, depth)
    store[...]      = epilogue(sum over keys in [first(row), last(row)) of weight(row, key) * value(key, column))

A weight is the score, an expression of the dot, or the softmax of the scores. The rows are all the loops that neither
`right` nor `value` depends on, so query heads that share keys are rows of one tile.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import nodes
from ..ir.dtypes import BF16, F16, F32, DType
from ..ir.nodes import ONE, TRUE, ZERO, Node, all_of, const, find, flatten, make, mul, substitute, walk
from ..ir.program import Loop, Store
from ..ir.softmax import as_softmax
from ..ir.text import text
from .axes import divides, group_lengths, split
from .bounds import Facts
from .conflicts import colliding_loops
from .contraction import NoMatch
from .exactness import holds
from .gather import masks_and_factors
from .keys import numbered
from .limits import MOST_SIZE
from .nests import boxed, in_storage_order
from .safety import store_validity

_NOTHING = const(0.0)


@dataclass(frozen=True, eq=False)
class Chain:
    batch: tuple[Loop, ...]
    rows: tuple[Loop, ...]  # the slowest first
    column: Loop
    depth: Loop
    key: Node
    first: Node
    last: Node
    most_keys: Node | None  # a ceiling of `last`
    reach: tuple[Node, ...]  # see `Keys`
    left: Node
    right: Node
    value: Node
    dot: Node  # stands for the first sum in `score`
    score: Node
    is_softmax: bool
    sink: Node | None
    dtype: DType  # f16, bf16 or f32, which holds all four operands
    result: Node  # stands for the second sum in `store`
    store: Store  # its guards include the checks for bad values
    facts: Facts

    @property
    def tile_vars(self) -> frozenset[Node]:
        return frozenset(loop.var for loop in self.batch)

    @property
    def row_count(self) -> Node:
        return mul(*(loop.extent for loop in self.rows))

    @property
    def batch_count(self) -> Node:
        return mul(*(loop.extent for loop in self.batch))

    @property
    def factor(self) -> Node | None:
        """If a softmax's scores are just the dots times something that a whole tile shares."""
        factors = flatten(self.score, "mul")
        others = [factor for factor in factors if factor is not self.dot]
        if not self.is_softmax or len(others) != len(factors) - 1 or any(one.free - self.tile_vars for one in others):
            return None
        return mul(*others) if others else const(1.0)


def has_nested_reductions(store: Store) -> bool:
    return any(find("reduce", total.args[2]) for total in find("reduce", store.value))


def chain_form(store: Store, owns_output: bool) -> Chain:
    """With `owns_output`, the elements that it does not store may hold anything."""
    if not has_nested_reductions(store):
        raise NoMatch("no reduction is inside another")
    if colliding_loops(store):
        raise NoMatch("two iterations may store to one element")
    store = _split_quotients(store)
    total = find("reduce", store.value)[-1]
    result = nodes.var("sum", "float")
    others = find("reduce", *store.inputs[:-1], substitute(store.value, {total: result}))
    if others or (total.payload, total.kind) != ("sum", "float"):
        raise NoMatch("the stored value needs more than one sum of floats over the keys")
    keys = Loop(*total.args[:2])
    column = _column(store, total)
    outside, weight, value = _factors(total, column)

    unrounded = weight.args[0] if weight.op == "cast" and weight.payload in (F16, BF16) else weight
    softmax = as_softmax(unrounded, keys)
    if not softmax and any(as_softmax(node, keys) for node in walk(weight)):
        raise NoMatch("a softmax's weight is changed before it meets the values; change the scores instead")
    counted = numbered(keys, Facts().within(*store.loops), softmax.score if softmax else unrounded, value)
    key, first, last, (score, value) = counted.var, counted.first, counted.last, counted.roots
    product, left, right = _first_product(score, key)
    depth, dot = Loop(*product.args[:2]), nodes.var("dot", "float")

    box, box_guards = boxed([loop for loop in in_storage_order(store) if loop is not column], store)
    batch = [loop for loop in box if loop.var in right.free | value.free]
    # Rows with the same bounds are neighbours, so that a tile's keys are few.
    rows = sorted((loop for loop in box if loop not in batch), key=lambda loop: loop.var not in first.free | last.free)
    facts = Facts().within(*box, column, depth)
    most_keys = facts.ceiling(last)
    if most_keys and most_keys.op == "const":
        most_keys = const(min(most_keys.payload, MOST_SIZE))
    lowest = ZERO if facts.proves(make("le", ZERO, first)) else const(-MOST_SIZE)
    facts = facts.ranging(key, lowest, make("sub", most_keys or const(MOST_SIZE), ONE))

    guards = [leaf for guard in (*box_guards, *store.guards) for leaf in flatten(guard, "and")]
    checks = store_validity(store, Facts())
    if find("reduce", *checks) and not owns_output:
        raise NoMatch("an operand is gathered along the keys, so every key needs a check before the store")
    guards += [check for check in checks if not find("reduce", check)]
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
        dot=dot,
        score=substitute(score, {product: dot}),
        is_softmax=bool(softmax),
        sink=softmax.sink if softmax else None,
        dtype=next(
            (one for one in (F16, BF16) if all(holds(one, x, facts) for x in (left, right, weight, value))), F32
        ),
        result=result,
        store=replace(
            store,
            guards=tuple(guard for guard in dict.fromkeys(guards) if not facts.proves(guard)),
            value=substitute(store.value, {total: summed}),
        ),
        facts=facts,
    )


def _split_quotients(store: Store) -> Store:
    """A loop that is used as h // c becomes two, or its iterations could not share what the quotient selects."""
    for loop in store.loops:
        quotients = [node for node in find("floordiv", store.value) if node.args[0] is loop.var]
        for count in group_lengths(loop, *quotients):
            if divides(count, loop.extent):
                return _split_quotients(split(store, loop, count))
    return store


def _column(store: Store, total: Node) -> Loop:
    inner = frozenset().union(*(node.free for node in find("reduce", total.args[2])), total.args[1].free)
    fitting = [loop for loop in in_storage_order(store) if loop.var in total.free - inner]
    if not fitting or fitting[-1].extent.op != "const":
        raise NoMatch("it has no columns: a loop of a fixed length that the values depend on and the scores do not")
    return fitting[-1]


def _factors(total: Node, column: Loop) -> tuple[list[Node], Node, Node]:
    """Those that do not vary with the key, the weight and the value."""
    key, _, term = total.args
    masks, factors = masks_and_factors(term)
    outside = [factor for factor in factors if not (key in factor.free or masks or find("reduce", factor))]
    shared = frozenset([key]).union(*(factor.free for factor in factors if column.var in factor.free))
    inside = [factor for factor in factors if factor not in outside]
    values = [factor for factor in inside if factor.free <= shared and not find("reduce", factor)]
    weights = [factor for factor in inside if factor not in values]
    if not (values and weights) or any(column.var in node.free for node in (*weights, *masks)):
        raise NoMatch("a summed term is not a product of a weight without columns and a value")
    weight, value = mul(*weights), mul(*values)
    if of_keys := [mask for mask in masks if mask.free <= shared and not find("reduce", mask)]:
        value = make("where", all_of(of_keys), value, _NOTHING)
    if (mask := all_of(masks)) is not TRUE:
        weight = make("where", mask, weight, _NOTHING)
    return outside, weight, value


def _first_product(score: Node, key: Node) -> tuple[Node, Node, Node]:
    """The longest sum in the score that is a product of a factor without keys and one with them."""
    found = []
    for total in find("reduce", score):
        variable, extent, term = total.args
        if (total.payload, total.kind, extent.op) != ("sum", "float", "const") or find("reduce", term):
            continue
        is_inside = any(total in walk(other.args[2]) for other in find("reduce", score))
        left, right = ([one for one in flatten(term, "mul") if (key in one.free) == side] for side in (False, True))
        if left and right and variable in term.free and not is_inside:
            found.append((total, mul(*left), mul(*right)))
    if not found:
        raise NoMatch("no sum in a score has a fixed length, a factor without keys and a factor with them")
    return max(found, key=lambda parts: parts[0].args[1].payload)


def describe(form: Chain) -> str:
    roles = [f"rows {' and '.join(text(loop.var) for loop in form.rows) or 'none'}", f"depth {text(form.depth.var)}"]
    roles += [f"{'a softmax over ' * form.is_softmax}keys {text(form.key)}", f"columns {text(form.column.var)}"]
    roles += [f"batch {text(loop.var)}" for loop in form.batch]
    return f"{', '.join(roles)}; {form.dtype.name} operands"
