"""A config of the warpgroup form of `tiled`, and what one of its blocks takes of a processor."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import ceil
from types import MappingProxyType

from ...analysis.async_left import is_gathered
from ...analysis.blocks import block_scales
from ...analysis.boxes import PANEL, Box, StagedBox, box_of, output_box, staged_box
from ...analysis.exactness import as_integer
from ...ir.dtypes import FP8
from ..choices import Config
from ..costs import resident_blocks
from .hooks import most_row_bytes
from .problem import MatrixProblem
from .side import SideShape
from .staged_hooks import is_early

NEIGHBOUR_BYTES, _NEIGHBOUR_REGISTERS = 12 * 1024, 16 * 1024  # of a small kernel that runs beside this one
_BESIDE_HELPERS, _BESIDE_A_LOADER = 192, 232  # registers that two warpgroups can take from the third
CHUNK = 128  # columns of a product whose rows come first
FEWEST_STAGED_ROWS = 64  # with fewer, the copy engine's latency costs more than it saves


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


@lru_cache(64)
def operand_boxes(problem: MatrixProblem) -> dict[str, Box]:
    pattern = problem.pattern
    right_lines = pattern.column.var if problem.right_along_depth else pattern.depth.var
    found = {
        "left": box_of(pattern.left, pattern.dtype, pattern.depth.var, pattern.row.var, [pattern.depth]),
        "right": box_of(pattern.right, pattern.dtype, problem.right_lane, right_lines, [pattern.depth]),
    }
    if pattern.twin:
        found["twin"] = box_of(pattern.twin.right, pattern.dtype, problem.right_lane, right_lines, [pattern.depth])
    if pattern.dtype.size == 1 and not problem.right_along_depth:  # tensor cores do not transpose bytes
        del found["right"]
    if pattern.key:  # a box has consecutive rows
        del found["left"]
    return {role: box for role, box in found.items() if box}


@lru_cache(64)
def as_multiplied(problem: MatrixProblem) -> MatrixProblem:
    """With operands of one byte, where both fit one and the copy engine can bring them."""
    pattern = problem.pattern
    if scales := block_scales(pattern):
        twin = pattern.twin and replace(pattern.twin, right=scales.rights[1])
        codes = replace(pattern, dtype=scales.dtype, left=scales.left, right=scales.rights[0], twin=twin)
        return replace(problem, pattern=codes, scales=scales)
    if not pattern.byte_dtype or pattern.twin or (pattern.side and pattern.byte_dtype not in FP8):
        return problem
    left, right = (as_integer(operand) or operand for operand in (pattern.left, pattern.right))
    in_bytes = replace(problem, pattern=replace(pattern, dtype=pattern.byte_dtype, left=left, right=right))
    return in_bytes if is_copied(in_bytes) or (pattern.key and copies_left_async(in_bytes)) else problem


@lru_cache(64)
def decodes_in_registers(problem: MatrixProblem) -> bool:
    """Whether the right operand's codes can wait in the ring as they are stored."""
    if not (problem.decodes_right and problem.right_loads) or "right" in operand_boxes(problem):
        return False
    if not (is_gathered(problem.pattern) if problem.pattern.key else "left" in operand_boxes(problem)):
        return False
    return bool(staged_box(next(iter(problem.right_loads)), problem.pattern, PANEL, 2 * PANEL))


def is_copied(problem: MatrixProblem) -> bool:
    """Whether the copy engine alone fills the ring."""
    return "left" in operand_boxes(problem) and _copies_right(problem)


def _copies_right(problem: MatrixProblem) -> bool:
    return "right" in operand_boxes(problem) or decodes_in_registers(problem)


@lru_cache(64)
def copies_left_async(problem: MatrixProblem) -> bool:
    """Whether warps bring the left operand with `cp.async`, as they can rows that are gathered or padded."""
    return "left" not in operand_boxes(problem) and _copies_right(problem) and is_gathered(problem.pattern)


@lru_cache(64)
def _products(problem: MatrixProblem) -> tuple[MatrixProblem, ...]:
    """The main one, and its twin as if it were that."""
    twin = problem.pattern.twin
    return (problem, replace(problem, pattern=replace(problem.pattern, right=twin.right))) if twin else (problem,)


@lru_cache(256)
def _staged(problem: MatrixProblem, columns: int, depth: int) -> tuple[StagedBox, ...]:
    """The most strictly aligned first. Loads that make no box go to global memory."""
    boxes = [staged_box(load, problem.pattern, columns, depth) for load in problem.right_loads]
    return tuple(sorted(filter(None, boxes), key=lambda box: -box.swizzle)) if boxes[0] else ()


@lru_cache(64)
def boxed_output(problem: MatrixProblem) -> Box | None:
    return output_box(problem.pattern, PANEL, may_store_anything=problem.owns_output)


@dataclass(frozen=True)
class Block:
    problem: MatrixProblem
    config: WarpgroupConfig

    @cached_property
    def output_box(self) -> Box | None:
        # Beside four loading warps, one more to store would leave too few registers.
        has_helper = self.config.side_warps or self.loading_warps == 1
        is_staged = has_helper and self.config.split == 1 and self.config.rows >= FEWEST_STAGED_ROWS
        return boxed_output(self.problem) if is_staged else None

    @property
    def stages_output(self) -> bool:
        return bool(self.output_box)

    @property
    def has_twin_panels(self) -> bool:
        """Whether each warpgroup takes a panel of the main product and one of its twin, so that they swap no sums."""
        return bool(self.problem.pattern.twin) and self.stages_output and self.config.panels == 2 and not self.burst

    @property
    def used_rows(self) -> range:
        """The heights of its products, of which a tile takes the least that holds its rows."""
        return range(self.config.rows, self.config.rows + 1)

    @property
    def ring_side_depth(self) -> int:
        """Of one key in a slab of a side sum that goes through the ring, or 0."""
        return 0

    @property
    def ring_side_bytes(self) -> int:
        return 128 * (self.config.columns + self.config.rows) * bool(self.ring_side_depth)

    @property
    def copies_lines(self) -> bool:
        return False

    @property
    def scouted_bytes(self) -> int:
        return 0

    @property
    def operand_boxes(self) -> dict[str, Box]:
        return operand_boxes(self.problem)

    @property
    def left_lines(self) -> int:
        """Of the box that a block copies."""
        return self.config.rows // self.config.share

    @property
    def boxes(self) -> dict[str, Box]:
        return self.operand_boxes | ({"out": self.output_box} if self.output_box else {})

    @cached_property
    def staged(self) -> tuple[tuple[StagedBox, ...], ...]:
        """For each product, or none."""
        if not decodes_in_registers(self.problem):
            return ()
        each = tuple(_staged(one, self.columns, self.config.depth) for one in _products(self.problem))
        return each if all(each) else ()

    @property
    def columns(self) -> int:
        """Of the output. A twin has as many again."""
        return self.config.columns // self.problem.products

    @property
    def stage_bytes(self) -> int:
        config, line = self.config, self.problem.pattern.dtype.size * self.config.depth
        rights = [sum(ceil(box.bytes / 128) * 128 for box in own) for own in self.staged] or [line * config.columns]
        scales = self.problem.scales
        row_scales = 4 * config.rows * config.depth // scales.length if scales and scales.row_scale else 0
        own = line * config.rows + sum(ceil(part / 1024) * 1024 for part in (*rights, row_scales))
        return max(own, self.ring_side_bytes)

    @property
    def burst(self) -> int:
        """The steps that `NarrowProducts` starts at once, or 0 for the ring's own main loop."""
        config, dtype = self.config, self.problem.pattern.dtype
        if dtype in FP8 or not (self.staged or dtype.size == 1):
            return self.problem.scales.length // 32 if self.problem.scales else 4 * (dtype in FP8)
        has_room = config.panels * config.rows <= 128 or not self.staged
        return max(1, min(4 if has_room else 2 // config.panels, config.depth * dtype.size // 64))

    @property
    def takes_rows_first(self) -> bool:
        """Whether the rows are the tensor cores' side of 64, which spares most of the work of their scales."""
        config, scales = self.config, self.problem.scales
        if not (scales and scales.row_scale) or self.problem.side or self.ring_side_depth:
            return False
        if not (self.stages_output or config.split > 1) or (
            self.problem.pattern.twin and (config.rows, config.panels) != (CHUNK, 2)
        ):
            return False
        is_even = config.rows % PANEL == 0 and config.columns >= CHUNK and config.rows * config.panels % CHUNK == 0
        return is_even and scales.columns % CHUNK == 0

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
        if not (side and side.pattern.is_added and self.output_box):
            return 0
        if side.pattern.dtype.size != 2 or self.problem.pattern.dtype.size != 2:
            return 0
        if self.problem.is_invariant:  # a tile's keys decide whether they do, and they skip a rounding
            return 0
        has_room = min(config.rows, config.columns) >= 2 * PANEL and side.usual_depth <= PANEL
        has_registers = self.taken_registers or self.registers + 32 <= self.most_registers
        depth = next(depth for depth in (16, 32, PANEL) if depth >= min(side.depth, PANEL))
        return depth if has_room and has_registers and side.rows > 256 else 0

    @property
    def taken_registers(self) -> int:
        """By each thread of two warpgroups whose sums leave them few, or 0 if the third keeps its own."""
        if not (self._is_full and self.threads == 384):
            return 0
        return _BESIDE_HELPERS if self.side or self.staged else _BESIDE_A_LOADER * self._promotes

    @property
    def _promotes(self) -> bool:
        return self.problem.pattern.dtype in FP8

    @property
    def _is_full(self) -> bool:
        return (self.config.warpgroups, self.config.panels * self.config.rows) == (2, 256) and bool(self.output_box)

    @property
    def has_registers(self) -> bool:
        return self.registers <= (self.taken_registers or self.most_registers)

    @property
    def loading_warps(self) -> int:
        return 1 if is_copied(self.problem) else 4

    @cached_property
    def threads(self) -> int:
        needs_registers = self._is_full and (self.staged or self._promotes)
        helpers = max(self.config.side_warps, 3 if needs_registers else bool(self.output_box))
        return 128 * self.config.warpgroups + 32 * (self.loading_warps + helpers)

    @property
    def most_registers(self) -> int:
        """A processor has four register files, and a warp lives in one."""
        return min(255, 512 // ceil(self.threads / 128) // 8 * 8)

    @cached_property
    def registers(self) -> int:
        side, loading = self.side.registers + 16 if self.side else 0, 96 if self.loading_warps > 1 else 0
        return max(self.multiplying_registers, side, loading)

    @property
    def multiplying_registers(self) -> int:
        config, promotes = self.config, self._promotes
        decoded = 0
        if self.staged and not promotes:  # FP8 only passes through, in registers that adding its sums needs later
            decoded = 8 * config.panels * self.burst + min(16, self._unstaged_registers)
        recent = promotes * (CHUNK if self.takes_rows_first else config.rows)
        return (config.panels * config.rows + recent) // 2 + decoded + 40

    @property
    def _unstaged_registers(self) -> int:
        """For what a slab loads from global memory, as it does scales that make no box."""
        config, staged = self.config, {box.load for own in self.staged[:1] for box in own}
        others = [load for load in self.problem.right_loads if staged and load not in staged]
        if all(is_early(load, self.problem.pattern.depth.var, config.depth) for load in others):
            return 4 * config.panels * len(others)
        return 8 * config.panels * config.depth // PANEL

    @property
    def would_spill(self) -> bool:
        """It would be right, and slow."""
        return self._unstaged_registers > 32 and self.registers + self._unstaged_registers - 16 > self.most_registers

    @property
    def strip(self) -> int:
        is_used = self.config.split == 1 and not self.stages_output
        return (
            min(
                self.config.rows,
                16
                if self.side or self.config.rows % 32 or any(not one.group for one in self.problem.pattern.followers)
                else 32,
            )
            * is_used
        )

    @cached_property
    def bytes_beside_ring(self) -> int:
        config, row_bytes = self.config, most_row_bytes(self.problem.pattern)
        tile = self.side.shared_bytes(config.rows) if self.side else 2 * config.rows * self.columns * self.stages_output
        rest = 4 * max(1, config.warpgroups * self.strip) * (PANEL + 4) + row_bytes * (config.rows if tile else 1)
        return ceil((max(tile, 256) + rest + 256 + 512 * bool(self.added_depth) + self.scouted_bytes) / 1024) * 1024

    @property
    def shared_bytes(self) -> int:
        config = self.config
        partials = ceil(4 * config.rows * (config.columns + 4) / 1024) * 1024 * (config.split > 1)
        return max(config.stages * self.stage_bytes, partials) + self.bytes_beside_ring

    @property
    def resident(self) -> int:
        return resident_blocks(self.problem.target, ceil(self.threads / 128) * 128, self.registers, self.shared_bytes)

    @property
    def neighbourly_registers(self) -> int:
        """A limit that leaves a small kernel its room, or 0 where none is needed or possible."""
        limit = min(self.most_registers, (65536 - _NEIGHBOUR_REGISTERS) // (ceil(self.threads / 128) * 128) // 8 * 8)
        has_side = self.side or self.ring_side_depth
        return limit if has_side and self.resident == 1 and self.registers <= limit and not self.added_depth else 0

    def leaves_room(self, blocks: int) -> bool:
        """Whether a small kernel fits a processor beside so many of these."""
        return (
            blocks * ceil(self.threads / 128) * 128 * self.registers + _NEIGHBOUR_REGISTERS <= 65536
            and blocks * (self.shared_bytes + 1024) + NEIGHBOUR_BYTES <= self.problem.target.shared_bytes + 1024
        )
