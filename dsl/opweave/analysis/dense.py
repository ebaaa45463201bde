"""Recognises a store that is a plain product of whole matrices, as a library computes it."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.nodes import Node
from ..ir.program import Store, Tensor
from .conflicts import accumulated


@dataclass(frozen=True)
class DenseProduct:
    """output[i, j] = left[i, k] right[k, j], where either operand may be stored as its transpose."""

    output: Tensor
    left: Tensor
    right: Tensor
    transposed: tuple[bool, bool]
    accumulates: bool

    def __str__(self) -> str:
        operands = (tensor.name + ".T" * turned for tensor, turned in zip((self.left, self.right), self.transposed))
        return f"{self.output.name} {'+=' if self.accumulates else '='} {' @ '.join(operands)}"


def dense_product(store: Store) -> DenseProduct | None:
    total = accumulated(store) or store.value
    if store.guards or len(store.loops) != 2 or (total.op, total.payload) != ("reduce", "sum"):
        return None
    depth, extent, term = total.args
    extents = {loop.var: loop.extent for loop in store.loops} | {depth: extent}

    def is_whole(load: Node, *variables: Node) -> bool:
        if load.op != "load" or load.kind != "float" or len(load.args) != 2 or set(load.args) != set(variables):
            return False
        return all(size is extents[index] for size, index in zip(load.payload.shape, load.args))

    if term.op != "mul" or not is_whole(store.target, *(loop.var for loop in store.loops)):
        return None
    row, column = store.indices
    for left, right in (term.args, term.args[::-1]):
        if is_whole(left, row, depth) and is_whole(right, depth, column):
            transposed = left.args[0] is depth, right.args[0] is column
            return DenseProduct(store.tensor, left.payload, right.payload, transposed, total is not store.value)
    return None
