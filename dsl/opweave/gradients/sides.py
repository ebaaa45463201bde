"""Sums a gradient over the pairs of rows and keys that share one element of an operand.

A row's sum runs over its keys. For a key's sum to run over its rows, the loops must first count what the operand
depends on: the key's position and not its distance from a row's first, a KV head and not the query's head.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

from ..analysis.bounds import Facts
from ..analysis.keys import confining
from ..analysis.polynomial import Polynomial
from ..ir import nodes
from ..ir.nodes import ONE, TRUE, ZERO, Node, add, all_of, find, make, mul, substitute, walk
from ..ir.program import Loop, Tensor
from .flows import Flow, total
from .ranges import narrowed, position_in, starting_at, without_wrapping
from .rules import NOTHING

_MOST_OFFSET = 2**16  # of a position beyond the sizes. A temp with an element for each is then still small
Side = tuple[Node, Flow]  # an operand, and its gradient


def summed_for(operand: Node, flow: Flow) -> Side | None:
    """The operand in terms of the loops that are left. None if each pair has an element of its own."""
    if not (side := _by_position(operand, flow) if flow.key in operand.free else (operand, flow)):
        return None
    before = side[1].loops
    for loop in before:
        side = _by_groups(*side, loop)
    heads = {loop.var for loop in side[1].loops if loop not in before and nodes.is_fixed(loop.extent)}
    operand, flow = _by_segments(*side) if side[1].key in side[0].free else side
    kept = flow.loops_of(operand.free)
    return None if kept == flow.loops else (operand, summed(flow, kept, heads))


def summed(flow: Flow, kept: tuple[Loop, ...], heads: Container[Node] = ()) -> Flow:
    """Over the other loops, within the bounds that the tests give. Those would only cost `heads` their fixed count."""
    facts, tests, value = Facts().within(*flow.loops), list(flow.tests), flow.value
    for loop in (loop for loop in reversed(flow.loops) if loop not in kept):
        own = [test for test in tests if loop.var in test.free]
        first, last, left = (ZERO, loop.extent, own) if loop.var in heads else narrowed(loop, own, facts)
        tests = [*(test for test in tests if test not in own), *(test for test in left if loop.var not in test.free)]
        term = make("where", all_of(test for test in left if loop.var in test.free), value, NOTHING)
        if first is not ZERO:
            position, start = position_in(loop.var, term)
            term = substitute(term, {position: starting_at(first, start, loop.var)})
        value = total(Loop(loop.var, make("sub", last, first)), term)
    return Flow(kept, tuple(dict.fromkeys(test for test in tests if not facts.proves(test))), value)


def _replaced(side: Side, old: Loop | None, new: list[Loop], values: dict[Node, Node], *tests: Node) -> Side:
    """The new loops go first, so their extents must be fixed. The tests are in terms of the old ones."""
    operand, flow = side
    put = partial(substitute, replacements=values)
    loops = *new, *(Loop(loop.var, put(loop.extent)) for loop in flow.loops if loop != old)
    return put(operand), replace(flow.passing(flow.value, all_of(tests)).map(put), loops=loops)


def _by_position(operand: Node, flow: Flow) -> Side | None:
    keys = next(loop for loop in flow.loops if loop.var is flow.key)
    if any(keys.var in loop.extent.free for loop in flow.loops):
        return None
    (position, start), facts = position_in(keys.var, operand), Facts().within(*flow.loops)
    if start is ZERO and nodes.is_fixed(keys.extent):
        return operand, flow
    key, stop = nodes.var("key"), (Polynomial.of(start) + Polynomial.of(keys.extent)).node()
    first, last = without_wrapping(start, facts), without_wrapping(stop, facts)
    ceiling = facts.ceiling(last) if facts.proves(make("le", ZERO, first)) else None
    ceiling = ceiling if ceiling and Polynomial.of(ceiling).terms.get((), 0) <= _MOST_OFFSET else None
    count = next(iter(confining(key, (substitute(operand, {position: key}),), facts)), None)
    if not (count := count or (ceiling and make("max", ceiling, ZERO))):
        return None
    values = {keys.var: make("sub", key, start), position: key}
    tests = make("le", first, key), make("lt", key, last)
    return _replaced((operand, replace(flow, key=key)), keys, [Loop(key, count)], values, *tests)


def _by_groups(operand: Node, flow: Flow, loop: Loop) -> Side:
    """Where the operand takes h // Q or h % G alone."""
    users = [node for node in walk(operand) if loop.var in node.args]
    if len(users) != 1 or loop not in flow.loops or loop.var is flow.key or users[0].op not in ("floordiv", "mod"):
        return operand, flow
    count = users[0].args[1]
    if not (nodes.is_fixed(count) and nodes.is_fixed(loop.extent) and Facts().proves(make("le", ZERO, count))):
        return operand, flow
    group, member = nodes.var("group"), nodes.var("member")
    if groups := Polynomial.of(loop.extent).divided_by(Polynomial.of(count)):
        loops, inside = [Loop(group, groups.node()), Loop(member, count)], TRUE
        parts = {"floordiv": group, "mod": member}
    else:  # a division by 0 gives 0, so all are then in one group. Specialization folds these tests
        is_one = make("eq", count, ZERO)
        count = make("where", is_one, make("max", loop.extent, ONE), count)
        loops = [Loop(group, make("floordiv", make("sub", add(loop.extent, count), ONE), count)), Loop(member, count)]
        parts, inside = (
            {"floordiv": group, "mod": make("where", is_one, ZERO, member)},
            make("lt", loop.var, loop.extent),
        )
    values = {loop.var: add(mul(group, count), member), users[0]: parts[users[0].op]}
    return _replaced((operand, flow), loop, loops, values, inside)


def _by_segments(operand: Node, flow: Flow) -> Side:
    """A ragged loop becomes a loop over the segments and bounds. The key's own segment may then be the only one."""
    side, own = (operand, flow), {loop.var for loop in flow.loops}
    for segment in find("segment", *flow.tests):
        offsets, (position,) = segment.payload, segment.args
        is_guarded = make("le", ZERO, segment) in flow.tests
        if isinstance(offsets, Tensor) and offsets.is_offsets and position in own and is_guarded:
            number = nodes.var("segment")
            new = [Loop(number, offsets.segment_count)]
            side = _replaced(side, None, new, {segment: number}, *_inside(offsets, number, position))
            if number in side[0].free and position not in side[0].free:
                return side
            break
    return _in_the_keys_segment(*side) or (operand, flow)


def _in_the_keys_segment(operand: Node, flow: Flow) -> Side | None:
    facts, keys = Facts().within(*flow.loops).given(flow.tests), next(one for one in flow.loops if one.var is flow.key)
    for offsets in dict.fromkeys(load.payload for load in find("load", *flow.tests) if load.payload.is_offsets):
        for loop in (loop for loop in flow.loops if loop.var not in operand.free):
            if loop.extent is offsets.segment_count and all(map(facts.proves, _inside(offsets, loop.var, keys.var))):
                segment = make("segment", keys.var, payload=offsets)
                rest = tuple(test for test in flow.tests if test is not make("le", ZERO, loop.var))
                first = replace(flow, tests=(make("le", ZERO, segment), *rest))
                return _replaced((operand, first), loop, [], {loop.var: segment})
    return None


def _inside(offsets: Tensor, segment: Node, position: Node) -> tuple[Node, Node]:
    start, stop = (make("load", at, payload=offsets) for at in (segment, add(segment, ONE)))
    return make("le", start, position), make("lt", position, stop)
