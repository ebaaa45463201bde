"""Stores go straight to where an f32 temp would only be copied."""

from __future__ import annotations

from dataclasses import replace

from ..analysis.conflicts import colliding_loops
from ..analysis.nests import covers
from ..codegen.target import Target
from ..ir.dtypes import F32
from ..ir.program import Body, Store, tensors_read, touched


def skip_copies(body: Body, target: Target) -> Body:
    for copy in body.stages:
        if not (isinstance(copy, Store) and copy in body.stages and _is_a_copy(copy)):
            continue
        source, at = copy.value.payload, body.stages.index(copy)
        others = [stage for stage in body.stages if stage is not copy and source in touched(stage)]
        stores = [one for one in body.stages[:at] if isinstance(one, Store) and one in others and _only_writes(one)]
        if stores == others and not any(copy.tensor in touched(stage) for stage in body.stages[:at]):
            moved = (
                replace(one, tensor=copy.tensor) if isinstance(one, Store) and one in stores else one
                for one in body.stages
            )
            tensors = tuple(tensor for tensor in body.tensors if tensor is not source)
            body = replace(body, tensors=tensors, stages=tuple(stage for stage in moved if stage is not copy))
    return body


def _is_a_copy(store: Store) -> bool:
    if store.value.op != "load" or store.value.args != store.indices or not covers(store):
        return False
    source, tensor = store.value.payload, store.tensor
    is_alike = source.shape == tensor.shape and tensor.element.kind == "float" and tensor.role != "inout"
    return is_alike and (source.role, source.element) == ("temp", F32) and len(store.loops) == len(store.indices)


def _only_writes(store: Store) -> bool:
    return not (store.tensor in tensors_read(*store.inputs) or colliding_loops(store) or store.by_library)
