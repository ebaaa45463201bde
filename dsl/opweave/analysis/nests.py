"""Turns a store's loops into a box that a grid can cover."""

from collections.abc import Sequence

from ..ir.nodes import ZERO, Node, make
from ..ir.program import Loop, Stage, Store, written_by
from ..ir.text import text
from .bounds import Facts
from .polynomial import Polynomial


def ceiling_of(loop: Loop, store: Store) -> Node:
    """The most iterations that a loop can have, from sizes alone."""
    ceiling = Facts().within(*store.loops).ceiling_of_extent(loop.extent)
    if ceiling is None:
        raise store.line.error(
            f"the loop bound {text(loop.extent)} has no ceiling. Give its tensor the type extent(...), or use minimum()"
        )
    return ceiling if Facts().proves(make("le", ZERO, ceiling)) else make("max", ceiling, ZERO)


def boxed(loops: list[Loop], store: Store) -> tuple[list[Loop], list[Node]]:
    """The loops run to their ceilings, and the guards that make up for it."""
    box = [Loop(loop.var, ceiling_of(loop, store)) for loop in loops]
    guards = [make("lt", loop.var, loop.extent) for loop, full in zip(loops, box) if loop.extent is not full.extent]
    return box, guards


def in_storage_order(store: Store) -> list[Loop]:
    """The loops from the slowest to the fastest in the stored tensor's memory, however the spec nests them."""
    unit = store.tensor.layout.unit_axis

    def place(loop: Loop) -> tuple[int, bool]:
        axes = [
            len(store.indices) if axis == unit else axis for axis, at in enumerate(store.indices) if loop.var in at.free
        ]
        steps_by_one = any(Polynomial.of(at).slope(loop.var) == 1 for at in store.indices)
        return max(axes, default=-1), steps_by_one

    return sorted(store.loops, key=place)


def covers(store: Stage | None) -> bool:
    """Whether it stores to every element of its tensor."""
    if not isinstance(store, Store) or store.guards:
        return False
    whole = [Loop(index, size) for index, size in zip(store.indices, store.tensor.shape)]
    is_never_empty = all(loop in whole or Facts().proves(make("lt", ZERO, loop.extent)) for loop in store.loops)
    return len(set(store.indices)) == len(store.indices) and set(whole) <= set(store.loops) and is_never_empty


def owns_output(stages: Sequence[Stage], at: int) -> bool:
    """Whether the elements that a stage does not store may hold anything."""
    earlier = written_by(stages[:at])
    return all(tensor.role in ("out", "temp") and tensor not in earlier for tensor in stages[at].written)
