"""`tiled` on warpgroups where the left operand lies along its rows, as in a weight's gradient."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil, prod
from types import MappingProxyType
from typing import Any

from ...analysis.boxes import PANEL, Box, box_of
from ...analysis.pattern import NoMatch
from ..costs import slowest, usable_processors
from .hooks import Widths
from .line_hooks import has_straight_lines
from .matrix import Placement, Wait
from .problem import MatrixProblem
from .tiled import needs_16_bit_operands
from .warpgroup_block import FEWEST_STAGED_ROWS, Block, WarpgroupConfig, boxed_output, operand_boxes
from .warpgroups import TiledWarpgroups, deepest_rings

# Microseconds, fitted to 163 timings on an H100, of which they miss the typical one by 8%.
_START, _STRIPS, _MERGE = 2.7, 1.1, 1.8
_SLAB, _PANEL_OF_DEPTH = 0.31, 0.047  # of one block, however few its bytes
_KIB = 0.0087  # that one SM takes from the L2
_STORED_SUMS, _MERGED_SUMS = 0.078, 0.41  # for each 1024
_MEMORY = 1.12  # times a copy's


@dataclass(frozen=True)
class TransposedConfig(WarpgroupConfig):
    FORM = "transposed_warpgroups"
    SPACE = MappingProxyType({
        **WarpgroupConfig.SPACE,
        "rows": (16, 32, 64, 128, 256), "depth": (64, 128), "share": (1, 2), "stack": (1, 2),
        "side_warps": (0,), "side_ahead": (0,),
    })  # fmt: skip


@lru_cache(64)
def _operand_boxes(problem: MatrixProblem) -> dict[str, Box]:
    pattern = problem.pattern
    left = box_of(pattern.left, pattern.dtype, pattern.row.var, pattern.depth.var, [pattern.depth])
    found = {"left": left, "right": operand_boxes(problem).get("right")}
    return {role: box for role, box in found.items() if box}


class TransposedBlock(Block):
    """TMA brings what it can. Up to four warps copy the rest, and one of those may store the results instead."""

    @property
    def operand_boxes(self) -> dict[str, Box]:
        return _operand_boxes(self.problem)

    @cached_property
    def output_box(self) -> Box | None:
        is_staged = self.config.split == 1 and self.config.rows >= FEWEST_STAGED_ROWS
        return boxed_output(self.problem) if is_staged else None

    @property
    def copies_lines(self) -> bool:
        return len(self.operand_boxes) < 2

    @property
    def loading_warps(self) -> int:
        return 4 - self.stages_output if self.copies_lines else 1

    @property
    def stage_bytes(self) -> int:
        return 2 * self.config.depth * (max(PANEL, self.config.rows) + self.config.columns)

    @property
    def left_lines(self) -> int:
        return self.config.depth // self.config.share

    @cached_property
    def registers(self) -> int:
        return max(self.multiplying_registers, 64)


class TransposedWarpgroups(TiledWarpgroups):
    config_type = TransposedConfig
    takes_twins = False

    @property
    def title(self) -> str:
        return "tiled on warpgroups, transposed"

    def match(self, problem: MatrixProblem, *, forced: bool) -> None:
        pattern = problem.pattern
        if not problem.left_along_rows:
            raise NoMatch("its left operand does not lie along its rows")
        needs_16_bit_operands(problem)
        boxes, is_along_columns = _operand_boxes(problem), not problem.right_along_depth
        has_left = "left" in boxes or has_straight_lines(pattern.left, pattern.row.var, pattern)
        has_right = "right" in boxes or (
            is_along_columns and has_straight_lines(pattern.right, pattern.column.var, pattern)
        )
        if not (has_left and has_right):
            raise NoMatch("an operand is not a tensor's aligned lines")
        if not forced and (problem.columns < PANEL or not problem.fills_transposed_tiles):
            raise NoMatch(f"it has few rows, or the columns would not fill a panel of {PANEL}")

    def _block(self, problem: MatrixProblem, config: WarpgroupConfig) -> Block:
        return TransposedBlock(problem, config)

    def waits(self, problem: MatrixProblem) -> tuple[Wait, ...]:
        return ()

    def fits(self, problem: MatrixProblem, config: WarpgroupConfig) -> bool:
        block, is_boxed = self._block(problem, config), len(_operand_boxes(problem)) == 2
        return (
            config.cluster <= 8
            and (is_boxed or config.share == config.stack == 1)
            and block.columns // config.split >= max(16, problem.pattern.group_length)
            and block.has_registers
            and block.shared_bytes <= problem.target.shared_bytes
        )

    def plausible(self, problem: MatrixProblem) -> Iterator[WarpgroupConfig]:
        space = TransposedConfig.SPACE
        tallest = next((rows for rows in space["rows"] if rows >= problem.rows), space["rows"][-1])
        clusters = [*((split, 1, 1) for split in space["split"]), (1, 2, 1), (1, 1, 2)]
        for rows, (warpgroups, panels), depth, cluster in itertools.product(
            space["rows"], [(1, 1), (1, 2), (2, 1), (2, 2)], space["depth"], clusters
        ):
            if min(tallest, PANEL) <= rows <= tallest and (cluster[2] == 1 or rows < problem.rows):
                config = TransposedConfig(rows, warpgroups, panels, depth, 2, *cluster)
                yield from (one for one in deepest_rings(TransposedBlock(problem, config)) if one.stages > 2)

    def microseconds(self, problem: MatrixProblem, config: WarpgroupConfig) -> float:
        """Without a router, one group may have all the items, or each its share."""
        block, slots = self._block(problem, config), problem.slots if problem.pattern.depth_key else 1
        counts = {slots} if problem.is_routed else {1, slots}
        return float(prod(_microseconds(block, groups) for groups in counts) ** (1 / len(counts)))

    def widths(self, problem: MatrixProblem, config: WarpgroupConfig) -> Widths:
        return replace(super().widths(problem, config), left_along_rows=True, copies_lines=True)

    def _constants(self, block: Block, place: Placement) -> dict[str, Any]:
        return {"READS_RIGHT_ONCE": False}


def _microseconds(block: Block, groups: int) -> float:
    problem, config, target = block.problem, block.config, block.problem.target
    slots = problem.slots if problem.pattern.depth_key else 1
    depth, batches = problem.depth * slots / groups, problem.batches / slots
    tiles = ceil(problem.rows / config.rows / config.stack) * ceil(problem.columns / block.columns / config.share)
    processors = usable_processors(target, config.cluster)
    turns, idle = (ceil(tiles * batches * count * config.cluster / processors) for count in (groups, slots - groups))
    waves, slabs = ceil(turns / block.resident), ceil(depth / config.depth / config.split)
    line, sums, at_once = 2 * config.depth, config.rows * config.columns, turns / waves
    from_l2 = line * (config.rows / config.share + config.columns / config.stack)
    slab = slowest(
        at_once * line * sums * target.processors / target.operations_per_microsecond,
        at_once * from_l2 / 1024 * _KIB,
        _SLAB + _PANEL_OF_DEPTH * config.depth / PANEL,
    )
    if config.split > 1:
        end = _MERGE + at_once * sums / 1024 * _MERGED_SUMS
    else:
        end = _STRIPS * (not block.stages_output) + sums / 1024 * _STORED_SUMS
    moved = 2 * batches * groups * depth * (problem.rows + problem.columns) + problem.output_bytes
    busy = waves * (slabs * slab + end) + idle / block.resident * end
    return _START + slowest(busy, _MEMORY * moved / target.bytes_per_microsecond)
