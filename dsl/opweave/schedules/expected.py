"""The value that a cost model expects of a size: its own if it is static, its bucket's, or the spec's hint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from ..analysis.bounds import Facts
from ..ir.nodes import Node, Symbol, evaluate, find
from ..ir.program import Loop, sizes_in

# Where a spec gives no hint.
PLAIN_BATCH, PLAIN_LENGTH = 4, 1024


@lru_cache(1024)
def expected(size: Node | None, plain: int = PLAIN_LENGTH) -> int:
    """Of an expression of sizes."""
    hints = {symbol: symbol.usual or 0 for symbol in sizes_in(size)} if size else {}
    return max(1, evaluate(size, hints)) if size and all(hints.values()) else plain


@lru_cache(1024)
def usual_of(extent: Node) -> int | None:
    """The hint of the tensor that a loop's length comes from."""
    promises = (load.payload.refinement for load in find("load", extent))
    return next((promise.usual for promise in promises if promise and promise.usual), None)


def usual_count(loops: Sequence[Loop], around: Sequence[Loop], sizes: Mapping[Symbol, int], plain: int) -> int:
    """Of the points of `loops`. A length that depends on another loop is taken at that one's middle."""
    facts, values, lengths = Facts().within(*around, *loops), dict(sizes), {}
    for loop in (*around, *loops):
        is_known = loop.extent.is_data_free and all(variable.payload in values for variable in loop.extent.free)
        size = loop.extent if is_known else facts.ceiling_of_extent(loop.extent)
        most = max(0, evaluate(size, values)) if size and set(sizes_in(size)) <= values.keys() else plain
        lengths[loop] = min(most, usual_of(loop.extent) or most)
        values[loop.var.payload] = lengths[loop] // 2
    return prod(lengths[loop] for loop in loops)


@dataclass(frozen=True)
class ExpectedSizes:
    """Without a hint, a size is like the rows, but for the outermost loop's, which is a batch's."""

    loops: Sequence[Loop]
    row_count: Node
    rows: int

    def __call__(self, size: Node) -> int:
        batch = sizes_in(*(loop.extent for loop in self.loops[:1]))
        hints = {one: one.usual or (PLAIN_BATCH if one in batch else self.rows) for one in sizes_in(size)}
        return max(0, evaluate(size, hints | dict.fromkeys(sizes_in(self.row_count), self.rows)))
