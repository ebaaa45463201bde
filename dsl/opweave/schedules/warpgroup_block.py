"""A config of the warpgroup form of `tiled`, and what one of its blocks takes of a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil
from types import MappingProxyType

from ..analysis.boxes import Box, box_of, output_box
from ..codegen.contraction_hooks import most_row_bytes
from .choices import Config
from .matrix import resident_blocks
from .problem import Problem
from .side import SideShape

PANEL = 64  # elements in a swizzled line, and columns in one product
NEIGHBOUR_BYTES, _NEIGHBOUR_REGISTERS = 12 * 1024, 16 * 1024  # of a small kernel that runs beside this one
_FEWEST_STAGED_ROWS = 64  # with fewer, the copy engine's latency costs more than it saves


@dataclass(frozen=True)
class WarpgroupConfig(Config):
    rows: int
    warpgroups: int  # that multiply
    panels: int  # of 64 columns, in a warpgroup
    depth: int
    stages: int
    split: int  # blocks of a cluster that share the depth
    share: int  # blocks of a cluster that have the same rows
    stack: int = 1  # blocks of a cluster that have the same columns
    side_warps: int = 0
    side_ahead: int = 0  # KiB of a side sum's operand to prefetch

    FORM = "tiled_warpgroups"
    SPACE = MappingProxyType({
        "rows": (8, 16, 32, 64, 128, 256), "warpgroups": (1, 2), "panels": (1, 2), "depth": (64, 128, 256),
        "stages": (2, 3, 4, 5, 6, 8, 12), "split": (1, 2, 4, 8), "share": (1, 2, 4), "stack": (1, 2, 4),
        "side_warps": (0, 3, 4, 7, 11), "side_ahead": (0, 128, 256),
    })  # fmt: skip

    @property
    def columns(self) -> int:
        return PANEL * self.panels * self.warpgroups

    @property
    def cluster(self) -> int:
        return self.split * self.share * self.stack

    @property
    def stage_bytes(self) -> int:
        return 2 * self.depth * (self.rows + self.columns)


@lru_cache(64)
def operand_boxes(problem: Problem) -> dict[str, Box]:
    form = problem.form
    right_lines = form.column.var if problem.right_along_depth else form.depth.var
    found = {
        "left": box_of(form.left, form.depth.var, form.row.var, [form.depth]),
        "right": box_of(form.right, problem.right_lane, right_lines, [form.depth]),
    }
    return {side: box for side, box in found.items() if box}


@lru_cache(64)
def _output_box(problem: Problem) -> Box | None:
    return output_box(problem.form, PANEL, may_store_anything=problem.owns_output)


@dataclass(frozen=True)
class Block:
    problem: Problem
    config: WarpgroupConfig

    @cached_property
    def output_box(self) -> Box | None:
        # Beside four loading warps, one more to store would leave too few registers.
        has_helper = self.config.side_warps or self.loading_warps == 1
        is_staged = has_helper and self.config.split == 1 and self.config.rows >= _FEWEST_STAGED_ROWS
        return _output_box(self.problem) if is_staged else None

    @property
    def boxes(self) -> dict[str, Box]:
        return operand_boxes(self.problem) | ({"out": self.output_box} if self.output_box else {})

    @cached_property
    def side(self) -> SideShape | None:
        config = self.config
        most_words = 64 if config.panels * config.rows >= 128 and self.most_registers >= 128 else 32
        shape = SideShape.of(self.problem, config.columns // config.split, config.side_warps, most_words)
        return shape and replace(shape, prefetched_kib=config.side_ahead, swizzled=bool(self.output_box))

    @property
    def added_depth(self) -> int:
        """The most depths of a side sum that the warpgroups add themselves, or 0. With few rows, keys are many."""
        side, config = self.problem.side, self.config
        if not (side and side.form.is_added and side.form.dtype.size == 2 and self.output_box):
            return 0
        if self.problem.is_invariant:  # a tile's keys decide whether they do, and they skip a rounding
            return 0
        has_room = min(config.rows, config.columns) >= 2 * PANEL and side.expected_depth(PANEL) <= PANEL
        has_registers = self.moves_registers or self.registers + 32 <= self.most_registers
        depth = next(depth for depth in (16, 32, PANEL) if depth >= min(side.depth, PANEL))
        return depth if has_room and has_registers and side.rows > 256 else 0

    @property
    def moves_registers(self) -> bool:
        """From the third warpgroup to two whose sums leave them few."""
        config = self.config
        is_full = (config.warpgroups, config.panels * config.rows, self.threads) == (2, 256, 384)
        return is_full and bool(self.side and self.output_box)

    @property
    def loading_warps(self) -> int:
        return 1 if len(operand_boxes(self.problem)) == 2 else 4

    @cached_property
    def threads(self) -> int:
        helpers = max(self.config.side_warps, bool(self.output_box))
        return 128 * self.config.warpgroups + 32 * (self.loading_warps + helpers)

    @property
    def most_registers(self) -> int:
        """A processor has four register files, and a warp lives in one."""
        return min(255, 512 // ceil(self.threads / 128) // 8 * 8)

    @cached_property
    def registers(self) -> int:
        others = max(self.side.registers + 16 if self.side else 0, 96 if self.loading_warps > 1 else 0)
        return max(self.config.panels * self.config.rows // 2 + 40, others)

    @property
    def strip(self) -> int:
        is_used = self.config.split == 1 and not self.output_box
        return min(self.config.rows, 16 if self.side else 32) * is_used

    @cached_property
    def bytes_beside_ring(self) -> int:
        config, row_bytes = self.config, most_row_bytes(self.problem.form)
        tile = (
            self.side.shared_bytes(config.rows)
            if self.side
            else 2 * config.rows * config.columns * bool(self.output_box)
        )
        rest = 4 * max(1, config.warpgroups * self.strip) * (PANEL + 4) + row_bytes * (config.rows if tile else 1)
        return ceil((max(tile, 256) + rest + 256 + 512 * bool(self.added_depth)) / 1024) * 1024

    @property
    def shared_bytes(self) -> int:
        config = self.config
        partials = ceil(4 * config.rows * (config.columns + 4) / 1024) * 1024 * (config.split > 1)
        return max(config.stages * config.stage_bytes, partials) + self.bytes_beside_ring

    @property
    def resident(self) -> int:
        return resident_blocks(self.problem.target, ceil(self.threads / 128) * 128, self.registers, self.shared_bytes)

    @property
    def neighbourly_registers(self) -> int:
        """A limit that leaves a small kernel its room, or 0 where none is needed or possible."""
        limit = min(self.most_registers, (65536 - _NEIGHBOUR_REGISTERS) // (ceil(self.threads / 128) * 128) // 8 * 8)
        return limit if self.side and self.resident == 1 and self.registers <= limit and not self.added_depth else 0

    def leaves_room(self, blocks: int) -> bool:
        """Whether a small kernel fits a processor beside so many of these."""
        return (
            blocks * ceil(self.threads / 128) * 128 * self.registers + _NEIGHBOUR_REGISTERS <= 65536
            and blocks * (self.shared_bytes + 1024) + NEIGHBOUR_BYTES <= self.problem.target.shared_bytes + 1024
        )
