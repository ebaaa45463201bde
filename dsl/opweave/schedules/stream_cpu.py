"""The CPU form of `stream`: one work-item a tile, wide vectors and register blocking."""

from __future__ import annotations

from dataclasses import dataclass

from ..codegen.contraction_hooks import Widths
from ..codegen.module import KernelSource, Launch
from ..ir.nodes import const
from .matrix import MatrixSchedule, Placement, Problem

_LANES = 16
_MOST_WORK_ITEMS = 256


@dataclass(frozen=True)
class StreamCpuConfig:
    dots: bool  # lanes run along the depth; otherwise along the columns
    rows: int
    columns: int


class StreamCpu(MatrixSchedule[StreamCpuConfig]):
    name = "stream"

    def match(self, problem: Problem, *, forced: bool) -> None:
        """It fits every contraction."""

    def candidates(self, problem: Problem) -> list[StreamCpuConfig]:
        # A dot product ends in a sum across its lanes, which only a long depth pays for.
        dots = problem.right_along_depth and problem.depth > 256
        columns = 512 if problem.columns >= 2048 and problem.depth <= 256 else 64 if problem.columns >= 256 else _LANES
        return [StreamCpuConfig(dots, 16 if dots else 64, 8 if dots and columns == _LANES else columns)]

    def widths(self, problem: Problem, config: StreamCpuConfig) -> Widths:
        return Widths(_LANES, _LANES, 4 if config.dots else _LANES, problem.right_along_depth)

    def render(self, problem: Problem, config: StreamCpuConfig, place: Placement) -> KernelSource:
        launch = Launch(const(_MOST_WORK_ITEMS), threads=1, uses_warps=False)
        return self._source("StreamCpu", problem, config, place, launch, config.rows, config.columns, DOTS=config.dots)
