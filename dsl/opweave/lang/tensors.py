"""Tensors as a spec sees them: indexing loads, and assignment stores."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NoReturn

from ..analysis.conflicts import accumulated, addend, check_order, check_store, colliding_loops, sum_collisions
from ..analysis.dense import dense_product
from ..errors import SpecError
from ..ir import nodes
from ..ir.dtypes import BOOLEAN, I64, choices
from ..ir.nodes import ZERO, Node, make
from ..ir.parameters import Packed, TensorType
from ..ir.program import Line, Loop, Store, Tensor
from ..ir.text import shape_text, text
from .copies import with_copies
from .trace import Trace, current, here, mistake, user_frame
from .values import Read, Sentinel, Value, condition, convert, derive, integer, lift, note_origin


class TensorValue:
    def __init__(self, tensor: Tensor, fill: Node | None = None) -> None:
        self._tensor, self._fill = tensor, fill

    @property
    def shape(self) -> tuple[Value, ...]:
        return tuple(map(Value, self._tensor.shape))

    @property
    def is_float(self) -> bool:
        return self._tensor.dtype.kind == "float"

    def __repr__(self) -> str:
        return f"the tensor {self._tensor.name}{shape_text(self._tensor.shape)}"

    def __iter__(self) -> Iterator[NoReturn]:
        raise mistake(f"cannot iterate over {self!r}; loop with span() and index it")

    def __bool__(self) -> NoReturn:
        raise mistake(f"Python's if cannot see the data of {self!r}. Use `is None`, when() or where()")

    def __getitem__(self, where: object) -> Value:
        trace, tensor = current(), self._tensor
        indices = self._indices(trace, where)
        if self._fill is not None:
            return Value(convert(self._fill, tensor.dtype.kind))
        if tensor.role in ("temp", "out") and tensor not in trace.writes:
            if not any(loop.is_ordered for loop in trace.loops):
                raise unstored(tensor, here())
            trace.read_unstored.append((tensor, here()))
        loaded = derive(make("load", *(index._node for index in indices), payload=tensor), *indices)
        if tensor.role != "in":
            loaded._reads |= {Read(loaded._node, len(trace.writes.get(tensor, ())), here(), tuple(trace.loops))}
            note_origin(loaded)
        none = tensor.refinement and tensor.refinement.far_none
        return loaded != 0 if tensor.dtype == BOOLEAN else Sentinel(loaded, none) if none else loaded

    def __setitem__(self, where: object, stored: object) -> None:
        trace, tensor = current(), self._tensor
        indices, value = self._indices(trace, where), lift(stored)
        if tensor.role == "in":
            raise mistake(f"{tensor.name} is In, so it cannot be written. Declare it InOut")
        if tensor.refinement and tensor.refinement.is_sorts:
            raise mistake(f"{tensor.name} is the result of a sort, so it cannot be written")
        if tensor in trace.segments:
            raise mistake(f"ragged() has read {tensor.name}, so it cannot be written again")
        if tensor.dtype == BOOLEAN:
            value = condition(value)
        if tensor.dtype.kind == "int" and value._node.kind == "float":
            raise mistake(f"{tensor.name} holds integers; say how to get one from a float with cast()")
        trace.check_scope(value._node)
        check_fresh(trace, *indices, *trace.held)
        at = tuple(index._node for index in indices)
        store = Store(
            tuple(trace.loops), tuple(trace.guards), tensor, at, convert(value._node, tensor.dtype.kind), here()
        )
        try:
            _add(trace, store, value, indices)
        except SpecError as error:
            if (kept := with_copies(trace, store, value)) is None:
                raise
            try:
                _add(trace, replace(store, value=convert(kept._node, tensor.dtype.kind)), kept, indices)
            except SpecError:
                raise error from None  # which speaks of the spec as it is written

    def _indices(self, trace: Trace, where: object) -> list[Value]:
        _name_after_locals(trace, self._tensor)
        given = where if isinstance(where, tuple) else (where,)
        if len(given) != len(self._tensor.shape):
            raise mistake(f"{self!r} takes {len(self._tensor.shape)} indices, not {len(given)}")
        if any(isinstance(index, slice) for index in given):
            raise mistake("a spec indexes single elements; write x[t, start + k] in a loop instead of a slice")
        indices = [integer(index.load if isinstance(index, Sentinel) else index, "an index") for index in given]
        trace.check_scope(*(index._node for index in indices))
        if trace.is_dead:
            return indices
        facts = trace.facts
        for axis, (index, size) in enumerate(zip(indices, self._tensor.shape)):
            if facts.proves(make("lt", index._node, ZERO)) or facts.proves(make("le", size, index._node)):
                raise mistake(
                    f"the index {index!r} is always outside axis {axis} of {self._tensor.name}, of size {text(size)}"
                )
        return indices


class PackedValue(TensorValue):
    """The elements in a tensor of words."""

    def __init__(self, words: Tensor, packed: Packed) -> None:
        shape = tuple(packed.length if axis == packed.axis else size for axis, size in enumerate(words.shape))
        super().__init__(replace(words, dtype=packed.packing.dtype, shape=shape))
        self._words, self._packed = TensorValue(words), packed

    def __getitem__(self, where: object) -> Value:
        indices, packing = self._indices(current(), where), self._packed.packing
        along = indices[self._packed.axis]
        indices[self._packed.axis] = along // packing.count
        word = self._words[tuple(indices)]
        return derive(make("field", word._node, (along % packing.count)._node, payload=packing), word)


def check_fresh(trace: Trace, *values: Value) -> None:
    """A value is an expression, not a copy, so what it read must not have changed since."""
    for load, version, line, _ in (read for value in values for read in value._reads):
        if trace.is_stale(load, version):
            raise _stale(load.payload, line, f"line {trace.writes[load.payload][version].number}")


def _add(trace: Trace, store: Store, value: Value, indices: Sequence[Value]) -> None:
    check_fresh(trace, value)
    check_store(store)
    check_against_earlier(trace, store)
    _check_reads_ahead(trace, store, value, indices)
    summed = _summed(store, value, trace.held)
    _record(trace, _for_library(trace, summed))
    trace.as_written += [store] * (summed is not store)


def _check_reads_ahead(trace: Trace, store: Store, value: Value, indices: Sequence[Value]) -> None:
    """What Python read ahead of an ordered loop must not change in it, even at a later line."""
    reads = [read for one in (value, *trace.held, *indices) for read in one._reads]
    own = [
        (read.load.payload, read.line, loop) for read in reads for loop in store.ordered_loops if loop not in read.loops
    ]
    for tensor, line, loop in (*trace.read_ahead, *own):
        if tensor is store.tensor and loop in store.loops:
            raise _stale(tensor, line, "an earlier step")
    trace.read_ahead += own


def unstored(tensor: Tensor, line: Line) -> SpecError:
    return line.error(
        f"{tensor.name} is read before anything is stored in it. Start from zeros() to accumulate, or use steps() "
        "for a loop that reads what its earlier iterations stored"
    )


def _stale(tensor: Tensor, read_at: Line, writer: str) -> SpecError:
    return mistake(
        f"this uses {tensor.name} as read at line {read_at.number}, but {writer} has overwritten it since. "
        "Keep the old value in a temp()"
    )


def check_against_earlier(trace: Trace, store: Store) -> None:
    for earlier in (stage for stage in trace.stages if isinstance(stage, Store)):
        check_order(earlier, store)
    # What a sum has reached part of the way through its loop matters to all but another sum into the same tensor.
    for earlier in trace.as_written:
        if not (earlier.tensor is store.tensor and _only_adds(earlier) and _only_adds(store)):
            check_order(earlier, store)


def _only_adds(store: Store) -> bool:
    return bool(addend(store)) and [load for load in store.loads if load.payload is store.tensor] == [store.target]


def _summed(store: Store, value: Value, held: Sequence[Value]) -> Store:
    """With the loops of a `+=` turned into sums. It matters in which of them Python read the stored element."""
    if accumulated(store) is None:
        return store
    while any(operand._node is store.value for operand in value._operands):  # such as `1 * ` folds away
        value = next(operand for operand in value._operands if operand._node is store.value)
    running = next((operand for operand in value._operands if operand._node is store.target), value)
    others = [*held, *(operand for operand in value._operands if operand is not running)]
    own, rereads = (
        [read for one in side for read in one._reads if read.load is store.target] for side in ([running], others)
    )
    summed = sum_collisions(store, [loop for read in rereads for loop in read.loops])
    for reads, loops in ((own, colliding_loops(store)), (rereads, colliding_loops(summed))):
        for read in reads:
            if not set(loops) <= set(read.loops):
                raise _stale(store.tensor, read.line, "an earlier iteration")
    return summed


def _for_library(trace: Trace, store: Store) -> Store:
    marked = trace.library_sums.intersection(nodes.walk(store.value))
    if marked and not ((product := dense_product(store)) and {product.left.role, product.right.role} == {"in"}):
        raise mistake("library() takes only a product of two whole In matrices, stored or added to a whole third one")
    return replace(store, by_library=bool(marked))


def _record(trace: Trace, store: Store) -> None:
    trace.stages.append(store)
    trace.writes.setdefault(store.tensor, []).append(store.line)


def _name_after_locals(trace: Trace, tensor: Tensor) -> None:
    """Give loop variables and new tensors the names that the user's code has for them."""
    if tensor.name and all(loop.var.payload.name for loop in trace.loops):
        return
    for name, value in user_frame().f_locals.items():
        if isinstance(value, TensorValue):
            value._tensor.name = value._tensor.name or name
        elif isinstance(value, Value) and value._node.op == "var":
            value._node.payload.name = value._node.payload.name or name
    tensor.name = tensor.name or tensor.role


def _allocate(kind: TensorType) -> TensorValue:
    trace = current()
    if not isinstance(kind, TensorType) or kind != TensorType(kind.dtype, kind.shape, kind.refinement):
        raise mistake("a new tensor takes a plain type such as f32[T, N] or index(E)[T, K]")
    if choices(kind.dtype)[0].bits < 8:
        raise mistake("no element smaller than a byte can be stored; pack them into a u8 with bits(), << and |")
    if trace.loops or trace.guards:
        raise mistake("make a tensor outside all loops and conditions, with an axis for each loop")
    dtype = I64 if kind.refinement else trace.known(kind.dtype)  # so that no bad value wraps into a good one
    trace.tensors.append(tensor := Tensor("", dtype, kind.shape, "temp", kind.refinement))
    trace.made_at[tensor] = here()
    return TensorValue(tensor)


def temp(kind: TensorType) -> TensorValue:
    """An intermediate tensor. A store to it rounds to its dtype."""
    return _allocate(kind)


def empty(kind: TensorType) -> TensorValue:
    """A tensor to return. Elements that the spec never stores hold anything."""
    return _allocate(kind)


def zeros(kind: TensorType) -> TensorValue:
    """A tensor of zeros, to return or to keep as an intermediate."""
    made = _allocate(kind)
    loops = tuple(Loop(nodes.var(f"i{axis}"), size) for axis, size in enumerate(kind.shape))
    at = tuple(loop.var for loop in loops)
    _record(current(), Store(loops, (), made._tensor, at, convert(ZERO, made._tensor.dtype.kind), here()))
    return made
