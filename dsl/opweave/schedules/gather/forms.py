"""`gather`: a weighted sum of rows that the data choose. `scatter` is the same, over the buckets of a sort."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from types import MappingProxyType

from ...analysis.access import describe_access, is_contiguous, loads_along
from ...analysis.gather import Gather, describe
from ...codegen.arguments import Arguments
from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.target import Target
from ...ir.nodes import ZERO, Node, ceil_div, const, find, is_data_free, make, mul
from ...ir.program import Loop, sizes_in
from ..choices import Config
from ..expected import ExpectedSizes, usual_of
from ..forms import Form, Problem
from .hooks import gather_hooks

_ON_A_GPU = Skeleton("Gather", ("common/alone.h", "common/gather.h"))
_ON_A_CPU = Skeleton("GatherCpu", ("common/alone.h", "sycl/gather_cpu.h"))
_USUAL_ITEMS = 8  # of a list whose length the data decide
_CHANCE_OF_ONE_BUCKET = 1 / 2  # that takes nearly all of a scatter's items, as padding's does
_POPULARITY = 3  # a bucket that the data choose is likely to be a large one
# Estimates, counted from the code and not fitted.
_GPU_MICROSECONDS, _LOAD_MICROSECONDS, _L2_BYTES_PER_MICROSECOND, _INSTRUCTIONS_PER_MICROSECOND = 2.5, 0.35, 5.5e6, 5e3
_CPU_MICROSECONDS, _CPU_BYTES_PER_MICROSECOND, _CPU_INSTRUCTIONS_PER_MICROSECOND = 30.0, 5e3, 3e3


def row_count(pattern: Gather) -> Node:
    """The most items of a list if run-time sizes decide that, or else the innermost such loop of the points."""
    sizes = [pattern.facts.ceiling(pattern.items.extent), *(loop.extent for loop in pattern.points[::-1])]
    return next((size for size in sizes if size and sizes_in(size)), ZERO)


@dataclass(frozen=True)
class GatherProblem(Problem):
    pattern: Gather

    @cached_property
    def expected(self) -> ExpectedSizes:
        return ExpectedSizes(self.pattern.points, row_count(self.pattern), self.rows)

    @cached_property
    def element_bytes(self) -> int:
        loads = loads_along(self.pattern.value, self.pattern.column.var)
        return max((load.payload.element.size for load in loads), default=4)

    @property
    def width(self) -> int:
        return 16 if self.target.is_cpu else 4 if self.element_bytes >= 4 else 8

    def length(self, loop: Loop) -> float:
        if is_data_free(loop.extent) and (ceiling := self.pattern.facts.ceiling(loop.extent)):
            return self.expected(ceiling)
        for load in (load for load in find("load", loop.extent) if load.payload.role == "temp"):
            if (promise := load.payload.refinement) and promise.kind == "extent":
                mean = self.expected(promise.limit) / max(1, self.expected(load.payload.shape[-1]) - 1)
                return mean if is_data_free(*load.args) else mean * _POPULARITY
        return usual_of(loop.extent) or _USUAL_ITEMS

    @cached_property
    def item_loads(self) -> float:
        """Those that one thread makes for an item's own sums."""
        sums = find("reduce", self.pattern.live, self.pattern.weight)
        return sum(2 * self.length(Loop(*one.args[:2])) / (self.width if is_contiguous(one) else 1) for one in sums)


class ScatterProblem(GatherProblem):
    pass


@dataclass(frozen=True)
class GatherConfig(Config):
    lanes: int  # along the columns
    turns: int  # vectors of a lane
    unroll: int  # items whose loads a lane has in flight
    warps: int  # of a block

    FORM = "gather"
    SPACE = MappingProxyType(
        {"lanes": (1, 2, 4, 8, 16, 32), "turns": (1, 2, 4, 8), "unroll": (1, 2, 4, 8), "warps": (1, 2, 4, 8)}
    )


class Gathering(Form[GatherProblem, GatherConfig]):
    name = "gather"
    config_type = GatherConfig

    def is_for(self, target: Target) -> bool:
        return True

    def match(self, problem: GatherProblem, *, forced: bool) -> None:
        """It fits every gather."""

    def fits(self, problem: GatherProblem, config: GatherConfig) -> bool:
        if problem.target.is_cpu:
            return config.lanes == config.unroll == config.warps == 1
        has_registers = config.turns * config.unroll * problem.width <= max(
            problem.width, problem.target.most_held_words
        )
        return (
            has_registers and config.unroll <= config.lanes and not (problem.target.emulates_warps and config.warps > 1)
        )

    def plausible(self, problem: GatherProblem) -> Iterator[GatherConfig]:
        space, vectors = GatherConfig.SPACE, ceil(problem.expected(problem.pattern.column.extent) / problem.width)
        for lanes, turns, unroll, warps in itertools.product(space["lanes"], space["turns"], space["unroll"], (4, 1)):
            if lanes * turns < 2 * max(vectors, 1):
                yield GatherConfig(lanes, turns, unroll, warps)

    def microseconds(self, problem: GatherProblem, config: GatherConfig) -> float:
        pattern, processors, columns = (
            problem.pattern,
            problem.target.processors,
            problem.expected(problem.pattern.column.extent),
        )
        points, lists = problem.expected(pattern.point_count), problem.length(pattern.lists)
        tasks = points * ceil(columns / problem.width / config.lanes / config.turns)
        items, stored = lists * problem.length(pattern.items), points * columns * pattern.store.tensor.element.size
        if problem.target.is_cpu:
            instructions = tasks * (20 + 15 * lists + items * (15 + 4 * config.turns + 4 * problem.item_loads))
            work = instructions / _CPU_INSTRUCTIONS_PER_MICROSECOND + stored / _CPU_BYTES_PER_MICROSECOND
            return _CPU_MICROSECONDS + work / processors
        rounds, steps = ceil(items / 32), ceil(items * config.lanes / 32 / config.unroll)
        waits = 2 * ceil(lists / 32) + rounds * (1 + problem.item_loads / 16) + steps
        per_step, at_end = (
            4 + config.unroll * (6 + config.turns * (3 + problem.width)),
            config.turns * 32 / config.lanes,
        )
        instructions = 60 + 8 * config.unroll + rounds * (40 + 16 * problem.item_loads) + steps * per_step + 4 * at_end
        # A team that reads less than a line of a row still takes a line's time.
        fetched = tasks * items * config.turns * max(128, config.lanes * problem.width * problem.element_bytes)
        resident = min(32 * config.warps, 2048 // (32 + config.turns * (1 + config.unroll) * problem.width))
        longest = problem.rows * isinstance(problem, ScatterProblem) * config.lanes / 32 / config.unroll
        return (
            _GPU_MICROSECONDS
            + _CHANCE_OF_ONE_BUCKET * longest * _LOAD_MICROSECONDS
            + waits * _LOAD_MICROSECONDS * max(1, tasks / processors / resident)
            + tasks * instructions / processors / _INSTRUCTIONS_PER_MICROSECOND
            + fetched / _L2_BYTES_PER_MICROSECOND
            + stored / problem.target.bytes_per_microsecond
        )

    def summing_order(self, config: GatherConfig) -> Hashable:
        return config.lanes

    def details(self, problem: GatherProblem) -> list[str]:
        pattern = problem.pattern
        loads = [
            *loads_along(pattern.value, pattern.column.var),
            *loads_along(pattern.store.target, pattern.column.var),
        ]
        return [describe(pattern), *(describe_access(load, pattern.column.var, problem.width) for load in loads)]

    def render(self, problem: GatherProblem, config: GatherConfig, name: str, arguments: Arguments) -> KernelSource:
        pattern, target = problem.pattern, problem.target
        chunks = ceil_div(pattern.column.extent, problem.width * config.lanes * config.turns)
        tasks, threads = mul(pattern.point_count, chunks), 1 if target.is_cpu else 32 * config.warps
        blocks = make("min", ceil_div(tasks, config.warps), const(target.processors * (4 if target.is_cpu else 1024)))
        return KernelSource(
            name,
            _ON_A_CPU if target.is_cpu else _ON_A_GPU,
            {"THREADS": threads, "LANES": config.lanes, "TURNS": config.turns, "UNROLL": config.unroll},
            gather_hooks(pattern, arguments, problem.width, chunks),
            Launch(blocks, threads, resident=max(1, 512 // max(threads, 32)), tiles=tasks),
            [pattern.store.line.text],
        )


class Scattering(Gathering):
    name = "scatter"
