"""How a chain numbers its keys. Kernels count them in 32 bits, and the spec's positions may be anywhere in 64."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import nodes
from ..ir.nodes import ZERO, Node, add, make, mul, substitute, walk
from ..ir.program import Loop
from .bounds import Facts
from .polynomial import Polynomial
from .reach import loads_reached

_FAR = 2**30  # from zero


@dataclass(frozen=True)
class Keys:
    var: Node
    first: Node
    last: Node
    roots: tuple[Node, ...]  # in terms of `var`
    reach: tuple[Node, ...]  # sizes that no key passes, in either direction; a call must keep them to 32 bits


def numbered(loop: Loop, facts: Facts, *roots: Node) -> Keys:
    """span(first, last) counts from zero and adds `first`. A key is that sum, so that rows can share their keys.

    Where nothing keeps it near zero, a key counts from the part of `first` that may be far.
    """
    position = _position(loop, roots)
    if position is None:
        return Keys(loop.var, ZERO, loop.extent, roots, ())
    first, key, extent = position.args[0], nodes.var(loop.var.payload.name or "key"), loop.extent
    last = extent.args[0] if extent.op == "sub" and extent.args[1] is first else add(first, extent)
    absolute = tuple(substitute(root, {position: key}) for root in roots)
    below, above = _near(make("neg", first), facts), _near(last, facts) or _near(first, facts)
    if reach := (below, above) if below and above else _confining(key, absolute, facts):
        return Keys(key, first, last, absolute, reach)
    terms = [Polynomial({monomial: factor}).node() for monomial, factor in Polynomial.of(first).terms.items()]
    near = add(ZERO, *(term for term in terms if _near(term, facts) and _near(make("neg", term), facts)))
    origin = (Polynomial.of(first) - Polynomial.of(near)).node()
    relative = tuple(substitute(root, {position: add(origin, key)}) for root in roots)
    reach = tuple(filter(None, map(facts.ceiling, (near, make("neg", near)))))
    return Keys(key, near, add(near, extent), relative, reach)


def _position(loop: Loop, roots: tuple[Node, ...]) -> Node | None:
    users = [node for node in walk(*roots) if loop.var in node.args]
    if len(users) != 1 or users[0].op != "add" or loop.var in users[0].args[0].free:
        return None
    varies_along_a_sum = not users[0].args[0].free <= frozenset().union(*(root.free for root in roots))
    return None if varies_along_a_sum else users[0]


def _near(value: Node, facts: Facts) -> Node | None:
    """A ceiling that passes 32 bits only if the sizes come close to that themselves."""
    ceiling = facts.ceiling(value)
    is_near = ceiling and Polynomial.of(ceiling).terms.get((), 0) <= _FAR and facts.limits.of(ceiling)[1] <= 8 * _FAR
    return ceiling if is_near else None


def _confining(key: Node, roots: tuple[Node, ...], facts: Facts) -> tuple[Node, ...]:
    """The length of an axis that every key indexes, by itself or by its page. A key beyond that is a bad value."""
    for load, steps in (found for root in roots for found in loads_reached(root)):
        always = all(isinstance(step, Loop) and facts.proves(make("lt", ZERO, step.extent)) for step in steps)
        for index, size in zip(load.args, load.payload.shape) if always else ():
            if index is key:
                return (size,)
            if index.op == "floordiv" and index.args[0] is key and nodes.is_fixed(index.args[1]):
                return (mul(size, make("abs", index.args[1])),)
    return ()
