"""Elementwise stores: each thread takes one vector of them all, so they share their loads and pass on their values."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from ...analysis.access import interleaved_along, is_unaligned, run_along
from ...analysis.bounds import Facts
from ...analysis.conflicts import are_apart
from ...analysis.polynomial import Polynomial
from ...ir import nodes
from ...ir.nodes import Node, add, all_of, ceil_div, const, find, make, mul, rewriter, substitute
from ...ir.program import Loop, Store, Tensor, tensors_read
from .nests import Nest, widened

_LONGEST_UNROLLED = 8  # terms of a reduction
_MOST_DEPTH = 200  # of a value that others have been passed into


def unrolled(nest: Nest) -> Nest:
    """With short reductions written out, so that all their loads are in flight together."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "reduce" or args[1].op != "const" or not 1 <= args[1].payload <= _LONGEST_UNROLLED:
            return None
        if find("reduce", node.args[2]):
            return None
        total, *terms = (substitute(args[2], {args[0]: const(at)}) for at in range(args[1].payload))
        for term in terms:
            total = make("add" if node.payload == "sum" else node.payload, total, term)
        return total

    if nest.serial or nest.is_atomic:
        return nest
    return replace(nest, stores=(replace(nest.store, value=rewriter(rule)(nest.store.value)),))


def joined(nests: Iterable[Nest], width: int) -> list[Nest]:
    """The nest of the first store, of the first two and so on, for as long as one thread can run them."""
    found: list[Nest] = []
    for nest in nests:
        if found and not (found[-1].parallel == nest.parallel and _can_join(found[-1], nest)):
            break
        store = _after(found[-1], nest.store) if found else nest.store
        if store is None or widened(nest, width).across:
            return found or [nest]
        found.append(replace(nest, stores=(*found[-1].stores, store)) if found else nest)
    return found


def _can_join(nest: Nest, other: Nest) -> bool:
    """Reductions of one length share a loop. None may read what the nest stores."""
    if any(one.serial or one.is_atomic for one in (nest, other)):
        return False
    own, others = (find("reduce", *(node for store in one.stores for node in store.inputs)) for one in (nest, other))
    if not (own or others):
        return True
    stores, totals = (*nest.stores, other.store), (*own, *others)
    is_alike = all(find("reduce", store.value) for store in stores) and totals[0].args[1].is_data_free
    reads_stored = {store.tensor for store in stores}.intersection(tensors_read(*totals))
    return is_alike and not reads_stored and len({(total.args[1], total.free) for total in totals}) == 1


def _is_plain(nest: Nest) -> bool:
    return not (nest.serial or nest.is_atomic or find("reduce", *nest.store.inputs))


def _after(nest: Nest, store: Store) -> Store | None:
    """The store in terms of memory as it was before the nest's."""
    written, facts = {one.tensor for one in nest.stores}, Facts().within(*nest.parallel)
    if written.intersection(tensors_read(*store.indices, *store.guards)):
        return None
    values: dict[Node, Node] = {}
    for load in (load for load in find("load", store.value) if load.payload in written):
        if written.intersection(tensors_read(*load.args)) or load.payload.refinement:
            return None
        for earlier in (one for one in nest.stores if one.tensor is load.payload):
            if earlier.target is load:
                unsure = all_of(guard for guard in earlier.guards if guard not in store.guards)
                rounded = make("cast", earlier.value, payload=earlier.tensor.element)
                values[load] = make("where", unsure, rounded, values.get(load, load))
            elif not are_apart(earlier.target, load, facts):
                return None
    value = substitute(store.value, values)
    return replace(store, value=value) if value.depth <= _MOST_DEPTH else None


def without_temps(nest: Nest, is_private: Callable[[Tensor], bool]) -> tuple[Nest, tuple[Tensor, ...]]:
    """Without the stores to temps whose values have all been passed on, and those temps."""
    read = set(tensors_read(*(node for store in nest.stores for node in store.inputs)))
    unread = [store.tensor for store in nest.stores if store.tensor not in (*read, nest.stores[-1].tensor)]
    private = tuple(filter(is_private, dict.fromkeys(unread)))
    return replace(nest, stores=tuple(store for store in nest.stores if store.tensor not in private)), private


def repeated(nest: Nest, count: int) -> Nest:
    """Each point takes so many values of the last loop but one."""
    *others, loop, last = nest.parallel
    tile = Loop(nodes.var(f"{loop.var.payload.name}_tile"), ceil_div(loop.extent, count))
    is_whole = Polynomial.of(loop.extent).divisor({}) % count == 0
    stores = []
    for at in range(count):
        position = add(mul(tile.var, const(count)), const(at))
        inside = [] if is_whole else [make("lt", position, loop.extent)]
        for store in nest.stores:
            moved = store.map(_at(loop.var, position))
            stores.append(replace(moved, guards=(*inside, *moved.guards)))
    return replace(nest, stores=tuple(stores), parallel=(*others, tile, last))


def _at(variable: Node, position: Node) -> Callable[[Node], Node]:
    """Indices are spelled one way, so that x[t - 1] of one row is x[t] of the row before."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "load":
            return position if node is variable else None
        indices = (Polynomial.of(new).node() if variable in old.free else new for old, new in zip(node.args, args))
        return make("load", *indices, payload=node.payload)

    return rewriter(rule)


def can_repeat(nest: Nest) -> bool:
    return len(nest.parallel) > 1 and nest.width > 1 and _is_plain(nest) and not (nest.across or nest.is_shifted)


def loaded_words(nest: Nest) -> float:
    """The registers that a point's loads take. A gather takes one for each lane, and an odd row two vectors."""
    lane, words = nest.parallel[-1].var, 0.0
    for load in (load for load in find("load", *(store.value for store in nest.stores)) if lane in load.free):
        is_wide = run_along(load, lane) or interleaved_along(load, lane)
        size = load.payload.element.size * (1 + is_unaligned(load, lane, nest.width))
        words += nest.width * (size / 4 if is_wide else 1)
    return words
