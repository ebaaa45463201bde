"""The best positions by a score: `argmax`, `argmin` and `top_k`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..analysis.bounds import Facts
from ..ir import nodes
from ..ir.dtypes import I64
from ..ir.nodes import ZERO, Node, all_of, anonymous, flatten, make, substitute
from ..ir.program import Loop, Ranking, Requirement, Store, Tensor, tensors_read
from ..ir.standings import ABSENT, position_of
from .control import span, steps, where
from .functions import minimum
from .reductions import amax, amin
from .tensors import TensorValue, check_against_earlier, check_fresh
from .trace import Trace, current, here, mistake
from .values import Number, Value, convert, derive, integer, lift

Score = Callable[[Value], Number]


def argmax(score: Score, count: Value | int) -> Value:
    """The position in [0, count) with the highest `score(position)`, or -1 if there is none.

    Ties go to the lower position, and NaN counts as the highest.
    """
    item, value, length = _scored("argmax", score, count)
    return _best(item, value, length)


def argmin(score: Score, count: Value | int) -> Value:
    """As `argmax`, for the lowest score. A NaN is chosen here too, as in torch."""
    item, value, length = _scored("argmin", score, count)
    return _best(item, -value if value._node.kind == "float" else -1 - value, length)


def top_k(score: Score, count: Value | int, k: Value | int) -> Iterator[tuple[Value, Value]]:
    """Loop over (j, e), where e is the position in [0, count) with the jth highest `score(e)`, for j below k.

    Ties go to the lower position, and NaN counts as the highest. A call whose sizes put k above the count is refused.
    Where the data or another loop decide either, the loop ends at the count.
    """
    trace, wanted = current(), integer(k, "k")
    item, value, length = _scored("top_k", score, count)
    if not _fits_a_standing(item, value):
        raise mistake("top_k() takes floats, or integers of 32 bits; cast() the score to i32 or f32")
    if nodes.is_fixed(wanted._node) and nodes.is_fixed(length._node):
        fits = make("and", make("le", ZERO, wanted._node), make("le", wanted._node, length._node))
        trace.requirements.append(Requirement(fits, here(), "top_k() takes a k from 0 to the number of positions"))
    else:
        wanted = minimum(wanted, length)
    standing = derive(make("standing", value._node, item.var), value, length)
    select = _selected_in_steps if any(loop.is_ordered for loop in trace.loops) else _selected
    best, point = select(trace, item, standing, wanted)
    for j in span(wanted):
        found = best[(*point, j)]
        yield j, derive(position_of(found._node, item.extent, is_ranked=True), found, length)


def _scored(name: str, score: Score, count: Value | int) -> tuple[Loop, Value, Value]:
    if not callable(score):
        raise mistake(f"{name}() takes a function from a position to its score first, as in `lambda e: ...`")
    trace, length = current(), integer(count, "a count")
    for position in span(length):
        item, value = trace.loops[-1], lift(score(position))
        trace.check_scope(value._node)
    return item, derive(convert(value._node, "int"), value), length


def _fits_a_standing(item: Loop, value: Value) -> bool:
    low, high = (0, 0) if value._node.kind == "float" else current().facts.within(item).limits.of(value._node)
    return low >= -(2**31) and high < 2**31


def _at(item: Loop, value: Value, position: Value) -> Value:
    return derive(substitute(value._node, {item.var: position._node}), value)


def _best(item: Loop, value: Value, length: Value) -> Value:
    if _fits_a_standing(item, value):
        best = make("reduce", item.var, item.extent, make("standing", value._node, item.var), payload="max")
        return derive(position_of(best, item.extent), value, length)
    top = amax(_at(item, value, at) for at in span(length))
    first = amin(where(_at(item, value, at) == top, at, length) for at in span(length))
    return derive(position_of(make("xor", first._node, nodes.const(-1)), item.extent), first)


def _ceilings(trace: Trace, extents: list[Node]) -> tuple[Node, ...]:
    facts, found = Facts().within(*trace.loops), []
    for extent in extents:
        ceiling = extent if nodes.is_fixed(extent) else facts.ceiling_of_extent(extent)
        if ceiling is None:
            raise mistake("top_k() needs a ceiling for k, the count and the loops around it. Use extent() or minimum()")
        found.append(ceiling if Facts().proves(make("le", ZERO, ceiling)) else make("max", ceiling, ZERO))
    return tuple(found)


def _new_temp(trace: Trace, loops: list[Loop], wanted: Value) -> Tensor:
    shape = _ceilings(trace, [*(loop.extent for loop in loops), wanted._node])
    trace.tensors.append(tensor := Tensor("standings", I64, shape, "temp"))
    return tensor


def _selected(trace: Trace, item: Loop, standing: Value, wanted: Value) -> tuple[TensorValue, list[Value]]:
    """By a stage that has only the loops that the scores depend on. Equal scores share one."""
    check_fresh(trace, standing, *trace.held)
    needed = set(standing._node.free | item.extent.free)
    for loop in reversed(trace.loops):
        needed |= loop.extent.free if loop.var in needed else set()
    loops = [loop for loop in trace.loops if loop.var in needed]
    test = all_of(leaf for guard in trace.guards for leaf in flatten(guard, "and") if leaf.free <= needed)
    items = Loop(item.var, make("where", test, item.extent, ZERO))
    numbers = {loop.var: nodes.numbered_var(at) for at, loop in enumerate([*loops, item])}
    roots = [*(loop.extent for loop in loops), items.extent, standing._node, *_ceilings(trace, [wanted._node])]
    versions = [len(trace.writes.get(tensor, ())) for tensor in tensors_read(*roots)]
    if (identity := (*(anonymous(substitute(root, numbers)) for root in roots), *versions)) not in trace.rankings:
        tensor = trace.rankings[identity] = _new_temp(trace, loops, wanted)
        stage = Ranking((*loops, items), standing._node, _ceilings(trace, [item.extent])[0], tensor, here())
        # Python would read the scores again in the loops that the stage has left out.
        reading: Store = replace(stage.of_items, loops=(*trace.loops, item), guards=tuple(trace.guards))
        check_against_earlier(trace, reading)
        trace.stages.append(stage)
        trace.as_written.append(reading)
        trace.writes[tensor] = [stage.line]
    return TensorValue(trace.rankings[identity]), [Value(loop.var) for loop in loops]


def _selected_in_steps(trace: Trace, item: Loop, standing: Value, wanted: Value) -> tuple[TensorValue, list[Value]]:
    """Each step has scores of its own, so each rank takes a pass: the best that is below the one before."""
    loops = [loop for loop in trace.loops if not loop.is_ordered]
    best, point = TensorValue(_new_temp(trace, loops, wanted)), [Value(loop.var) for loop in loops]
    length = derive(item.extent, standing)
    for j in steps(wanted):
        above = where(j > 0, best[(*point, j - 1)], nodes.HIGHEST)
        candidates = (_at(item, standing, at) for at in span(length))
        best[(*point, j)] = amax(where((j == 0) | (one < above), one, Value(ABSENT)) for one in candidates)
    return best, point
