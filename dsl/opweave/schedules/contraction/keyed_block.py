"""A config of the warpgroup form for rows grouped by a key, and what one of its blocks takes of a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import MappingProxyType

from ...analysis.boxes import PANEL, Box, stores_whole_rows
from ...ir.groups import TILE_HEIGHTS
from ...ir.nodes import const, substitute
from .problem import MatrixProblem
from .warpgroup_block import FEWEST_STAGED_ROWS, Block, WarpgroupConfig, as_multiplied

_BESIDE_LOADERS, _WITH_FP8 = 208, 216  # registers that two warpgroups can take from the third
DEEP_RING = 4  # slabs
_UNIT = TILE_HEIGHTS[0]


@dataclass(frozen=True)
class KeyedConfig(WarpgroupConfig):
    FORM = "keyed_warpgroups"
    SPACE = MappingProxyType({
        **WarpgroupConfig.SPACE,
        "rows": (16, 32, 64, 128, 144), "share": (1,), "stack": (1, 2), "side_warps": (0,), "side_ahead": (0,),
    })  # fmt: skip


@lru_cache(64)
def as_keyed(problem: MatrixProblem) -> MatrixProblem:
    """As it is multiplied, with its side sums inside the products that they are added to."""
    pattern, sides = problem.pattern, problem.pattern.sides
    zeros = {side.result: const(0.0) for side in sides}
    twin = pattern.twin and replace(pattern.twin, side=None)
    pattern = pattern.map_epilogue(lambda root: substitute(root, zeros))
    return as_multiplied(replace(problem, pattern=replace(pattern, side=None, twin=twin), ring_sides=tuple(sides)))


@lru_cache(64)
def _stores_whole_rows(problem: MatrixProblem) -> bool:
    return stores_whole_rows(problem.pattern, PANEL)


class KeyedBlock(Block):
    """Of four warps, one scouts, one may scatter the results, and the others gather the rows."""

    @cached_property
    def output_box(self) -> Box | None:
        return None

    @property
    def stages_output(self) -> bool:
        """Unless a deep ring takes that room."""
        config = self.config
        with_results = config.stages * self.stage_bytes + 2 * config.rows * self.columns
        if config.stages >= DEEP_RING and with_results > self.problem.target.shared_bytes:
            return False
        return config.split == 1 and config.rows >= FEWEST_STAGED_ROWS and _stores_whole_rows(self.problem)

    @property
    def used_rows(self) -> range:
        """Several loops for narrow types would spill, since the compiler keeps each one's addresses."""
        return super().used_rows if self.burst else range(_UNIT, self.config.rows + 1, _UNIT)

    @property
    def ring_side_depth(self) -> int:
        side = self.problem.ring_side
        return 0 if side is None else _UNIT if side.depth <= _UNIT else 2 * _UNIT

    @property
    def scouted_bytes(self) -> int:
        return 2 * (self.config.rows * (4 + 7 * bool(self.ring_side_depth)) + 48)

    @property
    def loading_warps(self) -> int:
        return 3 - self.stages_output

    @cached_property
    def threads(self) -> int:
        return 128 * (self.config.warpgroups + 1)

    @cached_property
    def registers(self) -> int:
        config = self.config
        loading = 48 + 3 * config.rows // (4 * self.loading_warps) + 16 * bool(self.ring_side_depth)
        adding = config.panels * (config.rows // 2 + 16) + 32 if self.ring_side_depth else 0
        return max(self.multiplying_registers - 16 * self.takes_rows_first, adding, loading)

    @property
    def taken_registers(self) -> int:
        is_short = self.registers + 16 > self.most_registers and self.config.warpgroups == 2 and self.config.split == 1
        return is_short * (_WITH_FP8 if self.takes_rows_first else _BESIDE_LOADERS)
