"""`stream`: a contraction with few rows a key, whose time goes to reading the right operand once."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from math import ceil

from ..codegen.contraction_hooks import Widths
from ..codegen.module import KernelSource, Launch
from ..ir import nodes
from ..ir.nodes import const
from .matrix import MatrixSchedule, Placement, Problem, merge_bytes, resident_blocks, sumprod

ROWS = 16
_UNCERTAIN_COLUMNS, _UNCERTAIN_DEPTH = 16, 64
# Estimates, checked against a sweep on an H100. Only their ratios matter.
_MICROSECONDS = (
    0.6,  # a wave of blocks
    0.6,  # a round of loads
    0.2,  # a merge through shared memory
    0.5,  # a merge across a cluster
    0.02,  # a KiB of the right operand, on one processor
    0.02,  # a KiB of the left operand
    0.3,  # a thousand stores
    0.003,  # a warp
    0.001,  # a warp's load instruction
)


@dataclass(frozen=True)
class StreamConfig:
    run: int  # consecutive depths that a lane loads
    unroll: int  # steps of 4 runs whose loads are in flight together
    blocks: int  # of 8 columns, in a group
    groups: int  # in a warp
    column_warps: int
    depth_warps: int
    split: int  # blocks of a cluster that share the depth

    @property
    def threads(self) -> int:
        return 32 * self.column_warps * self.depth_warps

    @property
    def columns(self) -> int:
        return 8 * self.blocks * self.groups * self.column_warps

    @property
    def depth(self) -> int:
        """What a cluster takes in one round."""
        return 4 * self.run * self.unroll * self.depth_warps * self.split


class Stream(MatrixSchedule[StreamConfig]):
    name = "stream"
    groups_few_rows_itself = True

    def match(self, problem: Problem, *, forced: bool) -> None:
        """It fits every contraction."""

    def candidates(self, problem: Problem) -> list[StreamConfig]:
        depth, columns = problem.expected_depth(_UNCERTAIN_DEPTH), problem.expected_columns(_UNCERTAIN_COLUMNS)
        run = 8 if depth > 16 and problem.form.dtype.size == 2 else 4
        splits = (1, 2, 4, 8) if problem.target.is_hopper_or_later else (1,)
        shapes = [(1, 1), (2, 1), (4, 1), (4, 2)]
        found = [
            StreamConfig(run, unroll, blocks, groups, column_warps, depth_warps, split)
            for unroll, (blocks, groups), column_warps, depth_warps, split in itertools.product(
                (1, 2, 4, 8), shapes, (1, 2, 4, 8), (1, 2, 4, 8, 16), splits
            )
            if column_warps * depth_warps <= 16
            and (split == 1 or depth_warps >= 4)
            and (column_warps == 1 or blocks == 4)
        ]
        useful = [
            config
            for config in found
            if config.depth < 2 * max(depth, 4 * run)
            and config.columns < 2 * max(columns, 8)
            and self._registers(problem, config) * config.threads <= 65536
            and (self._registers(problem, config) <= 168 or config.unroll * config.blocks == 1)
            and self._shared_bytes(problem, config) <= problem.target.shared_bytes
        ]
        return sorted(useful, key=lambda config: sumprod(_MICROSECONDS, self.features(problem, config, depth)))

    def features(self, problem: Problem, config: StreamConfig, depth: int) -> tuple[float, ...]:
        """What the cost model counts, in the order of `_MICROSECONDS`."""
        size, processors = problem.form.dtype.size, problem.target.processors
        blocks = (
            problem.row_tiles(ROWS)
            * problem.batches
            * ceil(problem.expected_columns(_UNCERTAIN_COLUMNS) / config.columns)
            * config.split
        )
        waves = max(1.0, blocks / (processors * self._resident(problem, config)))
        rounds, turns = ceil(depth / config.depth), ceil(blocks / processors)
        rows = min(ROWS, problem.rows / problem.row_tiles(ROWS))
        return (
            waves,
            waves * rounds,
            waves * self._merges(problem, config),
            waves * (config.split > 1),
            turns * config.columns * depth / config.split * size / 1024,
            turns * rows * config.column_warps * depth / config.split * size / 1024,
            turns * rows * config.columns / config.split / config.blocks / 1024,
            turns * config.threads / 32,
            turns * config.threads / 32 * rounds * config.unroll * (2 + config.blocks * config.groups),
        )

    def widths(self, problem: Problem, config: StreamConfig) -> Widths:
        along_depth = problem.right_along_depth
        store = _merged_width(problem, config) if self._merges(problem, config) else 2 * config.blocks
        return Widths(config.run, config.run if along_depth else config.blocks, store, along_depth)

    def render(self, problem: Problem, config: StreamConfig, place: Placement) -> KernelSource:
        resident = self._resident(problem, config)
        most_blocks = const(problem.target.processors * resident * 2)
        launch = Launch(most_blocks, config.threads, self._shared_bytes(problem, config), config.split, resident)
        return self._source(
            "Stream", problem, config, place, launch, ROWS, config.columns,
            UNROLL=config.unroll, BLOCKS=config.blocks, GROUPS=config.groups, DEPTH_WARPS=config.depth_warps,
            MERGES=self._merges(problem, config), EARLY=place.early,
            SKIPS_STEPS=config.depth_warps == 1 and not nodes.is_data_free(problem.form.depth.extent),
        )  # fmt: skip

    @staticmethod
    def _merges(problem: Problem, config: StreamConfig) -> bool:
        """Shared memory also turns stores that cannot be wide into ones whose lanes are neighbours."""
        form = problem.form
        return config.depth_warps * config.split > 1 or problem.access_bytes(form.store.target, form.column.var) < 8

    def _shared_bytes(self, problem: Problem, config: StreamConfig) -> int:
        return (
            sum(merge_bytes(ROWS, config.columns, config.depth_warps, config.split))
            if self._merges(problem, config)
            else 16
        )

    def _registers(self, problem: Problem, config: StreamConfig) -> int:
        form = problem.form
        right_lane = form.depth.var if problem.right_along_depth else form.column.var
        words = 0.0
        for operand, lane, vectors in (
            (form.left, form.depth.var, 2),
            (form.right, right_lane, config.blocks * config.groups),
        ):
            is_narrow = problem.access_bytes(operand, lane) < 8  # then the raw bits take twice the registers
            size = sum(4 if is_narrow else load.payload.element.size for load in problem.loads(operand, lane))
            words += config.unroll * vectors * config.run * size / 4
        outputs = ROWS * config.columns / config.split / config.threads
        is_store_narrow = problem.access_bytes(form.store.target, form.column.var) < 8
        return int(40 + words + 4 * config.blocks * config.groups + outputs * (2 if is_store_narrow else 1))

    def _resident(self, problem: Problem, config: StreamConfig) -> int:
        return resident_blocks(
            problem.target, config.threads, self._registers(problem, config), self._shared_bytes(problem, config)
        )


def _merged_width(problem: Problem, config: StreamConfig) -> int:
    target = problem.form.store.target
    widest = problem.access_bytes(target, problem.form.column.var) // target.payload.element.size
    return max(1, min(widest, ROWS * config.columns // config.split // config.threads))
