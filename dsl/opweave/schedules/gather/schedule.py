"""The regions of sorts, gathers and scatters. A scatter's takes a fill with zeros just ahead of it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...analysis.gather import Gather, as_gather, is_sparse, reads_a_sort
from ...analysis.pattern import NoMatch
from ...analysis.scatter import Scatter, as_scatter
from ...ir.nodes import Node, find
from ...ir.program import Sorting, Stage, Store
from ..kernel import Kernel
from ..schedule import Refused, Region, Schedule, Site, store_at
from ..selection import Selection
from .forms import GatherConfig, Gathering, GatherProblem, Scattering, ScatterProblem, row_count
from .sorting import sorting_kernel

_MOST_BUCKETS_A_ROW = 1024  # a scatter visits every bucket


class Sortings(Schedule[Sorting]):
    names = ()

    def match(self, stages: Sequence[Stage], at: int) -> Sorting:
        if not isinstance(stage := stages[at], Sorting):
            raise NoMatch
        return stage

    def row_count(self, pattern: Sorting) -> Node:
        return pattern.loops[-1].extent

    def region(self, pattern: Sorting, site: Site) -> Region:
        return Region.of([pattern], sorting_kernel(pattern, site.target, site.rows, "sort"))


class Gathers(Schedule[Gather]):
    names = ("gather",)
    forms = (Gathering(),)

    def match(self, stages: Sequence[Stage], at: int) -> Gather:
        store = store_at(stages, at)
        if not (is_sparse(pattern := as_gather(store)) or reads_a_sort(store)):
            raise NoMatch("no index tensor chooses the rows that it sums")
        return pattern

    def comes_first(self, stage: Stage) -> bool:
        """These may be contractions or chains too, but few of their terms count: a bucket's, or those with a match."""
        if not isinstance(stage, Store):
            return False
        tested = find("reduce", *(choice.args[0] for choice in find("where", stage.value)))
        return reads_a_sort(stage) or any(total.kind == "int" for total in tested)

    def row_count(self, pattern: Gather) -> Node:
        return row_count(pattern)

    def region(self, pattern: Gather, site: Site) -> Region:
        problem = GatherProblem(pattern, target=site.target, rows=site.rows)
        return Region.of([site.store], _kernel((site.store,), *self._select(problem, site, {})))


class Scatters(Schedule[Scatter]):
    names = ("scatter",)
    forms = (Scattering(),)

    def match(self, stages: Sequence[Stage], at: int) -> Scatter:
        store = store_at(stages, at)
        return as_scatter(store, stages[at - 1] if at else None, f"_of_{at}")

    def row_count(self, pattern: Scatter) -> Node:
        return pattern.sorting.loops[-1].extent

    def region(self, pattern: Scatter, site: Site) -> Region:
        fill, capacity = site.ahead[-1:] if pattern.storing else [], pattern.sorting.capacity
        # `loops` rounds after each term, so its bits differ.
        is_asked_for = site.overrides.schedule or site.config or site.overrides.batch_invariant
        if not (fill or is_asked_for) and capacity.op == "const" and capacity.payload > _MOST_BUCKETS_A_ROW * site.rows:
            raise Refused({"scatter": "the table is far larger than what is added to it"})
        summing, stores = pattern.storing if pattern.storing and fill else pattern.adding, (*fill, site.store)
        problem: GatherProblem = ScatterProblem(summing, target=site.target, rows=site.rows)
        sorting = sorting_kernel(pattern.sorting, site.target, site.rows, "scatter")
        return Region.of(stores, sorting, _kernel(stores, *self._select(problem, site, {})))


def _kernel(stores: tuple[Store, ...], selection: Selection[GatherProblem], refusals: dict[str, str]) -> Kernel:
    problem, form, config = selection.problem, selection.form, selection.config
    assert isinstance(form, Gathering) and isinstance(config, GatherConfig)
    render, details = partial(form.render, problem, config), form.details(problem)
    return Kernel(form.name, stores, render, selection.microseconds, stores[-1].number, selection, details, refusals)
