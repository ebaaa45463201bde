"""Which reductions a team of threads shares. Passes store the others, and `loops` runs these."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod

from ..ir import nodes
from ..ir.nodes import Node, Symbol, const, find, make, rewriter, substitute
from ..ir.program import Loop, Store, sizes_in
from .access import is_contiguous, run_along
from .axes import digits, rejoined
from .conflicts import colliding_loops
from .nests import in_storage_order

_GROUP_LENGTHS = (16, 32, 64, 128, 256)  # that a warp's vectors hold


@dataclass(frozen=True)
class Group:
    """A reduction over each `length` consecutive positions of a row. Neighbouring threads share it."""

    result: Node
    how: str
    length: int
    term: Node


@dataclass(frozen=True)
class Row:
    """A store whose inner loops count as one position."""

    position: Loop
    store: Store
    groups: tuple[Group, ...]  # the inner ones first; their results stand for them in `store`
    stores_each: int  # positions, which is more than 1 where it stores once for each group


def row_length(store: Store, outer: frozenset[Node]) -> Node | None:
    """The positions that `as_row` would count."""
    inner = _inner_loops(store, outer)
    return None if inner is None else nodes.mul(*(loop.extent for loop in inner[0]))


def as_row(store: Store, outer: frozenset[Node], position: Loop) -> Row | None:
    """If it stores consecutive elements, and each reduction that varies along them is over a group."""
    if (inner := _inner_loops(store, outer)) is None:
        return None
    loops, each = inner
    places = digits(loops, position.var)
    groups: list[Group] = []

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "reduce" or node.free.isdisjoint(places):
            return places.get(node)
        member = make("mod", position.var, args[1])
        term = rejoined(substitute(args[2], {args[0]: member}))
        groups.append(Group(nodes.var(node.payload, node.kind), node.payload, args[1].payload, term))
        return groups[-1].result

    rewrite = rewriter(rule)
    flat = store.map(lambda node: rejoined(rewrite(node)))
    run = run_along(flat.target, position.var)
    if each == 1 and not (run and run.contiguous):
        return None
    return Row(position, replace(flat, loops=()), tuple(groups), each)


def takes_groups(store: Store, outer: frozenset[Node]) -> bool:
    """Whether a team at one point of `outer` also runs the store's finer reductions at full speed."""
    length = row_length(store, outer)
    return bool(length and (row := as_row(store, outer, Loop(nodes.var(), length))) and row.groups)


def _inner_loops(store: Store, outer: frozenset[Node]) -> tuple[Sequence[Loop], int] | None:
    """With one more over a group's members, if the store has none."""
    loops = [loop for loop in in_storage_order(store) if loop.var not in outer]
    own = {loop.var for loop in loops}
    finer = [total for total in find("reduce", *store.inputs) if total.free & own]
    if not loops or colliding_loops(store) or any(loop.extent.free for loop in loops):
        return None
    if len(loops) == 1 and not finer:
        return loops, 1
    sizes = [loop.extent for loop in loops]
    if not all(size.op == "const" and size.payload > 0 for size in sizes):
        return None
    lengths = {total.args[1].payload if total.args[1].op == "const" else 0 for total in finer}
    if len(lengths) > 1 or not lengths <= set(_GROUP_LENGTHS) or not all(one.free <= own | outer for one in finer):
        return None
    if any(not inner.free <= own | outer for total in finer for inner in find("reduce", total.args[2])):
        return None
    last = max((at for at, loop in enumerate(loops) if any(loop.var in one.free for one in finer)), default=0)
    members = prod(size.payload for size in sizes[last + 1 :])
    if not finer or {members} == lengths:
        return loops, 1
    return ([*loops, Loop(nodes.var("member"), const(max(lengths)))], max(lengths)) if members == 1 else None


@lru_cache(1024)
def row_size(store: Store) -> Symbol | None:
    """A run-time size, other than the store's first, that sets the length of a row that it reduces."""
    first = sizes_in(*(loop.extent for loop in store.loops))[:1]
    rows = (total for total in find("reduce", store.value) if nodes.is_fixed(total.args[1]) and is_contiguous(total))
    return next((size for total in rows for size in sizes_in(total.args[1]) if size not in first), None)
