"""Gives neighbouring stores the same loops, where their iterations may then go together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...analysis.axes import divides, group_lengths, split
from ...analysis.conflicts import colliding_loops, meet_across_iterations
from ...analysis.nests import in_storage_order
from ...ir.nodes import is_fixed, substitute
from ...ir.program import Loop, Store


def aligned(stores: Sequence[Store]) -> Iterator[Store]:
    """Each with as many of the first one's loops as it can take. It ends at a store that takes none."""
    done = [stores[0]]
    yield stores[0]
    for store in stores[1:]:
        fitting = (one for one in _renamings(store, stores[0]) if _keeps_order(done, one, stores, store))
        if (found := next(fitting, None)) is None:
            return
        done.append(found)
        yield found


def _keeps_order(done: Sequence[Store], renamed: Store, stores: Sequence[Store], store: Store) -> bool:
    """Tracing has checked the pairs that are as the spec wrote them."""
    pairs = (one for one, written in zip(done, stores) if one is not written or renamed is not store)
    return not any(meet_across_iterations(one, renamed) for one in pairs)


def _renamings(store: Store, like: Store) -> Iterator[Store]:
    """The one that shares the most loops first."""
    taken = {loop.var for loop in store.all_loops}  # a `+=` has turned some of the spec's loops into sums
    wanted = [loop for loop in _free_loops(like) if loop.var not in taken]
    for source in (store, *_splits(store, wanted)):
        own = [loop for loop in _free_loops(source) if loop not in like.loops]
        count = next((at for at, (a, b) in enumerate(zip(own, wanted)) if a.extent is not b.extent), None)
        count = min(len(own), len(wanted)) if count is None else count
        if source is store and count < len(wanted) and any(_splits(store, wanted)):
            continue
        yield from (_renamed(source, dict(zip(own[:length], wanted))) for length in range(count, 0, -1))
    if set(store.loops) & set(like.loops):
        yield store


def _splits(store: Store, wanted: Sequence[Loop]) -> Iterator[Store]:
    """A loop over k that reads scale[k // 128] holds the loop that stored those scales."""
    for loop in _free_loops(store):
        for count in dict.fromkeys(group_lengths(loop, store.value)):
            if divides(count, loop.extent) and not colliding_loops(store):
                parts = split(store, loop, count)
                if any(one.extent is parts.loops[store.loops.index(loop)].extent for one in wanted):
                    yield parts


def _free_loops(store: Store) -> list[Loop]:
    return [loop for loop in in_storage_order(store) if is_fixed(loop.extent) and loop not in colliding_loops(store)]


def _renamed(store: Store, loops: dict[Loop, Loop]) -> Store:
    variables = {old.var: new.var for old, new in loops.items()}
    renamed = replace(store, loops=tuple(loops.get(loop, loop) for loop in store.loops))
    return renamed.map(lambda node: substitute(node, variables))
