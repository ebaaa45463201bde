"""The form of `chain` for sm_90a in which each warpgroup has rows of its own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import ceil
from types import MappingProxyType

from ...analysis.pattern import NoMatch
from ...codegen.module import KernelSource
from .fed import Block, FedConfig, FedForm, in_panels
from .form import ChainPlacement
from .hooks import key_loads
from .problem import EXPECTED_KEYS, ChainProblem

MOST_COLUMNS = 256
_OTHER_REGISTERS = 32  # of a multiplying thread, beside its operands and sums
_KEY_STAGES = 4
# Estimates, counted from the code and adjusted to a few timings.
_START_MICROSECONDS, _SLAB_MICROSECONDS, _LOSS_WITHOUT_ALTERNATING = 4.0, 0.15, 1.15
_LOSS_WITHOUT_OVERLAP = 1.05
_WEIGHING_MICROSECONDS = 0.0055  # for each key
_IDLE_TILES = 0.5  # of a processor, in the last wave


@dataclass(frozen=True)
class ChainWarpgroupsConfig(FedConfig):
    left_stages: int  # with two, the next tile's left operand comes early
    alternates: bool  # the warpgroups start their products in turns
    groups: int = 2  # of 64 rows each
    overlaps: bool = True  # a warpgroup weighs one slab while it adds another, which takes the registers for both

    FORM = "chain_warpgroups"
    OPTIONAL = MappingProxyType({"groups": 2, "overlaps": True})
    SPACE = MappingProxyType({
        "keys": (32, 64, 96, 128, 160), "stages": (2, 3, 4), "left_stages": (1, 2), "alternates": (False, True),
        "groups": (2, 3), "overlaps": (False, True),
    })  # fmt: skip


class ChainWarpgroups(FedForm[ChainWarpgroupsConfig]):
    config_type = ChainWarpgroupsConfig

    @property
    def title(self) -> str:
        return "chain on warpgroups"

    def match(self, problem: ChainProblem, *, forced: bool) -> None:
        super().match(problem, forced=forced)
        if problem.columns > MOST_COLUMNS:
            raise NoMatch(f"a warpgroup's registers hold at most {MOST_COLUMNS} columns")
        if not forced and problem.rows <= 32:
            raise NoMatch("too few rows share their keys to fill a tile")

    def block(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> Block:
        own_columns = ceil(problem.columns / 32) * 32
        block = Block(64 * config.groups, config.groups, in_panels(problem.columns), own_columns, config.left_stages)
        pattern = problem.pattern
        if pattern.is_softmax or pattern.value_scale or not (loads := key_loads(pattern)):
            return block
        key_bytes = len(loads) * (4 if all(load.kind != "int" for load in loads) else 8)
        return replace(
            block, own_bytes=ceil(_KEY_STAGES * config.keys * key_bytes / 1024) * 1024, key_stages=_KEY_STAGES
        )

    def fits(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> bool:
        if problem.pattern.is_softmax and not problem.second_depth and (config.keys < 64 or not config.overlaps):
            return False
        return super().fits(problem, config) and self._spare_registers(problem, config) >= 0

    def plausible(self, problem: ChainProblem) -> Iterator[ChainWarpgroupsConfig]:
        """Slabs that are powers of two meet a causal bound only once."""
        if problem.second_depth:  # with an overlap, a slab's values stay for two steps
            for keys, stages, left_stages in itertools.product((128, 96, 64, 32), (4, 3, 2), (2, 1)):
                for overlaps in (True, False) if stages > 2 else (False,):
                    yield ChainWarpgroupsConfig(keys, stages, left_stages, True, 2, overlaps)
            return
        choices = itertools.product((64, 128), (2, 3), (2, 1), (True, False))
        yield from itertools.starmap(ChainWarpgroupsConfig, choices)
        yield ChainWarpgroupsConfig(96, 4, 2, True, 3)

    def microseconds(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> float:
        block = self.block(problem, config)
        operations = 2 * block.rows * config.keys * (problem.depth + problem.second_depth + block.own_columns)
        products = operations * problem.target.processors / problem.target.operations_per_microsecond
        # A warpgroup weighs during the others' products, and waits for its own.
        one_group = products / config.groups + config.keys * _WEIGHING_MICROSECONDS
        slab = (_SLAB_MICROSECONDS + max(products, one_group)) * (1 if config.alternates else _LOSS_WITHOUT_ALTERNATING)
        slab *= 1 if config.overlaps else _LOSS_WITHOUT_OVERLAP
        slabs = problem.expected_slabs(block.rows, config.keys) + EXPECTED_KEYS / config.keys * _IDLE_TILES
        return _START_MICROSECONDS / config.left_stages + slabs * slab

    def render(self, problem: ChainProblem, config: ChainWarpgroupsConfig, place: ChainPlacement) -> KernelSource:
        return self._fed_source(
            "ChainWarpgroups", "cuda/chain_warpgroups.h", problem, config, place,
            ALTERNATES=config.alternates, OVERLAPS=config.overlaps, GUESSES_TOP=self._guesses_top(problem, config),
        )  # fmt: skip

    def _guesses_top(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> bool:
        """That keeps the scores beside two slabs' weights. Scores with a bias often rise from slab to slab."""
        is_steady = bool(problem.pattern.factor) and problem.pattern.top_may_lag and not problem.pattern.value_scale
        return is_steady and self._spare_registers(problem, config) >= config.keys // 4

    def _spare_registers(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> int:
        dots, weights = config.keys // 2 * (2 if problem.second_depth else 1), config.keys // 4 * config.overlaps
        operands = self.block(problem, config).own_columns // 2 + dots + weights
        return self.registers(problem, config)[0] - _OTHER_REGISTERS - operands
