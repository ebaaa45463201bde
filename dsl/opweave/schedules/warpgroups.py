"""The form of `tiled` for sm_90a: blocks that stay, with tensor copies and warpgroup products."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from types import MappingProxyType

from ..analysis.boxes import Box, box_of
from ..analysis.contraction import Contraction, NoMatch
from ..codegen.contraction_hooks import Widths, most_row_bytes
from ..codegen.module import KernelSource, Launch, TensorMap
from ..codegen.target import Target
from ..ir.nodes import const
from .choices import Config
from .matrix import MatrixSchedule, Placement, resident_blocks, sumprod
from .problem import BYTES_PER_MICROSECOND, OPERATIONS_PER_MICROSECOND, Problem
from .side import SideShape
from .tiled import needs_16_bit_operands

PANEL = 64  # elements in a swizzled line, and columns in one product
_MOST_SORTED_ROWS = 4096  # each tile looks through all the groups
# Estimates, fitted to a sweep on an H100.
_MICROSECONDS = (
    1.0,  # the slowest of the tensor cores, memory, the L2 and a processor's own intake
    0.1,  # all of those together, since they never overlap fully
    2.0,  # a wave of blocks
    0.04,  # a thousand sums in the epilogue
    1.0,  # a merge across a cluster
    0.05,  # a thousand sums in such a merge
    0.03,  # a slab, on one processor
    0.3,  # a round of a side sum's loads that nothing hides
    0.3,  # a cluster that shares rows
)
_L2_BYTES_PER_MICROSECOND, _INTAKE_BYTES_PER_MICROSECOND = 5.5e6, 75e3
_LATENCY_MICROSECONDS = 0.9


@dataclass(frozen=True)
class WarpgroupConfig(Config):
    rows: int
    warpgroups: int  # that multiply
    panels: int  # of 64 columns, in a warpgroup
    depth: int
    stages: int
    split: int  # blocks of a cluster that share the depth
    share: int  # blocks of a cluster that share the rows
    side_warps: int = 0

    FORM = "tiled_warpgroups"
    SPACE = MappingProxyType({
        "rows": (8, 16, 32, 64, 128, 256), "warpgroups": (1, 2), "panels": (1, 2), "depth": (64, 128, 256),
        "stages": (2, 3, 4, 5, 6, 8, 12), "split": (1, 2, 4, 8), "share": (1, 2, 4), "side_warps": (0, 3, 4, 7),
    })  # fmt: skip

    @property
    def columns(self) -> int:
        return PANEL * self.panels * self.warpgroups

    @property
    def stage_bytes(self) -> int:
        return 2 * self.depth * (self.rows + self.columns)


class TiledWarpgroups(MatrixSchedule[WarpgroupConfig]):
    name = "tiled"
    config_type = WarpgroupConfig

    @property
    def title(self) -> str:
        return "tiled on warpgroups"

    def is_for(self, target: Target) -> bool:
        return target.arch == "sm_90a"

    def match(self, problem: Problem, *, forced: bool) -> None:
        needs_16_bit_operands(problem)
        if problem.form.key:
            raise NoMatch("a tensor copy takes consecutive rows, and these are grouped")
        if not forced and problem.rows <= 8:
            raise NoMatch("with so few rows, plain loads reach memory's speed sooner")
        if not forced and min(problem.depth, problem.columns) < PANEL:
            raise NoMatch(f"the depth or the columns would not fill a panel of {PANEL}")

    def fits(self, problem: Problem, config: WarpgroupConfig) -> bool:
        return (
            config.split * config.share <= 8
            and config.columns // config.split >= 16
            and (config.share == 1 or ("left" in _boxes(problem) and config.rows // config.share >= 8))
            and bool(config.side_warps) == bool(problem.side)
            and _registers(problem, config) <= _most_registers(_threads(problem, config))
            and _shared_bytes(problem, config) <= problem.target.shared_bytes
        )

    def plausible(self, problem: Problem) -> Iterator[WarpgroupConfig]:
        space = WarpgroupConfig.SPACE
        tallest = next((rows for rows in space["rows"] if rows >= problem.rows), space["rows"][-1])
        heights = [tallest, *[tallest // 2] * (tallest >= 128)]
        side_warps = [0] if not problem.side else [3, 7] if _loading_warps(problem) == 1 else [4]
        splits = [
            split for split in space["split"] if split == 1 or (problem.depth >= 256 * split and problem.rows <= 512)
        ]
        for rows, (warpgroups, panels), depth, split, share, helpers in itertools.product(
            heights, [(1, 1), (2, 1), (2, 2)], space["depth"], splits, (1, 2), side_warps
        ):
            if depth > max(PANEL, problem.depth // split // 4) or (share > 1 and rows < 64):
                continue
            # The deepest rings that leave room for one block a processor, for two, and for three.
            configs = [
                WarpgroupConfig(rows, warpgroups, panels, depth, n, split, share, helpers) for n in space["stages"]
            ]
            sizes = {config: _shared_bytes(problem, config) + 1024 for config in configs[depth == PANEL :]}
            rings = (
                [c for c in sizes if sizes[c] <= (problem.target.shared_bytes + 1024) // n][-1:] for n in (1, 2, 3)
            )
            yield from dict.fromkeys(itertools.chain(*rings))

    def microseconds(self, problem: Problem, config: WarpgroupConfig) -> float:
        return sumprod(_MICROSECONDS, self.features(problem, config))

    def features(self, problem: Problem, config: WarpgroupConfig) -> tuple[float, ...]:
        """What the cost model counts, in the order of `_MICROSECONDS`."""
        cluster, side = config.split * config.share, _side(problem, config)
        processors = _usable_processors(problem.target, cluster)
        blocks = (
            problem.row_tiles(config.rows)
            * problem.batches
            * ceil(problem.columns / config.columns / config.share)
            * cluster
        )
        turns, resident = ceil(blocks / processors), _resident(problem, config)
        waves, slabs = ceil(turns / resident), ceil(problem.depth / config.depth / config.split)
        sums = config.rows * config.columns
        rows_read = min(config.rows, problem.rows)
        latency = _LATENCY_MICROSECONDS * (
            1 / (config.stages - 1) if len(_boxes(problem)) == 2 else config.depth / PANEL
        )
        # A lone warpgroup leaves the tensor cores idle between slabs, and a short product waits for shared memory.
        efficiency = (0.8 if config.warpgroups * min(turns, resident) == 1 else 1) * min(1, 0.7 + config.rows / 850)
        limits = (
            turns
            * slabs
            * 2
            * sums
            * config.depth
            * problem.target.processors
            / OPERATIONS_PER_MICROSECOND
            / efficiency,
            (problem.right_bytes + (side.problem.right_bytes if side else 0)) / BYTES_PER_MICROSECOND,
            blocks * slabs * 2 * config.depth * (config.columns + rows_read / config.share) / _L2_BYTES_PER_MICROSECOND,
            turns * slabs * 2 * config.depth * (config.columns + rows_read) / _INTAKE_BYTES_PER_MICROSECOND,
            waves * slabs * latency,
        )
        side_rounds = side.rounds(config.rows) * waves if side else 0
        return (
            max(limits),
            sum(limits) - max(limits),
            min(waves, 2),
            waves * sums / 1024 * (config.split == 1),
            waves * (config.split > 1),
            waves * sums / 1024 * (config.split > 1),
            waves * slabs,
            max(0, side_rounds - max(limits) / 3),
            config.share > 1,
        )

    def summing_order(self, config: WarpgroupConfig) -> Hashable:
        return config.split, config.depth * (config.split > 1)

    def reads_side_groups(self, problem: Problem, config: WarpgroupConfig) -> bool:
        return config.rows > 16 and problem.rows <= _MOST_SORTED_ROWS

    def widths(self, problem: Problem, config: WarpgroupConfig) -> Widths:
        return Widths(8, 8, 8, problem.right_along_depth)

    def describe_accesses(self, problem: Problem, config: WarpgroupConfig) -> list[str]:
        copied = {box.load.payload.name for box in _boxes(problem).values()}
        others = [line for line in super().describe_accesses(problem, config) if line.split(":")[0] not in copied]
        return [*(f"{name}: tensor copies" for name in sorted(copied)), *others]

    def render(self, problem: Problem, config: WarpgroupConfig, place: Placement) -> KernelSource:
        boxes, resident, cluster = _boxes(problem), _resident(problem, config), config.split * config.share
        lines = {
            "left": config.rows // config.share,
            "right": config.columns if problem.right_along_depth else config.depth,
        }
        launch = Launch(
            const(_usable_processors(problem.target, cluster) * resident),
            _threads(problem, config),
            _shared_bytes(problem, config),
            cluster,
            resident,
            maps={side: TensorMap(box.load.payload, box.axes, (PANEL, lines[side])) for side, box in boxes.items()},
        )
        return self._source(
            "TiledWarpgroups", problem, config, place, launch, config.rows, config.columns * config.share,
            _side(problem, config), boxes,
            WARPGROUPS=config.warpgroups, DEPTH=config.depth, STAGES=config.stages, SHARE=config.share,
            STRIP=_strip(problem, config), LOADING_WARPS=_loading_warps(problem),
            LEFT_BOXED="left" in boxes, RIGHT_BOXED="right" in boxes, READS_RIGHT_ONCE=problem.rows <= config.rows,
        )  # fmt: skip


def _boxes(problem: Problem) -> dict[str, Box]:
    return _boxes_of(problem.form, problem.right_along_depth)


@lru_cache(64)
def _boxes_of(form: Contraction, right_along_depth: bool) -> dict[str, Box]:
    depth, column = form.depth.var, form.column.var
    found = {
        "left": box_of(form.left, depth, form.row.var, form),
        "right": box_of(form.right, *((depth, column) if right_along_depth else (column, depth)), form),
    }
    return {side: box for side, box in found.items() if box}


def _loading_warps(problem: Problem) -> int:
    return 1 if len(_boxes(problem)) == 2 else 4


def _threads(problem: Problem, config: WarpgroupConfig) -> int:
    return 128 * config.warpgroups + 32 * (_loading_warps(problem) + config.side_warps)


def _most_registers(threads: int) -> int:
    """A processor has four register files, and a warp lives in one."""
    return min(255, 512 // ceil(threads / 128) // 8 * 8)


def _side(problem: Problem, config: WarpgroupConfig) -> SideShape | None:
    most_words = 64 if config.panels * config.rows >= 128 else 32
    return SideShape.of(problem, config.columns // config.split, config.side_warps, most_words)


def _registers(problem: Problem, config: WarpgroupConfig) -> int:
    side = _side(problem, config)
    others = max(side.registers + 16 if side else 0, 96 if _loading_warps(problem) > 1 else 0)
    return max(config.panels * config.rows // 2 + 40, others)


def _strip(problem: Problem, config: WarpgroupConfig) -> int:
    return min(config.rows, 16 if problem.side else 32)


def _shared_bytes(problem: Problem, config: WarpgroupConfig) -> int:
    total, side = config.stages * config.stage_bytes, _side(problem, config)
    if config.split > 1:
        total = max(total, ceil(4 * config.rows * (config.columns + 4) / 1024) * 1024)
    else:
        total += 4 * config.warpgroups * _strip(problem, config) * (PANEL + 4)
    if side:
        total += side.shared_bytes(config.rows) + config.rows * most_row_bytes(problem.form)
    return ceil((total + 16 * config.stages + 304 + most_row_bytes(problem.form)) / 1024) * 1024


def _resident(problem: Problem, config: WarpgroupConfig) -> int:
    threads = ceil(_threads(problem, config) / 128) * 128
    return resident_blocks(problem.target, threads, _registers(problem, config), _shared_bytes(problem, config))


def _usable_processors(target: Target, cluster: int) -> int:
    """A cluster lies within one group of about 16 processors, so large ones leave some of each unused."""
    return max(cluster, int(target.processors * {4: 0.97, 8: 0.91}.get(cluster, 1)) // cluster * cluster)
