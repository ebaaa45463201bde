"""Runs of small stores whose temps one thread can keep to itself, such as the steps of a butterfly network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ..ir.nodes import find, is_fixed
from ..ir.program import Loop, Stage, Store, Tensor, tensors_read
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
    runs = (_as_run(tuple(waiting[:count]), stages) for count in range(len(waiting), _FEWEST_TEMPS, -1))
    return next(filter(None, runs), None)


def _as_run(stores: tuple[Store, ...], stages: Sequence[Stage]) -> PrivateRun | None:
    outer = tuple(loop for loop in stores[0].loops if all(loop in store.loops for store in stores))
    if not outer or not all(is_fixed(loop.extent) for loop in outer):
        return None
    for store in stores:
        inner = [loop.extent for loop in store.all_loops if loop not in outer]
        if any(size.op != "const" for size in inner) or prod(size.payload for size in inner) > _MOST_ELEMENTS:
            return None
        if set(colliding_loops(store)) & set(outer):
            return None
    elsewhere = {
        tensor for stage in stages if stage not in stores for tensor in (stage.tensor, *tensors_read(*stage.inputs))
    }
    temps = dict.fromkeys(store.tensor for store in stores if store.tensor.role == "temp")
    found = {tensor: _inner_axes(tensor, stores, outer) for tensor in temps if tensor not in elsewhere}
    kept = {tensor: axes for tensor, axes in found.items() if axes is not None}
    return PrivateRun(stores, outer, kept) if len(kept) >= _FEWEST_TEMPS and stores[0].tensor in kept else None


def _inner_axes(tensor: Tensor, stores: Sequence[Store], outer: Sequence[Loop]) -> tuple[int, ...] | None:
    roots = [node for store in stores for node in (store.target, *store.inputs)]
    first, *others = (load.args for load in find("load", *roots) if load.payload is tensor)
    variables = {loop.var for loop in outer}
    decided = [axis for axis, index in enumerate(first) if index in variables]
    if {first[axis] for axis in decided} != variables or any(at[a] is not first[a] for at in others for a in decided):
        return None
    axes = tuple(axis for axis in range(len(first)) if axis not in decided)
    sizes = [tensor.shape[axis] for axis in axes]
    is_small = all(size.op == "const" for size in sizes) and prod(size.payload for size in sizes) <= _MOST_ELEMENTS
    return axes if is_small else None
