"""The key of a product's rows: the indices from the data that choose each row's right operand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir import nodes
from ..ir.groups import NO_KEY
from ..ir.nodes import ZERO, Node, all_of, find, flatten, make, mul, substitute, walk
from ..ir.program import Loop, Store
from .axes import digits
from .bounds import Facts
from .safety import validity


@dataclass(frozen=True)
class RowKey:
    var: Node  # stands for the key within a tile
    source: Node  # the spec's expression, of the row alone
    checked: Node  # the same, or BAD_KEY
    slots: Node
    stores_unkeyed: bool  # rows whose key is -1 store something too
    implied: tuple[Node, ...] = ()  # of a row, if it has a key that combines several indices


@dataclass(frozen=True)
class CombinedKey:
    """Of several indices, or of one that is computed or has no type: a number whose digits they are."""

    var: Node
    source: Node
    slots: Node
    digits: dict[Node, Node]
    in_a_sum: dict[Node, Node]  # those, and the tests that a row without a key fails


def plain_keys(total: Node, row: Loop, store: Store) -> list[Node]:
    """The indices of the row alone that the sum depends on, outermost first."""

    def is_key(node: Node) -> bool:
        is_index = node.op == "load" and node.payload.refinement and node.payload.refinement.kind == "index"
        return bool(is_index or node.op == "segment") and _is_of_the_row(node, row, store)

    return [node for node in walk(total) if is_key(node)][::-1]


def _is_of_the_row(index: Node, row: Loop, store: Store) -> bool:
    if index.free != {row.var} or index.is_data_free or find("reduce", index):
        return False
    return all(condition.op == "valid" for condition in validity(index, Facts().within(row).given(store.guards)))


def combined_key(total: Node, row: Loop, column: Loop, store: Store) -> CombinedKey | None:
    """A row whose indices are out of range has no key, and then its loads are bad values as they were."""
    loads = [load for load in find("load", total) if column.var in load.free]
    pairs = [
        pair for load in loads for pair in zip(load.args, load.payload.shape) if _is_of_the_row(pair[0], row, store)
    ]
    sizes = dict(pairs)
    if not sizes or len(sizes) < len(set(pairs)) or ZERO in sizes.values() or find("segment", *sizes):
        return None
    if (masks := _masks_of(total, list(sizes))) is None:
        return None
    axes, key = [Loop(index, size) for index, size in sizes.items()], nodes.var("key")
    number, inside = numbered(axes)
    parts = digits(axes, key) | dict.fromkeys(masks, make("le", ZERO, key))
    return CombinedKey(
        key, make("where", inside, number, nodes.const(NO_KEY)), mul(*sizes.values()), digits(axes, key), parts
    )


def numbered(axes: Sequence[Loop]) -> tuple[Node, Node]:
    """The number whose digits these indices are, and whether each is in range."""
    number = ZERO
    for axis in axes:
        number = nodes.add(mul(number, axis.extent), axis.var)
    tests = (test for axis in axes for test in (make("le", ZERO, axis.var), make("lt", axis.var, axis.extent)))
    return number, all_of(tests)


def _masks_of(total: Node, indices: list[Node]) -> list[Node] | None:
    """The sum's tests for an index of -1, or None if it must know the indices of a row that has no key."""
    choices = [node.args[0] for node in find("where", total) if node not in walk(*indices)]
    tests = [test for choice in choices for test in flatten(choice, "and") if set(indices).intersection(walk(test))]
    masks = [make("le", ZERO, index) for index in indices]
    without = {substitute(total, {test: nodes.FALSE}) for test in tests}
    is_plain = set(tests) <= set(masks) and len(without) <= 1 and not set(indices).intersection(walk(*without))
    return tests if is_plain else None


def follows_from(key: RowKey, test: Node) -> bool:
    return bool(key.implied) and Facts().given(key.implied).proves(test)
