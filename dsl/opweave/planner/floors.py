"""The least time that a kernel could take: each element moves once, and products run at the tensor cores' rate."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod

from ..analysis.blocks import block_scales
from ..analysis.chain import Chain
from ..analysis.contraction import Contraction
from ..codegen.target import Target
from ..ir.nodes import Node, Symbol, evaluate, find
from ..ir.program import Sorting, Store, Tensor
from ..schedules.expected import PLAIN_LENGTH, usual_count
from ..schedules.kernel import Kernel
from ..schedules.selection import Selection


def floor_microseconds(kernels: Sequence[Kernel], sizes: Mapping[Symbol, int], target: Target) -> float:
    """Of one kernel, or of a whole program, whose temps need not reach memory.

    Indices from the data are taken to differ, and lengths from the data to be their usual or their longest.
    """
    stores = [store for kernel in kernels for store in _moving(kernel)]
    touched: Counter[tuple[Tensor, bool]] = Counter()
    for store in stores:
        touched[store.tensor, True] += _count(store, store.target.free, sizes) * (store.value.op != "standing")
        for load in store.loads:
            touched[load.payload, False] += _count(store, load.free, sizes)
    private = {tensor for kernel in kernels for tensor in kernel.private}
    private |= {store.tensor for store in stores if len(kernels) > 1 and store.tensor.role == "temp"}
    moved = sum(
        min(elements, prod(evaluate(size, sizes) for size in tensor.shape)) * tensor.element.size
        for (tensor, is_stored), elements in touched.items()
        if tensor not in private and (is_stored or tensor.role == "inout" or (tensor, True) not in touched)
    )
    operations = sum(_operations(kernel, sizes) for kernel in kernels)
    return float(max(moved / target.bytes_per_microsecond, operations / target.operations_per_microsecond))


def _moving(kernel: Kernel) -> list[Store]:
    """Its stores, but for those that stand for what it sorts."""
    return [store for stage in kernel.stages if not isinstance(stage, Sorting) for store in stage.stores]


def _count(store: Store, variables: frozenset[Node], sizes: Mapping[Symbol, int]) -> int:
    loops = [loop for loop in store.all_loops if loop.var in variables]
    return usual_count(loops, store.all_loops, sizes, PLAIN_LENGTH)


def _operations(kernel: Kernel, sizes: Mapping[Symbol, int]) -> int:
    """Two on bytes count as one."""
    stores = [stage for stage in kernel.stages if isinstance(stage, Store)]
    pattern = kernel.options.problem.pattern if isinstance(kernel.options, Selection) else None
    if isinstance(pattern, Chain):
        store = max(stores, key=lambda store: len(store.loops))
        keys, columns = find("reduce", store.value)[-1], pattern.column.extent.payload * pattern.has_values
        scores = _count(store, frozenset([*(loop.var for loop in store.loops), keys.args[0]]), sizes) // max(columns, 1)
        return int(2 * scores * (pattern.depth.extent.payload + columns))
    if not isinstance(pattern, Contraction) and kernel.schedule != "library":
        return 0
    terms = sum(_count(stores[0], total.free | {total.args[0]}, sizes) for total in find("reduce", stores[0].value))
    terms //= max(1, evaluate(pattern.depth_key.slots, sizes)) if pattern and pattern.depth_key else 1
    return terms * (1 if pattern and (pattern.byte_dtype or block_scales(pattern)) else 2)
