"""A value is an expression, so a store may overwrite what it reads. Then a temp keeps it, as a Python variable would.

low, high = x[t, d], x[t, half + d]
x[t, d] = low * cos - high * sin
x[t, half + d] = low * sin + high * cos    reads the copies
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.axes import can_merge
from ..analysis.bounds import Facts
from ..analysis.conflicts import meet_across_iterations
from ..analysis.safety import store_validity
from ..ir.dtypes import F32, I64
from ..ir.nodes import Node, find, substitute
from ..ir.program import Stage, Store, Tensor
from .trace import Trace
from .values import Read, Value, derive


def with_copies(trace: Trace, store: Store, value: Value) -> Value | None:
    """The value with loads of temps for its parts that are, or will be, overwritten. It adds the temps' stores."""
    copied: dict[Value, Node] = {}
    fresh: dict[Value, None] = {}

    def visit(part: Value) -> bool:
        if part in copied or part in fresh:
            return True
        if not any(_is_lost(trace, read, store) for read in part._reads):
            fresh[part] = None
        elif load := _copy(trace, part, store):
            copied[part] = load
        else:
            return bool(part._operands) and part._node.op != "load" and all(map(visit, part._operands))
        return True

    if not (visit(value) and copied):
        return None
    # Equal loads are one node, so each must stand for one moment.
    moments = {(read.load, read.version) for part in copied for read in part._reads}
    old, node = {load for load, _ in moments}, substitute(value._node, {one._node: copied[one] for one in copied})
    if len(old) < len(moments) or any(read.load in old for part in fresh for read in part._reads):
        return None
    return None if old.intersection(find("load", node)) else derive(node, *fresh)


def _is_lost(trace: Trace, read: Read, store: Store) -> bool:
    """Also if it was read ahead of one of the store's loops, whose first iteration may overwrite it."""
    is_ahead = read.load.payload is store.tensor and not set(store.loops) <= set(read.loops)
    return is_ahead or trace.is_stale(read.load, read.version)


def _copy(trace: Trace, value: Value, user: Store) -> Node | None:
    if value._origin is None or value._node.kind == "bool":
        return None
    (after, loops, guards), node = value._origin, value._node
    is_around = user.loops[: len(loops)] == loops and user.guards[: len(guards)] == guards
    is_early = len(loops) < len(user.loops) or any(trace.is_stale(*read[:2]) for read in value._reads)
    axes = [loop for loop in loops if not loop.is_ordered]  # each step overwrites the copy of the one before
    if not (is_around and is_early and all(map(can_merge, axes))):
        return None
    dtype = node.payload.dtype if node.op == "load" else F32 if node.kind == "float" else I64
    temp = value._copy.payload if value._copy else Tensor("kept", dtype, tuple(loop.extent for loop in axes), "temp")
    store = Store(loops, guards, temp, tuple(loop.var for loop in axes), node, user.line)
    at = next((at + 1 for at, stage in enumerate(trace.stages) if stage is after), 0)
    if not _is_skipped_with(store, user, trace.stages[at:]):
        return None
    if not value._copy:
        others = [*(stage for stage in trace.stages if isinstance(stage, Store)), *trace.as_written]
        if any(meet_across_iterations(store, other) for other in others):
            return None
        trace.stages.insert(at, store)
        trace.tensors.append(temp)
        trace.writes[temp], value._copy = [user.line], store.target
    return value._copy


def _is_skipped_with(copy: Store, user: Store, since: list[Stage]) -> bool:
    """A bad value skips the copy, and must then skip its user. The spec must also meet that value by itself."""
    needed = set(store_validity(copy, Facts()))
    rest = replace(user, value=substitute(user.value, {copy.value: copy.target}))
    met = (one for stage in since if isinstance(stage, Store) for one in store_validity(stage, Facts()))
    return needed <= {*store_validity(rest, Facts()), *(one for one in met if one.is_data_free)}
