"""Questions about the stores of `steps`, and rewrites of their loops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, combinations_with_replacement

from ..analysis.bounds import Facts
from ..analysis.conflicts import addend, meet_across_iterations
from ..analysis.ordering import points_of, renamed
from ..analysis.polynomial import Polynomial
from ..ir import nodes
from ..ir.nodes import ONE, Node, add, find, make, substitute
from ..ir.program import Loop, Recurrence, Store, Tensor, tensors_read


def outer_loops(store: Store) -> tuple[Loop, ...]:
    """Up to its last ordered one. The others run to their end within a step."""
    return store.loops[: store.loops.index(store.ordered_loops[-1]) + 1]


def segment_start(loop: Loop, outer: Sequence[Loop]) -> Node | None:
    """starts[b], if the loop is `steps(starts[b], starts[b + 1])`."""
    for start in find("load", loop.extent):
        if start.payload.is_offsets and any(one.var is start.args[0] and not one.is_ordered for one in outer):
            stop = make("load", add(start.args[0], ONE), payload=start.payload)
            if Polynomial.of(loop.extent) == Polynomial.of(stop) - Polynomial.of(start):
                return start
    return None


def is_settled(tensor: Tensor, stores: Sequence[Store]) -> bool:
    """Whether each element is stored once, and read only after that, as y is in `y[s] = y[s - 1] + x[s]`."""
    own = [(at, store) for at, store in enumerate(stores) if store.tensor is tensor]
    first = own[0][1]
    if len(first.ordered_loops) > 1 or any(store.ordered_loops != first.ordered_loops for store in stores):
        return False
    if not all(one.indices == other.indices and _exclude(one, other) for (_, one), (_, other) in combinations(own, 2)):
        return False
    step, written = first.ordered_loops[0].var, {store.tensor for store in stores}
    inner = {loop.var for store in stores for loop in store.all_loops} - {loop.var for loop in outer_loops(first)}
    for axis, index in enumerate(first.indices):
        slope = Polynomial.of(index).slope(step)
        if slope and index.free.isdisjoint(inner) and written.isdisjoint(tensors_read(index)):
            gaps = [
                (at, (Polynomial.of(load.args[axis]) - Polynomial.of(index)).constant)
                for at, store in enumerate(stores)
                for load in store.loads
                if load.payload is tensor and not (load is store.target and addend(store))
            ]
            return all(gap is not None and (gap * slope < 0 or (not gap and at > own[-1][0])) for at, gap in gaps)
    return False


def _exclude(one: Store, other: Store) -> bool:
    """Whether their guards never both hold."""
    facts = Facts().within(*one.loops, *other.loops)
    pairs = (one, other), (other, one)
    tests = ((a.guards, guard) for a, b in pairs for guard in b.guards if guard.is_data_free)
    return one.loops == other.loops and any(
        facts.given([test for test in given if test.is_data_free]).proves(make("not", guard)) for given, guard in tests
    )


def turned_around(stores: Sequence[Store]) -> list[Store]:
    """With each ordered loop turned around."""
    turned = []
    for store in stores:
        for loop in (loop for loop in store.loops if loop.is_ordered):
            extent = next(one.extent for one in store.loops if one.var is loop.var)
            last = make("sub", make("sub", extent, ONE), loop.var)
            store = store.map(partial(substitute, replacements={loop.var: last}))
        turned.append(store)
    # Points may read one element that none of them writes, and would then add to its gradient at once.
    points = points_of(Recurrence(tuple(turned))) if turned else ()
    if points and any(meet_across_iterations(*pair, points) for pair in combinations_with_replacement(turned, 2)):
        ordered = {one.var: nodes.ordered_var(one.var.payload.name) for one in points}
        return [renamed(store, ordered) for store in turned]
    return turned


def piece_of(stores: Sequence[Store], loop: Loop, first: Node, length: Node) -> list[Store]:
    """At most so many steps of the loop, from `first`."""
    own = Loop(loop.var, make("min", length, make("sub", loop.extent, first)))
    moved = (store.map(partial(substitute, replacements={loop.var: add(first, loop.var)})) for store in stores)
    return [replace(store, loops=tuple(own if one == loop else one for one in store.loops)) for store in moved]


def unordered(store: Store) -> Store:
    """The steps of segments become one loop over positions, as `ragged` has, which shows that they never meet."""
    for loop in store.ordered_loops:
        if start := segment_start(loop, outer_loops(store)):
            return unordered(_ragged(store, loop, start))
    return renamed(store, {loop.var: nodes.var(loop.var.payload.name) for loop in store.ordered_loops})


def _ragged(store: Store, steps: Loop, start: Node) -> Store:
    position = Loop(nodes.var(steps.var.payload.name), start.payload.refinement.limit)
    segment = make("segment", position.var, payload=start.payload)
    solved = {start.args[0]: segment, steps.var: make("sub", position.var, substitute(start, {start.args[0]: segment}))}

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "load" and steps.var in node.free:  # the segment's start cancels
            return make("load", *(Polynomial.of(one).node() for one in args), payload=node.payload)
        return solved.get(node)

    loops = tuple(position if one.var is start.args[0] else one for one in store.loops if one != steps)
    rewrite = nodes.rewriter(rule)
    moved = replace(store, loops=loops).map(rewrite)
    return replace(moved, guards=(make("le", nodes.ZERO, segment), *moved.guards), indices=rewrite(store.target).args)


def with_own_variables(stores: Sequence[Store], loops: Sequence[Loop]) -> list[Store]:
    """Stores that share loops promise to meet only within one iteration, so others must not have the same ones."""
    own = {one.var: (nodes.ordered_var if one.is_ordered else nodes.var)(one.var.payload.name) for one in loops}
    return [renamed(store, own) for store in stores]
