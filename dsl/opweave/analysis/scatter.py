"""Turns `table[..., index] += term` into a sort of the iterations by their index, and a sum over each bucket."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..ir import nodes
from ..ir.nodes import ONE, ZERO, Node, add, all_of, const, make, substitute
from ..ir.program import Loop, Sorting, Stage, Store
from .axes import digits, flattened
from .bounds import Facts
from .conflicts import accumulated, addend, colliding_loops, determined
from .gather import Gather, as_gather
from .nests import boxed, covers
from .pattern import NoMatch
from .specialize import contiguous_layout

_NOTHING = const(0.0)


@dataclass(frozen=True, eq=False)
class Scatter:
    sorting: Sorting
    adding: Gather
    storing: Gather | None  # in place of the stage ahead too, if that only fills the table with zeros
    whole: Store  # of each bucket's sum


def as_scatter(store: Store, ahead: Stage | None, name: str) -> Scatter:
    """`name` sets the sort's tensors apart from others."""
    if not colliding_loops(store) or (term := accumulated(store)) is None:
        raise NoMatch("no two iterations add to one element")
    if not addend(store):
        raise NoMatch("an iteration reads what earlier ones have added, so they run in order")
    if term.kind != "float":
        raise NoMatch("it adds integers")
    loops, box_guards = boxed(list(store.loops), store)
    moving = {loop.var for loop in colliding_loops(store)}
    axes = [axis for axis, index in enumerate(store.indices) if index.free & moving]
    if len(axes) != 1:
        raise NoMatch("the iterations that meet differ in more than one index; give the table one axis for those")
    key, capacity = store.indices[axes[0]], store.tensor.shape[axes[0]]
    if nodes.is_data_free(key):
        raise NoMatch("its index does not come from data")
    others = [index for index in store.indices if index is not key]
    fixed = determined(others, Facts().within(*loops))
    items, kept = ([loop for loop in loops if (loop.var in fixed) == side] for side in (False, True))
    varying = frozenset(loop.var for loop in items)
    if any(index.free & varying for index in others):
        raise NoMatch("an index of the table does not tell its loops apart")

    guards = [*box_guards, *store.guards]
    of_items = [guard for guard in guards if guard.free & varying]
    in_key = [guard for guard in of_items if guard.free <= varying | key.free]
    batch, (item, of_item) = [loop for loop in kept if loop.var in key.free], flattened(items, "item")
    key = substitute(make("where", all_of(in_key), key, capacity), of_item)
    sorting = Sorting.of((*batch, item), key, capacity, name, store.line)
    for tensor in (sorting.tensor, sorting.starts):
        tensor.layout = contiguous_layout(tensor)

    at, bucket, member = [loop.var for loop in batch], nodes.var("bucket"), nodes.var("member")
    first, last = (make("load", *at, end, payload=sorting.starts) for end in (bucket, add(bucket, ONE)))
    term = make("where", all_of(guard for guard in of_items if guard not in in_key), term, _NOTHING)
    term = substitute(term, digits(items, make("load", *at, add(first, member), payload=sorting.tensor)))
    whole = replace(
        store,
        loops=(*kept, Loop(bucket, capacity)),
        guards=tuple(guard for guard in guards if guard not in of_items),
        indices=tuple(bucket if axis in axes else index for axis, index in enumerate(store.indices)),
        value=make("reduce", member, make("sub", last, first), term, payload="sum"),
    )
    adding = replace(whole, guards=(*whole.guards, make("lt", first, last)), value=add(whole.target, whole.value))
    is_fill = isinstance(ahead, Store) and ahead.tensor is store.tensor and _is_zero(ahead.value)
    storing = as_gather(whole, needs_columns=False) if is_fill and covers(ahead) and covers(whole) else None
    return Scatter(sorting, as_gather(adding, needs_columns=False), storing, whole)


def _is_zero(value: Node) -> bool:
    return value in (ZERO, _NOTHING)
