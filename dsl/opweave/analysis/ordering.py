"""Which loops of a recurrence go in order, and which give it independent points."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice, product

from ..ir.nodes import Node, ordered_var, substitute
from ..ir.program import Loop, Recurrence, Store
from .conflicts import colliding_loops, meet_across_iterations

_MOST_WAYS = 32


def renamed(store: Store, variables: Mapping[Node, Node]) -> Store:
    store = store.map(lambda node: substitute(node, variables))
    return replace(store, loops=tuple(Loop(variables.get(loop.var, loop.var), loop.extent) for loop in store.loops))


def points_of(recurrence: Recurrence) -> tuple[Loop, ...]:
    """The loops that all its stores start with, up to an ordered one."""
    points: list[Loop] = []
    for loops in zip(*(store.loops for store in recurrence.stores)):
        if loops[0].is_ordered or len(set(loops)) > 1:
            break
        points.append(loops[0])
    return tuple(points)


def with_order_settled(recurrence: Recurrence) -> Recurrence:
    """A loop around an ordered one goes in order too if its iterations may collide, since the last must win.

    So does one that gives an ordered loop its length, unless each of its iterations is a point.
    """
    while variables := _needing_order(recurrence):
        ordered = {variable: ordered_var(variable.payload.name) for variable in variables}
        recurrence = replace(recurrence, stores=tuple(renamed(store, ordered) for store in recurrence.stores))
    return recurrence


def _needing_order(recurrence: Recurrence) -> set[Node]:
    points, found = points_of(recurrence), set[Node]()
    for store in (store for store in recurrence.stores if store.ordered_loops):
        around = store.loops[: store.loops.index(store.ordered_loops[-1])]
        lengths = frozenset[Node]().union(*(loop.extent.free for loop in store.ordered_loops))
        found.update(loop.var for loop in around if loop in colliding_loops(store))
        found.update(loop.var for loop in around if loop.var in lengths and not (loop in points or loop.is_ordered))
    # The other stores in those loops may be all that collide.
    found.update(loop.var for store in recurrence.stores for loop in colliding_loops(store) if loop in points)
    return found


def on_points(store: Store, points: Sequence[Loop], others: Sequence[Store]) -> Iterator[Store]:
    """Each way to give a store these loops first, in which it meets no other point's work, nor that of `others`."""
    own = [loop for loop in store.loops if not loop.is_ordered and loop not in points]
    in_lengths = frozenset[Node]().union(*(loop.extent.free for loop in store.ordered_loops))
    missing, bound = [loop for loop in points if loop not in store.loops], {loop.var for loop in store.all_loops}
    choices = [
        [loop for loop in own if loop.extent is point.extent and loop.var not in in_lengths and point.var not in bound]
        for point in missing
    ]
    for chosen in islice(product(*choices), _MOST_WAYS):
        if len(set(chosen)) == len(chosen):
            moved = renamed(store, {loop.var: point.var for loop, point in zip(chosen, missing)})
            moved = replace(moved, loops=(*points, *(loop for loop in moved.loops if loop not in points)))
            if not (points and any(meet_across_iterations(moved, other, points) for other in (moved, *others))):
                yield moved
