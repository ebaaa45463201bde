"""A sum down the columns of rows that a team reduces anyway, as the gradient of a norm's gain is.

It is stored in parts, each of which has every so many rows. A team that takes a part's rows in turn can keep its sums.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.nodes import Node, add, ceil_div, const, find, make, mul, substitute
from ..ir.program import Loop, Store
from .axes import flattened

_ROWS_IN_ALL_PARTS = 2**21  # elements, enough to keep a large GPU's loads in flight
SHORTEST_ROW, LONGEST_ROW = 1024, 8192  # that fill a block, and that it keeps in registers


@dataclass(frozen=True)
class Parts:
    rows: Node
    length: int  # of a row

    @property
    def stride(self) -> int:
        return _ROWS_IN_ALL_PARTS >> (self.length - 1).bit_length()

    @property
    def count(self) -> Node:
        return make("min", self.rows, const(self.stride))

    def turns(self, part: Node) -> Node:
        return ceil_div(make("sub", self.rows, part), self.stride)

    def row(self, part: Node, turn: Node) -> Node:
        return add(part, mul(turn, const(self.stride)))


@dataclass(frozen=True)
class ColumnSum:
    store: Store
    parts: Parts
    term: Node  # of the team's own loops, and the store's last


def as_column_sum(store: Store, rows: Sequence[Loop]) -> ColumnSum | None:
    total = store.value
    if len(store.loops) != 2 or store.guards or (total.op, total.payload, total.kind) != ("reduce", "sum", "float"):
        return None
    (part, column), (turn, turns, term) = store.loops, total.args
    if column.extent.op != "const" or column.extent.payload < 1 or store.indices != (part.var, column.var) or not rows:
        return None
    every, digits = flattened(rows)
    parts = Parts(every.extent, column.extent.payload)
    if (part.extent, turns) != (parts.count, parts.turns(part.var)) or find("reduce", term):
        return None
    term = substitute(term, {parts.row(part.var, turn): every.var})
    term = substitute(term, {digit: variable for variable, digit in digits.items()})
    return ColumnSum(store, parts, term) if term.free <= {column.var, *digits} else None
