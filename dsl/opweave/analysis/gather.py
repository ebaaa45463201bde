"""The pattern that `gather` matches: a weighted sum of rows that the data choose.

store[point, column] = epilogue(sum over lists, and over each one's live items, of weight * value(column))
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import nodes
from ..ir.nodes import ONE, TRUE, ZERO, Node, all_of, const, find, flatten, make, mul, substitute
from ..ir.program import Loop, Store
from ..ir.text import text
from .bounds import Facts
from .conflicts import colliding_loops
from .nests import boxed, in_storage_order
from .pattern import NoMatch
from .safety import store_validity, validity

_NOTHING = const(0.0)


@dataclass(frozen=True, eq=False)
class Gather:
    points: tuple[Loop, ...]
    column: Loop
    lists: Loop
    items: Loop
    live: Node  # whether an item counts; it has the checks for bad values
    weight: Node
    value: Node
    result: Node  # stands for the sum in `store`
    store: Store  # its guards include the checks for bad values
    facts: Facts

    @property
    def point_count(self) -> Node:
        return mul(*(loop.extent for loop in self.points))


def reads_a_sort(store: Store) -> bool:
    return any(load.payload.role == "temp" and load.payload.refinement for load in store.loads)


def is_sparse(pattern: Gather) -> bool:
    """Whether an index tensor chooses its rows, or a sum of an item's own says whether it counts."""
    own = {pattern.lists.var, pattern.items.var}
    return bool(find("reduce", pattern.live)) or any(
        load.payload.refinement and load.free & own for load in find("load", pattern.value)
    )


def as_gather(store: Store, *, needs_columns: bool = True) -> Gather:
    if colliding_loops(store):
        raise NoMatch("two iterations may store to one element")
    result, total = nodes.var("sum", "float"), (find("reduce", store.value) or [ZERO])[-1]
    finished = replace(store, value=substitute(store.value, {total: result}))
    if (total.payload, total.kind) != ("sum", "float") or find("reduce", *finished.inputs):
        raise NoMatch("the stored value does not come from one sum of floats")
    lists, items, masks, factors = _levels(total)

    others = frozenset().union(lists.extent.free, items.extent.free, *(mask.free for mask in masks))
    columns = [loop for loop in in_storage_order(store)[-1:] if loop.var in total.free - others]
    columns = [loop for loop in columns if not any(loop.var in one.free for one in find("reduce", *factors))]
    if needs_columns and not columns:
        raise NoMatch("it has no columns: a last axis that the values depend on, and their choice does not")
    column = columns[0] if columns else Loop(nodes.var("column"), ONE)
    (*points, column), box_guards = boxed([*(one for one in in_storage_order(store) if one != column), column], store)
    weight, value = (
        mul(*(factor for factor in factors if (column.var in factor.free) == side), const(1.0))
        for side in (False, True)
    )

    facts = Facts().within(*points, column)
    guards = [*box_guards, *store.guards, *store_validity(finished, Facts()), *validity(lists.extent, facts)]
    guards = [leaf for guard in guards for leaf in flatten(guard, "and") if not facts.proves(leaf)]
    length = make("where", all_of(validity(items.extent, facts.within(lists))), items.extent, ZERO)
    facts = facts.within(lists, items)
    term = make("where", all_of(masks), mul(weight, value), _NOTHING)
    # A bad index inside an item's own sum reads as -1, which is cheaper than a second pass to find it.
    checks = [check for check in validity(term, facts) if set(find("reduce", check)) <= set(find("reduce", term))]
    if any(column.var in check.free for check in checks):
        raise NoMatch("an access that varies with the columns is not proved in range")
    return Gather(
        tuple(points), column, lists, Loop(items.var, length), all_of([*masks, *checks]), weight, value, result,
        replace(finished, guards=tuple(dict.fromkeys(guards))), facts,
    )  # fmt: skip


def _levels(total: Node) -> tuple[Loop, Loop, list[Node], list[Node]]:
    """The lists, the items, and a term's masks and factors. A sum of sums has a list for each inner one."""
    outer, (masks, factors) = Loop(*total.args[:2]), masks_and_factors(total.args[2])
    inner = [one for one in factors if (one.op, one.payload, one.kind) == ("reduce", "sum", "float")]
    if len(factors) != 1 or len(inner) != 1:
        return Loop(nodes.var("list"), ONE), outer, masks, factors
    variable, extent, term = inner[0].args
    length = extent if (mask := all_of(masks)) is TRUE else make("where", mask, extent, ZERO)
    return outer, Loop(variable, length), *masks_and_factors(term)


def masks_and_factors(term: Node) -> tuple[list[Node], list[Node]]:
    masks = []
    while term.op == "where" and term.args[2] is _NOTHING:
        masks.append(term.args[0])
        term = term.args[1]
    return masks, flatten(term, "mul")


def describe(pattern: Gather) -> str:
    points = " and ".join(text(loop.var) for loop in pattern.points) or "none"
    lists = f"lists {text(pattern.lists.var)}, " * (pattern.lists.extent is not ONE)
    return f"points {points}, {lists}items {text(pattern.items.var)}, columns {text(pattern.column.var)}"
