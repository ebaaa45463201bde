"""`tiled`: a contraction with many rows a key, on tensor cores fed from shared memory."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from math import ceil

from ..analysis.contraction import NoMatch
from ..codegen.contraction_hooks import Widths, is_copyable
from ..codegen.module import KernelSource, Launch
from ..ir.nodes import const
from .matrix import MatrixSchedule, Placement, Problem, merge_bytes, resident_blocks, sumprod

_UNCERTAIN = 32  # the columns or depth to expect where the data decide
# Estimates, checked against a sweep on an H100. Only their ratios matter.
_MICROSECONDS = (
    1.5,  # a wave of blocks
    0.4,  # a slab's latency that the ring does not hide
    1.0,  # a merge across a cluster
    0.02,  # a slab's barrier, on one processor
    0.02,  # a KiB of the left operand
    0.02,  # a KiB of the right operand
    0.005,  # a KiB of fragments from shared memory
    0.5,  # a thousand sums
    0.1,  # the same, where no other block hides their epilogue
)


@dataclass(frozen=True)
class TiledConfig:
    rows: int
    columns: int
    depth: int
    stages: int
    row_warps: int
    column_warps: int
    split: int  # blocks of a cluster that share the depth

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps


class Tiled(MatrixSchedule[TiledConfig]):
    name = "tiled"

    def match(self, problem: Problem, *, forced: bool) -> None:
        if problem.target.is_cpu:
            raise NoMatch("a CPU has no tensor cores")
        if problem.form.dtype.size != 2:
            raise NoMatch("tensor cores take two f16 or two bf16 operands, and the spec does not round these to one")
        if not forced and problem.rows <= (512 if problem.form.key else 32):
            raise NoMatch("too few rows share a right operand to fill a tile")

    def candidates(self, problem: Problem) -> list[TiledConfig]:
        depth, columns_in_use = problem.expected_depth(_UNCERTAIN), problem.expected_columns(_UNCERTAIN)
        splits = (1, 2, 4, 8) if problem.target.is_hopper_or_later else (1,)
        tiles = [(64, 16, 4, 1), (64, 32, 4, 1), (64, 64, 2, 2), (64, 64, 4, 2), (64, 128, 2, 4), (64, 256, 2, 4),
                 (128, 16, 8, 1), (128, 32, 8, 1), (128, 64, 4, 2), (128, 128, 2, 4)]  # fmt: skip
        found = [
            TiledConfig(rows, columns, slab, stages, row_warps, column_warps, split)
            for (rows, columns, row_warps, column_warps), slab, stages, split in itertools.product(
                tiles, (16, 32, 64, 128), (2, 3, 4), splits
            )
            if slab < 2 * max(depth, 16) and ((stages, split) == (2, 1) or (stages + 1) * slab * split <= depth)
        ]
        useful = [
            config
            for config in found
            if config.columns < 2 * max(columns_in_use, 16)
            and (config.depth >= 32 or depth < 32)
            and self._shared_bytes(problem, config) <= problem.target.shared_bytes
            and (self._registers(problem, config) <= 240 or config.columns * config.depth <= 512)
        ]
        return sorted(useful, key=lambda config: sumprod(_MICROSECONDS, self.features(problem, config, depth)))

    def features(self, problem: Problem, config: TiledConfig, depth: int) -> tuple[float, ...]:
        """What the cost model counts, in the order of `_MICROSECONDS`."""
        processors, resident = problem.target.processors, self._resident(problem, config)
        blocks = (
            problem.row_tiles(config.rows)
            * problem.batches
            * ceil(problem.expected_columns(_UNCERTAIN) / config.columns)
            * config.split
        )
        waves, turns = max(1.0, blocks / (processors * resident)), ceil(blocks / processors)
        slabs = ceil(depth / config.depth / config.split)
        fragments = config.rows * config.column_warps + config.columns * config.row_warps
        return (
            waves,
            waves * slabs / (config.stages - 1),
            waves * (config.split > 1),
            turns * slabs,
            turns * slabs * config.depth * config.rows / 512,
            turns * slabs * config.depth * config.columns / 512,
            turns * slabs * config.depth * fragments / 512,
            turns * config.rows * config.columns / 1024,
            turns * config.rows * config.columns / 1024 / resident,
        )

    def widths(self, problem: Problem, config: TiledConfig) -> Widths:
        target = problem.form.store.target
        store = problem.access_bytes(target, problem.form.column.var) // target.payload.element.size
        return Widths(8, 8, store, problem.right_along_depth, copies=True)

    def render(self, problem: Problem, config: TiledConfig, place: Placement) -> KernelSource:
        resident = self._resident(problem, config)
        most_blocks = const(problem.target.processors * resident * 8)
        launch = Launch(most_blocks, config.threads, self._shared_bytes(problem, config), config.split, resident)
        return self._source(
            "Tiled", problem, config, place, launch, config.rows, config.columns,
            DEPTH=config.depth, STAGES=config.stages, ROW_WARPS=config.row_warps, COLUMN_WARPS=config.column_warps,
            DEPTH_WARPS=1, FETCH_OUT_FIRST=self._fetches_out_first(problem),
        )  # fmt: skip

    @staticmethod
    def _fetches_out_first(problem: Problem) -> bool:
        """After a short main loop the epilogue's loads would be most of the wait."""
        return problem.depth <= 256

    @staticmethod
    def _shared_bytes(problem: Problem, config: TiledConfig) -> int:
        right = (
            config.columns * (config.depth + 8) if problem.right_along_depth else config.depth * (config.columns + 8)
        )
        partials, inbox = merge_bytes(config.rows, config.columns, 1, config.split)
        return max(2 * config.stages * (config.rows * (config.depth + 8) + right), partials) + inbox

    def _registers(self, problem: Problem, config: TiledConfig) -> int:
        form, widths = problem.form, self.widths(problem, config)
        sums = config.rows * config.columns // config.threads
        turns = sums / config.split / widths.store
        epilogue = turns * (
            ceil(widths.store * form.store.tensor.element.size / 4) + 2 / ceil(config.columns / widths.store / 32)
        )
        staged = 0.0
        right_lane = form.depth.var if widths.right_along_depth else form.column.var
        for operand, lane, lines in (
            (form.left, form.depth.var, config.rows),
            (form.right, right_lane, config.columns),
        ):
            is_copied = is_copyable(operand, lane, form)
            staged += ceil(lines * config.depth / 8 / config.threads) * (2 if is_copied else 12)
        return int(48 + staged + (sums + epilogue if self._fetches_out_first(problem) else max(sums, epilogue)))

    def _resident(self, problem: Problem, config: TiledConfig) -> int:
        return resident_blocks(
            problem.target, config.threads, self._registers(problem, config), self._shared_bytes(problem, config)
        )
