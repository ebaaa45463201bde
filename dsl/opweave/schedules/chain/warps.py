"""The form of `chain` for any GPU: matrix steps, fed from a ring in shared memory."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil
from types import MappingProxyType

from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.target import Target
from ...ir.nodes import Node, const
from ...ir.program import tensors_read
from ..choices import Config
from ..costs import resident_blocks, slowest
from .form import GPU_HEADERS, ChainForm, ChainPlacement
from .hooks import stored_codes
from .problem import ChainProblem
from .sharing import Tiling

_SKELETON = Skeleton("ChainWarps", (*GPU_HEADERS, "common/chain_slab.h", "common/chain_warps.h"))
_LONGEST_FOR_A_WARP, _SHARE_OF_LONGER = 256, 160  # of the depth and of the columns, with tensor cores
_BANKS_BYTES, _TICKET_BYTES = 128, 16
# Estimates for one processor of an H100, counted from the code and adjusted to a few timings of decode.
_OPERATIONS_PER_MICROSECOND = {2: 3.5e6, 4: 0.03e6}  # by an operand's bytes
_SHARED_BYTES_PER_MICROSECOND, _L2_BYTES_PER_MICROSECOND, _MEMORY_BYTES_PER_MICROSECOND = 220e3, 45e3, 23e3
_LATENCY_MICROSECONDS, _SLAB_MICROSECONDS, _STEP_MICROSECONDS = 3.5, 0.15, 0.012
_LOOK_UP_MICROSECONDS, _FIRST_LOOK_UPS_MICROSECONDS, _DECODING_MICROSECONDS = 1.6, 4.0, 0.04
_START_MICROSECONDS, _PART_MICROSECONDS, _WARP_MICROSECONDS = 2.0, 0.8, 0.2


@dataclass(frozen=True)
class ChainWarpsConfig(Config):
    row_warps: int  # of 16 rows each
    key_warps: int  # that share a slab
    keys: int  # of a slab
    stages: int
    crowd: int  # blocks for each processor, which the keys are split to reach
    column_warps: int = 1  # that share the depth and the values' columns

    FORM = "chain_warps"
    OPTIONAL = MappingProxyType({"column_warps": 1})
    SPACE = MappingProxyType({
        "row_warps": (1, 2, 4, 8), "key_warps": (1, 2, 4, 8), "keys": (16, 32, 64, 128), "stages": (1, 2, 3, 4, 6),
        "crowd": (1, 2, 3, 4), "column_warps": (1, 2, 4, 8),
    })  # fmt: skip

    @property
    def threads(self) -> int:
        return 32 * self.row_warps * self.key_warps * self.column_warps


@dataclass(frozen=True)
class _Slabs:
    """What a key takes in shared memory; see `ChainSlab`."""

    depth: int  # padded, as the columns are
    columns: int
    values_are_keys: bool
    copied_bytes: int
    held_bytes: int

    @staticmethod
    @lru_cache(256)
    def of(problem: ChainProblem, column_warps: int) -> _Slabs:
        codes, plain = stored_codes(problem.pattern), problem.pattern.dtype.size
        right, value = (1 if name in codes else plain for name in ("right", "value"))
        step = 32 if value == 1 or problem.second_depth else 16
        depth, columns = _up(problem.depth, 32), _up(problem.columns, step * column_warps)
        if problem.pattern.values_are_keys and columns <= depth and right == value:
            held = _up(depth * right, _BANKS_BYTES) if right <= 2 else (depth + 8) * right
            return _Slabs(depth, columns, True, problem.depth * right, held)
        held = _up(depth, _BANKS_BYTES) if right == 1 else depth * right
        is_swizzled = value == 1 or (value == 2 and problem.second_depth)
        held += _up(columns * value, _BANKS_BYTES) if is_swizzled else (columns + 8) * value
        return _Slabs(depth, columns, False, problem.depth * right + problem.columns * value, held)


def _is_short(problem: ChainProblem) -> bool:
    return max(problem.depth + problem.second_depth, problem.columns) <= _LONGEST_FOR_A_WARP


def _up(length: int, step: int) -> int:
    return ceil(length / step) * step


class ChainWarps(ChainForm[ChainWarpsConfig]):
    config_type = ChainWarpsConfig

    def is_for(self, target: Target) -> bool:
        return not target.is_cpu

    def fits(self, problem: ChainProblem, config: ChainWarpsConfig) -> bool:
        own_keys = config.keys // config.key_warps
        return (
            config.threads <= 256
            and own_keys >= 16
            and config.column_warps in (self._column_warps(problem), *[1] * _is_short(problem))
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
        rows, slab_bytes = 16 * config.row_warps, config.keys * _Slabs.of(problem, config.column_warps).copied_bytes
        length = problem.products_length
        own_length = length / config.column_warps
        intake = _MEMORY_BYTES_PER_MICROSECOND if problem.rows <= rows else _L2_BYTES_PER_MICROSECOND
        looks_up, has_codes = problem.pattern.looks_up_keys, bool(stored_codes(problem.pattern))
        step = _STEP_MICROSECONDS + _DECODING_MICROSECONDS * has_codes
        in_one_warp = _SLAB_MICROSECONDS + config.keys / config.key_warps * own_length / 128 * step
        in_one_warp += _LOOK_UP_MICROSECONDS * looks_up
        waiting = (_LATENCY_MICROSECONDS + _LOOK_UP_MICROSECONDS * looks_up) / max(config.stages - 1, 0.5)
        slab = slowest(
            2 * rows * config.keys * length / _OPERATIONS_PER_MICROSECOND[problem.pattern.dtype.size],
            (1 + config.row_warps) * slab_bytes / _SHARED_BYTES_PER_MICROSECOND,
            slab_bytes / intake,
            slowest(in_one_warp, waiting) / min(config.crowd, self._resident(problem, config)),
        )
        warps = max(4, config.row_warps * config.key_warps)
        start = _START_MICROSECONDS + in_one_warp + _WARP_MICROSECONDS * warps + _PART_MICROSECONDS * config.crowd
        start += _FIRST_LOOK_UPS_MICROSECONDS * looks_up * (1 + has_codes) / config.crowd  # other blocks hide them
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
        slabs, rows = _Slabs.of(problem, config.column_warps), 16 * config.row_warps
        written = {nest.store.tensor for nest in place.prologue}
        stages_left = bool(self._left_bytes(problem, config)) and written.isdisjoint(tensors_read(problem.pattern.left))
        return self._source(
            _SKELETON, problem, config, place, launch, KEY_WARPS=config.key_warps, STAGES=config.stages,
            COLUMN_WARPS=config.column_warps, DEPTH=slabs.depth, COLUMNS=slabs.columns,
            VALUES_ARE_KEYS=slabs.values_are_keys, READS_KEYS_ONCE=problem.rows <= rows, STAGES_LEFT=stages_left,
            SKIPS_IDLE_WARPS=bool(problem.pattern.segments) and rows > 16 and not problem.target.emulates_warps,
        )  # fmt: skip

    def staged_codes(self, problem: ChainProblem) -> Mapping[str, Node]:
        return stored_codes(problem.pattern)

    def _column_warps(self, problem: ChainProblem) -> int:
        """More than one only where a warp's left operand and sums would take much of its registers."""
        target, longest = problem.target, max(problem.depth, problem.columns)
        if target.has_tensor_cores and _is_short(problem):
            return 1
        most = _SHARE_OF_LONGER if target.has_tensor_cores else target.most_held_words
        counts = ChainWarpsConfig.SPACE["column_warps"]
        return int(next((count for count in counts if longest <= count * most), counts[-1]))

    def _shared_bytes(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        slabs = _Slabs.of(problem, config.column_warps)
        dots = config.threads * (config.keys // config.key_warps // 2) * 4 if config.column_warps > 1 else 0
        results = 16 * config.row_warps * config.key_warps * (slabs.columns + 10) * 4
        ring = config.stages * config.keys * slabs.held_bytes + self._left_bytes(problem, config) + dots
        return max(ring, results) + _TICKET_BYTES

    def _left_bytes(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        """In shared memory, for a left operand that each of several warps would otherwise compute."""
        is_repeated = config.key_warps > 1 and problem.pattern.left.op != "load"
        return 16 * config.row_warps * _up(problem.depth, 32) * problem.pattern.dtype.size * is_repeated

    def _registers(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        slabs = _Slabs.of(problem, config.column_warps)
        runs = sum(ceil(depth / 32 / config.column_warps) for depth in (slabs.depth, problem.second_depth))
        dots = config.keys // config.key_warps * (5 if problem.second_depth else 3) // 4
        return 56 + runs * 4 * problem.pattern.dtype.size + slabs.columns // 2 // config.column_warps + dots

    def _resident(self, problem: ChainProblem, config: ChainWarpsConfig) -> int:
        return resident_blocks(
            problem.target, config.threads, self._registers(problem, config), self._shared_bytes(problem, config)
        )
