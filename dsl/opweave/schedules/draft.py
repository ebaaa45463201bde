"""Cuts stages into kernels, and places each one among its neighbours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile

from ..analysis.contraction import Contraction, NoMatch, describe
from ..analysis.dense import dense_product
from ..analysis.gather import Gather
from ..analysis.private import PrivateRun, private_run
from ..analysis.scatter import Scatter
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..codegen.row_hooks import RowGroups
from ..codegen.target import Target
from ..ir import nodes
from ..ir.dtypes import I32
from ..ir.groups import buffer_words
from ..ir.nodes import Node, substitute
from ..ir.program import Grouping, Layout, Sorting, Stage, Store, Tensor, tensors_read
from . import grouping, library, loops
from .chain import ChainProblem
from .chain_kernels import chain_kernels, prologue_length
from .choices import Config, Overrides
from .gather import GatherConfig, Gathering, GatherProblem, ScatterProblem
from .matching import FOR_CONTRACTIONS
from .matrix import MatrixSchedule, Placement, RowOrder, Wait
from .overlap import may_be_written, safe_waits
from .problem import Problem
from .program import Kernel
from .selection import Selection, select
from .sorting import sorting_kernel

_FEW_ROWS = 32  # up to here, grouping inside a kernel costs less than a kernel that sorts
_MOST_BUCKETS_A_ROW = 1024  # a scatter visits every bucket
_ANY_ROW = nodes.var()


@dataclass
class Draft:
    """A program's kernels so far."""

    stages: Sequence[Stage]
    target: Target
    overrides: Overrides
    configs: Mapping[int, Config]
    kernels: list[Kernel] = field(default_factory=list)
    sorted_by: dict[tuple[Node, Node], RowGroups] = field(default_factory=dict)
    waiting: list[tuple[Store, int, dict[str, str]]] = field(default_factory=list)  # for `loops`

    def finished(self) -> tuple[Kernel, ...]:
        self._flush()
        return tuple(self.kernels)

    def add_grouping(self, stage: Grouping) -> None:
        self._flush()
        self.kernels.append(Kernel("group", (stage,), partial(grouping.render, stage, self.target), microseconds=3))

    def add_sorting(self, stage: Sorting, rows: int, schedule: str) -> None:
        self._flush()
        self.kernels.append(sorting_kernel(stage, self.target, rows, schedule))

    def add_gather(self, store: Store, form: Gather, rows: int) -> None:
        selection, refusals = select(
            GatherProblem(form, self.target, rows), self.overrides, self.configs.get(store.number)
        )
        if selection:
            self._add_gathering_kernel((store,), selection, refusals)
        else:
            self.add_loops(store, rows, refusals)

    def add_scatter(self, store: Store, form: Scatter, rows: int) -> None:
        is_filled = form.storing and self.waiting and self.waiting[-1][0].number not in self.configs
        capacity, is_asked_for = form.sorting.capacity, self.overrides.schedule or store.number in self.configs
        is_asked_for = is_asked_for or self.overrides.batch_invariant  # `loops` rounds after each term
        if not (is_filled or is_asked_for) and capacity.op == "const" and capacity.payload > _MOST_BUCKETS_A_ROW * rows:
            self.add_loops(store, rows, {"scatter": "the table is far larger than what is added to it"})
            return
        problem: GatherProblem = ScatterProblem(
            form.storing if form.storing and is_filled else form.adding, self.target, rows
        )
        selection, refusals = select(problem, self.overrides, self.configs.get(store.number))
        if not selection:
            self.add_loops(store, rows, refusals)
            return
        stores = (self.waiting.pop()[0], store) if is_filled else (store,)
        self.add_sorting(form.sorting, rows, "scatter")
        self._add_gathering_kernel(stores, selection, refusals)

    def _add_gathering_kernel(
        self, stores: tuple[Store, ...], selection: Selection[GatherProblem], refusals: dict[str, str]
    ) -> None:
        problem, schedule, config = selection.problem, selection.schedule, selection.config
        assert isinstance(schedule, Gathering) and isinstance(config, GatherConfig)
        render, details = partial(schedule.render, problem, config), schedule.details(problem)
        self._flush()
        self.kernels.append(
            Kernel(
                schedule.name, stores, render, selection.microseconds, stores[-1].number, selection, details, refusals
            )
        )

    def add_loops(self, store: Store, rows: int, refusals: dict[str, str]) -> None:
        self.waiting.append((store, rows, refusals))

    def _flush(self) -> None:
        """Neighbouring stages share a `loops` kernel where they can."""
        while self.waiting:
            stores = [store for store, _, _ in self.waiting]
            if run := private_run(stores, self.stages):
                self._add_private(run)
                continue
            # A store that a tuning table has a config for keeps its own kernel.
            free = [stores[0], *takewhile(lambda store: store.number not in self.configs, stores[1:])]
            count = max(loops.sharing_a_kernel(stores), loops.sharing_points(free, self.target))
            store, rows, refusals = self.waiting[0]
            planned = loops.plan(stores[:count], self.target, self.configs.get(store.number))
            render, details = partial(loops.render, planned), loops.describe_accesses(planned)
            estimate = loops.microseconds(stores[:count], rows)
            self.kernels.append(
                Kernel("loops", tuple(stores[:count]), render, estimate, store.number, planned, details, refusals)
            )
            del self.waiting[:count]

    def _add_private(self, run: PrivateRun) -> None:
        _, rows, refusals = self.waiting[0]
        self.kernels.append(
            Kernel(
                "loops", run.stores, partial(loops.render_private, run, self.target),
                loops.microseconds(run.stores[-1:], rows), refusals=refusals, private=tuple(run.inner_axes),
                details=[f"a thread keeps its part of {len(run.inner_axes)} temps to itself"],
            )
        )  # fmt: skip
        del self.waiting[: len(run.stores)]

    def add_chain(self, store: Store, problem: ChainProblem) -> None:
        refusals = dict.fromkeys(FOR_CONTRACTIONS, "it is a chain of two contractions")
        selection, refused = select(problem, self.overrides, self.configs.get(store.number))
        if not selection:
            self.add_loops(store, problem.rows, refused | refusals)
            return
        ahead = [earlier for earlier, _, _ in self.waiting]
        kept = len(ahead) - prologue_length(ahead, selection)
        # A sweep that tries another form keeps the configs of the kernels ahead.
        if any(earlier.number in self.configs for earlier in ahead[kept:]):
            kept = len(ahead)
        del self.waiting[kept:]
        self._flush()
        self.kernels += chain_kernels([*ahead[kept:], store], selection, refused | refusals)

    def add_contraction(self, store: Store, problem: Problem) -> None:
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
        selection, refused = select(problem, self.overrides, self.configs.get(store.number))
        if selection:
            self._flush()
            self._add_matrix_kernel(store, selection, refusals | refused)
        else:
            self.add_loops(store, problem.rows, refusals | refused)

    def _add_matrix_kernel(self, store: Store, selection: Selection[Problem], refusals: dict[str, str]) -> None:
        problem, schedule, config = selection.problem, selection.schedule, selection.config
        assert isinstance(schedule, MatrixSchedule)
        form, side, has_few_rows = problem.form, problem.form.side, problem.rows <= _FEW_ROWS
        groups = self._groups(form, may_sort=not (schedule.groups_few_rows_itself and has_few_rows))
        order: RowOrder = "PLANNED" if groups else "WINDOW" if form.key else "NATURAL"
        side_groups = None
        if side and side.key and not side.key.stores_unkeyed and schedule.reads_side_groups(problem, config):
            side_groups = self._groups(side, may_sort=not has_few_rows)
        wait = self._wait(schedule.waits(problem), form, groups, side_groups)

        def render(name: str, arguments: Arguments) -> KernelSource:
            return schedule.render(problem, config, Placement(name, arguments, order, groups, side_groups, wait))

        details = [describe(form), *schedule.describe_accesses(problem, config)]
        details += ["its main product runs beside the kernel ahead"] * (wait == "AT_SIDE")
        self.kernels.append(
            Kernel(schedule.name, (store,), render, selection.microseconds, store.number, selection, details, refusals)
        )

    def _wait(self, wanted: Sequence[Wait], form: Contraction, *groups: RowGroups | None) -> Wait:
        """Where it starts with frozen tensors alone, a `loops` kernel ahead lets it start at once."""
        if not self.target.is_hopper_or_later:
            return "AT_START"
        ahead, safe = self.kernels[-1] if self.kernels else None, safe_waits(may_be_written, form, *groups)
        if ahead and ahead.schedule == "loops" and safe.intersection(wanted):
            self.kernels[-1] = replace(ahead, releases_next=True)
        elif ahead and _may_be_overlapped(ahead):
            safe = safe_waits({stage.tensor for stage in ahead.stages}.__contains__, form, *groups)
        return next((wait for wait in wanted if wait in safe), "AT_START")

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


def _may_be_overlapped(kernel: Kernel) -> bool:
    """A kernel that may have no blocks is skipped then, and the next would run beside an earlier one."""
    return kernel.schedule not in ("library", "sort", "scatter", "gather") and not kernel.private
