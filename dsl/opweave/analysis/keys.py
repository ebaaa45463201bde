"""How a chain numbers its keys. Kernels count them in 32 bits, and the spec's positions may be anywhere in 64."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir import nodes
from ..ir.nodes import ZERO, Node, add, all_of, const, find, flatten, make, mul, substitute, walk
from ..ir.program import Loop
from .bounds import Facts
from .limits import fits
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
    if reach := (below, above) if below and above else confining(key, absolute, facts):
        return Keys(key, first, last, absolute, reach)
    terms = [Polynomial({monomial: factor}).node() for monomial, factor in Polynomial.of(first).terms.items()]
    near = add(ZERO, *(term for term in terms if _near(term, facts) and _near(make("neg", term), facts)))
    origin = (Polynomial.of(first) - Polynomial.of(near)).node()
    relative = tuple(substitute(root, {position: add(origin, key)}) for root in roots)
    reach = tuple(filter(None, map(facts.ceiling, (near, make("neg", near)))))
    return Keys(key, near, add(near, extent), relative, reach)


def beside_the_start(loop: Loop, root: Node, part: Node) -> frozenset[Node]:
    """The variables of a part of the root, without those that only say where span(first, last) starts."""
    position = _position(loop, (root,))
    return (substitute(part, {position: loop.var}) if position else part).free


def within_masks(keys: Keys, score: Node, nothing: Node, facts: Facts) -> tuple[Node, Node, Node]:
    """The first and last keys and the score, where a mask such as j <= s has become a bound that tiles heed."""
    first, last = keys.first, keys.last
    while (masked := mask_of(score, nothing)) is not None:
        tests, score = flatten(masked[0], "and"), masked[1]
        others = []
        for test in tests:
            is_linear = test.op in ("lt", "le") and test.args[0].kind == "int" and not find("reduce", test)
            gap = facts.exact(test.args[1]) - facts.exact(test.args[0]) - (test.op == "lt") if is_linear else None
            slope = gap.slope(keys.var) if gap else None
            if (
                gap
                and slope in (1, -1)
                and fits(facts.limits.of_polynomial((rest := gap.split(keys.var)[1]) * Polynomial.of(2)))
            ):
                first = make("max", first, (-rest).node()) if slope == 1 else first
                last = make("min", last, (rest + 1).node()) if slope == -1 else last
            else:
                others.append(test)
        if others:
            return first, last, make("where", all_of(others), score, nothing)
    return first, last, score


def mask_of(score: Node, nothing: Node) -> tuple[Node, Node] | None:
    """The test under which a key counts, and its score then."""
    if score.op == "where" and nothing in score.args[1:]:
        test, chosen, otherwise = score.args
        return (test, chosen) if otherwise is nothing else (make("not", test), otherwise)
    for own, bias in (score.args, score.args[::-1]) if score.op == "add" and nothing.payload else ():
        if (masked := mask_of(bias, nothing)) and masked[1] is const(0.0):
            return masked[0], own
    return None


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


def confining(key: Node, roots: tuple[Node, ...], facts: Facts) -> tuple[Node, ...]:
    """The length of an axis that every key indexes, by itself or by its page. A key beyond that is a bad value."""
    for load, steps in (found for root in roots for found in loads_reached(root)):
        always = all(isinstance(step, Loop) and facts.proves(make("lt", ZERO, step.extent)) for step in steps)
        for index, size in zip(load.args, load.payload.shape) if always else ():
            if index is key:
                return (size,)
            if index.op == "floordiv" and index.args[0] is key and nodes.is_fixed(index.args[1]):
                return (mul(size, make("abs", index.args[1])),)
    return ()
