"""The run-time sizes that a cost model expects, when all it knows is a bucket of rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.nodes import Node, evaluate
from ..ir.program import Loop, sizes_in

_BATCH = 4


@dataclass(frozen=True)
class ExpectedSizes:
    """Every size is like the rows, but for the outermost loop's, which is a batch's unless it counts them."""

    loops: Sequence[Loop]
    row_count: Node
    rows: int

    def __call__(self, size: Node) -> int:
        batch = {*sizes_in(*(loop.extent for loop in self.loops[:1]))} - {*sizes_in(self.row_count)}
        return max(0, evaluate(size, {one: _BATCH if one in batch else self.rows for one in sizes_in(size)}))
