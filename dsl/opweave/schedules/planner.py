"""Cuts a specialized body into kernels, and places each one among its neighbours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..analysis.chain import Chain, chain_form
from ..analysis.contraction import Contraction, NoMatch, describe, normal_form
from ..analysis.dense import dense_product
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..codegen.row_hooks import RowGroups
from ..codegen.target import Target
from ..errors import ScheduleError
from ..ir import nodes
from ..ir.dtypes import I32
from ..ir.groups import buffer_words
from ..ir.nodes import ZERO, Node, Symbol, substitute
from ..ir.program import Body, Grouping, Layout, Stage, Store, Tensor, sizes_in, tensors_read
from . import grouping, library, loops
from .chain import ChainProblem
from .chain_kernels import chain_kernels, prologue_length
from .choices import Config, Overrides, typical_rows
from .matrix import MatrixSchedule, Placement, RowOrder, Wait
from .overlap import first_wait
from .problem import Problem
from .program import Kernel, Program
from .selection import Misfit, Selection, select

_FEW_ROWS = 32  # up to here, grouping inside a kernel costs less than a kernel that sorts
_ANY_ROW = nodes.var()
_FOR_CONTRACTIONS = ("tiled", "stream")
_Form = Contraction | Chain | dict[str, str]  # or why each schedule but `loops` refuses the stage


class Planner:
    def __init__(self, name: str, number: int, body: Body, target: Target, overrides: Overrides) -> None:
        self._name, self._number, self._body, self._target, self._overrides = name, number, body, target, overrides
        self._forms = [self._form_or_reasons(number) for number in range(len(body.stages))]
        self.row_counts = [_row_count(stage, self._forms[at:]) for at, stage in enumerate(body.stages)]

    def _owns_output(self, number: int) -> bool:
        tensor = self._body.stages[number].tensor
        return tensor.role in ("out", "temp") and all(one.tensor is not tensor for one in self._body.stages[:number])

    def _form_or_reasons(self, number: int) -> _Form:
        if not isinstance(store := self._body.stages[number], Store):
            return {}
        try:
            return normal_form(store)
        except NoMatch as reason:
            refusals = dict.fromkeys(_FOR_CONTRACTIONS, str(reason))
        try:
            return chain_form(store, self._owns_output(number))
        except NoMatch as reason:
            return {"chain": str(reason), **refusals}

    def rows(self, sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
        """All that planning takes from the run-time sizes: the bucket of each stage's rows."""
        return tuple(typical_rows(nodes.evaluate(count, sizes)) for count in self.row_counts)

    def program(self, rows: Sequence[int], configs: Mapping[int, Config]) -> Program:
        """Raises Misfit for a config that its stage cannot take."""
        draft = _Draft(self._target, self._overrides, configs)
        for number, (stage, form) in enumerate(zip(self._body.stages, self._forms)):
            if isinstance(stage, Grouping):
                draft.add_grouping(stage)
            elif isinstance(form, dict):
                draft.add_loops(number, stage, rows[number], form)
            elif isinstance(form, Chain):
                draft.add_chain(number, stage, ChainProblem(form, self._target, rows[number]))
            else:
                owns_output = self._owns_output(number)
                problem = Problem(form, self._target, rows[number], self._is_beside_next(number), owns_output)
                draft.add_contraction(number, stage, problem)
        kernels = draft.finished()
        if unused := configs.keys() - {kernel.number for kernel in kernels}:
            raise Misfit(f"stage {min(unused)} takes no config")
        forced = self._overrides.schedule
        if forced and not any(kernel.schedule in (forced, "group") for kernel in kernels):
            reasons = "; ".join(dict.fromkeys(kernel.refusals.get(forced, "") for kernel in kernels))
            raise ScheduleError(f"{self._name}: no stage can take the schedule {forced}: {reasons}")
        scratch = [stage.tensor for kernel in kernels for stage in kernel.stages]
        scratch += [tensor for kernel in kernels for tensor in kernel.scratch]
        tensors = list(dict.fromkeys([*self._body.tensors, *scratch]))
        arguments = Arguments(tensors, self._body.scalars, self._runtime_sizes())
        return Program(self._name, self._target, kernels, arguments, self._body.outputs, self._number)

    def _is_beside_next(self, number: int) -> bool:
        written = [self._body.stages[number].tensor]
        return self._target.is_hopper_or_later and any(
            isinstance(form, Contraction) and first_wait(written, form) == "AT_SIDE"
            for form in self._forms[number + 1 : number + 2]
        )

    def _runtime_sizes(self) -> list[Symbol]:
        roots = [node for stage in self._body.stages for node in stage.inputs]
        for tensor in self._body.tensors:
            roots += tensor.shape
            roots += [tensor.plan_capacity] if tensor.plan_capacity else []
            roots += [tensor.refinement.limit] if tensor.refinement else []
        return sizes_in(*roots)


@dataclass
class _Draft:
    """A program's kernels so far."""

    target: Target
    overrides: Overrides
    configs: Mapping[int, Config]
    kernels: list[Kernel] = field(default_factory=list)
    sorted_by: dict[tuple[Node, Node], RowGroups] = field(default_factory=dict)
    waiting: list[tuple[int, Store, int, dict[str, str]]] = field(default_factory=list)  # for `loops`

    def finished(self) -> tuple[Kernel, ...]:
        self._flush()
        return tuple(self.kernels)

    def add_grouping(self, stage: Grouping) -> None:
        self._flush()
        self.kernels.append(Kernel("group", (stage,), partial(grouping.render, stage, self.target), microseconds=3))

    def add_loops(self, number: int, store: Store, rows: int, refusals: dict[str, str]) -> None:
        self.waiting.append((number, store, rows, refusals))

    def _flush(self) -> None:
        """Neighbouring stages share a `loops` kernel where they can."""
        while self.waiting:
            stores = [store for _, store, _, _ in self.waiting]
            count = next((n for n in range(len(stores), 1, -1) if loops.can_share_kernel(stores[:n])), 1)
            number, _, rows, refusals = self.waiting[0]
            planned = loops.plan(stores[:count], self.target, self.configs.get(number))
            render, details = partial(loops.render, planned), loops.describe_accesses(planned)
            estimate = loops.microseconds(stores[:count], rows)
            self.kernels.append(
                Kernel("loops", tuple(stores[:count]), render, estimate, number, planned, details, refusals)
            )
            del self.waiting[:count]

    def add_chain(self, number: int, store: Store, problem: ChainProblem) -> None:
        refusals = dict.fromkeys(_FOR_CONTRACTIONS, "it is a chain of two contractions")
        selection, refused = select(problem, self.overrides, self.configs.get(number))
        if not selection:
            self.add_loops(number, store, problem.rows, refused | refusals)
            return
        ahead = [earlier for _, earlier, _, _ in self.waiting]
        kept = len(ahead) - prologue_length(ahead, selection)
        # A sweep that tries another form keeps the configs of the kernels ahead.
        if any(earlier in self.configs for earlier, *_ in self.waiting[kept:]):
            kept = len(ahead)
        del self.waiting[kept:]
        self._flush()
        self.kernels += chain_kernels(number, [*ahead[kept:], store], selection, refused | refusals)

    def add_contraction(self, number: int, store: Store, problem: Problem) -> None:
        refusals = {"chain": "it is a single contraction"} if self.overrides.schedule == "chain" else {}
        if store.by_library and (product := dense_product(store)):
            try:
                library.match(product, problem, self.overrides)
            except NoMatch as reason:
                refusals["library"] = str(reason)
            else:
                self._flush()
                self.kernels.append(Kernel("library", (store,), product, library.microseconds(product, problem)))
                return
        selection, refused = select(problem, self.overrides, self.configs.get(number))
        if selection:
            self._flush()
            self._add_matrix_kernel(number, store, selection, refusals | refused)
        else:
            self.add_loops(number, store, problem.rows, refusals | refused)

    def _add_matrix_kernel(
        self, number: int, store: Store, selection: Selection[Problem], refusals: dict[str, str]
    ) -> None:
        problem, schedule, config = selection.problem, selection.schedule, selection.config
        assert isinstance(schedule, MatrixSchedule)
        form, side, has_few_rows = problem.form, problem.form.side, problem.rows <= _FEW_ROWS
        groups = self._groups(form, may_sort=not (schedule.groups_few_rows_itself and has_few_rows))
        order: RowOrder = "PLANNED" if groups else "WINDOW" if form.key else "NATURAL"
        side_groups = None
        if side and side.key and not side.key.stores_unkeyed and schedule.reads_side_groups(problem, config):
            side_groups = self._groups(side, may_sort=not has_few_rows)
        wait: Wait = "AT_START"
        if self.target.is_hopper_or_later and self.kernels and self.kernels[-1].schedule != "library":
            wait = first_wait({stage.tensor for stage in self.kernels[-1].stages}, form, groups, side_groups)
        wait = wait if wait in schedule.waits else "AT_START"

        def render(name: str, arguments: Arguments) -> KernelSource:
            return schedule.render(problem, config, Placement(name, arguments, order, groups, side_groups, wait))

        details = [describe(form), *schedule.describe_accesses(problem, config)]
        details += ["its main product runs beside the kernel ahead"] * (wait == "AT_SIDE")
        self.kernels.append(
            Kernel(schedule.name, (store,), render, selection.microseconds, number, selection, details, refusals)
        )

    def _groups(self, form: Contraction, *, may_sort: bool) -> RowGroups | None:
        """The rows sorted by their key: the caller's plan, an earlier kernel's work, or that of a new one."""
        if not form.key:
            return None
        source, slots = form.key.source, form.key.slots
        if source.op == "load" and source.payload.plan_capacity and source.args == (form.row.var,):
            return RowGroups(source.payload, source.payload.plan_capacity, slots)
        if not may_sort:
            return None
        identity = substitute(source, {form.row.var: _ANY_ROW}), form.row.extent
        if identity not in self.sorted_by or any(tensor.role != "in" for tensor in tensors_read(source)):
            words = buffer_words(form.row.extent, slots)
            buffer = Tensor(f"groups{len(self.kernels)}", I32, (words,), "temp", layout=Layout(0, 4))
            self.sorted_by[identity] = RowGroups(buffer, form.row.extent, slots)
            self.add_grouping(Grouping(form.row, source, slots, form.row.extent, buffer, form.store.line))
        return self.sorted_by[identity]


def _row_count(stage: Stage, forms: Sequence[_Form]) -> Node:
    """`forms` starts with the stage's own. Plain stores count the rows of a chain that they lead to, or else their
    first loop that run-time sizes decide."""
    if isinstance(forms[0], Contraction):
        return forms[0].row.extent
    if isinstance(following := next((form for form in forms if not isinstance(form, dict)), None), Chain):
        return following.row_count
    extents = [loop.extent for loop in stage.loops] if isinstance(stage, Store) else []
    return next((size for size in extents if sizes_in(size) and not size.free and nodes.is_data_free(size)), ZERO)
