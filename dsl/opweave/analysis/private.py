"""Runs of small stores whose temps one thread can keep to itself, such as the steps of a butterfly network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from math import prod

from ..ir.nodes import Node, is_fixed
from ..ir.program import Loop, Stage, Store, Tensor, touched
from .conflicts import colliding_loops

_MOST_ELEMENTS = 8192  # of a temp, and of one store's iterations at a point
_FEWEST_TEMPS = 3  # with fewer, threads that share a point's elements gain more than the temps cost


@dataclass(frozen=True)
class PrivateRun:
    stores: tuple[Store, ...]
    outer: tuple[Loop, ...]  # a thread takes one point of these
    inner_axes: Mapping[Tensor, tuple[int, ...]]  # of each temp: those that the point does not decide

    def elements(self, tensor: Tensor) -> int:
        return int(prod(tensor.shape[axis].payload for axis in self.inner_axes[tensor]))


def private_run(waiting: Sequence[Store], stages: Sequence[Stage]) -> PrivateRun | None:
    """The longest one at the start of `waiting`. Tracing has made sure that stores meet only within one point."""
    first = waiting[0]
    if first.tensor.role != "temp":
        return None
    runs = (_sharing(first.loops[:depth], waiting, stages) for depth in range(1, len(first.loops) + 1))
    return max(filter(None, runs), key=lambda run: (len(run.stores), len(run.outer)), default=None)


def _sharing(outer: tuple[Loop, ...], waiting: Sequence[Store], stages: Sequence[Stage]) -> PrivateRun | None:
    stores = tuple(takewhile(lambda store: _is_small_within(outer, store), waiting))
    if len(stores) <= _FEWEST_TEMPS or not all(is_fixed(loop.extent) for loop in outer):
        return None
    if any(all(loop in store.loops for store in stores) for loop in stores[0].loops[len(outer) :]):
        return None
    inside = set(map(id, stores))
    others = [stage for stage in stages if id(stage) not in inside]
    elsewhere = {tensor for stage in others for tensor in touched(stage)}
    loads: dict[Tensor, list[Node]] = {store.tensor: [] for store in stores if store.tensor.role == "temp"}
    for load in (load for store in stores for load in (store.target, *store.loads) if load.payload in loads):
        loads[load.payload].append(load)
    found = {tensor: inner_axes(own, outer) for tensor, own in loads.items() if tensor not in elsewhere}
    kept = {tensor: axes for tensor, axes in found.items() if axes is not None}
    return PrivateRun(stores, outer, kept) if len(kept) >= _FEWEST_TEMPS and stores[0].tensor in kept else None


def _is_small_within(outer: Sequence[Loop], store: Store) -> bool:
    inner = [loop.extent for loop in store.all_loops if loop not in outer]
    if not set(outer) <= set(store.loops) - set(colliding_loops(store)):
        return False
    return all(size.op == "const" for size in inner) and prod(size.payload for size in inner) <= _MOST_ELEMENTS


def inner_axes(loads: Sequence[Node], outer: Sequence[Loop]) -> tuple[int, ...] | None:
    """Of a small tensor of which each point of `outer` has its own part: the axes that the point does not decide."""
    tensor: Tensor = loads[0].payload
    first, *others = (load.args for load in loads)
    variables = {loop.var for loop in outer}
    decided = [axis for axis, index in enumerate(first) if index in variables]
    if {first[axis] for axis in decided} != variables or any(at[a] is not first[a] for at in others for a in decided):
        return None
    axes = tuple(axis for axis in range(len(first)) if axis not in decided)
    sizes = [tensor.shape[axis] for axis in axes]
    is_small = all(size.op == "const" for size in sizes) and prod(size.payload for size in sizes) <= _MOST_ELEMENTS
    return axes if is_small else None
