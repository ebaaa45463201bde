"""A contraction as the cost models see it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, prod
from typing import NamedTuple

from ...analysis import exactness
from ...analysis.access import STEP, loads_along, repeat_along, run_along
from ...analysis.blocks import BlockScales
from ...analysis.contraction import Contraction
from ...ir import nodes
from ...ir.nodes import ONE, Node, ceil_div, const, find, make
from ...ir.program import Store
from ..costs import slowest
from ..expected import PLAIN_BATCH, expected, usual_of
from ..forms import Problem
from .traffic import Traffic, extremes

USUAL_REACH = 32  # columns that start at once, where the data decide how many there are
_START_MICROSECONDS = 2.5


class Blocks(NamedTuple):
    busy: int
    idle: int
    passes: int  # of a busy one, over columns past the reach


@dataclass(frozen=True)
class MatrixProblem(Problem):
    pattern: Contraction
    slots: int = 1  # to expect in the pool that a key chooses from
    length: int = 0  # to expect of a run-time depth that the operands lie across, with all its groups
    traffic: Traffic | None = None  # for an estimate alone. No kernel depends on it
    ahead: Contraction | None = None  # the kernel before it, if the two run at the same time
    behind: Contraction | None = None  # likewise the one after it
    owns_output: bool = False  # the elements that it does not store may hold anything
    scales: BlockScales | None = None  # of partial sums, where the pattern is left with the codes
    ring_sides: tuple[Contraction, ...] = ()  # side sums that the pattern is left without, since its sums include them

    @cached_property
    def side(self) -> MatrixProblem | None:
        return self._of(self.pattern.side)

    @cached_property
    def ring_side(self) -> MatrixProblem | None:
        return self._of(next(iter(self.ring_sides), None))

    @cached_property
    def kernel_ahead(self) -> MatrixProblem | None:
        return self._of(self.ahead)

    @cached_property
    def kernel_behind(self) -> MatrixProblem | None:
        return self._of(self.behind)

    def _of(self, pattern: Contraction | None) -> MatrixProblem | None:
        """Another product over the same rows."""
        return replace(self, pattern=pattern, ahead=None, behind=None, scales=None, ring_sides=()) if pattern else None

    @cached_property
    def columns(self) -> int:
        return expected(self.pattern.column_ceiling)

    @cached_property
    def depth(self) -> int:
        """Of one group, where it has a key."""
        return max(1, (self.length or expected(self.pattern.depth_ceiling)) // self._depth_groups)

    @property
    def _depth_groups(self) -> int:
        return self.slots if self.pattern.depth_key else 1

    @cached_property
    def extremes(self) -> dict[MatrixProblem, float]:
        """The same under each traffic that it may meet, with that one's share of an estimate."""
        patterns = [self.pattern, *filter(None, [self.pattern.side])]
        varies = any(one.key or usual_of(one.column.extent) or usual_of(one.depth.extent) for one in patterns)
        if self.traffic or not varies:
            return {self: 1.0}
        shares = extremes(self.rows, self.slots, is_routed=self.is_routed)
        return {replace(self, traffic=traffic): share for traffic, share in shares.items()}

    @property
    def is_routed(self) -> bool:
        """Whether a router spreads its rows: over slots whose number is fixed, or that are a part of its key."""
        if depth_key := self.pattern.depth_key:
            return any(loop.extent.op == "const" for loop in depth_key.groups)
        return bool((key := self.pattern.key) and (key.slots.op == "const" or key.implied))

    @property
    def usual_columns(self) -> int:
        """An extent that the data decide is often far below its ceiling."""
        return min(self.columns, usual_of(self.pattern.column.extent) or self.columns)

    @property
    def usual_depth(self) -> int:
        return min(self.depth, usual_of(self.pattern.depth.extent) or self.depth)

    @cached_property
    def used_columns(self) -> int:
        return self.usual_columns if self.traffic and not self.traffic.is_full else self.columns

    @cached_property
    def used_depth(self) -> int:
        return self.usual_depth if self.traffic and not self.traffic.is_full else self.depth

    @cached_property
    def batches(self) -> int:
        groups = self.pattern.depth_key.groups if self.pattern.depth_key else ()
        others = (loop for loop in self.pattern.batch if loop not in groups)
        return self._depth_groups * prod(expected(loop.extent, PLAIN_BATCH) for loop in others)

    @property
    def products(self) -> int:
        return 2 if self.pattern.twin else 1

    @property
    def most_groups(self) -> int:
        return min(self.rows, self.slots) if self.pattern.key else 1

    @cached_property
    def own_traffic(self) -> Traffic:
        return self.traffic if self.traffic and self.pattern.key else Traffic.even(self.rows, self.most_groups)

    @property
    def groups(self) -> int:
        """In use."""
        return len(self.own_traffic.counts)

    def row_tiles(self, height: int) -> int:
        return self.own_traffic.tiles(height)

    @property
    def _right_elements(self) -> int:
        return self.products * self.batches * self.used_columns * self.used_depth

    @cached_property
    def right_loads(self) -> dict[Node, float]:
        """The bytes that each of the right operand's loads takes for one element, the most first."""
        variables = self.pattern.column.var, self.pattern.depth.var
        loads = (load for load in loads_along(self.pattern.right, *variables) if not _is_look_up(load, *variables))
        sizes = {load: load.payload.element.size / prod(_repeat(load, each) for each in variables) for load in loads}
        return dict(sorted(sizes.items(), key=lambda pair: -pair[1]))

    @property
    def right_element_bytes(self) -> float:
        return sum(self.right_loads.values()) if self.decodes_right else self.pattern.dtype.size

    @cached_property
    def decodes_right(self) -> bool:
        return reads_codes(self.pattern.right)

    @cached_property
    def right_bytes(self) -> int:
        return int(self.groups * self._right_elements * self.right_element_bytes)

    @property
    def _stores(self) -> list[Store]:
        """Those of an element for each column."""
        followers = [follower.store for follower in self.pattern.followers if not follower.group]
        return [self.pattern.store] * self.pattern.is_stored + followers

    @property
    def output_bytes(self) -> int:
        return self.rows * self.batches * self.used_columns * sum(one.tensor.element.size for one in self._stores)

    @property
    def operations(self) -> int:
        return 2 * self.rows * self._right_elements

    @cached_property
    def moved_bytes(self) -> int:
        store = self.pattern.store
        moved = self.right_bytes + self.output_bytes * (1 + (store.target in loads_along(store.value)))
        return moved + self.rows * self.depth * self.pattern.dtype.size + (self.side.right_bytes if self.side else 0)

    @cached_property
    def floor(self) -> float:
        """The microseconds that memory and the tensor cores take, whatever the schedule."""
        memory = self.moved_bytes / self.target.bytes_per_microsecond
        return slowest(memory, self.operations / self.target.operations_per_microsecond)

    @cached_property
    def right_along_depth(self) -> bool:
        """Whether the right operand's loads are better taken along the depth than along the columns."""
        depth, column = (
            sum(size for load, size in self.right_loads.items() if _contiguous_bytes(load, loop.var))
            for loop in (self.pattern.depth, self.pattern.column)
        )
        return depth >= column

    @property
    def left_along_rows(self) -> bool:
        return lies_along_rows(self.pattern)

    @property
    def fills_transposed_tiles(self) -> bool:
        """Whether it has enough such rows, in 16 bits, for vectors along them."""
        is_tall = self.rows > (8 if self.pattern.row.extent.op == "const" else 32)
        return self.left_along_rows and self.pattern.dtype.size == 2 and is_tall

    @property
    def right_lane(self) -> Node:
        return self.pattern.depth.var if self.right_along_depth else self.pattern.column.var

    @property
    def store_bytes(self) -> int:
        return access_bytes(self.pattern.store.target, self.pattern.column.var)

    @property
    def rough_microseconds(self) -> float:
        """Whatever its config."""
        return _START_MICROSECONDS + self.floor

    @cached_property
    def exposure(self) -> float:
        """The share of its time that the kernel behind does not hide."""
        if not (behind := self.kernel_behind):
            return 1
        side_bytes = behind.side.right_bytes if behind.side else 0
        own = self.rough_microseconds + 2 * side_bytes / self.target.bytes_per_microsecond
        return max(0.25, own / (own + behind.floor / 2))

    def blocks(self, rows: int, columns: int, reach: int = USUAL_REACH) -> Blocks:
        """For tiles of that shape."""
        used, is_fixed = ceil(self.used_columns / columns), is_certain(self.pattern.column.extent)
        started = ceil((self.columns if is_fixed else min(self.columns, reach)) / columns)
        tiles = self.row_tiles(rows) * self.batches
        return Blocks(tiles * min(used, started), tiles * max(0, started - used), ceil(used / started))

    def parts(self, columns: int, reach: int) -> Node:
        """How many blocks share the columns. If the data decide those, they cover `reach` and loop over the rest."""
        parts = make("max", ceil_div(self.pattern.column_ceiling, columns), ONE)
        at_once = const(ceil(reach / columns))
        return parts if is_certain(self.pattern.column.extent) else make("min", parts, at_once)


# Cost models ask these of a thousand configs.
is_certain = lru_cache(256)(nodes.is_data_free)
reads_codes = lru_cache(256)(exactness.reads_codes)


@lru_cache(256)
def lies_along_rows(pattern: Contraction) -> bool:
    """Whether the left operand is better loaded along the rows than along the depth."""
    row, depth = pattern.row.var, pattern.depth.var
    loads = [load for load in loads_along(pattern.left, row, depth) if load.kind == "float"]
    if pattern.key or pattern.side or pattern.twin or reads_codes(pattern.left) or not loads:
        return False
    return all(_contiguous_bytes(load, row) and not _contiguous_bytes(load, depth) for load in loads)


def _is_look_up(load: Node, *variables: Node) -> bool:
    """A table that codes index is small, and stays in the cache."""
    return any(reads_codes(index) and index.free.intersection(variables) for index in load.args)


def _repeat(load: Node, lane: Node) -> int:
    return repeat.count if (repeat := repeat_along(load, lane)) else 1


@lru_cache(256)
def _contiguous_bytes(load: Node, lane: Node) -> int:
    """The widest aligned access along a variable, or 0 if the elements are not neighbours."""
    load, lane = (repeat.load, STEP) if (repeat := repeat_along(load, lane)) else (load, lane)
    run, size = run_along(load, lane), load.payload.element.size
    return size * run.alignment(load.payload, lane, 16 // size) if run and run.contiguous else 0


@lru_cache(256)
def _streamed(operand: Node, lane: Node) -> tuple[tuple[int, int, int], ...]:
    """For each load: the lanes that share an element, its bytes, and those of the widest access."""
    loads = (load for load in loads_along(operand, lane) if not _is_look_up(load, lane))
    sizes = {load: load.payload.element.size for load in loads}
    return tuple((_repeat(load, lane), size, _contiguous_bytes(load, lane) or size) for load, size in sizes.items())


def access_bytes(operand: Node, lane: Node) -> int:
    """The width of the narrowest access that fetching an operand needs. A scale is too rare to count."""
    return min([16, *(widest for repeat, size, widest in _streamed(operand, lane) if repeat <= 4 * size)])


def groups_fit(operand: Node, lane: Node, width: int) -> bool:
    """Whether vectors of so many lanes line up with the words and the scales' groups."""
    return not any(repeat % width and width % repeat for repeat, _, _ in _streamed(operand, lane))


def raw_words(operand: Node, lane: Node, elements: int, width: int = 8) -> float:
    """The registers that hold so many elements, fetched `width` at a time. Narrow loads take one each."""
    is_narrow = access_bytes(operand, lane) < 8
    each = [(4 if is_narrow else size) / repeat / 4 for repeat, size, _ in _streamed(operand, lane)]
    if reads_codes(operand):  # its scales and offsets are fetched too, a word or more each time
        each = [max(words, 1 / width) for words in each]
        each += [1 / width for load in find("load", operand) if lane not in load.free]
    return elements * sum(each)
