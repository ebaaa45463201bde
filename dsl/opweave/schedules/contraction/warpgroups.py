"""The form of `tiled` for sm_90a: blocks that stay, with tensor copies and warpgroup products."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from ...analysis.boxes import PANEL, Box, StagedBox
from ...analysis.pattern import NoMatch
from ...codegen.module import MATRIX_HEADERS, KernelSource, Launch, Skeleton, TensorMap
from ...codegen.names import c_type
from ...codegen.target import Target
from ...ir.nodes import const
from ..costs import usable_processors
from .estimates import Counts
from .hooks import Widths
from .matrix import TILE_HEADERS, MatrixForm, Placement, Wait
from .problem import MatrixProblem
from .tiled import needs_16_bit_operands
from .warpgroup_block import (
    CHUNK,
    NEIGHBOUR_BYTES,
    Block,
    WarpgroupConfig,
    as_multiplied,
    copies_left_async,
    decodes_in_registers,
    is_copied,
    operand_boxes,
)
from .warpgroup_costs import warpgroup_counts

_MOST_SORTED_ROWS = 4096  # each tile looks through all the groups


class TiledWarpgroups(MatrixForm[WarpgroupConfig]):
    name = "tiled"
    config_type = WarpgroupConfig
    takes_twins = reduces_columns = True

    @property
    def title(self) -> str:
        return "tiled on warpgroups"

    def is_for(self, target: Target) -> bool:
        return target.has_warpgroups

    def match(self, problem: MatrixProblem, *, forced: bool) -> None:
        if problem.pattern.key:
            raise NoMatch("its rows are grouped")
        if problem.pattern.twin and problem.pattern.side:
            raise NoMatch("it takes a twin or a side sum, not both")
        problem = self._match_operands(problem, forced=forced)
        if not forced and problem.rows <= 32 and "right" not in operand_boxes(problem) and not is_copied(problem):
            raise NoMatch("with so few rows, an operand that needs decoding goes faster through registers alone")

    @staticmethod
    def _match_operands(problem: MatrixProblem, *, forced: bool) -> MatrixProblem:
        if not as_multiplied(problem).scales:
            needs_16_bit_operands(problem)
        if (problem := as_multiplied(problem)).pattern.exact_depth and problem.pattern.dtype.size != 1:
            raise NoMatch("it sums integers only from two i8 operands in aligned rows")
        if not forced and min(problem.depth, problem.columns) < PANEL:
            raise NoMatch(f"the depth or the columns would not fill a panel of {PANEL}")
        return problem

    def _block(self, problem: MatrixProblem, config: WarpgroupConfig) -> Block:
        return Block(as_multiplied(problem), config)

    def waits(self, problem: MatrixProblem) -> tuple[Wait, ...]:
        return ("AT_SIDE", "AT_ROWS") if is_copied(as_multiplied(problem)) else ("AT_SIDE",)

    def fits(self, problem: MatrixProblem, config: WarpgroupConfig) -> bool:
        block = self._block(problem, config)
        problem, boxes = block.problem, operand_boxes(block.problem)
        return (
            config.cluster <= 8
            and config.depth * problem.pattern.dtype.size >= 128
            and bool(block.staged) == decodes_in_registers(problem)
            and (config.warpgroups == 2 or not problem.pattern.twin)
            and block.columns // config.split >= max(16, problem.pattern.group_length)
            and (config.share == 1 or ("left" in boxes and config.rows // config.share >= 8))
            and (config.stack == 1 or "right" in boxes)
            and (config.side_warps > 0 if problem.side else config.side_warps == config.side_ahead == 0)
            and block.has_registers
            and block.shared_bytes <= problem.target.shared_bytes
        )

    def plausible(self, problem: MatrixProblem) -> Iterator[WarpgroupConfig]:
        problem, space = as_multiplied(problem), WarpgroupConfig.SPACE
        tallest = next((rows for rows in space["rows"] if rows >= problem.rows), space["rows"][-1])
        heights = [rows for rows in space["rows"] if min(tallest, 64, max(32, tallest // 2)) <= rows <= tallest]
        side_warps = [0] if not problem.side else [3, 7] if is_copied(problem) else [4]
        splits = [n for n in space["split"][:3] if n == 1 or (problem.depth >= 512 * n and problem.rows <= 512)]
        # Clusters of four leave a tenth of the SMs idle, more than they save once tensor cores set the time.
        clusters = [(1, 1), (2, 1), *[(4, 1)] * (problem.rows <= 512), (1, 2)]
        for rows, (warpgroups, panels), depth, split, (share, stack), helpers in itertools.product(
            heights, [(1, 1), (2, 1), (2, 2)], space["depth"], splits, clusters, side_warps
        ):
            if depth > max(128 // problem.pattern.dtype.size, problem.depth // split // 4) or split * share * stack > 4:
                continue
            if (
                (share > 1 and rows < 16 * share)
                or (stack > 1 and rows >= problem.rows)
                or (split > 1 and rows < tallest // 2)
            ):
                continue
            ahead = 128 * bool(problem.side and problem.rows <= 512)
            config = WarpgroupConfig(rows, warpgroups, panels, depth, 2, split, share, stack, helpers, ahead)
            yield from deepest_rings(Block(problem, config))

    def counts(self, problem: MatrixProblem, config: WarpgroupConfig) -> Counts:
        return warpgroup_counts(self._block(problem, config))

    def summing_order(self, config: WarpgroupConfig) -> Hashable:
        return config.split, config.depth * (config.split > 1)

    def reads_side_groups(self, problem: MatrixProblem, config: WarpgroupConfig) -> bool:
        return config.rows > 16 and problem.rows <= _MOST_SORTED_ROWS

    def widths(self, problem: MatrixProblem, config: WarpgroupConfig) -> Widths:
        block = self._block(problem, config)
        problem = block.problem
        right, store = 4 // problem.pattern.dtype.size if block.staged else 8, 1 if block.stages_output else 8
        return Widths(
            8,
            right,
            store,
            problem.right_along_depth or bool(block.staged),
            copies_rows=copies_left_async(problem),
            stages_output=block.stages_output,
            decodes_by_warp=bool(block.staged),
            depth_step=config.depth,
            column_step=block.columns * config.share,
        )

    def describe_accesses(self, problem: MatrixProblem, config: WarpgroupConfig) -> list[str]:
        block = self._block(problem, config)
        copied = {box.load.payload.name for box in block.boxes.values()}
        copied |= {box.load.payload.name for own in block.staged for box in own}
        others = [line for line in super().describe_accesses(problem, config) if line.split(":")[0] not in copied]
        if scales := block.problem.scales:
            others.append(f"it multiplies {scales.dtype.name} codes, and scales the sum of each {scales.length}")
        return [*(f"{name}: tensor copies" for name in sorted(copied)), *others]

    def render(self, problem: MatrixProblem, config: WarpgroupConfig, place: Placement) -> KernelSource:
        block = self._block(problem, config)
        problem = block.problem
        right_lines = (block.columns if problem.right_along_depth else config.depth) // config.stack
        lines = {"left": block.left_lines, "right": right_lines, "twin": right_lines, "out": config.rows}
        maps = {role: _tensor_map(box, 128, lines[role], 128) for role, box in block.boxes.items()}
        if "twin" in maps:
            maps["codes[0]"] = maps.pop("twin")
        staged = [box for own in block.staged for box in own]
        maps |= {f"codes[{at}]": _tensor_map(box, box.piece, box.lines, box.swizzle) for at, box in enumerate(staged)}
        most_blocks = const(usable_processors(problem.target, config.cluster) * block.resident)
        launch = Launch(
            most_blocks,
            block.threads,
            block.shared_bytes,
            config.cluster,
            block.resident,
            maps=maps,
            most_registers=block.neighbourly_registers,
        )
        return self._source(
            _skeleton(block), problem, config, place, launch, config.rows, block.columns * config.share,
            block.side, block.boxes, config.stack, block.staged,
            PAIRED=bool(problem.pattern.twin), LEFT_ASYNC=copies_left_async(problem),
            WARPGROUPS=config.warpgroups, DEPTH=config.depth, STAGES=config.stages, SHARE=config.share,
            ADDED_DEPTH=block.added_depth, STRIP=block.strip, STAGED=block.stages_output,
            LOADING_WARPS=block.loading_warps, LEFT_BOXED="left" in maps,
            RIGHT_BOXED="right" in maps or bool(block.staged), DECODES=bool(block.staged), BURST=block.burst,
            ROWS_FIRST=block.takes_rows_first, TWIN_PANELS=block.has_twin_panels,
            RING_SIDE_DEPTH=block.ring_side_depth, LEAST_STAGE=block.ring_side_bytes,
            TAKEN_REGISTERS=block.taken_registers, **self._constants(block, place),
        )  # fmt: skip

    def _constants(self, block: Block, place: Placement) -> dict[str, Any]:
        return {"READS_RIGHT_ONCE": block.problem.rows <= block.config.rows * block.config.stack}


def _skeleton(block: Block) -> Skeleton:
    headers = [
        *MATRIX_HEADERS,
        *TILE_HEADERS,
        "cuda/warpgroup.h",
        *["cuda/scouted_tiles.h"] * bool(block.problem.pattern.key),
        "cuda/ring.h",
        "cuda/epilogues.h",
        "cuda/tiled_warpgroups.h",
    ]
    headers += ["cuda/line_copies.h"] * block.copies_lines
    headers += ["cuda/added_side.h"] if block.added_depth else []
    headers += ["cuda/narrow_steps.h"] * bool(block.burst or block.ring_side_depth)
    headers += ["cuda/narrow_products.h"] * bool(block.burst) + ["cuda/rows_first.h"] * block.takes_rows_first
    headers += ["cuda/ring_side.h"] * bool(block.ring_side_depth)
    heights, operand = [CHUNK] if block.takes_rows_first else block.used_rows, c_type(block.problem.pattern.dtype)
    narrow = [(rows, operand, bool(block.staged), False) for rows in heights if block.burst]
    narrow += [(rows, c_type(side.dtype), False, False) for side in block.problem.ring_sides for rows in (16, 32)]
    wide = [*block.used_rows] * (not block.burst) + [block.config.rows, 32] * bool(block.added_depth)
    return Skeleton(
        "TiledWarpgroups", tuple(headers), "TensorMaps", ("left", "right", "out"), tuple(wide), tuple(narrow)
    )


def _tensor_map(box: Box | StagedBox, line_bytes: int, lines: int, swizzle: int) -> TensorMap:
    return TensorMap(box.load.payload, box.axes, (line_bytes // box.load.payload.element.size, lines), swizzle)


def deepest_rings(block: Block) -> list[WarpgroupConfig]:
    """Those that leave room for one block a processor, for a small kernel beside that, and for two blocks."""
    problem, config = block.problem, block.config
    if block.would_spill:
        return []
    fixed, stage = block.bytes_beside_ring, block.stage_bytes
    whole = problem.target.shared_bytes + 1024
    rooms = [whole - 1024, whole - 1024 - NEIGHBOUR_BYTES * bool(problem.side or problem.ring_sides), whole // 2 - 1024]
    counts = WarpgroupConfig.SPACE["stages"][config.depth == PANEL or block.burst > 0 :]
    deepest = (max((n for n in counts if fixed + n * stage <= room), default=0) for room in rooms)
    return [replace(config, stages=stages) for stages in dict.fromkeys(deepest) if stages]
