"""Splits one of a store's loops in two, or merges several into one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ..ir import nodes
from ..ir.nodes import ONE, TRUE, ZERO, Node, add, ceil_div, const, make, mul, rewriter, substitute
from ..ir.program import Loop, Store
from .bounds import Facts
from .polynomial import Polynomial


def group_lengths(loop: Loop, *roots: Node) -> list[int]:
    """Each c for which the loop's variable is used as `v // c` or `v % c`."""
    uses = (node for node in nodes.walk(*roots) if node.op in ("floordiv", "mod") and node.args[0] is loop.var)
    return [node.args[1].payload for node in uses if node.args[1].op == "const" and node.args[1].payload > 1]


def divides(count: int, extent: Node) -> bool:
    return nodes.is_fixed(extent) and Facts().exact(extent).divisor({}) % count == 0


def split(store: Store, loop: Loop, count: int) -> Store:
    """Into groups of so many iterations, and their members. A guard cuts the last group short if need be."""
    outer, inner = (nodes.var(f"{loop.var.payload.name}_{part}") for part in ("group", "member"))
    position, at = add(mul(outer, const(count)), inner), store.loops.index(loop)
    groups, inside = ceil_div(loop.extent, count), make("lt", position, loop.extent)
    if divides(count, loop.extent):
        terms = Polynomial.of(loop.extent).terms
        groups, inside = Polynomial({monomial: factor // count for monomial, factor in terms.items()}).node(), TRUE
    parts = {make("floordiv", loop.var, const(count)): outer, make("mod", loop.var, const(count)): inner}
    return replace(
        store,
        loops=(*store.loops[:at], Loop(outer, groups), Loop(inner, const(count)), *store.loops[at + 1 :]),
        guards=(*[inside] * (inside is not TRUE), *store.guards),
    ).map(lambda node: substitute(node, parts | {loop.var: position}))


def can_merge(loop: Loop) -> bool:
    """The product of two negative extents would be positive."""
    return nodes.is_fixed(loop.extent) and Facts().proves(make("le", ZERO, loop.extent))


def flattened(loops: Sequence[Loop], name: str = "") -> tuple[Loop, dict[Node, Node]]:
    """One loop that counts through them all, the last fastest, and each one's variable in terms of it."""
    flat = nodes.var(name or "_".join(loop.var.payload.name for loop in loops))
    return Loop(flat, _product([loop.extent for loop in loops])), digits(loops, flat)


def digits(loops: Sequence[Loop], flat: Node) -> dict[Node, Node]:
    extents = [loop.extent for loop in loops]
    quotients = [make("floordiv", flat, _product(extents[at + 1 :])) for at in range(len(loops))]
    return {
        loop.var: make("mod", quotient, loop.extent) if at else quotient
        for at, (loop, quotient) in enumerate(zip(loops, quotients))
    }


def _product(sizes: Sequence[Node]) -> Node:
    """From the last, as merging a tensor's axes multiplies them."""
    return mul(sizes[0], _product(sizes[1:])) if sizes else ONE


def merged(store: Store, loops: Sequence[Loop]) -> Store:
    """No two iterations of the store may collide, since their order changes."""
    whole, parts = flattened(loops)
    store = replace(store, loops=(whole, *(loop for loop in store.loops if loop not in loops)), is_apart=True)
    return store.map(lambda node: rejoined(substitute(node, parts)))


def rejoined(root: Node) -> Node:
    """(m // c) * c + m % c is m, as in the index h * D + d of two merged loops."""

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op not in ("add", "sub") or node.kind != "int":
            return None
        value = first = Polynomial.of(make(node.op, *args))
        for atom in sorted((atom for atom in value.atoms if atom.op == "mod"), key=lambda atom: -atom.depth):
            (factor, rest), (whole, count) = value.split(atom), map(Polynomial.of, atom.args)
            joined = factor * (whole - Polynomial.of(make("floordiv", *atom.args)) * count) + rest
            value = joined if len(joined.terms) < len(value.terms) else value
        return None if value is first else value.node()

    return rewriter(rule)(root)
