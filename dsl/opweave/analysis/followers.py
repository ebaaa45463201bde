"""Stores that read a product's result only where a thread has just computed it, and so can join its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import permutations

from ..ir import nodes
from ..ir.nodes import Node, const, find, make, mul, substitute
from ..ir.program import Loop, Store, tensors_read
from .axes import digits, rejoined
from .bounds import Facts
from .conflicts import colliding_loops
from .contraction import Contraction, Follower
from .polynomial import Polynomial
from .safety import store_validity
from .teams import Group

GROUP_LENGTH = 64  # columns whose sums neighbouring threads hold
_MOST_DIGITS = 4


def fills_its_tensor(store: Store) -> bool:
    counts = [Polynomial.of(mul(*sizes)) for sizes in ([loop.extent for loop in store.loops], store.tensor.shape)]
    is_in_range = all(one.op == "valid" for one in store_validity(replace(store, value=nodes.ZERO), Facts()))
    is_fixed = all(nodes.is_fixed(loop.extent) for loop in store.loops) and nodes.is_data_free(*store.indices)
    return is_fixed and is_in_range and counts[0] == counts[1] and not (store.guards or colliding_loops(store))


def with_followers(pattern: Contraction, first: Store, stores: Sequence[Store], *, may_reduce: bool) -> Contraction:
    """With as many of the first stores as can follow. `first` is the contraction as the body has it."""
    if pattern.segments or not stores or not fills_its_tensor(first):
        return pattern
    values = {first.target: make("cast", pattern.store.value, payload=first.tensor.element)}
    read, followers = set(tensors_read(*first.inputs)), list[Follower]()
    for store in stores:
        written = {load.payload for load in values}
        follower = _follower(store, pattern, first, values) if store.tensor not in read | written else None
        if not follower or (follower.group and not may_reduce):
            break
        terms = [follower.group.term] if follower.group else []
        if written.intersection(tensors_read(*follower.store.inputs, *terms)) or follower.store.target in _reads(
            follower
        ):
            break
        followers.append(follower)
        read.update(tensors_read(*store.inputs))
        rounded = make("cast", follower.store.value, payload=store.tensor.element)
        values[follower.store.target] = follower.store.target if follower.store.guards else rounded
    return replace(pattern, followers=tuple(followers))


def without_temp(pattern: Contraction) -> Contraction:
    """A lone follower takes the place of the store, so that it gets the epilogues that only one store can have."""
    first, *others = pattern.followers
    if others or first.group or pattern.key or pattern.side:
        return replace(pattern, is_stored=False)
    guards = (*pattern.store.guards, *first.store.guards)
    return replace(pattern, store=replace(first.store, loops=pattern.store.loops, guards=guards), followers=())


def _reads(follower: Follower) -> list[Node]:
    """Those that several threads make of one element."""
    return find("load", *follower.store.inputs, follower.group.term) if follower.group else []


def _follower(store: Store, pattern: Contraction, first: Store, values: dict[Node, Node]) -> Follower | None:
    loads, totals = [load for load in store.loads if load.payload is first.tensor], find("reduce", *store.inputs)
    if len(loads) != 1 or len(totals) > 1 or colliding_loops(store):
        return None
    if totals and (totals[0] not in find("reduce", store.value) or totals[0].args[1] is not const(GROUP_LENGTH)):
        return None
    places = _places(store.all_loops, loads[0], first, may_pad=bool(totals) and _is_masked(totals[0], loads[0]))
    if places is None:
        return None

    def placed(node: Node) -> Node:
        return substitute(rejoined(substitute(node, places)), values)

    group, guards = None, (*store.guards, *store_validity(store, Facts()))
    for total in totals:
        if places[total.args[0]] is not make("mod", pattern.column.var, total.args[1]) or find("reduce", *guards):
            return None
        group = Group(nodes.var(total.payload, total.kind), total.payload, GROUP_LENGTH, placed(total.args[2]))
        store = replace(store, value=substitute(store.value, {total: group.result}))
    needed = tuple(guard for guard in map(placed, guards) if not pattern.facts.proves(guard))
    return Follower(replace(replace(store, loops=(), guards=()).map(placed), guards=needed), group)


def _is_masked(total: Node, load: Node) -> bool:
    """Whether the terms past the end of the load's last axis are neutral."""
    term, inside = total.args[2], make("lt", load.args[-1], load.payload.shape[-1])
    return term.op == "where" and term.args[::2] == (inside, nodes.neutral(total.payload, total.kind))


def _places(loops: Sequence[Loop], load: Node, first: Store, *, may_pad: bool) -> dict[Node, Node] | None:
    """Each loop's variable in terms of the contraction's, if the load visits every element once."""
    places: dict[Node, Node] = {}
    for index, size, own in zip(load.args, first.tensor.shape, first.indices):
        used = _as_digits([loop for loop in loops if loop.var in index.free], index)
        if used is None:
            return None
        count = mul(*(loop.extent for loop in used))
        is_padded = may_pad and used[1:] == [loops[-1]] and used[0].extent is nodes.ceil_div(size, GROUP_LENGTH)
        if not (is_padded or Polynomial.of(count) == Polynomial.of(size)):
            return None
        if places.keys() & {loop.var for loop in used}:
            return None
        places |= digits(used, own)
    return places if len(places) == len(loops) else None


def _as_digits(loops: Sequence[Loop], index: Node) -> list[Loop] | None:
    """The loops from the slowest to the fastest, if the index counts through them."""
    for order in permutations(loops) if len(loops) <= _MOST_DIGITS else ():
        flat = reduce(lambda high, loop: nodes.add(mul(high, loop.extent), loop.var), order, nodes.ZERO)
        if Polynomial.of(flat) == Polynomial.of(index):
            return list(order)
    return None
