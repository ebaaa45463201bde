"""Leaves out the stores to a temp that nothing reads."""

from __future__ import annotations

from dataclasses import replace

from ..codegen.target import Target
from ..ir.program import Body, Store, tensors_read, written_by


def drop_unread_temps(body: Body, target: Target) -> Body:
    used = set(tensors_read(*(node for stage in body.stages for node in stage.inputs)))
    unread = {stage.tensor for stage in body.stages if isinstance(stage, Store) and stage.tensor.role == "temp"} - used
    unread -= written_by(stage for stage in body.stages if not isinstance(stage, Store))
    if not unread:
        return body
    stages = tuple(stage for stage in body.stages if not (isinstance(stage, Store) and stage.tensor in unread))
    return replace(body, tensors=tuple(one for one in body.tensors if one not in unread), stages=stages)
