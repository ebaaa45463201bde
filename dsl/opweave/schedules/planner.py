"""Cuts a specialized body into kernels, and chooses each one's schedule and config."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from ..analysis.contraction import Contraction, NoMatch, describe, normal_form
from ..codegen import module
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..codegen.names import ascii_name
from ..codegen.row_hooks import RowGroups
from ..codegen.target import Target
from ..errors import ScheduleError
from ..ir import nodes
from ..ir.dtypes import I32
from ..ir.groups import buffer_words
from ..ir.nodes import Node, Symbol, substitute
from ..ir.program import Body, Grouping, Layout, Stage, Store, Tensor, sizes_in, tensors_read
from . import grouping, loops
from .choices import Overrides, typical_rows
from .matrix import MatrixSchedule, Placement, Problem, RowOrder
from .stream import Stream
from .stream_cpu import StreamCpu
from .tiled import Tiled

SCHEDULES = ("tiled", "stream", "loops")
_FEW_ROWS = 32  # up to here, grouping inside a kernel costs less than a kernel that sorts
_ANY_ROW = nodes.var()


@dataclass(frozen=True)
class Kernel:
    schedule: str
    stages: tuple[Stage, ...]
    render: Callable[[str, Arguments], KernelSource]
    config: object = None
    candidates: Sequence[object] = ()
    details: Sequence[str] = ()
    refusals: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Program:
    """Kernels that run in order and share one argument struct."""

    name: str
    target: Target
    kernels: tuple[Kernel, ...]
    arguments: Arguments

    @cached_property
    def sources(self) -> list[KernelSource]:
        names = [f"{ascii_name(self.name)}_{kernel.schedule}_{at}" for at, kernel in enumerate(self.kernels)]
        return [kernel.render(name, self.arguments) for name, kernel in zip(names, self.kernels)]

    def source(self, notes: Sequence[str] = ()) -> str:
        title = f"{self.name} for {self.target.dialect.upper()}, {self.target.arch}"
        return module.render(title, notes, self.target, self.arguments, self.sources)


class Planner:
    def __init__(self, name: str, body: Body, target: Target, overrides: Overrides) -> None:
        self._name, self._body, self._target, self._overrides = name, body, target, overrides
        self._forms = [_form_or_reason(stage) for stage in body.stages]
        self._programs: dict[tuple[int, ...], Program] = {}

    def program(self, sizes: Mapping[Symbol, int]) -> Program:
        """The same object for all sizes in the same buckets."""
        rows = tuple(
            typical_rows(nodes.evaluate(form.row.extent, sizes)) if isinstance(form, Contraction) else 0
            for form in self._forms
        )
        if rows not in self._programs:
            self._programs[rows] = self._plan(rows)
        return self._programs[rows]

    def _plan(self, rows: Sequence[int]) -> Program:
        kernels: list[Kernel] = []
        sorted_by: dict[tuple[Node, Node], RowGroups] = {}
        waiting: list[Store] = []
        refusals: dict[str, str] = {}

        def flush() -> None:
            while waiting:
                count = next((n for n in range(len(waiting), 1, -1) if loops.can_share_kernel(waiting[:n])), 1)
                kernels.append(self._loops_kernel(waiting[:count], dict(refusals)))
                del waiting[:count]

        for number, (stage, form) in enumerate(zip(self._body.stages, self._forms)):
            if isinstance(stage, Grouping):
                flush()
                kernels.append(self._grouping_kernel(stage))
                continue
            problem = Problem(form, self._target, rows[number]) if isinstance(form, Contraction) else None
            schedule, refused = self._choose(problem) if problem else (None, dict.fromkeys(SCHEDULES[:-1], str(form)))
            if problem and schedule:
                flush()
                self._add_matrix_kernel(kernels, sorted_by, number, problem, schedule, refused)
            else:
                refusals = refused
                waiting.append(stage)
        flush()

        forced = self._overrides.schedule
        if forced and not any(kernel.schedule in (forced, "group") for kernel in kernels):
            reasons = "; ".join(dict.fromkeys(kernel.refusals.get(forced, "") for kernel in kernels))
            raise ScheduleError(f"{self._name}: no stage can take the schedule {forced}: {reasons}")
        scratch = [stage.tensor for kernel in kernels for stage in kernel.stages]
        tensors = list(dict.fromkeys([*self._body.tensors, *scratch]))
        return Program(
            self._name, self._target, tuple(kernels), Arguments(tensors, self._body.scalars, self._runtime_sizes())
        )

    def _runtime_sizes(self) -> list[Symbol]:
        roots = [node for stage in self._body.stages for node in stage.inputs]
        for tensor in self._body.tensors:
            roots += tensor.shape
            roots += [tensor.plan_capacity] if tensor.plan_capacity else []
            roots += [tensor.refinement.limit] if tensor.refinement else []
        return sizes_in(*roots)

    def _choose(self, problem: Problem) -> tuple[MatrixSchedule[Any] | None, dict[str, str]]:
        forced, refusals = self._overrides.schedule, {}
        schedules: list[MatrixSchedule[Any]] = [Tiled(), StreamCpu() if self._target.is_cpu else Stream()]
        for schedule in schedules:
            try:
                if forced not in (None, schedule.name):
                    raise NoMatch(f"{forced} was asked for")
                schedule.match(problem, forced=bool(forced))
            except NoMatch as reason:
                refusals[schedule.name] = str(reason)
            else:
                later = SCHEDULES[SCHEDULES.index(schedule.name) + 1 :]
                return schedule, refusals | dict.fromkeys(later, f"{schedule.name} fits, and comes first")
        return None, refusals

    def _add_matrix_kernel(
        self,
        kernels: list[Kernel],
        sorted_by: dict[tuple[Node, Node], RowGroups],
        number: int,
        problem: Problem,
        schedule: MatrixSchedule[Any],
        refusals: dict[str, str],
    ) -> None:
        form, groups = problem.form, None
        order: RowOrder = "PLANNED" if form.key else "NATURAL"
        if form.key and not (groups := _given_plan(form)):
            identity = substitute(form.key.source, {form.row.var: _ANY_ROW}), form.row.extent
            if schedule.groups_few_rows_itself and problem.rows <= _FEW_ROWS:
                order = "WINDOW"
            elif identity in sorted_by and all(tensor.role == "in" for tensor in tensors_read(form.key.source)):
                groups = sorted_by[identity]
            else:
                words = buffer_words(form.row.extent, form.key.slots)
                buffer = Tensor(f"groups{len(kernels)}", I32, (words,), "temp", layout=Layout(0, 4))
                groups = sorted_by[identity] = RowGroups(buffer, form.row.extent, form.key.slots)
                stage = Grouping(form.row, form.key.source, groups.slots, groups.capacity, buffer, form.store.line)
                kernels.append(self._grouping_kernel(stage))
        early = (
            self._target.is_hopper_or_later and bool(kernels) and _feeds_only_left_operand(kernels[-1], form, groups)
        )
        candidates = schedule.candidates(problem)
        config = dict(self._overrides.configs).get(number) or candidates[0]

        def render(name: str, arguments: Arguments) -> KernelSource:
            return schedule.render(problem, config, Placement(name, arguments, order, groups, early))

        details = [describe(form), *schedule.describe_accesses(problem, config)]
        kernels.append(
            Kernel(schedule.name, (self._body.stages[number],), render, config, candidates, details, refusals)
        )

    def _loops_kernel(self, stores: Sequence[Store], refusals: dict[str, str]) -> Kernel:
        planned = loops.plan(stores, self._target)
        render = partial(loops.render, planned, self._target)
        return Kernel("loops", tuple(stores), render, planned.config, (), loops.describe_accesses(planned), refusals)

    def _grouping_kernel(self, stage: Grouping) -> Kernel:
        return Kernel("group", (stage,), partial(grouping.render, stage, self._target))


def _form_or_reason(stage: Stage) -> Contraction | str:
    try:
        return normal_form(stage) if isinstance(stage, Store) else ""
    except NoMatch as reason:
        return str(reason)


def _given_plan(form: Contraction) -> RowGroups | None:
    assert form.key
    source = form.key.source
    if source.op == "load" and source.payload.plan_capacity and source.args == (form.row.var,):
        return RowGroups(source.payload, source.payload.plan_capacity, form.key.slots)
    return None


def _feeds_only_left_operand(previous: Kernel, form: Contraction, groups: RowGroups | None) -> bool:
    """Then a kernel can load all else while `previous` still runs."""
    written = {stage.tensor for stage in previous.stages}
    streamed = set(Problem.loads(form.left, form.depth.var))
    ahead = [form.right, form.depth.extent, form.needed, *form.store.inputs, form.store.target]
    ahead += [load for load in nodes.find("load", form.left) if load not in streamed]
    ahead += [form.key.source] if form.key else []
    return not written & {*tensors_read(*ahead), groups and groups.tensor}
