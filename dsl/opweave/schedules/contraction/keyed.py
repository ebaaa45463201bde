"""`tiled` on warpgroups for rows grouped by a key: TMA brings each tile's right operand, and warps its rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from math import ceil
from typing import Any

from ...analysis.async_left import is_copyable
from ...analysis.boxes import PANEL
from ...analysis.pattern import NoMatch
from ...analysis.twins import joins_the_ring
from ...ir.groups import TILE_HEIGHTS
from .estimates import Counts
from .keyed_block import DEEP_RING, KeyedBlock, KeyedConfig, as_keyed
from .keyed_costs import keyed_counts
from .matrix import Placement, Wait
from .problem import MatrixProblem, is_certain
from .warpgroup_block import Block, WarpgroupConfig, copies_left_async
from .warpgroups import TiledWarpgroups, deepest_rings

_UNSTAGED_DEPTH = 4096  # from here a fourth slab may be worth the room of the staged results
_BAND_ROWS = 1152  # whose tiles run together, so that those of one key share its operand in the L2


class KeyedWarpgroups(TiledWarpgroups):
    config_type = KeyedConfig

    @property
    def title(self) -> str:
        return "tiled on warpgroups, by key"

    def match(self, problem: MatrixProblem, *, forced: bool) -> None:
        pattern = problem.pattern
        if not pattern.key:
            raise NoMatch("its rows have no key")
        if not all(map(joins_the_ring, pattern.sides)):
            raise NoMatch("its side sum is not just added to the product, or does not lie along its depth")
        if not copies_left_async(self._match_operands(as_keyed(problem), forced=forced)):
            raise NoMatch("the left operand is not a tensor's aligned rows, or TMA cannot bring the right one")
        if not (forced or (is_certain(pattern.column.extent) and is_certain(pattern.depth.extent))):
            raise NoMatch("the data decide its columns or its depth, and may leave its panels empty")

    def _block(self, problem: MatrixProblem, config: WarpgroupConfig) -> Block:
        return KeyedBlock(as_keyed(problem), config)

    def waits(self, problem: MatrixProblem) -> tuple[Wait, ...]:
        return "AT_SIDE", "AT_ROWS"

    def groups_rows_itself(self, problem: MatrixProblem, config: WarpgroupConfig) -> bool:
        """Each row that shares an earlier one's key leaves a gap among the tiles, which blocks then share unevenly."""
        return config.rows * config.stack == TILE_HEIGHTS[0] and 2 * problem.rows <= problem.slots

    def reads_side_groups(self, problem: MatrixProblem, config: WarpgroupConfig) -> bool:
        return False

    def fits(self, problem: MatrixProblem, config: WarpgroupConfig) -> bool:
        block = self._block(problem, config)
        swaps = problem.pattern.twin and block.stages_output and not block.has_twin_panels
        is_listed = config.rows * config.stack in TILE_HEIGHTS
        return super().fits(problem, config) and is_listed and not (swaps and config.rows % 32)

    def plausible(self, problem: MatrixProblem) -> Iterator[WarpgroupConfig]:
        space, keyed = KeyedConfig.SPACE, as_keyed(problem)
        usual = ceil(problem.rows / problem.most_groups)
        heights = [rows for rows in space["rows"] if min(usual / 4, 128) <= rows <= max(16, 4 * usual)]
        tiles = problem.most_groups * problem.batches * ceil(problem.products * problem.columns / PANEL)
        splits = [n for n in space["split"][:3] if n == 1 or (problem.depth >= 512 * n and tiles * n <= 1024)]
        for rows, (warpgroups, panels), depth, (split, stack) in itertools.product(
            heights, [(1, 1), (2, 1), (2, 2)], space["depth"], [*((split, 1) for split in splits), (1, 2)]
        ):
            if (stack > 1 and not PANEL <= rows < usual) or rows * stack < min(usual / 2, 128):
                continue
            if depth <= max(128 // keyed.pattern.dtype.size, problem.depth // split // 3):
                block = KeyedBlock(keyed, KeyedConfig(rows, warpgroups, panels, depth, 2, split, 1, stack))
                yield from deepest_rings(block)
                if stack > 1 and panels > 1 and problem.depth >= _UNSTAGED_DEPTH and not block.burst:
                    yield replace(block.config, stages=DEEP_RING)

    def counts(self, problem: MatrixProblem, config: WarpgroupConfig) -> Counts:
        return keyed_counts(self._block(problem, config))

    def _constants(self, block: Block, place: Placement) -> dict[str, Any]:
        problem, height = block.problem, block.config.rows * block.config.stack
        operands = ((one, side) for side in problem.ring_sides for one in (side.left, side.right))
        return {
            "BAND": min(16, _BAND_ROWS // height) if place.groups else 1,
            "READS_RIGHT_ONCE": problem.rows < height * problem.most_groups,
            "RING_SIDE_COPIES": all(is_copyable(one, side.depth.var, side) for one, side in operands),
        }
