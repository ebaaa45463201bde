"""Stores a body's small reductions, such as a row's sum of squares, so that its backward can load them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ..analysis.bounds import Facts
from ..analysis.conflicts import colliding_loops, determined
from ..analysis.reach import tests_before
from ..analysis.safety import has_unproved_access
from ..ir import nodes
from ..ir.dtypes import F32, choices
from ..ir.nodes import Node, find, flatten, substitute, walk
from ..ir.program import Body, Loop, Stage, Store, Tensor, tensors_read
from ..transforms.editing import over
from .averages import Average, as_average
from .flows import Flow
from .products import direct_variables


@dataclass(frozen=True)
class Statistics:
    body: Body  # with their stores
    stores: tuple[Store, ...]
    loads: Mapping[Stage, Mapping[Node, Node]]  # for each of the spec's own stores, what takes a reduction's place


def with_statistics(body: Body, free_name: Callable[[str], str]) -> Statistics:
    stages: list[Stage] = []
    loads: dict[Stage, dict[Node, Node]] = {}
    added: list[Store] = []
    for stage in (part for whole in body.stages for part in _with_averages_apart(whole, body, free_name)):
        own, loads[stage] = list[Store](), {}
        if isinstance(stage, Store) and (average := as_average(whole := _unrounded(stage))):
            own += _shifts_of(stage, average, free_name)
            loads[stage] |= {whole: stage.target} if _keeps_its_value(stage, body) else {}
        own += _statistics_of(stage, body, free_name) if isinstance(stage, Store) else ()
        stages += stage, *own
        added += own
        loads[stage] |= {store.value: store.target for store in own}
    tensors = dict.fromkeys([*body.tensors, *(tensor for stage in stages for tensor in stage.written)])
    return Statistics(replace(body, tensors=tuple(tensors), stages=tuple(stages)), tuple(added), loads)


def place_for(loops: Sequence[Loop], store: Store) -> tuple[tuple[Node, ...], tuple[Node, ...]] | None:
    """The indices and the shape of a temp with an element for each point. Loops that vary borrow the store's axes."""
    if all(nodes.is_fixed(loop.extent) for loop in loops):
        return tuple(loop.var for loop in loops), tuple(loop.extent for loop in loops)
    own = {loop.var for loop in loops}
    axes = [(index, size) for index, size in zip(store.indices, store.tensor.shape) if index.free & own]
    if not set(loops) <= set(store.loops) or colliding_loops(store) or any(index.free - own for index, _ in axes):
        return None
    return tuple(index for index, _ in axes), tuple(size for _, size in axes)


def _unrounded(store: Store) -> Node:
    is_rounded = store.value.op == "cast" and store.value.payload == store.tensor.dtype
    return store.value.args[0] if is_rounded else store.value


def _keeps_its_value(store: Store, body: Body) -> bool:
    """Whether the backward finds what it has stored, with an operand's bits at least."""
    last = next((one for one in reversed(body.stores) if one.tensor is store.tensor), store)
    is_wide = store.tensor.dtype.kind == "float" and not any(one.is_narrow for one in choices(store.tensor.dtype))
    return is_wide and store.tensor.role != "inout" and last is store and not colliding_loops(store)


def _with_averages_apart(stage: Stage, body: Body, free_name: Callable[[str], str]) -> Iterator[Stage]:
    """An average's gradient takes the average itself, so one that an epilogue changes gets a store of its own."""
    if not isinstance(stage, Store) or (as_average(_unrounded(stage)) and _keeps_its_value(stage, body)):
        yield stage
        return
    for node in reversed([*walk(stage.value)]):
        if not (node in walk(stage.value) and as_average(node)):
            continue
        apart = _stored(node, stage, tests_before(stage.value, node), f"{stage.tensor.name}_average")
        # A bad value would skip that store alone, and this one must then leave an argument as it is.
        if apart and not (stage.tensor.role == "inout" and has_unproved_access(replace(body, stages=(apart,)))):
            apart.tensor.name = free_name(apart.tensor.name)
            yield apart
            stage = replace(stage, value=substitute(stage.value, {node: apart.target}))
    yield stage


def _shifts_of(store: Store, average: Average, free_name: Callable[[str], str]) -> Iterator[Store]:
    for shift, name in zip(average.shifts, ("logsumexp", "remainder")):
        if own := _stored(shift, store, (), f"{store.tensor.name}_{name}"):
            own.tensor.name = free_name(own.tensor.name)
            yield own


def _stored(value: Node, store: Store, tests: Sequence[Node], name: str) -> Store | None:
    """For each point that it depends on, with those of the store's guards and of the tests that can go with it."""
    loops = Flow(tuple(dict.fromkeys(store.all_loops)), (), value).loops_of(value.free)
    guards = dict.fromkeys(test for whole in (*store.guards, *tests) for test in flatten(whole, "and"))
    kept = tuple(test for test in guards if test.free <= {loop.var for loop in loops})
    if not (place := place_for(loops, store)) or store.tensor in tensors_read(value, *kept):
        return None
    return Store(loops, kept, Tensor(name, F32, place[1], "temp"), place[0], value, store.line, number=store.number)


def _statistics_of(store: Store, body: Body, free_name: Callable[[str], str]) -> Iterator[Store]:
    """They follow the store and share its loops, so that its kernel can take them."""
    for total in find("reduce", store.value):
        loops = [loop for loop in store.loops if loop.var in total.free]
        is_boxed = len(loops) == len(total.free) and all(nodes.is_fixed(loop.extent) for loop in loops)
        if total.kind != "float" or not is_boxed or total is store.value or not _is_small(total, store):
            continue
        tests = (test for whole in (*store.guards, *tests_before(store.value, total)) for test in flatten(whole, "and"))
        guards = [test for test in dict.fromkeys(tests) if test.free <= total.free and not find("reduce", test)]
        tensor = Tensor(f"{store.tensor.name}_{total.payload}", F32, tuple(loop.extent for loop in loops), "temp")
        alone = over(store, loops, total, tensor, guards)
        if store.tensor not in tensors_read(*alone.inputs) and not has_unproved_access(replace(body, stages=(alone,))):
            tensor.name = free_name(tensor.name)
            yield alone


def _is_small(total: Node, store: Store) -> bool:
    """Whether a tensor has several elements for each of its values, as no operand of a product or convolution does."""
    facts, loads = Facts().within(*store.all_loops), (load for load in find("load", total) if load.kind == "float")
    return any(total.free < direct_variables(load) & determined(load.args, facts) for load in loads)
