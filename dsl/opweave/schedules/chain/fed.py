"""What the forms of `chain` for sm_90a share: blocks that stay, with four warps that feed their warpgroups."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from math import ceil, gcd
from typing import TypeVar

from ...analysis.boxes import PANEL, Box, paged_box_of
from ...analysis.pattern import NoMatch
from ...codegen.module import KernelSource, Launch, Skeleton, TensorMap
from ...codegen.names import c_type
from ...codegen.target import Target
from ...ir.nodes import Node, const
from ..choices import Config
from .form import GPU_HEADERS, ChainForm, ChainPlacement
from .hooks import is_copyable, operands_of, stored_codes
from .problem import ChainProblem
from .sharing import Tiling

_HEADERS = (*GPU_HEADERS, "cuda/warpgroup.h", "cuda/narrow_steps.h", "cuda/chain_feed.h", "cuda/chain_products.h")
# Those of a multiplying thread, of a feeding one and of one that copies lines, by the warpgroups that multiply.
_REGISTERS_WITH_BOXES, _REGISTERS_WITH_LINES = {2: (232, 40), 3: (160, 32)}, {2: (216, 32, 48)}
_SECTOR = 16  # elements. TMA is slow on rows that end inside one
_NOTES_BYTES = 1024  # the mbarriers and the turns


@dataclass(frozen=True)
class FedConfig(Config):
    keys: int  # of a slab
    stages: int


@dataclass(frozen=True)
class Block:
    rows: int
    groups: int  # that multiply
    columns: int  # of all of them, in whole panels
    own_columns: int  # that one sums
    left_stages: int
    values_are_keys: bool = False
    own_bytes: int = 0  # of shared memory, beside the operands
    key_stages: int = 0  # of a ring for what the scores load for each key


F = TypeVar("F", bound=FedConfig)


class FedForm(ChainForm[F]):
    runs_prologue = False

    @abstractmethod
    def block(self, problem: ChainProblem, config: F) -> Block: ...

    def is_for(self, target: Target) -> bool:
        return target.has_warpgroups

    def match(self, problem: ChainProblem, *, forced: bool) -> None:
        super().match(problem, forced=forced)
        pattern = problem.pattern
        if pattern.dtype.size != 2:
            raise NoMatch("tensor cores take f16 or bf16, and the spec does not round all four operands to one")
        if not (_boxes(problem, False) or _are_lines(problem) or self.staged_codes(problem)):
            raise NoMatch(
                "its copies take keys and values as they are stored, in aligned rows of 16-bit floats or 8-bit codes"
            )
        if problem.is_invariant:
            raise NoMatch("under batch_invariant(), few rows and many must take the same form")

    def summing_order(self, config: F) -> Hashable:
        return config.keys

    def tiling(self, problem: ChainProblem, config: F) -> Tiling:
        block = self.block(problem, config)
        boxes = _boxes(problem, block.values_are_keys).values()
        step = _box_lines(config, boxes) if any(box.page for box in boxes) else 1
        return Tiling(block.rows, config.keys, problem.target.processors, 4 * config.keys, step)

    def describe_accesses(self, problem: ChainProblem) -> list[str]:
        copied = {box.load.payload.name for box in _boxes(problem, problem.pattern.values_are_keys).values()}
        others = [line for line in super().describe_accesses(problem) if line.split(":")[0] not in copied]
        return [*(f"{name}: tensor copies" for name in sorted(copied)), *others]

    def staged_codes(self, problem: ChainProblem) -> Mapping[str, Node]:
        codes = stored_codes(problem.pattern)
        are_alike = len(codes) == 2 and codes["right"].payload.element == codes["value"].payload.element
        return codes if are_alike and not problem.second_depth else {}

    def fits(self, problem: ChainProblem, config: F) -> bool:
        is_even = self.has_boxes(problem, config) or config.keys % 32 == 0  # four warps take eight lines at a time
        has_room = self._shared_bytes(problem, config) <= problem.target.shared_bytes
        return is_even and has_room and bool(self.registers(problem, config))

    def has_boxes(self, problem: ChainProblem, config: F) -> bool:
        return bool(_boxes(problem, self.block(problem, config).values_are_keys))

    def registers(self, problem: ChainProblem, config: F) -> tuple[int, ...]:
        counts = _REGISTERS_WITH_BOXES if self.has_boxes(problem, config) else _REGISTERS_WITH_LINES
        return counts.get(self.block(problem, config).groups, ())

    def _shared_bytes(self, problem: ChainProblem, config: F) -> int:
        block, depth = self.block(problem, config), in_panels(problem.depth)
        lengths = [depth] if block.values_are_keys else [depth, block.columns]
        lefts = block.left_stages * block.rows * (depth + in_panels(problem.second_depth))
        operands = 2 * (lefts + config.stages * config.keys * sum(lengths))
        codes = 2 * config.keys * sum(in_panels(length, 2) for length in lengths) if self.staged_codes(problem) else 0
        return operands + codes + block.own_bytes + _NOTES_BYTES

    def _fed_source(
        self, name: str, header: str, problem: ChainProblem, config: F, place: ChainPlacement, **constants: int | bool
    ) -> KernelSource:
        block, operand = self.block(problem, config), c_type(problem.pattern.dtype)
        boxes, registers = _boxes(problem, block.values_are_keys), self.registers(problem, config)
        lines = _box_lines(config, boxes.values()) if boxes else 0
        maps = {name: TensorMap(box.load.payload, box.axes, (PANEL, lines)) for name, box in boxes.items()}
        threads = 128 * (block.groups + len(registers) - 1)
        launch = Launch(const(problem.target.processors), threads, self._shared_bytes(problem, config), maps=maps)
        # ptxas wants each instruction to fit the registers that a thread starts with.
        step = block.own_columns if threads <= 384 or block.own_columns <= 192 else gcd(block.own_columns, 2 * PANEL)
        steps = (config.keys, operand, False, False), (step, operand, True, True)
        headers = *_HEADERS, "cuda/chain_boxes.h" if boxes else "cuda/chain_line_copier.h", header
        constants |= dict(zip(("REGISTERS", "FEEDING_REGISTERS", "COPYING_REGISTERS"), registers))
        skeleton = Skeleton(name, headers, "ChainMaps", ("right", "value"), narrow_steps=steps)
        return self._source(
            skeleton, problem, config, place, launch, boxes, COLUMNS=block.columns, OWN_COLUMNS=block.own_columns,
            STEP_COLUMNS=step, STAGES=config.stages, LEFT_STAGES=block.left_stages, BOX_LINES=lines,
            VALUES_ARE_KEYS=block.values_are_keys, KEY_STAGES=block.key_stages, **constants,
        )  # fmt: skip


def in_panels(length: int, count: int = 1) -> int:
    """Rounded up to a multiple of `count` panels."""
    return ceil(length / PANEL / count) * PANEL * count


def _are_lines(problem: ChainProblem) -> bool:
    return all(is_copyable(*operands_of(problem.pattern)[name], problem.pattern) for name in ("right", "value"))


@lru_cache(64)
def _boxes(problem: ChainProblem, values_are_keys: bool) -> Mapping[str, Box]:
    """Of keys and values, or of neither: then they come line by line."""
    pattern, operands = problem.pattern, operands_of(problem.pattern)
    if (problem.depth % _SECTOR or problem.columns % _SECTOR) and _are_lines(problem):
        return {}
    right, value = (
        paged_box_of(operand, pattern.dtype, loop.var, pattern.key, [loop])
        for operand, loop in (operands["right"], operands["right" if values_are_keys else "value"])
    )
    return {"right": right, "value": value} if right and value else {}


def _box_lines(config: FedConfig, boxes: Iterable[Box]) -> int:
    pages = [box.page for box in boxes]
    return gcd(config.keys & -config.keys, *pages) if any(pages) else config.keys
