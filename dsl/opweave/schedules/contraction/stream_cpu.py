"""The CPU form of `stream`: one work-item a tile, wide vectors and register blocking."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import gcd, log2
from types import MappingProxyType

from ...analysis.access import repeat_along
from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.target import Target
from ...ir.dtypes import F32
from ...ir.nodes import const
from ..choices import Config
from .hooks import Widths
from .matrix import TILE_HEADERS, MatrixForm, Placement
from .problem import MatrixProblem
from .side import SideShape

_SKELETON = Skeleton("StreamCpu", (*TILE_HEADERS, "sycl/stream_cpu.h"))
_LANES, _LONGEST_RUN = 16, 128
_MOST_WORK_ITEMS = 256
_OPERATIONS_PER_MICROSECOND = 30e3  # on one core


@dataclass(frozen=True)
class StreamCpuConfig(Config):
    dots: bool  # lanes run along the depth; otherwise along the columns
    rows: int
    columns: int

    FORM = "stream_cpu"
    SPACE = MappingProxyType({"dots": (False, True), "rows": (16, 64, 128), "columns": (8, 16, 64, 128, 512)})


class StreamCpu(MatrixForm[StreamCpuConfig]):
    name = "stream"
    config_type = StreamCpuConfig

    def is_for(self, target: Target) -> bool:
        return target.is_cpu

    def fits(self, problem: MatrixProblem, config: StreamCpuConfig) -> bool:
        return config.columns >= self.widths(problem, config).store and (self._can_dot(problem) or not config.dots)

    @staticmethod
    def _can_dot(problem: MatrixProblem) -> bool:
        return problem.right_along_depth and (problem.side is None or problem.side.right_along_depth)

    def plausible(self, problem: MatrixProblem) -> Iterator[StreamCpuConfig]:
        return itertools.starmap(StreamCpuConfig, itertools.product(*StreamCpuConfig.SPACE.values()))

    def microseconds(self, problem: MatrixProblem, config: StreamCpuConfig) -> float:
        """The arithmetic, and more for each step away from the config that usually wins."""
        # A dot product ends in a sum across its lanes, which only a long depth pays for.
        # It decodes again for every two rows, where a panel does so once.
        dots = self._can_dot(problem) and problem.depth > 256 and not (problem.decodes_right and problem.rows > 8)
        rows = 16 if config.dots else 64
        columns = 512 if problem.columns >= 2048 and problem.depth <= 256 else 64 if problem.columns >= 256 else _LANES
        columns = 8 if config.dots and columns == _LANES else columns
        steps = 3 * (config.dots != dots) + abs(log2(config.rows / rows)) + abs(log2(config.columns / columns))
        return (5 + problem.operations / _OPERATIONS_PER_MICROSECOND / problem.target.processors) * (1 + 0.05 * steps)

    def summing_order(self, config: StreamCpuConfig) -> Hashable:
        return config.dots

    def widths(self, problem: MatrixProblem, config: StreamCpuConfig) -> Widths:
        store = 4 if config.dots and not problem.decodes_right else _LANES
        return Widths(_LANES, _LANES, store, problem.right_along_depth, depth_step=_run(problem), column_step=store)

    def render(self, problem: MatrixProblem, config: StreamCpuConfig, place: Placement) -> KernelSource:
        launch = Launch(const(_MOST_WORK_ITEMS), threads=1, uses_warps=False)
        side = SideShape.of(problem, config.columns, 1, _LANES)
        if problem.pattern.is_decoded:  # the sums are of floats, so a rounding to 16 bits would only cost time
            problem = replace(problem, pattern=replace(problem.pattern, dtype=F32))
        return self._source(
            _SKELETON, problem, config, place, launch, config.rows, config.columns, side, DOTS=config.dots,
            RUN=_run(problem),
        )  # fmt: skip


def _run(problem: MatrixProblem) -> int:
    """The depths of one turn of a dot product's loop, which fetch their scale once."""
    groups = (repeat.count for load in problem.right_loads if (repeat := repeat_along(load, problem.pattern.depth.var)))
    return max([_LANES, *(gcd(group, problem.depth, _LONGEST_RUN) for group in groups)])
