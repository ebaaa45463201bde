"""What the forms of `chain` share: the split of a tile's keys, the prologue, and the kernel that merges the parts."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod

from ...analysis.access import describe_access, loads_along
from ...analysis.boxes import Box
from ...analysis.chain import MOST_LENGTH, Chain
from ...analysis.pattern import NoMatch
from ...codegen.arguments import Arguments
from ...codegen.module import MATRIX_HEADERS, KernelSource, Launch, Skeleton
from ...ir.dtypes import F32
from ...ir.nodes import ONE, ZERO, Node, add, ceil_div, const, make, mul
from ...ir.program import Tensor
from ..expected import PLAIN_BATCH, expected
from ..forms import C, Form, Problem
from ..loops.nests import Nest
from .hooks import ChainShape, chain_hooks, operands_of

_SHARE_HEADERS = ("{}/softmax.h", "common/chain_share.h")
CHAIN_HEADERS = (*_SHARE_HEADERS, "common/chain_tiles.h")
GPU_HEADERS = (*MATRIX_HEADERS, *CHAIN_HEADERS, "common/chain_rows.h")
EXPECTED_KEYS = 2048
_MOST_PARTS = 64
_LONGEST_ON_A_CPU = 4096  # of the depth and of the columns
_LONG_PART = 4096  # keys. Few rows split longer runs even on a full device, since their lengths are often uneven
_BAND_BYTES = 32 * 2**20  # of keys and values, which stay in the L2 while their row tiles go by


@dataclass(frozen=True)
class ChainProblem(Problem):
    pattern: Chain

    @property
    def depth(self) -> int:
        return int(self.pattern.depth.extent.payload)

    @property
    def columns(self) -> int:
        return int(self.pattern.column.extent.payload)

    @property
    def key_bytes(self) -> int:
        return (self.depth + self.columns) * self.pattern.dtype.size

    def row_tiles(self, rows: int) -> Node:
        """That blocks count through at a batch point. Each segment may have one that is short or empty."""
        pattern = self.pattern
        if pattern.segments:
            return add(make("floordiv", pattern.row_count, const(rows)), pattern.segments.loop.extent)
        return ceil_div(pattern.row_count, rows)

    @property
    def band(self) -> Node:
        """The batch points whose tiles take turns."""
        batch_bytes = make("max", mul(self.pattern.most_keys or const(EXPECTED_KEYS), const(self.key_bytes)), ONE)
        return make(
            "max", make("min", make("floordiv", const(_BAND_BYTES), batch_bytes), self.pattern.batch_count), ONE
        )

    def expected_slabs(self, rows: int, keys: int) -> float:
        """On one processor, for tiles of so many rows and slabs of so many keys."""
        batches = prod(expected(loop.extent, PLAIN_BATCH) for loop in self.pattern.tile_loops)
        return ceil(self.rows / rows) * batches * EXPECTED_KEYS / keys / self.target.processors


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int  # of a slab
    blocks: int  # that fill the device
    fewest_keys: int  # that are worth a part


@dataclass(frozen=True)
class ChainPlacement:
    name: str
    arguments: Arguments
    partials: Tensor
    prologue: Sequence[Nest]


class ChainForm(Form[ChainProblem, C]):
    name = "chain"
    runs_prologue = True
    width = 8

    @abstractmethod
    def tiling(self, problem: ChainProblem, config: C) -> Tiling: ...

    @abstractmethod
    def render(self, problem: ChainProblem, config: C, place: ChainPlacement) -> KernelSource: ...

    def match(self, problem: ChainProblem, *, forced: bool) -> None:
        lengths = problem.depth, problem.columns
        most = _LONGEST_ON_A_CPU if problem.target.is_cpu else MOST_LENGTH
        if min(lengths) < 1 or max(lengths) > most:
            raise NoMatch(f"the depth and the columns must each be 1 to {most} long, and are {lengths}")

    def describe_accesses(self, problem: ChainProblem) -> list[str]:
        accesses = [*operands_of(problem.pattern).values(), (problem.pattern.store.target, problem.pattern.column)]
        return [
            describe_access(load, loop.var, self.width)
            for root, loop in accesses
            for load in loads_along(root, loop.var)
        ]

    def parts(self, problem: ChainProblem, config: C) -> tuple[Node, Node]:
        """Into how many a tile's keys go to fill the device, and the most if they are long. Sizes alone decide."""
        pattern, tiling = problem.pattern, self.tiling(problem, config)
        if problem.is_invariant:
            return ONE, ONE
        most_keys = pattern.most_keys or const(_MOST_PARTS * _LONG_PART)
        most = make("max", make("min", ceil_div(most_keys, tiling.fewest_keys), const(_MOST_PARTS)), ONE)
        in_use = ceil_div(pattern.row_count, tiling.rows)
        in_use = make("max", in_use, pattern.segments.loop.extent) if pattern.segments else in_use
        tiles = make("max", mul(pattern.batch_count, in_use), ONE)
        filling = make("max", make("min", make("floordiv", const(tiling.blocks), tiles), most), ONE)
        if problem.rows > tiling.rows or problem.target.is_cpu or not pattern.most_keys:
            return filling, filling
        return filling, make("max", filling, make("min", ceil_div(most_keys, _LONG_PART), most))

    def partial_floats(self, problem: ChainProblem, config: C) -> Node:
        pattern, (_, parts) = problem.pattern, self.parts(problem, config)
        record = const(ceil(problem.columns / self.width) * self.width + 4)
        return make("where", make("lt", ONE, parts), mul(pattern.batch_count, pattern.row_count, parts, record), ZERO)

    def render_merge(self, problem: ChainProblem, config: C, place: ChainPlacement) -> KernelSource:
        pattern, shape = problem.pattern, replace(self._shape(problem, config, place, 1, {}), prologue=())
        threads, team = (1, 1) if problem.target.is_cpu else (32 if problem.target.emulates_warps else 128, 8)
        # A warp finds its row's segment together, so there it takes vectors of only one row.
        together = 32 // team if pattern.segments and not problem.target.is_cpu else 1
        slots = ceil(problem.columns / self.width / together) * together
        points = mul(pattern.batch_count, pattern.row_count, const(slots))
        most_blocks = const(problem.target.processors * (1 if problem.target.is_cpu else 16))
        blocks = make("min", ceil_div(points, threads // team), most_blocks)
        blocks, points = (make("where", make("lt", ONE, shape.parts), count, ZERO) for count in (blocks, points))
        return KernelSource(
            place.name,
            Skeleton("ChainMerge", (*_SHARE_HEADERS, "common/chain_merge.h")),
            {"THREADS": threads, "TEAM": team, "SLOTS": slots},
            chain_hooks(pattern, place.arguments, shape, only_merges=True),
            Launch(blocks, threads, tiles=points),
            [pattern.store.line.text],
        )

    def staged_codes(self, problem: ChainProblem) -> Mapping[str, Node]:
        """The operands that wait in shared memory as their stored bytes, with their loads."""
        return {}

    def _shape(
        self, problem: ChainProblem, config: C, place: ChainPlacement, threads: int, boxes: Mapping[str, Box]
    ) -> ChainShape:
        dtype = F32 if problem.target.is_cpu else problem.pattern.dtype
        return ChainShape(
            dtype,
            self.width,
            *self.parts(problem, config),
            problem.band,
            place.partials,
            boxes,
            self.staged_codes(problem),
            place.prologue,
            threads,
        )

    def _source(
        self,
        skeleton: Skeleton,
        problem: ChainProblem,
        config: C,
        place: ChainPlacement,
        launch: Launch,
        boxes: Mapping[str, Box] | None = None,
        **constants: int | bool,
    ) -> KernelSource:
        """`launch.blocks` is the most blocks to start; fewer start if the sizes leave no work for them."""
        pattern, tiling = problem.pattern, self.tiling(problem, config)
        shape = self._shape(problem, config, place, launch.threads, boxes or {})
        items = mul(pattern.batch_count, make("max", problem.row_tiles(tiling.rows), ONE), shape.parts)
        blocks = make("max", make("min", items, launch.blocks), ONE)
        shared = {"THREADS": launch.threads, "ROWS": tiling.rows, "KEYS": tiling.keys, "LONG_PART": _LONG_PART}
        return KernelSource(
            place.name,
            skeleton,
            {**shared, "START_STEP": tiling.keys if problem.is_invariant else 1, **constants},
            chain_hooks(pattern, place.arguments, shape),
            replace(launch, blocks=blocks, tiles=make("max", items, pattern.row_count)),
            [
                store.line.text
                for store in (*(nest.store for nest in place.prologue), pattern.store, *pattern.statistics)
            ],
        )
