"""`stream`: a contraction with few rows a key, whose time goes to reading the right operand once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import lru_cache
from math import log2

from ...analysis.pattern import NoMatch
from ...codegen.module import KernelSource, Launch
from ...codegen.target import Target
from ...ir.nodes import const
from ..costs import resident_blocks
from .estimates import Counts
from .hooks import Widths
from .matrix import MatrixForm, Placement, Wait, merge_bytes, merging
from .problem import USUAL_REACH, MatrixProblem, access_bytes, groups_fit, is_certain, raw_words
from .side import SideShape
from .stream_costs import StreamConfig as StreamConfig
from .stream_costs import stream_counts

_MOST_USUAL_CROWD = 8  # the grid is sized for all slots, and blocks that find no work still take time to start
_ROOM_FOR_LONG_RUNS, _ROOM_TO_ROLL = 64, 144  # registers


class Stream(MatrixForm[StreamConfig]):
    name = "stream"
    config_type = StreamConfig

    def is_for(self, target: Target) -> bool:
        return not target.is_cpu

    def match(self, problem: MatrixProblem, *, forced: bool) -> None:
        super().match(problem, forced=forced)
        if problem.fills_transposed_tiles and not forced:
            raise NoMatch("it would load the left operand one element at a time")

    def waits(self, problem: MatrixProblem) -> tuple[Wait, ...]:
        return "AT_SIDE", "AT_LEFT", "AT_ROWS"

    def groups_rows_itself(self, problem: MatrixProblem, config: StreamConfig) -> bool:
        return True

    def fits(self, problem: MatrixProblem, config: StreamConfig) -> bool:
        return (
            config.threads <= 512
            and (config.split == 1 or problem.target.has_clusters)
            and (config.run == 4 or problem.pattern.dtype.size == 2)
            and config.run <= _longest_run(problem)
            and (not config.rolls or _can_roll(problem, config))
            and config.reach <= _longest_reach(problem)
            and (config.rows == 16 or _swaps(problem, config))
            and 4 * config.run * config.unroll <= (problem.pattern.exact_depth or config.depth)
            and self._shared_bytes(problem, config) <= problem.target.shared_bytes
            and (
                (config.unroll, config.blocks, config.groups) == (1, 1, 1)
                or self._registers(problem, config) <= min(168, 65536 // config.threads, problem.target.registers)
            )
        )

    def plausible(self, problem: MatrixProblem) -> Iterator[StreamConfig]:
        depth, columns = problem.used_depth, problem.used_columns
        # Along the columns a load takes one depth, so a short run wastes fewer of them on a low extent.
        is_long = depth > 16 and (problem.right_along_depth or is_certain(problem.pattern.depth.extent))
        run, space = 8 if is_long and problem.pattern.dtype.size == 2 else 4, StreamConfig.SPACE
        run = _longest_run(problem) if run == 8 else run
        if problem.target.registers < _ROOM_FOR_LONG_RUNS and problem.decodes_right:
            run = 8 if run > 8 else 4
        rows = 8 if problem.rows <= 8 and problem.decodes_right and not problem.pattern.key else 16
        shapes = [(1, 1, 1), (2, 1, 1), *itertools.product([4], space["groups"], space["column_warps"])]
        for unroll, (blocks, groups, column_warps), depth_warps, split in itertools.product(
            space["unroll"], shapes, space["depth_warps"], space["split"]
        ):
            config = StreamConfig(
                run, unroll, blocks, groups, column_warps, depth_warps, split, rows=rows if blocks > 1 else 16
            )
            is_useful = config.depth < 2 * max(depth, 4 * run) and config.columns < 2 * max(columns, 8)
            if is_useful and config.threads <= 512 and (split == 1 or depth_warps >= 4):
                yield replace(config, crowd=self._usual_crowd(problem, config))
                rolling = replace(config, rolls=True)
                if _can_roll(problem, config) and self._registers(problem, rolling) <= _ROOM_TO_ROLL:
                    yield replace(rolling, crowd=self._usual_crowd(problem, rolling))
                if _longest_reach(problem) > max(USUAL_REACH, config.columns):
                    yield replace(config, reach=_longest_reach(problem))

    def _usual_crowd(self, problem: MatrixProblem, config: StreamConfig) -> int:
        """The next kernel starts only once all of this one's blocks have."""
        wanted = self._resident(problem, config) * (0.5 if problem.behind else 2)
        return min(_MOST_USUAL_CROWD, 1 << int(log2(max(1, wanted))))

    def counts(self, problem: MatrixProblem, config: StreamConfig) -> Counts:
        side, merges = self._side(problem, config), self._merges(problem, config)
        return stream_counts(problem, config, self._resident(problem, config), side, merges)

    def summing_order(self, config: StreamConfig) -> Hashable:
        is_shared = config.depth_warps * config.split > 1
        return config.run, config.unroll * is_shared, config.depth_warps, config.split

    def widths(self, problem: MatrixProblem, config: StreamConfig) -> Widths:
        along_depth = problem.right_along_depth
        store = _merged_width(problem, config) if self._merges(problem, config) else 2 * config.blocks
        return Widths(
            config.run,
            config.run if along_depth else config.blocks,
            store,
            along_depth,
            decodes_by_warp=True,
            depth_step=config.depth // config.split,
            column_step=config.columns,
        )

    def render(self, problem: MatrixProblem, config: StreamConfig, place: Placement) -> KernelSource:
        most_blocks, resident = const(problem.target.processors * config.crowd), self._resident(problem, config)
        launch = Launch(most_blocks, config.threads, self._shared_bytes(problem, config), config.split, resident)
        skeleton = merging("Stream", config.split, "common/fragments.h", "common/stream.h")
        return self._source(
            skeleton, problem, config, place, launch, config.rows, config.columns, self._side(problem, config),
            reach=config.reach, UNROLL=config.unroll, BLOCKS=config.blocks, GROUPS=config.groups,
            DEPTH_WARPS=config.depth_warps, HALVES=config.rows // 8, SWAPS=_swaps(problem, config),
            MERGES=self._merges(problem, config), ROLLS=config.rolls,
            SKIPS_STEPS=config.depth_warps == 1 and not is_certain(problem.pattern.depth.extent),
        )  # fmt: skip

    @staticmethod
    def _side(problem: MatrixProblem, config: StreamConfig) -> SideShape | None:
        return SideShape.of(
            problem, config.columns, config.threads // 32, most_words=problem.target.most_held_words // 2
        )

    @staticmethod
    def _merges(problem: MatrixProblem, config: StreamConfig) -> bool:
        """Shared memory also turns stores that cannot be wide into ones whose lanes are neighbours."""
        return (
            config.depth_warps * config.split > 1
            or problem.store_bytes < 8
            or bool(problem.pattern.side)
            or _swaps(problem, config)
        )

    def _shared_bytes(self, problem: MatrixProblem, config: StreamConfig) -> int:
        if not self._merges(problem, config):
            return 16
        return sum(
            merge_bytes(config.rows, config.columns, config.depth_warps, config.split, self._side(problem, config))
        )

    def _registers(self, problem: MatrixProblem, config: StreamConfig) -> int:
        pattern, steps, side = problem.pattern, config.unroll * config.run, self._side(problem, config)
        words = raw_words(
            pattern.left,
            pattern.depth.var,
            config.rows // 8 * (steps if config.run <= 8 or config.rolls else config.run),
        )
        words += (
            config.rows // 4 * config.blocks * config.groups * (2 if pattern.exact_depth else 1)
            + 12 * problem.decodes_right
        )
        width = config.run if problem.right_along_depth else config.blocks
        words += steps * (problem.decodes_right and not problem.right_along_depth)  # each depth's address
        words += raw_words(pattern.right, problem.right_lane, steps * config.blocks * config.groups, width)
        outputs = config.rows * config.columns / config.split / config.threads
        return int(40 + max(words, side.registers if side else 0) + outputs * (2 if problem.store_bytes < 8 else 1))

    def _resident(self, problem: MatrixProblem, config: StreamConfig) -> int:
        return resident_blocks(
            problem.target, config.threads, self._registers(problem, config), self._shared_bytes(problem, config)
        )


def _swaps(problem: MatrixProblem, config: StreamConfig) -> bool:
    """Whether the right operand takes the matrix step's side of 16."""
    return problem.decodes_right and not problem.pattern.key and config.blocks > 1


def _can_roll(problem: MatrixProblem, config: StreamConfig) -> bool:
    return config.unroll > 1 and problem.depth > config.depth and is_certain(problem.pattern.depth.extent)


def _longest_reach(problem: MatrixProblem) -> int:
    reaches = StreamConfig.SPACE["reach"]
    if is_certain(problem.pattern.column.extent):
        return USUAL_REACH
    return int(next((reach for reach in reaches if reach >= problem.columns), reaches[-1]))


def _merged_width(problem: MatrixProblem, config: StreamConfig) -> int:
    widest = min(8, problem.store_bytes // problem.pattern.store.tensor.element.size)
    return max(1, min(widest, config.rows * config.columns // config.split // config.threads))


@lru_cache(64)
def _longest_run(problem: MatrixProblem) -> int:
    """Codes come 16 bytes at a time, which is more than 8 of them."""
    pattern = problem.pattern
    if not (problem.decodes_right and problem.right_along_depth and problem.right_loads):
        return 8
    if min(access_bytes(operand, pattern.depth.var) for operand in (pattern.left, pattern.right)) < 8:
        return 8
    longest = min(
        16 / max(problem.right_loads.values()), 32 if problem.target.has_tensor_cores else 16, problem.depth / 4
    )
    return next((run for run in (32, 16) if run <= longest and groups_fit(pattern.right, pattern.depth.var, run)), 8)
