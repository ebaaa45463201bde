"""A kernel whose teams each take many rows in turn, and carry sums down their columns in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from ...analysis.bounds import Facts
from ...analysis.column_sums import ColumnSum, as_column_sum
from ...analysis.safety import validity
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource
from ...codegen.row_hooks import unflatten
from ...codegen.sweeps import Sweep, Totals, packs_of
from ...ir import nodes
from ...ir.dtypes import F32
from ...ir.nodes import ONE, Node, add, substitute
from ...ir.program import Loop, Store, tensors_read, written_by
from .config import LoopsConfig
from .plan import run_hooks
from .residence import MOST_TURNS, Version
from .steps import Step
from .team_hooks import TeamWriter
from .team_plan import TeamPlan

_REGISTERS = 128


@dataclass(frozen=True)
class Carrying(Step):
    array: str
    term: Node

    @property
    def roots(self) -> list[Node]:
        return [self.term, *super().roots]


@dataclass(frozen=True)
class CarryingPlan(TeamPlan):
    sums: tuple[ColumnSum, ...]

    @property
    def all_stores(self) -> Sequence[Store]:
        return [*self.stores, *(one.store for one in self.sums)]

    def _steps(self, width: int) -> list[Step]:
        steps = super()._steps(width)
        for number, one in enumerate(self.sums):
            column = one.store.loops[-1]
            own = next(
                (step.position for step in steps if step.position and step.position.extent is column.extent), column
            )
            steps.append(Carrying(f"column_sums{number}_", substitute(one.term, {column.var: own.var}), position=own))
        return steps

    def _shifted(self, steps: Sequence[Step]) -> Node | None:
        return None

    @cached_property
    def private(self) -> tuple[()]:
        return ()

    def _takes(self, config: LoopsConfig) -> bool:
        fits = self.sums[0].parts.length <= config.team * config.width * MOST_TURNS
        return super()._takes(config) and config.threads == config.team and config.cluster == 1 and fits

    def details(self) -> list[str]:
        return [*super().details(), "a team takes many rows, and keeps the sums of their columns"]

    def render(self, name: str, arguments: Arguments) -> KernelSource:
        parts, part, turn = self.sums[0].parts, nodes.var("part"), nodes.var("turn")
        function = Function(arguments, Facts().within(Loop(part, parts.count), *self.outer))
        function.define(part, "point")
        steps = [step for step in self.residence.steps if isinstance(step, Carrying)]
        for step in steps:
            function.line(f"Pack<float, {self.config.width}> {step.array}[{self.residence.turns(step)}] = {{}};")
        with function.loop(Loop(turn, parts.turns(part)), "unroll 1"):
            following = parts.row(part, add(turn, ONE))
            with function.guarded([nodes.make("lt", following, parts.rows)]):
                unflatten(function, self.outer, function.value(following))
                self._prefetch(function, steps[0])
            with function.block("", fence=True):
                unflatten(function, self.outer, function.value(parts.row(part, turn)))
                _Writer(function, self.residence, (), may_idle=False).write()
        for step, one in zip(steps, self.sums):
            assert step.position
            with self._sweep(function, step).each_turn() as code:
                code.put(replace(one.store, indices=(part, step.position.var)), f"{step.array}[turn]")
        return self._source(name, run_hooks(arguments, parts.count, function), parts.count, self._skeleton, _REGISTERS)

    def _sweep(self, function: Function, step: Step) -> Sweep:
        assert step.position
        return Sweep(
            function, step.position, self.config.team, self.config.width, self.residence.turns(step) or 1, True
        )

    def _prefetch(self, function: Function, like: Step) -> None:
        """Few blocks fit an SM, so the next row must be on its way to the L2 while they reduce this one."""
        steps = (step for step in self.residence.steps if step.position == like.position)
        loads = (load for step in steps for load in step.runs if load.free >= self.variables)
        with self._sweep(function, like).each_turn() as code:
            for load in dict.fromkeys(load for load in loads if load.payload.role == "in"):
                function.line(f"prefetch_address({code.address(load)});")


class _Writer(TeamWriter):
    def _take(self, step: Step, version: Callable[[Node], Version]) -> None:
        if not isinstance(step, Carrying):
            super()._take(step, version)
            return
        arrays = self._fetch(sweep := self._sweep(step), step, version)
        with sweep.each_turn() as code:
            totals = Totals(f"{step.array}[turn]", "Sum", "float", sweep.width)
            totals.add(code, step.term, packs_of(code, arrays, step.term))


def with_column_sums(plan: TeamPlan, behind: Sequence[Store]) -> TeamPlan:
    """With the first of those stores, if they are sums that it can carry."""
    written = written_by([*plan.stores, *behind])

    def carried(store: Store) -> ColumnSum | None:
        one = as_column_sum(store, plan.outer) if written.isdisjoint(tensors_read(*store.inputs)) else None
        is_safe = one and not validity(one.term, Facts().within(*plan.outer, store.loops[-1]))
        return one if is_safe and store.tensor.element == F32 else None

    found = tuple(filter(None, takewhile(bool, map(carried, behind))))
    sums = tuple(takewhile(lambda one: one.parts == found[0].parts, found))
    if not sums or plan.site.target.is_cpu:
        return plan
    wider = CarryingPlan(plan.site, plan.stores, plan.given, plan.variables, sums)
    return wider if wider.accepts(wider.config) else plan
