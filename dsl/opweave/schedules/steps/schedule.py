"""The region of a recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...analysis.ordering import points_of
from ...analysis.pattern import NoMatch
from ...analysis.recurrence import as_machine
from ...ir.nodes import Node
from ...ir.program import Loop, Recurrence, Stage, Store
from ..along import ceiling_along, run_time_count
from ..choices import Config
from ..kernel import Kernel
from ..schedule import Region, Schedule, Site
from .block_plan import BlockPlan
from .config import StepsConfig
from .machine_plan import MachinePlan
from .parts import Parts

# Counted from the code, and not fitted: a kernel's start, and a step from registers or through memory.
_START_MICROSECONDS, _STEP_MICROSECONDS, _BLOCK_STEP_MICROSECONDS = 2.0, 0.05, 0.5


def _first_loop(recurrence: Recurrence) -> tuple[Loop, Store]:
    return next((store.ordered_loops[0], store) for store in recurrence.stores if store.ordered_loops)


class Recurrences(Schedule[Recurrence]):
    names = ("steps",)

    def match(self, stages: Sequence[Stage], at: int) -> Recurrence:
        if not isinstance(stage := stages[at], Recurrence):
            raise NoMatch("it is in no steps() loop")
        return stage

    def row_count(self, pattern: Recurrence) -> Node:
        return run_time_count(points_of(pattern), _first_loop(pattern)[1])

    def length(self, pattern: Recurrence) -> Node:
        return ceiling_along(*_first_loop(pattern))

    @property
    def config_types(self) -> tuple[type[Config], ...]:
        return (StepsConfig,)

    def region(self, pattern: Recurrence, site: Site) -> Region:
        private = tuple(tensor for tensor in pattern.written if site.is_private(tensor, [pattern]))
        shape = site, points_of(pattern), *_first_loop(pattern), pattern
        kernel = partial(Kernel, "steps", (pattern,), refusals=site.refusals)
        try:
            plan = MachinePlan(*shape, as_machine(pattern, private))
            if not plan.fits:
                raise NoMatch("they are too many")
        except NoMatch as reason:
            block = BlockPlan(*shape, private, str(reason))
            estimate = _START_MICROSECONDS + block.length * len(pattern.stores) * _BLOCK_STEP_MICROSECONDS
            held = tuple(array.tensor for array in block.arrays)
            only = kernel(block.render, estimate, pattern.number, block, block.details(), private=held)
            return Region.of([pattern], only)
        config = plan.config
        together = config.width * config.team if not plan.machine.position else config.ahead
        estimate = (
            _START_MICROSECONDS
            + plan.length / config.parts / (1 if plan.machine.position else config.team) * _STEP_MICROSECONDS
        )
        last = partial(
            kernel, microseconds=estimate, number=pattern.number, options=plan, details=plan.details(), private=private
        )
        if config.parts == 1:
            return Region.of([pattern], last(partial(plan.render, plan.machine)))
        parts = Parts(plan.machine, config.parts, together, pattern.line, str(site.at))
        composing, finishing = (partial(plan.render, machine) for machine in (parts.composing(), parts.finishing()))
        details, scratch = [f"composes the updates of {config.parts} parts"], tuple(parts.scratch.values())
        return Region.of([pattern], kernel(composing, estimate, details=details, scratch=scratch), last(finishing))
