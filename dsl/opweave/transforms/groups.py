"""Splits a loop into groups and their members, where it is used as k // G or k % G."""

from __future__ import annotations

from ..analysis.axes import divides, group_lengths, split
from ..analysis.bounds import Facts
from ..analysis.conflicts import can_sum, colliding_loops, sum_collisions
from ..analysis.safety import store_validity
from ..codegen.target import Target
from ..ir.nodes import find, is_fixed
from ..ir.program import Body, Store
from .editing import Editor, each_store
from .merged_loops import as_one_product
from .reductions import has_schedule


def sum_groups(body: Body, target: Target) -> Body:
    """`out[k // G] += x[k]` becomes a sum over each group's members, and `out[k % G] += x[k]` one over the groups."""
    return each_store(body, _summed)


def split_at_groups(body: Body, target: Target) -> Body:
    """A reduction that depends on k only through k // G is then worked out once for each group, and a product
    whose weight depends on t // G has a batch axis."""
    return each_store(body, _split)


def _split(store: Store, editor: Editor) -> Store:
    totals = find("reduce", store.value)
    for loop in store.loops if totals and not colliding_loops(store) else ():
        for count in dict.fromkeys(group_lengths(loop, *totals)):
            parts = split(store, loop, count) if divides(count, loop.extent) else store
            gains = parts is not store and (_sharing(parts, store.loops.index(loop)) or as_one_product(parts))
            if gains and not has_schedule(store):
                return _split(parts, editor)
    return store


def _sharing(store: Store, at: int) -> bool:
    """Whether the loop at this place has a reduction that the next one does not."""
    group, member = (loop.var for loop in store.loops[at : at + 2])
    return any(group in total.free and member not in total.free for total in find("reduce", store.value))


def _summed(store: Store, _: Editor) -> Store:
    """A bad value would cost its whole group the store, so there must be none to meet."""
    loops = colliding_loops(store) if can_sum(store) else ()
    for loop in (loop for loop in loops if is_fixed(loop.extent)):
        for count in group_lengths(loop, *store.indices):
            summed = sum_collisions(split(store, loop, count))
            if not colliding_loops(summed) and not store_validity(summed, Facts()):
                return summed
    return store
