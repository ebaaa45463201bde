"""Turns a load's gradient into a sum for each element of its tensor, by solving its indices for the loops."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from ..analysis.bounds import Facts
from ..analysis.polynomial import Polynomial
from ..ir import nodes
from ..ir.nodes import ZERO, Node, add, make, mul, substitute
from ..ir.program import Loop
from .flows import Flow


def at_each_element(indices: Sequence[Node], flow: Flow, axes: Sequence[Loop]) -> Node | None:
    """In terms of the axes' variables. Without a solution, as for an index from the data, it takes a `+=`."""
    loops, solved, tests = list(flow.loops), dict[Node, Node](), list[Node]()
    for given, axis in sorted(zip(indices, axes), key=lambda pair: (pair[0].op != "var", len(pair[0].free))):
        index = substitute(given, solved)
        unknown = [loop for loop in loops if loop.var in index.free]
        if not unknown:
            tests.append(make("eq", axis.var, index))
        elif solution := _solution(index, axis, unknown):
            loop, value, rest = solution
            loops = [*rest, *(one for one in loops if one is not loop)]
            solved = {variable: substitute(known, {loop.var: value}) for variable, known in solved.items()}
            solved |= {given: axis.var} if index.op == "segment" else {}
            solved[loop.var] = value
            is_inside = index.op == "segment" and loop.extent is nodes.const(sum(index.payload))
            tests += () if is_inside else (make("le", ZERO, loop.var), make("lt", loop.var, loop.extent))
        else:
            return None
    summed = [Loop(loop.var, substitute(loop.extent, solved)) for loop in loops]
    if any(later.var in loop.extent.free for at, loop in enumerate(summed) for later in summed[at:]):
        return None
    facts = Facts().within(*axes, *summed)
    open_tests = (substitute(test, solved) for test in (*_guarding(flow.tests, tests), *tests, *flow.tests))
    kept = tuple(test for test in dict.fromkeys(open_tests) if not facts.proves(test))
    whole = Flow((*axes, *summed), kept, substitute(flow.value, solved))
    return whole.summed_to(frozenset(axis.var for axis in axes)).masked


def _guarding(tests: Sequence[Node], bounds: Sequence[Node]) -> list[Node]:
    """The tests under which a loop's bound was read from the data, as l >= 0 is for `span(ranks[l])`."""
    read = [bound.args[0] for bound in bounds if bound.op == "lt" and not bound.is_data_free]
    return [test for test in tests if read and not test.free.intersection(read)]


def _solution(index: Node, axis: Loop, unknown: Sequence[Loop]) -> tuple[Loop, Node, list[Loop]] | None:
    """A loop, its variable in terms of the axis, and the loops that are new."""
    if index.op == "floordiv" and index.args[0] is unknown[0].var and index.args[1].op in ("size", "const"):
        if index.args[1].op == "const" and index.args[1].payload < 1:
            return None
        member = Loop(nodes.var("member"), index.args[1])
        return unknown[0], add(mul(axis.var, member.extent), member.var), [member]
    if index.op == "segment" and isinstance(index.payload, tuple) and index.args[0] is unknown[0].var:
        count = nodes.const(len(index.payload))
        own = make("min", axis.var, make("sub", count, nodes.ONE))
        width = make("where", make("lt", axis.var, count), make("lookup", own, payload=index.payload), ZERO)
        first = make("lookup", own, payload=(0, *accumulate(index.payload[:-1])))
        member = Loop(nodes.var(unknown[0].var.payload.name), width)
        return unknown[0], add(first, member.var), [member]
    position = Polynomial.of(index)
    steps = [loop for loop in unknown if position.slope(loop.var) == 1]
    # The others are summed over, with a test that most of their points fail if they stride or the data place them.
    is_dense = bool(steps) and all(position.slope(loop.var) in (1, -1) for loop in unknown)
    if not is_dense or (len(unknown) > 1 and not index.is_data_free):
        return None
    loop = next((loop for loop in steps if loop.extent is axis.extent), steps[0])
    return loop, (Polynomial.of(axis.var) - position.split(loop.var)[1]).node(), []
