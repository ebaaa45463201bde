"""Stores as a thread runs them: which loops go to the grid, which to a vector's lanes, and which run in order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from ...analysis.access import Interleaved, interleaved_along, run_along, turned_loads
from ...analysis.bounds import Facts
from ...analysis.conflicts import atomic_update, colliding_loops
from ...analysis.nests import boxed, in_storage_order
from ...analysis.safety import store_validity
from ...ir.nodes import Node, add, ceil_div, const, find, mul, walk
from ...ir.program import Loop, Store, tensors_read
from ..expected import expected
from .turned_hooks import square_loops

_MANY_POINTS, _PLAIN_EXTENT = 2**17, 4096


@dataclass(frozen=True)
class Nest:
    # Their guards include the checks for bad values, and cut the box back to the spec's loops. A point works out the
    # values of all before it stores any.
    stores: tuple[Store, ...]
    parallel: tuple[Loop, ...]
    serial: tuple[Loop, ...] = ()  # loops whose iterations may collide, run in order by one thread
    width: int = 1  # lanes along the last parallel loop
    across: Loop | None = None  # another parallel loop, along which its loads run
    is_atomic: bool = False
    is_shifted: bool = False  # see `Lanes`

    @property
    def store(self) -> Store:
        return self.stores[0]

    @property
    def vectors(self) -> Node:
        """Along the last loop."""
        return ceil_div(add(self.parallel[-1].extent, const((self.width - 1) * self.is_shifted)), self.width)

    @property
    def points(self) -> Node:
        if self.across and self.width > 1:
            return mul(*(loop.extent for loop in square_loops(self.parallel, self.across, self.width)))
        return mul(*(loop.extent for loop in self.parallel[:-1]), *[self.vectors] if self.parallel else [])


def scalar_nest(store: Store, outer: frozenset[Node], *, has_atomics: bool = False) -> Nest:
    is_atomic = has_atomics and bool(colliding_loops(store) and atomic_update(store))
    colliding = () if is_atomic else colliding_loops(store)
    box, box_guards = boxed(
        [loop for loop in in_storage_order(store) if not (loop in colliding or loop.is_ordered)], store
    )
    # One thread runs the others, so a bound that is the same for all threads needs no box.
    uneven = [loop for loop in colliding if loop.extent.free or store.tensor in tensors_read(loop.extent)]
    full, cuts = boxed(uneven, store)
    serial = tuple(dict(zip(uneven, full)).get(loop, loop) for loop in colliding)
    guards = (*box_guards, *cuts, *store.guards, *store_validity(store, Facts()))
    parallel = tuple(loop for loop in box if loop.var not in outer)
    return Nest((replace(store, guards=guards),), parallel, serial, is_atomic=is_atomic)


def nest_of(store: Store, outer: frozenset[Node], width: int) -> Nest:
    return widened(scalar_nest(store, outer), width)


def widened(nest: Nest, width: int, *, is_in_team: bool = False) -> Nest:
    """With so many lanes, if its stores are of whole vectors."""
    if not nest.parallel or nest.serial or nest.is_atomic or width == 1:
        return nest
    lane, store = nest.parallel[-1].var, nest.store
    guards, woven = [guard for one in nest.stores for guard in one.guards], interleaved_stores(nest)
    in_runs = [one for one in nest.stores if not any(one in group for group in woven.values())]
    if any(lane in guard.free for guard in guards) or not all(_is_contiguous(one.target, lane) for one in in_runs):
        return nest
    reductions = find("reduce", *guards, *(node for one in nest.stores for node in (*one.indices, one.value)))
    if own := [reduction for reduction in reductions if lane in reduction.free]:
        return replace(nest, width=width) if _gains_from_lanes(nest, own) and not is_in_team else nest
    others = [loop for loop in nest.parallel[:-1] if not any(loop.var in node.free for node in (*guards, *reductions))]
    turned = (loop for loop in others if _is_long(loop, width) and _is_turned(store, lane, loop.var))
    return replace(nest, width=width, across=None if is_in_team or nest.stores[1:] else next(turned, None))


def interleaved_stores(nest: Nest) -> dict[Interleaved, list[Store]]:
    """Those that fill consecutive elements between them, by their offsets."""
    found: dict[tuple[object, ...], list[tuple[Interleaved, Store]]] = {}
    for store in nest.stores:
        if woven := interleaved_along(store.target, nest.parallel[-1].var):
            found.setdefault((woven.first, woven.step, store.guards), []).append((woven, store))
    groups = [sorted(group, key=lambda pair: pair[0].offset) for group in found.values()]
    whole = {
        group[0][0]: [store for _, store in group]
        for group in groups
        if [woven.offset for woven, _ in group] == [*range(group[0][0].step)]
    }
    # They are written last, so no other store may go to their tensor.
    others = {store.tensor for store in nest.stores if not any(store in group for group in whole.values())}
    return {woven: group for woven, group in whole.items() if group[0].tensor not in others}


def can_shift(target: Node, position: Loop, width: int, *roots: Node) -> bool:
    """Whether rows of `target` start at odd addresses, and nothing in `roots` needs its vectors where they are."""
    lane, run = position.var, run_along(target, position.var)
    if not (run and run.contiguous) or expected(position.extent) < 4 * width:
        return False
    if any(node.op in ("floordiv", "mod", "segment") and lane in node.free for node in walk(target, *roots)):
        return False
    odd = [load for load in find("load", target, *roots) if _is_odd(load, lane, width)]
    # A new tensor's rows of a run-time length look odd, and are not if those of the arguments are not.
    return target in odd and (position.extent.op == "const" or any(one.payload.role.startswith("in") for one in odd))


def _is_odd(load: Node, lane: Node, width: int) -> bool:
    run = run_along(load, lane)
    return bool(
        run
        and run.contiguous
        and run.alignment(load.payload, lane, width) < min(width, 16 // load.payload.element.size)
    )


def _is_turned(store: Store, lane: Node, across: Node) -> bool:
    return any(not interleaved_along(load, lane) for load in turned_loads(store, lane, across))


def _is_contiguous(load: Node, lane: Node) -> bool:
    return bool((run := run_along(load, lane)) and run.contiguous)


def _is_long(loop: Loop, width: int) -> bool:
    return loop.extent.op != "const" or loop.extent.payload >= 4 * width


def _gains_from_lanes(nest: Nest, reductions: Sequence[Node]) -> bool:
    """Whether a thread should run a vector of reductions at once, which leaves fewer threads with wider loads."""
    lane, in_value = nest.parallel[-1].var, find("reduce", *(store.value for store in nest.stores))
    if any(one not in in_value or lane in one.args[1].free or find("reduce", *one.args) for one in reductions):
        return False
    streamed = [load for one in reductions for load in find("load", one) if {lane, one.args[0]} <= load.free]
    is_wide = bool(streamed) and all(_is_contiguous(load, lane) for load in streamed)
    return is_wide and prod(expected(loop.extent, _PLAIN_EXTENT) for loop in nest.parallel) >= _MANY_POINTS
