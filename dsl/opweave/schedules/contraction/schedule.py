"""A contraction's region, and its kernel's place among its neighbours."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import dropwhile

from ...analysis.contraction import Contraction, as_contraction, describe
from ...analysis.dense import dense_product
from ...analysis.depth_keys import DepthKey
from ...analysis.followers import with_followers, without_temp
from ...analysis.nests import owns_output
from ...analysis.pattern import NoMatch
from ...analysis.row_keys import RowKey
from ...analysis.twins import paired
from ...codegen.arguments import Arguments
from ...codegen.module import KernelSource
from ...codegen.row_hooks import RowGroups
from ...ir import nodes
from ...ir.dtypes import I32
from ...ir.groups import TILE_HEIGHTS, buffer_words
from ...ir.nodes import ZERO, Node, substitute
from ...ir.program import Grouping, Layout, Loop, Stage, Store, Tensor, tensors_read, written_by
from ..choices import Misfit
from ..expected import expected
from ..kernel import Kernel
from ..schedule import Draft, Refused, Region, Schedule, Site, store_at
from ..selection import Selection
from . import library
from .estimates import Counts
from .grouping import Sort, listing
from .keyed import KeyedWarpgroups
from .matrix import MatrixForm, Placement, RowOrder, Wait
from .overlap import may_be_written, safe_waits
from .problem import MatrixProblem, lies_along_rows
from .stream import Stream
from .stream_cpu import StreamCpu
from .tiled import Tiled
from .traffic import Traffic
from .transposed import TransposedWarpgroups
from .warpgroups import TiledWarpgroups

_FEW_ROWS = 32  # up to here, grouping inside a kernel costs less than a kernel that sorts
_MOST_BESIDE_A_KEY = 512  # rows. With more, a product by key leaves no room on its processors
_MOST_BESIDE = 2048  # likewise for any product. The one ahead then fills the device, and hides behind nothing
_ANY_ROW = nodes.var()


class Groupings(Schedule[Grouping]):
    names = ()

    def match(self, stages: Sequence[Stage], at: int) -> Grouping:
        if not isinstance(stage := stages[at], Grouping):
            raise NoMatch
        return stage

    def row_count(self, pattern: Grouping) -> Node:
        return ZERO

    def region(self, pattern: Grouping, site: Site) -> Region:
        return Region.of([pattern], *Sort(pattern, site.target).kernels)


class Contractions(Schedule[Contraction]):
    names = ("tiled", "stream")
    forms = (TransposedWarpgroups(), TiledWarpgroups(), KeyedWarpgroups(), Tiled(), Stream(), StreamCpu())

    def match(self, stages: Sequence[Stage], at: int) -> Contraction:
        store = store_at(stages, at)
        return as_contraction(store)

    def row_count(self, pattern: Contraction) -> Node:
        return pattern.row.extent

    def slot_count(self, pattern: Contraction) -> Node:
        keys = pattern.depth_key, pattern.key, pattern.side and pattern.side.key
        return next((key.slots for key in keys if key), ZERO)

    def length(self, pattern: Contraction) -> Node:
        return (pattern.depth_ceiling or ZERO) if pattern.depth_key or lies_along_rows(pattern) else ZERO

    def region(self, pattern: Contraction, site: Site) -> Region:
        store = site.store
        ahead, behind = _beside(site, site.at - 1)[0] if site.at else None, _beside(site, site.at)[1]
        rows = expected(pattern.row.extent) if _is_a_weight(pattern) else site.points
        problem = MatrixProblem(
            pattern, site.slots, site.length, ahead=ahead, behind=behind, target=site.target, rows=rows
        )
        refusals = {"chain": "it is a single contraction"} if site.overrides.schedule == "chain" else {}
        if store.by_library and (product := dense_product(store)):
            try:
                library.match(product, problem, site.overrides)
                counts = library.counts(product, problem)
                return Region.of(
                    [store], Kernel("library", (store,), product, counts.microseconds, counted=lambda *_: counts)
                )
            except NoMatch as reason:
                refusals["library"] = str(reason)
        *joined, plain = _ways(pattern, site)
        for way in joined:
            with suppress(Refused, Misfit):
                return self._region(replace(problem, pattern=way), site, refusals)
        return self._region(replace(problem, pattern=plain), site, refusals)

    def _region(self, problem: MatrixProblem, site: Site, refusals: dict[str, str]) -> Region:
        written = problem.pattern.written
        stores = (site.store, *site.behind[: len(written) - (site.store.tensor in written)])
        private = (site.store.tensor,) * (site.store.tensor not in written)
        problem = replace(problem, owns_output=owns_output(site.stages, site.at + len(private)))
        return Region(stores, _Placing(stores, *self._select(problem, site, refusals), private).add_to)


def _is_a_weight(pattern: Contraction) -> bool:
    """Then its rows are no tokens, and need no bucket."""
    return pattern.row.extent.op == "const" and lies_along_rows(pattern)


def _ways(pattern: Contraction, site: Site) -> Iterator[Contraction]:
    """To run it, from the one that joins the most."""
    behind = site.behind if owns_output(site.stages, site.at) else []
    # Only many rows make a product large enough to be worth the forms that can reduce its columns.
    may_reduce = site.target.has_tensor_cores and (site.rows > _FEW_ROWS or site.overrides.batch_invariant)
    for one in filter(None, [paired(pattern) if site.target.has_warpgroups else None, pattern]):
        for reduces in dict.fromkeys([may_reduce, False]):
            joined = with_followers(one, site.store, behind, may_reduce=reduces)
            if count := len(joined.followers):
                yield (
                    without_temp(joined)
                    if site.is_private(site.store.tensor, [site.store, *behind[:count]])
                    else joined
                )
        yield one


def _beside(site: Site, first: int) -> tuple[Contraction | None, Contraction | None]:
    """The products at that stage and the next, if they run at the same time."""
    ahead, behind = [*site.patterns[first : first + 2], None, None][:2]
    if not (site.target.starts_early and isinstance(ahead, Contraction) and isinstance(behind, Contraction)):
        return None, None
    if site.points > (_MOST_BESIDE_A_KEY if behind.key else _MOST_BESIDE):
        return None, None
    return (ahead, behind) if "AT_SIDE" in safe_waits([ahead.store.tensor].__contains__, behind) else (None, None)


@dataclass(frozen=True)
class _Placing:
    stores: tuple[Store, ...]
    selection: Selection[MatrixProblem]
    refusals: dict[str, str]
    private: tuple[Tensor, ...] = ()

    def add_to(self, draft: Draft) -> None:
        selection = self.selection
        problem, form, config = selection.problem, selection.form, selection.config
        assert isinstance(form, MatrixForm)
        pattern, side, has_few_rows = problem.pattern, problem.pattern.side, problem.rows <= _FEW_ROWS
        # Where a key has several indices, rows that are fewer than its values seldom share one.
        is_sparse = bool(pattern.key and pattern.key.implied) and 2 * problem.rows <= problem.slots
        may_sort = not (form.groups_rows_itself(problem, config) and (has_few_rows or is_sparse))
        groups = self._groups(draft, pattern, form.height(config), may_sort=may_sort)
        order: RowOrder = "PLANNED" if groups else "WINDOW" if pattern.key else "NATURAL"
        side_groups = None
        if side and side.key and not side.key.stores_unkeyed and form.reads_side_groups(problem, config):
            side_groups = self._groups(draft, side, TILE_HEIGHTS[0], may_sort=not has_few_rows)
        wait: Wait = (
            "AT_START" if pattern.depth_key else self._wait(draft.kernels, form.waits(problem), groups, side_groups)
        )
        items = self._items(draft, pattern.depth_key) if pattern.depth_key else None

        def render(name: str, arguments: Arguments) -> KernelSource:
            source = form.render(problem, config, Placement(name, arguments, order, groups, side_groups, wait, items))
            return replace(source, citations=list(dict.fromkeys(store.line.text for store in self.stores)))

        def counts(traffic: Traffic, slots: int) -> Counts:
            traffic = traffic.split(slots) if pattern.key and pattern.key.implied else traffic
            return form.counts(replace(problem, traffic=traffic, rows=sum(traffic.counts)), config)

        details = [describe(pattern), *form.describe_accesses(problem, config)]
        details += ["its main product runs beside the kernel ahead"] * (wait == "AT_SIDE")
        estimate, number = selection.microseconds, self.stores[0].number
        kernel = Kernel(form.name, self.stores, render, estimate, number, selection, details, self.refusals)
        draft.kernels.append(replace(kernel, private=self.private, counted=counts))

    def _wait(self, kernels: list[Kernel], wanted: Sequence[Wait], *groups: RowGroups | None) -> Wait:
        """Where it starts with frozen tensors alone, a `loops` kernel ahead lets it start at once."""
        pattern = self.selection.problem.pattern
        if not self.selection.problem.target.starts_early:
            return "AT_START"
        ahead, safe = kernels[-1] if kernels else None, safe_waits(may_be_written, pattern, *groups)
        if ahead and ahead.schedule == "loops" and safe.intersection(wanted):
            kernels[-1] = replace(ahead, releases_next=True)
        elif ahead and _may_be_overlapped(ahead):
            safe = safe_waits(written_by(ahead.stages).__contains__, pattern, *groups)
        return next((wait for wait in wanted if wait in safe), "AT_START")

    def _groups(self, draft: Draft, pattern: Contraction, height: int, *, may_sort: bool) -> RowGroups | None:
        if not pattern.key or not (may_sort or _plan_of(pattern.row, pattern.key)):
            return None
        groups = self._sorted(draft, pattern.row, pattern.key, self.selection.problem.rows, bool(pattern.side))
        draft.kernels[:] = (listing(kernel, groups, [height]) for kernel in draft.kernels)
        return groups

    def _items(self, draft: Draft, key: DepthKey) -> RowGroups:
        problem = self.selection.problem
        return self._sorted(draft, key.items, key, problem.depth * problem.slots, has_side=False)

    def _sorted(self, draft: Draft, row: Loop, key: RowKey | DepthKey, rows: int, has_side: bool) -> RowGroups:
        """The rows sorted by their key: the caller's plan, an earlier kernel's work, or that of a new one."""
        if plan := _plan_of(row, key):
            return plan
        source, slots = key.source, key.slots
        identity = substitute(source, {row.var: _ANY_ROW}), row.extent, slots
        if identity not in draft.sorted_by or _is_stale(draft.kernels, draft.sorted_by[identity], source):
            words = buffer_words(row.extent, slots)
            buffer = Tensor(f"groups{len(draft.kernels)}", I32, (words,), "temp", layout=Layout(0, 4))
            draft.sorted_by[identity] = RowGroups(buffer, row.extent, slots)
            stage = Grouping(row, source, slots, row.extent, buffer, self.stores[0].line)
            # Behind the kernel that writes a side sum's operand, it would keep the main product waiting for that.
            last = draft.kernels[-1:] if has_side else []
            is_ready = last and not written_by(last[0].stages).intersection(tensors_read(source))
            at = len(draft.kernels) - bool(is_ready)
            draft.kernels[at:at] = Sort(stage, self.selection.problem.target, frozenset(), rows).kernels
        return draft.sorted_by[identity]


def _plan_of(row: Loop, key: RowKey | DepthKey) -> RowGroups | None:
    source = key.source
    is_plan = source.op == "load" and source.payload.plan_capacity and source.args == (row.var,)
    return RowGroups(source.payload, source.payload.plan_capacity, key.slots) if is_plan else None


def _is_stale(kernels: Sequence[Kernel], groups: RowGroups, key: Node) -> bool:
    """Whether a kernel since the sort has written what the key is read from."""
    stages = [stage for kernel in kernels for stage in kernel.stages]
    since = dropwhile(lambda stage: groups.tensor not in stage.written, stages)
    return bool(written_by(list(since)).intersection(tensors_read(key)))


def _may_be_overlapped(kernel: Kernel) -> bool:
    """A kernel that may have no blocks is skipped then, and the next would run beside an earlier one."""
    return kernel.schedule not in ("library", "sort", "scatter", "gather")
