"""zeros() followed by a `+=` at every element becomes one plain store."""

from __future__ import annotations

from dataclasses import replace

from ..analysis.bounds import Facts
from ..analysis.conflicts import colliding_loops
from ..analysis.nests import covers
from ..analysis.safety import store_validity
from ..codegen.target import Target
from ..ir.nodes import substitute
from ..ir.program import Body, Store, touched


def fold_fills(body: Body, target: Target) -> Body:
    stages = list(body.stages)
    for fill in body.stages:
        if not (isinstance(fill, Store) and fill.value.op == "const" and fill.value.payload == 0 and covers(fill)):
            continue
        at = next((at for at, stage in enumerate(stages) if stage is fill), len(stages))
        user = next((later for later in range(at + 1, len(stages)) if fill.tensor in touched(stages[later])), None)
        if user is not None and isinstance(store := stages[user], Store) and _replaces(store, fill):
            stages[user] = replace(store, value=substitute(store.value, {store.target: fill.value}))
            del stages[at]
    return replace(body, stages=tuple(stages))


def _replaces(store: Store, fill: Store) -> bool:
    """A point that a bad value skips would have kept its zero."""
    reads = [load for load in store.loads if load.payload is fill.tensor]
    is_whole = store.tensor is fill.tensor and covers(store) and not (colliding_loops(store) or store.by_library)
    return is_whole and set(reads) <= {store.target} and not store_validity(store, Facts())
