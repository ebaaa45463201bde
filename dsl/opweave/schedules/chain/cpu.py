"""The form of `chain` for a CPU."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import ceil
from types import MappingProxyType

from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.target import Target
from ...ir.nodes import const
from ..choices import Config
from .form import CHAIN_HEADERS, ChainForm, ChainPlacement
from .problem import ChainProblem
from .sharing import Tiling

_FEWEST_KEYS = 1024  # of a part: the merge is one more launch
_L1_BYTES = 32 * 1024
# Estimates for one core, counted from the code and not fitted.
_PRODUCTS_PER_MICROSECOND, _BYTES_PER_MICROSECOND, _ROW_MICROSECONDS = 30e3, 15e3, 0.03


@dataclass(frozen=True)
class ChainCpuConfig(Config):
    rows: int
    keys: int  # of a slab

    FORM = "chain_cpu"
    SPACE = MappingProxyType({"rows": (1, 2, 4, 8, 16, 32), "keys": (16, 32, 64, 128)})


class ChainCpu(ChainForm[ChainCpuConfig]):
    config_type = ChainCpuConfig
    width = 16

    def is_for(self, target: Target) -> bool:
        return target.is_cpu

    def fits(self, problem: ChainProblem, config: ChainCpuConfig) -> bool:
        return config.rows * problem.products_length <= 16384  # they lie on a worker thread's stack

    def plausible(self, problem: ChainProblem) -> Iterator[ChainCpuConfig]:
        configs = itertools.starmap(ChainCpuConfig, itertools.product(*ChainCpuConfig.SPACE.values()))
        return (config for config in configs if config.rows < 2 * max(problem.rows, 2))

    def microseconds(self, problem: ChainProblem, config: ChainCpuConfig) -> float:
        slab_bytes = config.keys * problem.key_bytes
        rows = ceil(min(config.rows, problem.rows) / min(config.rows, 4)) * min(config.rows, 4)
        products = rows * config.keys * problem.products_length * (1 + slab_bytes / _L1_BYTES / 4)
        slab = products / _PRODUCTS_PER_MICROSECOND + slab_bytes / _BYTES_PER_MICROSECOND + rows * _ROW_MICROSECONDS
        return problem.expected_slabs(config.rows, config.keys) * slab

    def summing_order(self, config: ChainCpuConfig) -> Hashable:
        return config.keys

    def tiling(self, problem: ChainProblem, config: ChainCpuConfig) -> Tiling:
        return Tiling(config.rows, config.keys, problem.target.processors, _FEWEST_KEYS)

    def render(self, problem: ChainProblem, config: ChainCpuConfig, place: ChainPlacement) -> KernelSource:
        launch = Launch(const(problem.target.processors * 16), 1, uses_warps=False)
        return self._source(Skeleton("ChainCpu", (*CHAIN_HEADERS, "sycl/chain_cpu.h")), problem, config, place, launch)
