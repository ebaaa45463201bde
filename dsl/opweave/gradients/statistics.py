"""Stores a body's small reductions, such as a row's sum of squares, so that its backward can load them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..analysis.reach import tests_before
from ..analysis.safety import has_unproved_access
from ..ir import nodes
from ..ir.dtypes import F32
from ..ir.nodes import Node, find, flatten
from ..ir.program import Body, Stage, Store, Tensor, tensors_read
from ..transforms.editing import over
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
    for stage in body.stages:
        own = list(_statistics_of(stage, body, free_name)) if isinstance(stage, Store) else []
        stages += stage, *own
        added += own
        loads[stage] = {store.value: store.target for store in own}
    tensors = *body.tensors, *(store.tensor for store in added)
    return Statistics(replace(body, tensors=tensors, stages=tuple(stages)), tuple(added), loads)


def _statistics_of(store: Store, body: Body, free_name: Callable[[str], str]) -> Iterator[Store]:
    """They follow the store and share its loops, so that its kernel can take them."""
    for total in find("reduce", store.value):
        loops = [loop for loop in store.loops if loop.var in total.free]
        is_boxed = len(loops) == len(total.free) and all(nodes.is_fixed(loop.extent) for loop in loops)
        if total.kind != "float" or not is_boxed or total is store.value or not _is_small(total):
            continue
        tests = (test for whole in (*store.guards, *tests_before(store.value, total)) for test in flatten(whole, "and"))
        guards = [test for test in dict.fromkeys(tests) if test.free <= total.free and not find("reduce", test)]
        tensor = Tensor(f"{store.tensor.name}_{total.payload}", F32, tuple(loop.extent for loop in loops), "temp")
        alone = over(store, loops, total, tensor, guards)
        if store.tensor not in tensors_read(*alone.inputs) and not has_unproved_access(replace(body, stages=(alone,))):
            tensor.name = free_name(tensor.name)
            yield alone


def _is_small(total: Node) -> bool:
    """Whether a tensor has several elements for each of its values, as neither operand of a matrix product does."""
    return any(total.free < direct_variables(load) for load in find("load", total) if load.kind == "float")
