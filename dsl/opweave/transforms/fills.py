"""A `+=` that is the first to reach its elements after zeros() becomes a plain store, which may replace those."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..analysis.bounds import Facts
from ..analysis.conflicts import colliding_loops, never_meet
from ..analysis.nests import covers
from ..analysis.polynomial import Polynomial
from ..analysis.safety import store_validity
from ..codegen.target import Target
from ..ir.nodes import is_fixed, mul, substitute
from ..ir.program import Body, Stage, Store, touched
from .merged_loops import as_one_product


def fold_fills(body: Body, target: Target) -> Body:
    stages = list(body.stages)
    for fill in body.stages:
        if not (isinstance(fill, Store) and fill.value.op == "const" and fill.value.payload == 0 and covers(fill)):
            continue
        at = next((at for at, stage in enumerate(stages) if stage is fill), len(stages))
        first: list[Store] = []
        for later in (later for later in range(at + 1, len(stages)) if fill.tensor in touched(stages[later])):
            if not (isinstance(store := stages[later], Store) and _finds_zeros(store, fill, first)):
                break
            first.append(store)
            if store.target in store.loads:
                stages[later] = replace(store, value=substitute(store.value, {store.target: fill.value}))
        if first and ((covers(first[0]) and _skips_nothing(first[0])) or _share_all_elements(first)):
            del stages[at]
    return replace(body, stages=tuple(stages))


def _finds_zeros(store: Store, fill: Stage, ahead: Sequence[Store]) -> bool:
    reads = {load for load in store.loads if load.payload in fill.written}
    if store.written != fill.written or colliding_loops(store) or store.by_library or not reads <= {store.target}:
        return False
    return all(never_meet(one, one.indices, store, store.indices) for one in ahead)


def _skips_nothing(store: Store) -> bool:
    """A point that a bad value skips would have kept its zero. A bad key on the summed axis only loses its term."""
    if not store_validity(store, Facts()):
        return not store.guards
    found = as_one_product(store)
    return bool(found and found[1].depth_key and not found[1].store.guards)


def _share_all_elements(stores: Sequence[Store]) -> bool:
    """No two of their points meet, so it is enough that they have as many as the tensor has elements."""
    extents = [loop.extent for store in stores for loop in store.loops]
    if not all(is_fixed(extent) and Facts().proves_nonnegative(Polynomial.of(extent)) for extent in extents):
        return False
    left = Polynomial.of(mul(*stores[0].tensor.shape))
    for store in stores:
        left -= Polynomial.of(mul(*(loop.extent for loop in store.loops)))
    return left.constant == 0 and all(map(_skips_nothing, stores))
