"""The form of `chain` for any GPU: matrix steps, fed from a ring in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from types import MappingProxyType

from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.target import Target
from ...ir.nodes import const
from ..choices import Config
from ..costs import resident_blocks, slowest
from .problem import GPU_HEADERS, ChainForm, ChainPlacement, ChainProblem, Tiling

_SKELETON = Skeleton("ChainWarps", (*GPU_HEADERS, "common/chain_warps.h"))
# Estimates for one processor of an H100, counted from the code and adjusted to a few timings of decode.
_OPERATIONS_PER_MICROSECOND = {2: 3.5e6, 4: 0.03e6}  # by an operand's bytes
_SHARED_BYTES_PER_MICROSECOND, _L2_BYTES_PER_MICROSECOND, _MEMORY_BYTES_PER_MICROSECOND = 220e3, 45e3, 23e3
_LATENCY_MICROSECONDS, _SLAB_MICROSECONDS, _STEP_MICROSECONDS = 3.5, 0.15, 0.012
_START_MICROSECONDS, _PART_MICROSECONDS, _WARP_MICROSECONDS = 2.0, 0.8, 0.2


@dataclass(frozen=True)
class ChainWarpsConfig(Config):
    row_warps: int  # of 16 rows each
    key_warps: int  # that share a slab
    keys: int  # of a slab
    stages: int
    crowd: int  # blocks for each processor, which the keys are split to reach
    column_warps: int = 1  # that share the values' columns, and each repeat the scores

    FORM = "chain_warps"
    OPTIONAL = MappingProxyType({"column_warps": 1})
    SPACE = MappingProxyType({
        "row_warps": (1, 2, 4, 8), "key_warps": (1, 2, 4, 8), "keys": (16, 32, 64, 128), "stages": (1, 2, 3, 4, 6),
        "crowd": (1, 2, 3, 4), "column_warps": (1, 2, 4, 8),
    })  # fmt: skip

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps * self.column_warps


class ChainWarps(ChainForm[ChainWarpsConfig]):
    config_type = ChainWarpsConfig

    def is_for(self, target: Target) -> bool:
        return not target.is_cpu

    def fits(self, problem: ChainProblem, config: ChainWarpsConfig) -> bool:
        own_keys = config.keys // config.key_warps
        return (
            config.threads <= 256
            and own_keys >= 16
            and config.column_warps in (1, self._column_warps(problem))
            and (own_keys == 16 or self._registers(problem, config) <= problem.target.registers)
            and self._shared_bytes(problem, config) <= problem.target.shared_bytes
        )

    def plausible(self, problem: ChainProblem) -> Iterator[ChainWarpsConfig]:
        space = ChainWarpsConfig.SPACE
        for row_warps, key_warps, keys, stages in itertools.product(
            space["row_warps"], space["key_warps"], space["keys"], space["stages"][:4]
        ):
            config = ChainWarpsConfig(row_warps, key_warps, keys, stages, 1, self._column_warps(problem))
            is_small = config.threads <= 64 * config.column_warps and keys <= 32
            if 8 * row_warps < max(problem.rows, 16) and (is_small or not problem.target.emulates_warps):
                yield replace(config, crowd=min(self._resident(problem, config), 2 if config.threads >= 128 else 4))

    def microseconds(self, problem: ChainProblem, config: ChainWarpsConfig) -> float:
        rows, slab_bytes = 16 * config.row_warps, config.keys * problem.key_bytes
        length = problem.depth + problem.columns
        intake = _MEMORY_BYTES_PER_MICROSECOND if problem.rows <= rows else _L2_BYTES_PER_MICROSECOND
        in_one_warp = _SLAB_MICROSECONDS + config.keys / config.key_warps * length / 128 * _STEP_MICROSECONDS
        waiting = _LATENCY_MICROSECONDS / max(config.stages - 1, 0.5)
        slab = slowest(
            2 * rows * config.keys * length / _OPERATIONS_PER_MICROSECOND[problem.pattern.dtype.size],
            (1 + config.row_warps) * slab_bytes / _SHARED_BYTES_PER_MICROSECOND,
            slab_bytes / intake,
            slowest(in_one_warp, waiting) / min(config.crowd, self._resident(problem, config)),
        )
        warps = max(4, config.row_warps * config.key_warps)
        start = _START_MICROSECONDS + in_one_warp + _WARP_MICROSECONDS * warps + _PART_MICROSECONDS * config.crowd
        return start + problem.expected_slabs(rows, config.keys) * slab

    def summing_order(self, config: ChainWarpsConfig) -> Hashable:
        return config.keys, config.key_warps

    def tiling(self, problem: ChainProblem, config: ChainWarpsConfig) -> Tiling:
        return Tiling(16 * config.row_warps, config.keys, problem.target.processors * config.crowd, config.keys)

    def render(self, problem: ChainProblem, config: ChainWarpsConfig, place: ChainPlacement) -> KernelSource:
        most_blocks, resident = (
            const(problem.target.processors * 256),
            min(config.crowd, self._resident(problem, config)),
        )
        launch = Launch(most_blocks, config.threads, self._shared_bytes(problem, config), resident=resident)
        return self._source(
            _SKELETON, problem, config, place, launch, KEY_WARPS=config.key_warps, STAGES=config.stages,
            COLUMN_WARPS=config.column_warps,
            READS_KEYS_ONCE=problem.rows <= 16 * config.row_warps,
        )  # fmt: skip

    @staticmethod
    def _padded(problem: ChainProblem) -> tuple[int, int]:
        return ceil(problem.depth / 32) * 32, ceil(problem.columns / 16) * 16

    def _column_warps(self, problem: ChainProblem) -> int:
        """More than one only where a warp's sums would take much of a small register file."""
        columns, target = self._padded(problem)[1], problem.target
        counts = [count for count in ChainWarpsConfig.SPACE["column_warps"] if columns % (16 * count) == 0]
        fitting = (count for count in counts if columns // count <= target.most_held_words)
        return 1 if target.has_tensor_cores else int(next(fitting, counts[-1]))

    def _shared_bytes(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        depth, columns = self._padded(problem)
        ring = config.stages * config.keys * (depth + columns + 8) * problem.pattern.dtype.size
        return max(ring, config.threads // config.column_warps // 2 * (columns + 10) * 4)

    def _registers(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        depth, columns = self._padded(problem)
        left = depth * problem.pattern.dtype.size // 8 * (config.column_warps == 1)
        return 56 + left + columns // 2 // config.column_warps + config.keys // config.key_warps * 3 // 4

    def _resident(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        return resident_blocks(
            problem.target, config.threads, self._registers(problem, config), self._shared_bytes(problem, config)
        )
