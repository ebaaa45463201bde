"""Goes through a body's stages backwards. What the gradients need of the forward values is computed again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial

from ..analysis.conflicts import addend, colliding_loops, never_meet, sum_collisions
from ..analysis.exactness import stored_dtype
from ..ir import nodes
from ..ir.dtypes import F32, DType, DTypeVariable, choices
from ..ir.nodes import Node, add, flatten, make, rewriter
from ..ir.program import (
    Body,
    Line,
    Loop,
    Recurrence,
    Stage,
    Store,
    Tensor,
    sizes_in,
    tensors_read,
    touched,
    with_tensors,
    written_by,
)
from ..transforms.editing import box_of, over
from .elements import at_each_element
from .flows import Flow, activity, flows_to_loads
from .rules import NOTHING

Use = tuple[tuple[Node, ...], Flow]  # the indices of a load, and its gradient


def backward_of(body: Body, given: Mapping[Tensor, Tensor], wanted: Sequence[Tensor]) -> Body:
    """`given` has an input with the gradient of some results and `InOut` arguments. It returns those of `wanted`.

    Raises SpecError with the line that it cannot derive.
    """
    return _Backward(body, given, wanted).body()


class _Backward:
    def __init__(self, forward: Body, given: Mapping[Tensor, Tensor], wanted: Sequence[Tensor]) -> None:
        self._forward, self._given, self._wanted = forward, given, wanted
        self._names = {tensor.name for tensor in (*forward.tensors, *given.values())}
        self._stages: list[Stage] = []
        self._copies: dict[tuple[int, Tensor], Store] = {}  # of a tensor as it was ahead of a stage
        self._uses: dict[Tensor, list[Use]] = defaultdict(list)  # since it was last written, going backwards
        self._wholes = dict(given)  # likewise, a tensor with the gradient of each element

    def body(self) -> Body:
        stages, active = self._forward.stages, [set(self._wanted)]  # ahead of each stage
        for stage in stages:
            moves = any(map(activity(active[-1]), (store.value for store in stage.stores)))
            active.append(active[-1] | {one for one in stage.written if moves and one.dtype.kind == "float"})
        for at, stage in reversed(list(enumerate(stages))):
            if not any(one in active[at + 1] and (one in self._wholes or self._uses[one]) for one in stage.written):
                continue
            if isinstance(stage, Recurrence):
                raise stage.line.error("no gradient can be derived through steps()")
            if isinstance(stage, Store):
                self._pass_back(at, stage, active[at])
        outputs = tuple(self._gathered(tensor, stages[0].line, role="out") for tensor in self._wanted)
        return self._with_recomputed(outputs)

    def _pass_back(self, at: int, store: Store, active: Set[Tensor]) -> None:
        tensor, term = store.tensor, addend(store)
        if not term and colliding_loops(store):
            raise store.line.error("no gradient can be derived where the last of several iterations wins an element")
        self._wholes[tensor] = gradient = self._gathered(tensor, store.line)
        originals = {self._copy(at, one): one for one in tensors_read(*store.inputs) if self._changes(one, at)}
        as_it_was = _reading({one: copy for copy, one in originals.items()})
        seen = store.map(as_it_was)
        seed = Flow(seen.loops, seen.guards, make("load", *seen.indices, payload=gradient))
        is_active = activity({*active, *(copy for copy, one in originals.items() if one in active)})
        if not term and tensor in active and self._hides_earlier_values(at, store):
            self._wholes[tensor] = rest = self._filled(f"{gradient.name}_before", gradient.dtype, gradient, store.line)
            self._stages.append(_apart(replace(seen, tensor=rest, value=NOTHING, by_library=False)))
        value = as_it_was(term) if term else seen.value
        for load, flow in flows_to_loads(value, seed, is_active, partial(self._for_a_product, seen)):
            self._uses[originals.get(load.payload, load.payload)].append((load.args, flow))

    def _changes(self, tensor: Tensor, at: int) -> bool:
        return tensor in written_by(self._forward.stages[at:])

    def _hides_earlier_values(self, at: int, store: Store) -> bool:
        earlier = [one for stage in self._forward.stages[:at] for one in stage.stores if one.tensor is store.tensor]
        may_meet = (not never_meet(one, one.indices, store, store.indices) for one in earlier)
        return store.tensor.role == "inout" or any(may_meet)

    def _temp(self, name: str, dtype: DType | DTypeVariable, shape: Sequence[Node]) -> Tensor:
        while name in self._names:
            name += "2"
        self._names.add(name)
        return Tensor(name, dtype, tuple(shape), "temp")

    def _copying(self, name: str, dtype: DType | DTypeVariable, source: Tensor, line: Line) -> Store:
        axes, copy = _axes(source), self._temp(name, dtype, source.shape)
        at = tuple(axis.var for axis in axes)
        return Store(axes, (), copy, at, make("load", *at, payload=source), line)

    def _filled(self, name: str, dtype: DType | DTypeVariable, source: Tensor, line: Line) -> Tensor:
        self._stages.append(store := self._copying(name, dtype, source, line))
        return store.tensor

    def _copy(self, at: int, tensor: Tensor) -> Tensor:
        if (at, tensor) not in self._copies:
            store = self._copying(f"{tensor.name}_before", tensor.dtype, tensor, self._forward.stages[at].line)
            self._copies[at, tensor], store.tensor.refinement = store, tensor.refinement
        return self._copies[at, tensor].tensor

    def _gathered(self, tensor: Tensor, line: Line, role: str = "temp") -> Tensor:
        """A tensor with the sum of all gradients of each element. Sums are in f32, and are rounded once."""
        uses, whole, axes = self._uses.pop(tensor, []), self._wholes.pop(tensor, None), _axes(tensor)
        if whole and not uses and role == "temp":
            return whole
        at, name = tuple(axis.var for axis in axes), f"d_{tensor.name}"
        solved = [at_each_element(indices, flow, axes) for indices, flow in uses]
        terms = [*filter(None, [make("load", *at, payload=whole) if whole else None, *solved])]
        added = [use for use, term in zip(uses, solved) if not term]
        dtype = F32 if any(one.is_narrow for one in choices(tensor.dtype)) else tensor.dtype
        result = self._temp(name, F32 if added else dtype, tensor.shape)
        self._stages.append(Store(axes, (), result, at, add(*terms or [NOTHING]), line))
        for indices, flow in added:
            value = make("add", make("load", *indices, payload=result), flow.value)
            self._stages.append(_apart(sum_collisions(Store(flow.loops, flow.tests, result, indices, value, line))))
        result = self._filled(name, dtype, result, line) if added and dtype != F32 else result
        result.role = "out" if role == "out" else "temp"
        return result

    def _for_a_product(self, store: Store, total: Node, flow: Flow) -> Flow:
        """Its gradient is an operand of further products, so it is rounded as its own operands are, and stored."""
        if flow.value.op == "load" or not (dtype := _operands_dtype(total)):
            return flow
        # As in `store_reductions`, scratch grows with the store's own run-time sizes, or with one other.
        growing = {loop for loop in flow.loops if any(size.runtime for size in sizes_in(loop.extent))}
        is_quadratic = len(growing) > 1 and not growing <= set(store.loops)
        if is_quadratic or not all(nodes.is_fixed(loop.extent) for loop in flow.loops):
            return replace(flow, value=make("cast", flow.value, payload=dtype))
        temp = self._temp("d_product", dtype, [size for size in box_of(flow.loops) if size])
        self._stages.append(_apart(storing := over(store, flow.loops, flow.masked, temp)))
        return replace(flow, value=storing.target)

    def _with_recomputed(self, outputs: tuple[Tensor, ...]) -> Body:
        stages: list[Stage] = []
        for at, stage in enumerate(self._forward.stages):
            stages += [copy for (place, _), copy in self._copies.items() if place == at]
            stages.append(replace(stage, by_library=False) if isinstance(stage, Store) else stage)
        arguments = {
            one: replace(one, role="in", is_frozen=False)
            for one in self._forward.tensors
            if one.role in ("in", "inout")
        }
        # What the forward wrote is written again, into temps. That of an `InOut` starts as the argument was.
        starts = {
            one: self._copying(f"{one.name}_again", one.dtype, given, stages[0].line)
            for one, given in arguments.items()
            if one in written_by(self._forward.stages)
        }
        for one, start in starts.items():
            start.tensor.refinement = one.refinement
        new = {tensor: tensor for stage in (*stages, *self._stages) for tensor in stage.written} | arguments
        new |= {one: replace(one, role="temp") for one in self._forward.outputs}
        new |= {one: start.tensor for one, start in starts.items()}
        moved = (with_tensors(stage.map(_reading(new)), new) for stage in (*stages, *self._stages))
        needed: set[Tensor] = set(outputs)
        kept: list[Stage] = []
        for stage in reversed([*starts.values(), *moved]):
            if needed.intersection(stage.written):
                kept.insert(0, stage)
                needed |= touched(stage)
        # A kernel takes its arguments' addresses in the order of the parameters.
        made = dict.fromkeys(tensor for stage in kept for tensor in stage.written)
        tensors = *arguments.values(), *self._given.values(), *made
        return Body(tensors, self._forward.scalars, tuple(kept), outputs, self._forward.requirements)


def _operands_dtype(total: Node) -> DType | None:
    """Of a sum that is a matrix product, if both operands have one that is no code."""
    factors = flatten(total.args[2], "mul")
    if len(factors) != 2 or any(total.free <= factor.free for factor in factors):
        return None
    left, right = map(stored_dtype, factors)
    return left if left and left == right and not any(one.is_narrow for one in choices(left)) else None


def _axes(tensor: Tensor) -> tuple[Loop, ...]:
    return tuple(Loop(nodes.var(f"i{axis}"), size) for axis, size in enumerate(tensor.shape))


def _apart(store: Store) -> Store:
    """With loop variables of its own, since stores that share loops promise to meet only within one iteration."""
    own = {loop.var: nodes.var(loop.var.payload.name) for loop in store.loops}
    store = store.map(lambda node: nodes.substitute(node, own))
    return replace(store, loops=tuple(Loop(own[loop.var], loop.extent) for loop in store.loops))


def _reading(tensors: Mapping[Tensor, Tensor]) -> Callable[[Node], Node]:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        is_replaced = isinstance(node.payload, Tensor) and node.payload in tensors
        return make(node.op, *args, payload=tensors[node.payload]) if is_replaced else None

    return rewriter(rule)
