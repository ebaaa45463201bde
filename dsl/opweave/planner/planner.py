"""Turns a specialized body into a program: each schedule claims its regions, and `loops` takes the stores between."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..analysis.chain import Chain
from ..analysis.pattern import NoMatch
from ..analysis.teams import row_size
from ..codegen.arguments import Arguments
from ..codegen.target import Target
from ..errors import ScheduleError
from ..ir import nodes
from ..ir.nodes import ZERO, Node, Symbol, mul
from ..ir.program import Body, Stage, Store, sizes_in
from ..schedules.choices import Config, Misfit, Overrides, typical_length, typical_points, typical_rows, typical_slots
from ..schedules.loops.schedule import loops_region
from ..schedules.registry import MATCHING
from ..schedules.schedule import Draft, Refused, Region, Schedule, Site
from .program import Program

_INVARIANT_SLOTS = 32


class Bucket(NamedTuple):
    """All that a stage's plan takes from the run-time sizes. Tuning tables know only the rows."""

    rows: int
    points: int
    length: int  # see `row_size` and `Schedule.length`
    slots: int


@dataclass(frozen=True)
class _Match:
    schedule: Schedule[Any] | None
    pattern: object
    refusals: dict[str, str]


class Planner:
    def __init__(self, name: str, number: int, body: Body, target: Target, overrides: Overrides) -> None:
        self._name, self._number, self._body, self._target, self._overrides = name, number, body, target, overrides
        self._matches = [_match(body.stages, at) for at in range(len(body.stages))]
        self._patterns = [match.pattern for match in self._matches]
        self.row_counts = [_row_count(stage, self._matches[at:]) for at, stage in enumerate(body.stages)]
        self._point_counts = [_point_count(stage, self._matches[at:]) for at, stage in enumerate(body.stages)]
        self._lengths = [_length(stage, self._matches[at:]) for at, stage in enumerate(body.stages)]
        self.slot_counts = [one.schedule.slot_count(one.pattern) if one.schedule else ZERO for one in self._matches]

    def buckets(self, sizes: Mapping[Symbol, int]) -> tuple[Bucket, ...]:
        return tuple(self._bucket(at, sizes) for at in range(len(self._matches)))

    def _bucket(self, at: int, sizes: Mapping[Symbol, int]) -> Bucket:
        rows, points = typical_rows(nodes.evaluate(self.row_counts[at], sizes)), _points(self._point_counts[at], sizes)
        along, pool = self._lengths[at], self.slot_counts[at]
        length = 0 if along.op == "const" else typical_length(nodes.evaluate(along, sizes))
        if pool.op == "const":
            return Bucket(rows, points, length, max(1, pool.payload))
        if self._overrides.batch_invariant or self._target.is_cpu:  # the order of sums must not follow the pool
            return Bucket(rows, points, length, _INVARIANT_SLOTS)
        return Bucket(rows, points, length, typical_slots(min(nodes.evaluate(pool, sizes), points)))

    def program(self, buckets: Sequence[Bucket], configs: Mapping[int, Config]) -> Program:
        """Raises Misfit for a config that its stage cannot take."""
        draft = Draft()
        for region in self._regions(buckets, configs):
            region.add_to(draft)
        kernels = tuple(draft.kernels)
        if unused := configs.keys() - {kernel.number for kernel in kernels}:
            raise Misfit(f"stage {min(unused)} takes no config")
        forced = self._overrides.schedule
        if forced and not any(kernel.schedule in (forced, "group") for kernel in kernels):
            reasons = "; ".join(dict.fromkeys(kernel.refusals.get(forced, "") for kernel in kernels))
            raise ScheduleError(f"{self._name}: no stage can take the schedule {forced}: {reasons}")
        scratch = [tensor for kernel in kernels for stage in kernel.stages for tensor in stage.written]
        scratch += [tensor for kernel in kernels for tensor in kernel.scratch]
        private = {tensor for kernel in kernels for tensor in kernel.private}
        tensors = [tensor for tensor in dict.fromkeys([*self._body.tensors, *scratch]) if tensor not in private]
        derived = {symbol: value for kernel in kernels for symbol, value in kernel.derived.items()}
        arguments = Arguments(tensors, self._body.scalars, self._runtime_sizes(), derived)
        return Program(self._name, self._target, kernels, arguments, self._body.outputs, self._number)

    def _regions(self, buckets: Sequence[Bucket], configs: Mapping[int, Config]) -> Iterator[Region]:
        stages, refusals = self._body.stages, [dict(match.refusals) for match in self._matches]

        def site(at: int, free: range) -> Site:
            target, overrides = self._target, self._overrides
            return Site(stages, self._patterns, at, free, *buckets[at], target, overrides, configs, refusals[at])

        def in_loops(first: int, stop: int) -> Iterator[Region]:
            while first < stop:
                yield (region := loops_region(site(first, range(first, stop))))
                first += len(region.stages)

        taken = 0
        for at, match in enumerate(self._matches):
            if at < taken or not match.schedule:
                continue
            try:
                region = match.schedule.region(match.pattern, site(at, range(taken, len(stages))))
            except Refused as refused:
                refusals[at] |= refused.reasons
                continue
            first = next(place for place, stage in enumerate(stages) if place >= taken and stage is region.stages[0])
            yield from in_loops(taken, first)
            yield region
            taken = first + len(region.stages)
        yield from in_loops(taken, len(stages))

    def _runtime_sizes(self) -> list[Symbol]:
        roots = [node for stage in self._body.stages for node in stage.inputs]
        for tensor in self._body.tensors:
            roots += tensor.shape
            roots += [tensor.plan_capacity] if tensor.plan_capacity else []
            roots += [tensor.refinement.limit] if tensor.refinement else []
        return sizes_in(*roots)


def _points(count: Node, sizes: Mapping[Symbol, int]) -> int:
    return (typical_rows if count.op == "size" else typical_points)(nodes.evaluate(count, sizes))


def _match(stages: Sequence[Stage], at: int) -> _Match:
    refusals: dict[str, str] = {}
    for schedule in sorted(MATCHING, key=lambda schedule: not schedule.comes_first(stages[at])):
        try:
            return _Match(schedule, schedule.match(stages, at), refusals)
        except NoMatch as reason:
            refusals |= dict.fromkeys(schedule.names, str(reason))
    return _Match(None, None, refusals)


def _counting(matches: Sequence[_Match]) -> Node | None:
    """The rows of the first stage, or those of a chain that it leads to."""
    following = next((match for match in matches if match.schedule), None)
    if following and following.schedule and (following is matches[0] or isinstance(following.pattern, Chain)):
        return following.schedule.row_count(following.pattern)
    return None


def _row_count(stage: Stage, matches: Sequence[_Match]) -> Node:
    """`matches` starts with the stage's own."""
    return _counting(matches) or next(iter(_runtime_extents(stage)), ZERO)


def _point_count(stage: Stage, matches: Sequence[_Match]) -> Node:
    """A store ahead of a chain has the same kernel for any batch, as the chain does."""
    row = _row_size(stage, matches)
    return _counting(matches) or mul(*(size for size in _runtime_extents(stage) if row not in sizes_in(size)))


def _length(stage: Stage, matches: Sequence[_Match]) -> Node:
    if schedule := matches[0].schedule:
        return schedule.length(matches[0].pattern)
    return nodes.size(row) if (row := _row_size(stage, matches)) else ZERO


def _row_size(stage: Stage, matches: Sequence[_Match]) -> Symbol | None:
    return row_size(stage) if isinstance(stage, Store) and not _counting(matches) else None


def _runtime_extents(stage: Stage) -> list[Node]:
    extents = [loop.extent for loop in stage.loops] if isinstance(stage, Store) else []
    return [size for size in extents if sizes_in(size) and nodes.is_fixed(size)]
