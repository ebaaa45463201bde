"""Stores ahead of a chain that its blocks can run themselves, which saves a kernel for each.

Every block runs them for its own batch point, so several may write the same bits to one element.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..ir.nodes import ZERO, Node, const, find, make, substitute
from ..ir.program import Store, tensors_read
from .chain import Chain
from .conflicts import colliding_loops
from .limits import MOST_SIZE
from .polynomial import Polynomial


def can_run_first(stores: Sequence[Store], pattern: Chain) -> bool:
    """Tracing has made sure that stores meet only within one iteration of the loops that they share."""
    if pattern.statistics or pattern.segments or pattern.second or pattern.rounds:
        return False
    written = [store.tensor for store in stores]
    if len({*written, pattern.store.tensor}) <= len(stores):
        return False
    for store in stores:
        shares_batch = pattern.tile_vars <= {loop.var for loop in store.loops}
        if not shares_batch or {*written, pattern.store.tensor}.intersection(tensors_read(*store.inputs)):
            return False
        if colliding_loops(store):  # one block could read what another's earlier iteration has just written
            return False
    # What a tile or a row loads for itself, it loads before these stores have run.
    inner = {pattern.key, pattern.depth.var, pattern.column.var}
    roots: tuple[Node, ...] = pattern.first, pattern.last, pattern.left, pattern.right, pattern.value, pattern.score
    roots += pattern.sink or ZERO, pattern.value_scale or ZERO
    reads = [node for node in find("load", *roots, *pattern.store.inputs) if node.payload in written]
    return all(load.free & inner and not load.payload.refinement for load in reads)


def first_written_key(stores: Sequence[Store], pattern: Chain) -> Node:
    """The operands of all earlier keys may be fetched before the stores have run."""
    least = const(MOST_SIZE)
    for store in stores:
        for load in (load for load in find("load", pattern.right, pattern.value) if load.payload is store.tensor):
            index = next((index for index, read in zip(store.indices, load.args) if read is pattern.key), None)
            inner = (index.free if index else frozenset()) - pattern.tile_vars
            slopes = [Polynomial.of(index or ZERO).slope(variable) for variable in inner]
            if index is None or any(slope is None or slope < 0 for slope in slopes):
                return const(-MOST_SIZE)
            least = make("min", least, substitute(index, dict.fromkeys(inner, ZERO)))
    return least
