"""The form of `chain` for sm_90a: blocks that stay, with tensor copies and warpgroup products."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import ceil, gcd
from types import MappingProxyType

from ...analysis.boxes import PANEL, Box, paged_box_of
from ...analysis.pattern import NoMatch
from ...codegen.module import KernelSource, Launch, Skeleton, TensorMap
from ...codegen.names import c_type
from ...codegen.target import Target
from ...ir.nodes import const
from ..choices import Config
from .hooks import operands_of
from .problem import GPU_HEADERS, ChainForm, ChainPlacement, ChainProblem, Tiling

_HEADERS = (*GPU_HEADERS, "cuda/warpgroup.h", "cuda/narrow_steps.h", "cuda/chain_warpgroups.h")
_SKELETON = Skeleton("ChainWarpgroups", _HEADERS, "ChainMaps", ("right", "value"))
_ROWS, _THREADS, _MOST_COLUMNS = 128, 384, 256
_MOST_OPERAND_REGISTERS = 184  # of the 232 that a multiplying thread has
# Estimates, counted from the code and not fitted.
_START_MICROSECONDS, _SLAB_MICROSECONDS, _LOSS_WITHOUT_ALTERNATING = 4.0, 0.15, 1.05


@dataclass(frozen=True)
class ChainWarpgroupsConfig(Config):
    keys: int  # of a slab
    stages: int
    left_stages: int  # with two, the next tile's left operand comes early
    alternates: bool  # the two warpgroups start their products in turns

    FORM = "chain_warpgroups"
    SPACE = MappingProxyType(
        {"keys": (64, 96, 128, 160), "stages": (2, 3, 4), "left_stages": (1, 2), "alternates": (False, True)}
    )


class ChainWarpgroups(ChainForm[ChainWarpgroupsConfig]):
    config_type = ChainWarpgroupsConfig
    runs_prologue = False

    @property
    def title(self) -> str:
        return "chain on warpgroups"

    def is_for(self, target: Target) -> bool:
        return target.has_warpgroups

    def match(self, problem: ChainProblem, *, forced: bool) -> None:
        super().match(problem, forced=forced)
        if problem.pattern.dtype.size != 2:
            raise NoMatch("tensor cores take f16 or bf16, and the spec does not round all four operands to one")
        if problem.columns > _MOST_COLUMNS:
            raise NoMatch(f"a warpgroup's registers hold at most {_MOST_COLUMNS} columns")
        if len(_boxes(problem)) < 2:
            raise NoMatch(
                "a tensor copy takes keys as they are stored, in aligned rows, and consecutive or in pages of 8n"
            )
        if problem.is_invariant:
            raise NoMatch("under batch_invariant(), few rows and many must take the same form")
        if not forced and problem.rows <= 32:
            raise NoMatch("too few rows share their keys to fill a tile")

    def fits(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> bool:
        registers = ceil(problem.columns / PANEL) * PANEL // 2 + config.keys * 3 // 4
        return registers <= _MOST_OPERAND_REGISTERS and _shared_bytes(problem, config) <= problem.target.shared_bytes

    def plausible(self, problem: ChainProblem) -> Iterator[ChainWarpgroupsConfig]:
        """Slabs that are powers of two meet a causal bound only once."""
        choices = itertools.product((64, 128), (2, 3), (2, 1), (True, False))
        return itertools.starmap(ChainWarpgroupsConfig, choices)

    def microseconds(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> float:
        operations = 2 * _ROWS * config.keys * (problem.depth + ceil(problem.columns / PANEL) * PANEL)
        slab = _SLAB_MICROSECONDS + operations * problem.target.processors / problem.target.operations_per_microsecond
        slab *= 1 if config.alternates else _LOSS_WITHOUT_ALTERNATING
        return _START_MICROSECONDS / config.left_stages + problem.expected_slabs(_ROWS, config.keys) * slab

    def summing_order(self, config: ChainWarpgroupsConfig) -> Hashable:
        return config.keys

    def tiling(self, problem: ChainProblem, config: ChainWarpgroupsConfig) -> Tiling:
        return Tiling(_ROWS, config.keys, problem.target.processors, 4 * config.keys)

    def describe_accesses(self, problem: ChainProblem) -> list[str]:
        copied = {box.load.payload.name for box in _boxes(problem).values()}
        others = [line for line in super().describe_accesses(problem) if line.split(":")[0] not in copied]
        return [*(f"{name}: tensor copies" for name in sorted(copied)), *others]

    def render(self, problem: ChainProblem, config: ChainWarpgroupsConfig, place: ChainPlacement) -> KernelSource:
        boxes = _boxes(problem)
        pages = [box.page for box in boxes.values()]
        lines = gcd(config.keys & -config.keys, *pages) if any(pages) else config.keys
        maps = {name: TensorMap(box.load.payload, box.axes, (PANEL, lines)) for name, box in boxes.items()}
        launch = Launch(const(problem.target.processors), _THREADS, _shared_bytes(problem, config), maps=maps)
        columns, operand = ceil(problem.columns / PANEL) * PANEL, c_type(problem.pattern.dtype)
        steps = (config.keys, operand, False, False), (columns, operand, True, True)
        return self._source(
            replace(_SKELETON, narrow_steps=steps), problem, config, place, launch, boxes,
            COLUMNS=columns, STAGES=config.stages, LEFT_STAGES=config.left_stages,
            ALTERNATES=config.alternates, BOX_LINES=lines, START_STEP=lines if any(pages) else 1,
        )  # fmt: skip


def _boxes(problem: ChainProblem) -> dict[str, Box]:
    pattern = problem.pattern
    found = {
        name: paged_box_of(operand, pattern.dtype, loop.var, pattern.key, [loop])
        for name, (operand, loop) in operands_of(pattern).items()
        if name != "left"
    }
    return {name: box for name, box in found.items() if box}


def _shared_bytes(problem: ChainProblem, config: ChainWarpgroupsConfig) -> int:
    depth, columns = (ceil(length / PANEL) for length in (problem.depth, problem.columns))
    return 128 * (config.left_stages * _ROWS * depth + config.stages * config.keys * (depth + columns)) + 1024
