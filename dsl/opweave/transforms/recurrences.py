"""Prepares the stages that are no plain stores: gives a recurrence its points, and takes heavy work out of it.

for s in steps(S):                          for d in span(D):
    for d in span(D):            becomes        for s in steps(S):
        h[d] = a[s, d] * h[d] + x[s, d]             h[d] = a[s, d] * h[d] + x[s, d]
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..analysis.bounds import Facts
from ..analysis.ordering import on_points, points_of, with_order_settled
from ..analysis.pattern import NoMatch
from ..analysis.recurrence import as_machine
from ..analysis.safety import validity
from ..codegen.target import Target
from ..ir import nodes
from ..ir.nodes import Node, find, is_fixed, substitute
from ..ir.program import Body, Loop, Ranking, Recurrence, Stage, Store, Tensor, tensors_read, touched, written_by
from .editing import Editor

_SHORTEST = 16  # terms of a reduction that is worth a kernel


def store_ahead_of_steps(body: Body, target: Target) -> Body:
    """A long reduction in a `top_k` score, or one in `steps` that reads no state, gets a stage and its schedule."""
    editor = Editor(list(body.tensors))
    for stage in body.stages:
        if isinstance(stage, Recurrence):
            loads = _stored(editor, [replace(store, number=stage.number) for store in stage.stores], stage.written)
            stage = stage.map(partial(substitute, replacements=loads))
        elif isinstance(stage, Ranking):
            items = replace(stage.of_items, loops=(*stage.loops[:-1], Loop(stage.loops[-1].var, stage.most_items)))
            loads = _stored(editor, [replace(items, number=stage.number)], ())
            stage = replace(stage, standing=substitute(stage.standing, loads))
        editor.stages.append(stage)
    return replace(body, tensors=tuple(editor.tensors), stages=tuple(editor.stages))


def _stored(editor: Editor, stores: Sequence[Store], changing: Collection[Tensor]) -> dict[Node, Node]:
    loads: dict[Node, Node] = {}
    for store in stores:
        for total in reversed(find("reduce", store.value)):  # the outermost first
            loops = [loop for loop in store.loops if loop.var in total.free]
            is_short = total.args[1].op == "const" and total.args[1].payload < _SHORTEST
            is_free = len(loops) == len(total.free) and all(is_fixed(loop.extent) for loop in loops)
            if is_short or not is_free or set(tensors_read(total)) & set(changing):
                continue
            is_left = substitute(total, loads) in find("reduce", substitute(store.value, loads))
            if is_left and not validity(total, Facts().within(*loops)):
                loads[total] = editor.stored(store, f"{total.payload}s", loops, total)
    return loads


def find_points(body: Body, target: Target) -> Body:
    """Moves each loop whose iterations never meet out of `steps`, and joins the stores that start or use a state."""
    stages = list(body.stages)
    for recurrence in (stage for stage in body.stages if isinstance(stage, Recurrence)):
        at = next(at for at, stage in enumerate(stages) if stage is recurrence)
        recurrence = with_order_settled(recurrence)
        while wider := _with_another_point(recurrence):
            recurrence = wider
        ahead, behind = stages[:at][::-1], stages[at + 1 :]
        recurrence = _joined(_joined(recurrence, ahead, is_ahead=True), behind, is_ahead=False)
        stages = [*ahead[::-1], recurrence, *behind]
    return replace(body, stages=tuple(stages))


def _with_another_point(recurrence: Recurrence) -> Recurrence | None:
    points = points_of(recurrence)
    loops = [loop for loop in recurrence.stores[0].loops if not (loop.is_ordered or loop in points)]
    for loop in loops:
        is_steady = set(tensors_read(loop.extent)).isdisjoint(recurrence.written)
        if is_steady and loop.extent.free <= {point.var for point in points}:
            wider = (*points, Loop(nodes.var(loop.var.payload.name), loop.extent))
            for stores in _all_on(wider, recurrence.stores):
                return replace(recurrence, stores=stores)
    return None


def _all_on(points: Sequence[Loop], stores: Sequence[Store]) -> Iterator[tuple[Store, ...]]:
    """The first store tries each of its loops. The others take the first that suits those ahead."""
    for first in on_points(stores[0], points, ()):
        done = [first]
        for store in stores[1:]:
            if not (moved := next(on_points(store, points, done), None)):
                break
            done.append(moved)
        else:
            yield tuple(done)


def _is_machine(recurrence: Recurrence) -> bool:
    with suppress(NoMatch):
        return bool(as_machine(recurrence))
    return False


def _joined(recurrence: Recurrence, others: list[Stage], *, is_ahead: bool) -> Recurrence:
    """`others` are the stages on one side, the nearest first. Those that it takes are removed from them."""
    passed: list[Stage] = []
    for stage in list(others):
        is_blocked = written_by(passed) & touched(stage) or any(set(stage.written) & touched(one) for one in passed)
        if isinstance(stage, Store) and not is_blocked and (wider := _with_store(recurrence, stage, is_ahead)):
            recurrence = wider
            others.pop(len(passed))
        else:
            passed.append(stage)
    return recurrence


def _with_store(recurrence: Recurrence, store: Store, is_ahead: bool) -> Recurrence | None:
    temps = {tensor for tensor in recurrence.written if tensor.role == "temp"}
    is_wanted = store.tensor in recurrence.written if is_ahead else temps.intersection(tensors_read(*store.inputs))
    if not is_wanted or store.by_library or find("reduce", store.value):
        return None
    for moved in on_points(store, points := points_of(recurrence), recurrence.stores):
        wider = replace(recurrence, stores=(moved, *recurrence.stores) if is_ahead else (*recurrence.stores, moved))
        is_small = all(loop.extent.op == "const" for loop in moved.loops[len(points) :]) and temps & touched(moved)
        if _is_machine(wider) or (is_small and not _is_machine(recurrence)):
            return wider
    return None
