"""A contraction as the cost models see it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, prod

from ..analysis.access import run_along
from ..analysis.contraction import Contraction
from ..codegen.target import Target
from ..ir import nodes
from ..ir.nodes import ONE, Node, ceil_div, const, find, make

BYTES_PER_MICROSECOND = 3.05e6  # of an H100's memory, which all estimates are for
OPERATIONS_PER_MICROSECOND = 780e6  # of its tensor cores, at the clocks that they keep up
_UNKNOWN_SIZE = 1024  # the guess at a size that a cost model cannot see
_USUAL_EXTENT = 32  # where the data decide
UNCERTAIN_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class Problem:
    form: Contraction
    target: Target
    rows: int  # to expect
    beside_next: bool = False  # the next kernel runs at the same time, and needs room
    owns_output: bool = False  # the elements that it does not store may hold anything
    is_invariant: bool = False  # a row's bits must not depend on the other rows

    @cached_property
    def side(self) -> Problem | None:
        return replace(self, form=self.form.side, beside_next=False) if self.form.side else None

    @property
    def columns(self) -> int:
        return guess(self.form.column_ceiling)

    @property
    def depth(self) -> int:
        return guess(self.form.depth_ceiling)

    def expected_columns(self, if_uncertain: int) -> int:
        """An extent that the data decide is often far below its ceiling."""
        return self.columns if is_certain(self.form.column.extent) else min(self.columns, if_uncertain)

    def expected_depth(self, if_uncertain: int) -> int:
        return self.depth if is_certain(self.form.depth.extent) else min(self.depth, if_uncertain)

    @property
    def batches(self) -> int:
        return prod(loop.extent.payload if loop.extent.op == "const" else 4 for loop in self.form.batch)

    @property
    def groups(self) -> int:
        """A batch's groups are not known until it runs; expect a few, and more with more rows."""
        return min(self.rows, 16 if self.rows <= 512 else 8) if self.form.key else 1

    def row_tiles(self, height: int) -> int:
        return self.groups * ceil(self.rows / self.groups / height)

    @property
    def _right_elements(self) -> int:
        return self.batches * self.expected_columns(_USUAL_EXTENT) * self.expected_depth(_USUAL_EXTENT)

    @property
    def right_bytes(self) -> int:
        return self.groups * self._right_elements * self.form.dtype.size

    @property
    def output_bytes(self) -> int:
        return self.rows * self.batches * self.expected_columns(_USUAL_EXTENT) * self.form.store.tensor.element.size

    @property
    def operations(self) -> int:
        return 2 * self.rows * self._right_elements

    @cached_property
    def floor(self) -> float:
        """The microseconds that memory and the tensor cores take, whatever the schedule."""
        store = self.form.store
        moved = self.right_bytes + self.output_bytes * (1 + (store.target in loads_along(store.value)))
        moved += self.rows * self.depth * self.form.dtype.size + (self.side.right_bytes if self.side else 0)
        return slowest(moved / BYTES_PER_MICROSECOND, self.operations / OPERATIONS_PER_MICROSECOND)

    @property
    def right_along_depth(self) -> bool:
        """Whether the right operand's loads are better taken along the depth than along the columns."""
        return _lies_along(self.form.right, self.form.depth.var, self.form.column.var)

    @property
    def right_lane(self) -> Node:
        return self.form.depth.var if self.right_along_depth else self.form.column.var

    @property
    def store_bytes(self) -> int:
        return access_bytes(self.form.store.target, self.form.column.var)

    def parts(self, columns: int) -> Node:
        """How many blocks share the columns. Columns that may not be in use get few, which loop over the rest."""
        parts = make("max", ceil_div(self.form.column_ceiling, columns), ONE)
        at_once = const(ceil(UNCERTAIN_COLUMNS_AT_ONCE / columns))
        return parts if is_certain(self.form.column.extent) else make("min", parts, at_once)


def slowest(*microseconds: float) -> float:
    """Of things that go on at once, though never quite without hindering each other."""
    return float(sum(time**4 for time in microseconds) ** 0.25)


def guess(size: Node | None) -> int:
    return max(size.payload, 1) if size and size.op == "const" else _UNKNOWN_SIZE


# Cost models ask these of a thousand configs.
is_certain = lru_cache(256)(nodes.is_data_free)


@lru_cache(256)
def loads_along(operand: Node, *variables: Node) -> tuple[Node, ...]:
    return tuple(load for load in find("load", operand) if load.free.issuperset(variables))


@lru_cache(256)
def access_bytes(operand: Node, lane: Node) -> int:
    """The width of the narrowest access that fetching an operand needs."""
    widths = [16]
    for load in loads_along(operand, lane):
        run, size = run_along(load, lane), load.payload.element.size
        widths.append(size * (run.alignment(load.payload, lane, 16 // size) if run and run.contiguous else 1))
    return min(widths)


@lru_cache(256)
def _lies_along(operand: Node, lane: Node, other: Node) -> bool:
    def contiguous(variable: Node) -> int:
        runs = (run_along(load, variable) for load in loads_along(operand, lane, other))
        return sum(bool(run and run.contiguous) for run in runs)

    return contiguous(lane) >= contiguous(other)


def raw_words(operand: Node, lane: Node, elements: int) -> float:
    """The registers that hold so many fetched elements. Narrow loads take one each."""
    is_narrow = access_bytes(operand, lane) < 8
    return elements * sum(4 if is_narrow else load.payload.element.size for load in loads_along(operand, lane)) / 4
