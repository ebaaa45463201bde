"""Loops and conditions."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ..ir import nodes
from ..ir.nodes import Node, make
from ..ir.program import Grouping, Loop, Requirement, Sorting
from ..ir.softmax import Softmax
from .carried import CarriedVariables
from .functions import cdiv
from .tensors import TensorValue, check_fresh
from .trace import current, here, mistake
from .values import Number, Value, common_kind, condition, convert, derive, integer, lift


def span(start: Value | int, stop: Value | int | None = None, step: Value | int = 1) -> Iterator[Value]:
    """An unordered loop over the values of Python's `range(start, stop, step)`."""
    return _loop(nodes.var, start, stop, step)


def steps(start: Value | int, stop: Value | int | None = None, step: Value | int = 1) -> Iterator[Value]:
    """As `span`, but in order: an iteration may read what earlier ones have stored."""
    return _loop(nodes.ordered_var, start, stop, step)


def _loop(
    new_variable: Callable[[], Node], start: Value | int, stop: Value | int | None, step: Value | int
) -> Iterator[Value]:
    first = integer(0 if stop is None else start, "a loop's bound")
    count = _count(first, integer(start if stop is None else stop, "a loop's bound"), integer(step, "a loop's step"))
    trace, variable, line = current(), new_variable(), here()
    trace.check_scope(count._node)
    trace.opened_at[variable] = line
    trace.loops.append(Loop(variable, count._node))
    trace.held.append(count)
    carried = CarriedVariables(trace)
    try:
        yield first + Value(variable) * step
    except GeneratorExit:
        trace.left_early = trace.left_early or line
        raise
    if trace.loops[-1].var is not variable:
        raise line.error("loops must nest; two cannot advance together, as zip() makes them")
    carried.refuse()
    trace.loops.pop()
    trace.held.pop()


def _count(start: Value, stop: Value, step: Value) -> Value:
    """It may be negative. A step that is 0 only when the op runs gives no iterations."""
    if step._node is nodes.ZERO:
        raise mistake("a loop's step must not be 0")
    if step._node.op == "const" and step._node.payload < 0:
        return _count(stop, start, -step)
    return stop - start if step._node is nodes.ONE else cdiv(stop - start, step)


def grid(*sizes: Value | int) -> Iterator[tuple[Value, ...]]:
    """Nested spans: `for t, n in grid(T, N)`."""
    if not sizes:
        yield ()
        return
    for first in span(sizes[0]):
        for rest in grid(*sizes[1:]):
            yield (first, *rest)


def ragged(segments: TensorValue | tuple[int, ...]) -> Iterator[tuple[Value, Value]]:
    """Loop over (segment, position) for segments that lie end to end. Positions count across all segments."""
    if isinstance(segments, tuple) and segments and all(isinstance(width, int) and width >= 0 for width in segments):
        for position in span(builtins.sum(segments)):
            yield Value(make("segment", position._node, payload=segments)), position
        return
    tensor = segments._tensor if isinstance(segments, TensorValue) and segments._fill is None else None
    if not (tensor and tensor.refinement and tensor.refinement.kind in ("lengths", "offsets")):
        raise mistake(f"ragged() takes a lengths() or offsets() tensor or a tuple of widths, not {segments!r}")
    if tensor.role != "in" and tensor not in current().writes:
        raise mistake("these segments are read before anything is stored in them")
    current().segments.add(tensor)
    for position in span(Value(tensor.refinement.limit)):
        segment = Value(make("segment", position._node, payload=tensor))
        with when(segment >= 0):
            yield segment, position


def softmax(
    score: Callable[[Value], Number], start: Value | int, stop: Value | int | None = None, sink: Number | None = None
) -> Iterator[tuple[Value, Value]]:
    """Loop over (j, p), where j is as in `span(start, stop)` and the p are the softmax of `score(j)`.

    `sink` is one more score, which takes its share of the weight. If all scores are -inf, every p is zero.
    """
    if not callable(score):
        raise mistake("softmax() takes a function from a position to its score first, as in `lambda j: ...`")
    sinks = [] if sink is None else [lift(sink)]
    for position in span(start, stop):
        loop, value = current().loops[-1], lift(score(position))
        form = Softmax(loop, convert(value._node, "float"), convert(sinks[0]._node, "float") if sinks else None)
        yield position, derive(form.weight(), value, *sinks)


def bucket_sort(
    key: Callable[..., Value], sizes: Sequence[Value | int], capacity: Value | int
) -> tuple[TensorValue, TensorValue]:
    """Sort the positions along the last of `sizes` by `key(*indices)`, stably, for each point of the others.

    Returns `order` and `starts`: bucket c holds `order[..., i]` for i in `span(starts[..., c], starts[..., c + 1])`.
    A key outside [0, capacity) is in no bucket.
    """
    trace = current()
    if not (callable(key) and isinstance(sizes, Sequence) and sizes):
        raise mistake("bucket_sort() takes a function from indices to a key, their sizes, and a capacity")
    if trace.loops or trace.guards:
        raise mistake("sort outside all loops and conditions, with a size for each loop")
    *extents, limit = (integer(size, "a size")._node for size in (*sizes, capacity))
    if not nodes.is_data_free(*extents, limit):
        raise mistake("the sizes and the capacity of a sort must not come from data")
    for indices in grid(*sizes):
        loops, found = tuple(trace.loops), integer(key(*indices), "a key")
        trace.check_scope(found._node)
        check_fresh(trace, found)
    trace.stages.append(stage := Sorting.of(loops, found._node, limit, "", here()))
    for tensor in (stage.tensor, stage.starts):
        trace.tensors.append(tensor)
        trace.made_at[tensor], trace.writes[tensor] = stage.line, [stage.line]
    return TensorValue(stage.tensor), TensorValue(stage.starts)


@contextmanager
def when(test: Value | bool) -> Iterator[None]:
    """Run the block only where `test` holds."""
    trace, value = current(), condition(test)
    trace.check_scope(value._node)
    trace.guards.append(value._node)
    trace.held.append(value)
    yield
    trace.guards.pop()
    trace.held.pop()


def where(test: Value | bool, chosen: Number, otherwise: Number) -> Value:
    """`chosen` where `test` holds, else `otherwise`. The loads of the side not taken do not happen."""
    values = condition(test), lift(chosen), lift(otherwise)
    kind = common_kind(*values[1:])
    return derive(make("where", values[0]._node, *(convert(value._node, kind) for value in values[1:])), *values)


def require(test: Value | bool) -> None:
    """Refuse calls whose sizes do not meet `test`."""
    node = condition(test)._node
    if not nodes.is_fixed(node):
        raise mistake("require() takes a condition on sizes; give data a type such as index() or extent()")
    current().requirements.append(Requirement(node, here()))


def group_rows(keys: TensorValue, buffer: TensorValue, slots: Value, capacity: Value) -> None:
    """Sort rows by `keys` into a plan's buffer. Only `route` uses this; it is not part of the language."""
    for row in span(keys.shape[0]):
        loop = current().loops[-1]
        current().stages.append(Grouping(loop, keys[row]._node, slots._node, capacity._node, buffer._tensor, here()))
