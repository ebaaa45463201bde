"""Which of the forward's tensors its backward takes from it, and the stages that compute the others again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ..ir.fingerprint import fingerprint
from ..ir.nodes import ONE, Node, find, make, rewriter
from ..ir.program import (
    Body,
    Ranking,
    Recurrence,
    Stage,
    Store,
    Tensor,
    tensors_read,
    touched,
    with_tensors,
    written_by,
)
from .statistics import Statistics

_SHORTEST = 16  # terms. A shorter reduction is as cheap to compute again as to load


def savable(stages: Sequence[Stage]) -> set[Tensor]:
    """The temps and results that cost a reduction for each element, and that nothing reads before they are whole."""
    found = set()
    for tensor in written_by(stage for stage in stages if _is_costly(stage)):
        last = max(at for at, stage in enumerate(stages) if tensor in stage.written)
        is_read_early = any(tensor in touched(stage) and stage.written != (tensor,) for stage in stages[: last + 1])
        if tensor.role in ("temp", "out") and not (tensor.refinement or is_read_early):
            found.add(tensor)
    return found


def _is_costly(stage: Stage) -> bool:
    if not isinstance(stage, Store):
        return isinstance(stage, Ranking | Recurrence)
    loops = {loop.var for loop in stage.loops if loop.extent is not ONE}
    long = (one for one in find("reduce", stage.value) if one.args[1].op != "const" or one.args[1].payload >= _SHORTEST)
    return any(loops <= total.free for total in long)


def needed_for(results: Iterable[Tensor], stages: Sequence[Stage], given: Collection[Tensor] = ()) -> list[Stage]:
    """The stages that the results depend on, without those that write what is given."""
    needed, kept = set(results), list[Stage]()
    for stage in reversed(stages):
        if needed.difference(given).intersection(stage.written):
            kept.insert(0, stage)
            needed |= touched(stage)
    return kept


def reading(tensors: Mapping[Tensor, Tensor]) -> Callable[[Node], Node]:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        is_replaced = isinstance(node.payload, Tensor) and node.payload in tensors
        return make(node.op, *args, payload=tensors[node.payload]) if is_replaced else None

    return rewriter(rule)


def with_other_tensors(stage: Stage, tensors: Mapping[Tensor, Tensor]) -> Stage:
    return with_tensors(stage.map(reading(tensors)), {**{tensor: tensor for tensor in stage.written}, **tensors})


def saving_bodies(statistics: Statistics, others: Sequence[Body], saved: Sequence[Tensor]) -> tuple[Body, ...]:
    """They return the saved temps after their results. Another body serves only if it computes those the same way."""
    unsaved = {store.tensor for store in statistics.stores}.difference(saved)
    body = replace(
        statistics.body,
        tensors=tuple(tensor for tensor in statistics.body.tensors if tensor not in unsaved),
        stages=tuple(stage for stage in statistics.body.stages if not unsaved.intersection(stage.written)),
    )
    temps = [tensor for tensor in saved if tensor.role == "temp"]
    bodies = [_returning(body, temps)]
    for other in others:
        named = {tensor.name: tensor for tensor in other.tensors if tensor.role == "temp"}
        own = [named[tensor.name] for tensor in temps if tensor.name in named]
        if len(own) == len(temps) and _origin(other, own) == _origin(body, temps):
            bodies.append(_returning(other, own))
    return tuple(bodies)


def _origin(body: Body, temps: Sequence[Tensor]) -> tuple[str, list[Node]]:
    arguments = [tensor for tensor in body.tensors if tensor.role in ("in", "inout")]
    stages = needed_for(temps, body.stages)
    scalars = find("scalar", *(root for stage in stages for root in stage.inputs))
    return fingerprint([Body((*arguments, *temps), body.scalars, tuple(stages), ())]), scalars


def _returning(body: Body, temps: Sequence[Tensor]) -> Body:
    new = {tensor: replace(tensor, role="out") for tensor in temps}
    return replace(
        body,
        tensors=tuple(new.get(tensor, tensor) for tensor in body.tensors),
        stages=tuple(with_other_tensors(stage, new) for stage in body.stages),
        outputs=(*body.outputs, *new.values()),
    )


def read_by(stages: Iterable[Stage]) -> set[Tensor]:
    return {tensor for stage in stages for tensor in tensors_read(*stage.inputs)}
