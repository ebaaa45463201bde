"""Turns a specialized body into a program, stage by stage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..analysis.chain import Chain
from ..analysis.contraction import Contraction
from ..analysis.gather import Gather
from ..analysis.scatter import Scatter
from ..codegen.arguments import Arguments
from ..codegen.target import Target
from ..errors import ScheduleError
from ..ir import nodes
from ..ir.nodes import Symbol
from ..ir.program import Body, Grouping, Sorting, sizes_in
from .chain import ChainProblem
from .choices import Config, Overrides, typical_rows
from .draft import Draft
from .matching import match, owns_output, row_count
from .overlap import safe_waits
from .problem import Problem
from .program import Program
from .selection import Misfit


class Planner:
    def __init__(self, name: str, number: int, body: Body, target: Target, overrides: Overrides) -> None:
        self._name, self._number, self._body, self._target, self._overrides = name, number, body, target, overrides
        self._forms = [match(body.stages, number) for number in range(len(body.stages))]
        self.row_counts = [row_count(stage, self._forms[at:]) for at, stage in enumerate(body.stages)]

    def rows(self, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
        """All that planning takes from the run-time sizes: the bucket of each stage's rows."""
        return tuple(typical_rows(nodes.evaluate(count, sizes)) for count in self.row_counts)

    def program(self, rows: Sequence[int], configs: Mapping[int, Config]) -> Program:
        """Raises Misfit for a config that its stage cannot take."""
        draft = Draft(self._body.stages, self._target, self._overrides, configs)
        for at, (stage, form) in enumerate(zip(self._body.stages, self._forms)):
            if isinstance(stage, Grouping):
                draft.add_grouping(stage)
            elif isinstance(stage, Sorting):
                draft.add_sorting(stage, rows[at], "sort")
            elif isinstance(form, Gather):
                draft.add_gather(stage, form, rows[at])
            elif isinstance(form, Scatter):
                draft.add_scatter(stage, form, rows[at])
            elif isinstance(form, dict):
                draft.add_loops(stage, rows[at], form)
            elif isinstance(form, Chain):
                draft.add_chain(stage, ChainProblem(form, self._target, rows[at]))
            else:
                is_owner = owns_output(self._body.stages, at)
                draft.add_contraction(stage, Problem(form, self._target, rows[at], self._is_beside_next(at), is_owner))
        kernels = draft.finished()
        if unused := configs.keys() - {kernel.number for kernel in kernels}:
            raise Misfit(f"stage {min(unused)} takes no config")
        forced = self._overrides.schedule
        if forced and not any(kernel.schedule in (forced, "group") for kernel in kernels):
            reasons = "; ".join(dict.fromkeys(kernel.refusals.get(forced, "") for kernel in kernels))
            raise ScheduleError(f"{self._name}: no stage can take the schedule {forced}: {reasons}")
        scratch = [stage.tensor for kernel in kernels for stage in kernel.stages]
        scratch += [tensor for kernel in kernels for tensor in kernel.scratch]
        private = {tensor for kernel in kernels for tensor in kernel.private}
        tensors = [tensor for tensor in dict.fromkeys([*self._body.tensors, *scratch]) if tensor not in private]
        derived = {symbol: value for kernel in kernels for symbol, value in kernel.derived.items()}
        arguments = Arguments(tensors, self._body.scalars, self._runtime_sizes(), derived)
        return Program(self._name, self._target, kernels, arguments, self._body.outputs, self._number)

    def _is_beside_next(self, number: int) -> bool:
        written = [self._body.stages[number].tensor]
        return self._target.is_hopper_or_later and any(
            isinstance(form, Contraction) and "AT_SIDE" in safe_waits(written.__contains__, form)
            for form in self._forms[number + 1 : number + 2]
        )

    def _runtime_sizes(self) -> list[Symbol]:
        roots = [node for stage in self._body.stages for node in stage.inputs]
        for tensor in self._body.tensors:
            roots += tensor.shape
            roots += [tensor.plan_capacity] if tensor.plan_capacity else []
            roots += [tensor.refinement.limit] if tensor.refinement else []
        return sizes_in(*roots)
