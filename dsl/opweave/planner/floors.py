"""The least time that a kernel could take: each element moves once, and products run at the tensor cores' rate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import prod

from ..analysis.chain import Chain
from ..analysis.contraction import Contraction
from ..codegen.target import Target
from ..ir.nodes import Node, Symbol, evaluate, find
from ..ir.program import Store, Tensor
from ..schedules.expected import PLAIN_LENGTH, usual_count
from ..schedules.kernel import Kernel
from ..schedules.selection import Selection


def floor_microseconds(kernel: Kernel, sizes: Mapping[Symbol, int], target: Target) -> float:
    """Indices from the data are taken to differ, and lengths from the data to be their usual or their longest."""
    stores = [stage for stage in kernel.stages if isinstance(stage, Store)]
    touched: Counter[tuple[Tensor, bool]] = Counter()

    def count(store: Store, variables: frozenset[Node]) -> int:
        loops = [loop for loop in store.all_loops if loop.var in variables]
        return usual_count(loops, store.all_loops, sizes, PLAIN_LENGTH)

    for store in stores:
        touched[store.tensor, True] += count(store, store.target.free)
        for load in store.loads:
            touched[load.payload, False] += count(store, load.free)
    moved = sum(
        min(elements, prod(evaluate(size, sizes) for size in tensor.shape)) * tensor.element.size
        for (tensor, is_stored), elements in touched.items()
        if tensor not in kernel.private and (is_stored or tensor.role == "inout" or (tensor, True) not in touched)
    )
    pattern = kernel.options.problem.pattern if isinstance(kernel.options, Selection) else None
    terms = 0
    if isinstance(pattern, Chain):
        store = max(stores, key=lambda store: len(store.loops))
        keys = find("reduce", store.value)[-1]
        scores = count(store, frozenset([*(loop.var for loop in store.loops), keys.args[0]]))
        terms = scores // (pattern.column.extent.payload if pattern.has_values else 1)
        terms *= pattern.depth.extent.payload + pattern.column.extent.payload * pattern.has_values
    elif isinstance(pattern, Contraction) or kernel.schedule == "library":
        terms = sum(count(stores[0], total.free | {total.args[0]}) for total in find("reduce", stores[0].value))
    speed = target.operations_per_microsecond * (2 if isinstance(pattern, Contraction) and pattern.byte_dtype else 1)
    return float(max(moved / target.bytes_per_microsecond, 2 * terms / speed))
