"""Stores go straight to where an f32 temp would only be copied."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..analysis.conflicts import colliding_loops
from ..analysis.nests import covers
from ..analysis.pattern import NoMatch
from ..analysis.scatter import as_scatter
from ..codegen.target import Target
from ..ir.dtypes import F32
from ..ir.program import Body, Stage, Store, Tensor, tensors_read, touched


def skip_copies(body: Body, target: Target) -> Body:
    for copy in body.stages:
        if not (isinstance(copy, Store) and copy in body.stages and _is_a_copy(copy)):
            continue
        source, at = copy.value.payload, body.stages.index(copy)
        ahead, behind = body.stages[:at], body.stages[at + 1 :]
        if any(source in touched(one) for one in behind) or any(copy.tensor in touched(one) for one in ahead):
            continue
        if moved := _moved([one for one in ahead if source in touched(one)], source, copy.tensor):
            stages = [new for stage in ahead for new in moved.get(stage, [stage])]
            sorts = [one for stage in stages for one in stage.written if one not in body.tensors]
            tensors = *(tensor for tensor in body.tensors if tensor is not source), *sorts
            body = replace(body, tensors=tensors, stages=(*stages, *behind))
    return body


def _moved(users: Sequence[Stage], source: Tensor, tensor: Tensor) -> dict[Stage, list[Stage]]:
    """What takes each one's place. Sums of a scatter are whole before they are stored."""
    stores = [one for one in users if isinstance(one, Store) and one.tensor is source]
    if len(stores) < len(users):
        return {}
    if all(map(_only_writes, stores)):
        return {one: [replace(one, tensor=tensor)] for one in stores}
    with suppress(NoMatch):
        if len(stores) == 2 and (scatter := as_scatter(stores[1], stores[0], f"_of_{tensor.name}")).storing:
            is_whole = not scatter.storing.store.guards and _only_writes(scatter.whole)
            return (
                {stores[0]: [], stores[1]: [scatter.sorting, replace(scatter.whole, tensor=tensor)]} if is_whole else {}
            )
    return {}


def _is_a_copy(store: Store) -> bool:
    if store.value.op != "load" or store.value.args != store.indices or not covers(store):
        return False
    source, tensor = store.value.payload, store.tensor
    is_alike = source.shape == tensor.shape and tensor.element.kind == "float" and tensor.role != "inout"
    return is_alike and (source.role, source.element) == ("temp", F32) and len(store.loops) == len(store.indices)


def _only_writes(store: Store) -> bool:
    return not (store.tensor in tensors_read(*store.inputs) or colliding_loops(store) or store.by_library)
