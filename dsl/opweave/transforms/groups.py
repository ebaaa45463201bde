"""`out[k // G] += x[k]` becomes a sum over each group's members, and `out[k % G] += x[k]` one over the groups."""

from __future__ import annotations

from ..analysis.axes import group_lengths, split
from ..analysis.bounds import Facts
from ..analysis.conflicts import can_sum, colliding_loops, sum_collisions
from ..analysis.safety import store_validity
from ..ir.nodes import is_fixed
from ..ir.program import Body, Store
from .editing import Editor, each_store


def sum_groups(body: Body) -> Body:
    return each_store(body, _summed)


def _summed(store: Store, _: Editor) -> Store:
    """A bad value would cost its whole group the store, so there must be none to meet."""
    loops = colliding_loops(store) if can_sum(store) else ()
    for loop in (loop for loop in loops if is_fixed(loop.extent)):
        for count in group_lengths(loop, *store.indices):
            summed = sum_collisions(split(store, loop, count))
            if not colliding_loops(summed) and not store_validity(summed, Facts()):
                return summed
    return store
