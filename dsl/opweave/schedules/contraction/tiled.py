"""`tiled`: a contraction with many rows a key, on tensor cores fed from shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from types import MappingProxyType

from ...analysis.async_left import is_copyable
from ...analysis.pattern import NoMatch
from ...codegen.module import KernelSource, Launch
from ...codegen.target import Target
from ...ir.nodes import const
from ..choices import Config
from ..costs import resident_blocks, usable_processors
from .estimates import Counts
from .hooks import Widths
from .matrix import MatrixForm, Placement, merge_bytes, merging
from .problem import MatrixProblem
from .side import SideShape

_is_copyable = lru_cache(64)(is_copyable)
_MOST_REGISTERS = 240


@dataclass(frozen=True)
class TiledConfig(Config):
    rows: int
    columns: int
    depth: int
    stages: int
    row_warps: int
    column_warps: int
    split: int  # blocks of a cluster that share the depth

    FORM = "tiled"
    SPACE = MappingProxyType({
        "rows": (64, 128), "columns": (16, 32, 64, 128, 256), "depth": (16, 32, 64, 128, 256), "stages": (2, 3, 4, 6),
        "row_warps": (1, 2, 4, 8), "column_warps": (1, 2, 4, 8), "split": (1, 2, 4, 8),
    })  # fmt: skip

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.column_warps


def needs_16_bit_operands(problem: MatrixProblem) -> None:
    if problem.pattern.dtype.size != 2:
        raise NoMatch("tensor cores take two f16 or two bf16 operands, and the spec does not round these to one")


class Tiled(MatrixForm[TiledConfig]):
    name = "tiled"
    config_type = TiledConfig
    reduces_columns = True

    def is_for(self, target: Target) -> bool:
        return True

    def match(self, problem: MatrixProblem, *, forced: bool) -> None:
        super().match(problem, forced=forced)
        if problem.target.is_cpu:
            raise NoMatch("a CPU has no tensor cores")
        needs_16_bit_operands(problem)
        if not (forced or problem.fills_transposed_tiles) and problem.rows <= min(512, 32 * problem.most_groups):
            raise NoMatch("too few rows share a right operand to fill a tile")

    def fits(self, problem: MatrixProblem, config: TiledConfig) -> bool:
        budget = min(_MOST_REGISTERS, problem.target.registers)
        return (
            128 <= config.threads <= 256
            and problem.pattern.group_length <= min(config.columns, 32 * self.widths(problem, config).store)
            and min(config.rows // config.row_warps, config.columns // config.column_warps) >= 16
            and (config.split == 1 or problem.target.has_clusters)
            and config.depth <= (problem.pattern.exact_depth or config.depth)
            and self._shared_bytes(problem, config) <= problem.target.shared_bytes
            and (
                self._registers(problem, config) <= budget
                or (config.columns * config.depth <= 512 and budget == _MOST_REGISTERS)
            )
        )

    def plausible(self, problem: MatrixProblem) -> Iterator[TiledConfig]:
        depth, columns_in_use = problem.used_depth, problem.used_columns
        tiles = [(64, 16, 4, 1), (64, 32, 4, 1), (64, 64, 2, 2), (64, 64, 4, 2), (64, 128, 2, 4), (64, 256, 2, 4),
                 (128, 16, 8, 1), (128, 32, 8, 1), (128, 64, 4, 2), (128, 128, 2, 4)]  # fmt: skip
        for (rows, columns, row_warps, column_warps), slab, stages, split in itertools.product(
            tiles, (16, 32, 64, 128), (2, 3, 4), TiledConfig.SPACE["split"]
        ):
            if (
                min(depth, 32) // 2 < slab < 2 * max(depth, 16)
                and ((stages, split) == (2, 1) or (stages + 1) * slab * split <= depth)
                and columns < 2 * max(columns_in_use, 16)
            ):
                yield TiledConfig(rows, columns, slab, stages, row_warps, column_warps, split)

    def counts(self, problem: MatrixProblem, config: TiledConfig) -> Counts:
        resident, tiles = self._resident(problem, config), problem.blocks(config.rows, config.columns)
        blocks = tiles.busy * config.split / usable_processors(problem.target, config.split)  # for each SM
        turns, slabs = ceil(blocks) * tiles.passes, ceil(problem.used_depth / config.depth / config.split)
        waves = (max(1, blocks / resident) + ceil(blocks / resident)) / 2 * tiles.passes  # the last is seldom full
        line_kib, sums = slabs * config.depth / 512, config.rows * config.columns / 1024
        rows = min(config.rows, problem.rows / problem.row_tiles(config.rows))
        fragment_kib = line_kib * (config.rows * config.column_warps + config.columns * config.row_warps)
        from_l2 = tiles.busy * config.split * tiles.passes * line_kib * (rows + config.columns) * 1024
        limits = {"floor": problem.floor, "l2": from_l2 / problem.target.l2_bytes_per_microsecond}
        steps = {
            "wave": waves,
            "tile": turns,
            "slab": turns * slabs,
            "exposed_slab": waves * slabs / (config.stages - 1),
            "left_kib": turns * line_kib * rows,
            "right_kib": turns * line_kib * config.columns,
            "fragment_kib": turns * fragment_kib,
            "fragment_kib_of_a_warp": waves * fragment_kib * 32 / config.threads,
            "thousand_sums": turns * sums,
            "thousand_exposed_sums": waves * sums,
            "cluster_merge": waves * (config.split > 1),
            "clustered_block": turns * config.split * (config.split > 1),
            "decoded_slab": waves * slabs * problem.decodes_right,
            "decoded_kib": turns * line_kib * config.columns * problem.decodes_right,
        }
        extras = {"start": 1, "streaming": problem.floor}
        if side := self._side(problem, config):
            work = side.work(config.rows, config.split)
            extras |= {"side_round": waves * work.rounds, "side_load": waves * work.loads}
        if ahead := problem.kernel_ahead:
            extras["ahead"] = ahead.rough_microseconds
        counts = Counts(config.FORM, limits, steps, extras)
        if problem.is_routed:  # as in `stream_counts`
            return counts.scaled(problem.exposure).adding(
                routed_bytes=problem.floor * (not problem.behind), routed_beside=problem.floor * bool(problem.behind)
            )
        taken = min(1, blocks) * min(ceil(blocks), resident) / resident
        return (
            counts.scaled(problem.exposure).adding(blocking=taken * problem.rough_microseconds)
            if problem.behind
            else counts
        )

    def summing_order(self, config: TiledConfig) -> Hashable:
        return config.split, config.depth * (config.split > 1)

    def reads_side_groups(self, problem: MatrixProblem, config: TiledConfig) -> bool:
        return problem.pattern.key is None and problem.rows <= 512

    def widths(self, problem: MatrixProblem, config: TiledConfig) -> Widths:
        store = min(8, problem.store_bytes // problem.pattern.store.tensor.element.size)
        return Widths(
            8, 8, store, problem.right_along_depth, copies=True, left_along_rows=problem.left_along_rows,
            depth_step=config.depth, column_step=config.columns,
        )  # fmt: skip

    def render(self, problem: MatrixProblem, config: TiledConfig, place: Placement) -> KernelSource:
        resident = self._resident(problem, config)
        most_blocks = const(problem.target.processors * resident * 8)
        launch = Launch(most_blocks, config.threads, self._shared_bytes(problem, config), config.split, resident)
        skeleton = merging("Tiled", config.split, "common/tiled.h")
        return self._source(
            skeleton, problem, config, place, launch, config.rows, config.columns, self._side(problem, config),
            DEPTH=config.depth, STAGES=config.stages, ROW_WARPS=config.row_warps, COLUMN_WARPS=config.column_warps,
            DEPTH_WARPS=1, FETCH_OUT_FIRST=self._fetches_out_first(problem),
        )  # fmt: skip

    @staticmethod
    def _fetches_out_first(problem: MatrixProblem) -> bool:
        """After a short main loop the epilogue's loads would be most of the wait."""
        return problem.depth <= 256

    @staticmethod
    def _side(problem: MatrixProblem, config: TiledConfig) -> SideShape | None:
        return SideShape.of(
            problem, config.columns, config.threads // 32, most_words=problem.target.most_held_words // 2
        )

    def _shared_bytes(self, problem: MatrixProblem, config: TiledConfig) -> int:
        right = (
            config.columns * (config.depth + 8) if problem.right_along_depth else config.depth * (config.columns + 8)
        )
        left = config.depth * (config.rows + 8) if problem.left_along_rows else config.rows * (config.depth + 8)
        partials, inbox = merge_bytes(config.rows, config.columns, 1, config.split, self._side(problem, config))
        return max(2 * config.stages * (left + right), partials) + inbox

    def _registers(self, problem: MatrixProblem, config: TiledConfig) -> int:
        pattern, widths = problem.pattern, self.widths(problem, config)
        sums = config.rows * config.columns // config.threads
        turns = sums / config.split / widths.store
        epilogue = turns * (
            ceil(widths.store * pattern.store.tensor.element.size / 4) + 2 / ceil(config.columns / widths.store / 32)
        )
        staged = 0.0
        for operand, lane, lines in (
            (pattern.left, (pattern.row if problem.left_along_rows else pattern.depth).var, config.rows),
            (pattern.right, problem.right_lane, config.columns),
        ):
            is_copied = _is_copyable(operand, lane, pattern)
            staged += ceil(lines * config.depth / 8 / config.threads) * (2 if is_copied else 12)
        side = self._side(problem, config)
        sums = max(2 * sums + 24 if pattern.exact_depth else sums, side.registers if side else 0)
        return int(48 + staged + (sums + epilogue if self._fetches_out_first(problem) else max(sums, epilogue)))

    def _resident(self, problem: MatrixProblem, config: TiledConfig) -> int:
        return resident_blocks(
            problem.target, config.threads, self._registers(problem, config), self._shared_bytes(problem, config)
        )
