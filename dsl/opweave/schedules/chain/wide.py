"""The form of `chain` for sm_90a in which two warpgroups share the columns of 64 rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import MappingProxyType

from ...analysis.pattern import NoMatch
from ...codegen.module import KernelSource
from .fed import Block, FedConfig, FedForm, in_panels
from .form import ChainPlacement
from .problem import ChainProblem
from .warpgroups import MOST_COLUMNS

_ROWS = 64
# Estimates, counted from the code and not fitted.
_START_MICROSECONDS, _SLAB_MICROSECONDS, _LATENCY_MICROSECONDS = 4.0, 0.4, 0.5


@dataclass(frozen=True)
class ChainWideConfig(FedConfig):
    FORM = "chain_wide"
    SPACE = MappingProxyType({"keys": (16, 32, 48, 64), "stages": (2, 3, 4)})


class ChainWide(FedForm[ChainWideConfig]):
    config_type = ChainWideConfig

    @property
    def title(self) -> str:
        return "chain on warpgroups that share the columns"

    def match(self, problem: ChainProblem, *, forced: bool) -> None:
        super().match(problem, forced=forced)
        if problem.second_depth:
            raise NoMatch("its scores have two products")
        if not MOST_COLUMNS < problem.columns <= 2 * MOST_COLUMNS:
            raise NoMatch(f"it takes over {MOST_COLUMNS} columns, and at most twice that")

    def block(self, problem: ChainProblem, config: ChainWideConfig) -> Block:
        columns = in_panels(problem.columns, 2)
        values_are_keys = problem.pattern.values_are_keys and columns <= in_panels(problem.depth)
        weights_bytes, pairs_bytes = 2 * _ROWS * config.keys, 128 * 8
        return Block(_ROWS, 2, columns, columns // 2, 1, values_are_keys, weights_bytes + pairs_bytes)

    def plausible(self, problem: ChainProblem) -> Iterator[ChainWideConfig]:
        return itertools.starmap(ChainWideConfig, itertools.product(*ChainWideConfig.SPACE.values()))

    def microseconds(self, problem: ChainProblem, config: ChainWideConfig) -> float:
        operations = 2 * _ROWS * config.keys * (problem.depth + self.block(problem, config).columns)
        slab = operations * problem.target.processors / problem.target.operations_per_microsecond
        slab += _SLAB_MICROSECONDS + _LATENCY_MICROSECONDS / config.stages**2
        return _START_MICROSECONDS + problem.expected_slabs(_ROWS, config.keys) * slab

    def render(self, problem: ChainProblem, config: ChainWideConfig, place: ChainPlacement) -> KernelSource:
        return self._fed_source("ChainWide", "cuda/chain_wide.h", problem, config, place)
