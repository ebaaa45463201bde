"""The region of `loops` that starts at a store: as many of its neighbours as one kernel runs well."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

from ...analysis.bounds import Facts
from ...analysis.chain import Chain
from ...analysis.private import PrivateRun, private_run
from ...analysis.teams import takes_groups
from ...codegen.arguments import Arguments
from ...codegen.module import KernelSource, Launch
from ...codegen.target import Target
from ...ir.nodes import ONE, Node, ceil_div, const, find, make, mul
from ...ir.program import Loop, Store
from ..choices import Misfit
from ..kernel import Kernel
from ..schedule import Region, Site
from .carrying import with_column_sums
from .config import LoopsConfig
from .fusion import aligned
from .map_plan import MapPlan
from .maps import joined, unrolled, without_temps
from .nests import scalar_nest, widened
from .plan import SKELETON, LoopsPlan, iterations, microseconds, usual_width
from .private_hooks import private_hooks
from .team_plan import TeamPlan, outer_variables, worth_sharing

_MOST_STORES = 16  # that are given the same loops
_MOST_FOR_ONE_TEAM = 2**14  # iterations of a store in a kernel without outer loops
_LAST_BOUNDED_BUCKET = 2048
_MOST_STORED_FOR_A_TERM = 4


def loops_region(site: Site) -> Region:
    stores = [site.store, *site.behind]
    if not site.config and (run := private_run(stores, site.stages)):
        return Region.of(run.stores, _private_kernel(run, site))
    plans = sorted(_plans(site, stores), key=lambda plan: -len(plan.stores))
    plan = next((plan for plan in plans if not site.config or plan.accepts(site.config)), None)
    if plan is None:
        assert site.config
        raise Misfit(f"{site.config.FORM} with {site.config} does not fit")
    plan = with_column_sums(plan, stores[len(plan.stores) :]) if isinstance(plan, TeamPlan) else plan
    own, details = tuple(stores[: len(plan.all_stores)]), list(dict.fromkeys(plan.details()))
    details += [f"{tensor.name} never reaches memory" for tensor in plan.private]
    kernel = Kernel(
        "loops", own, plan.render, plan.microseconds, site.store.number, plan, details, site.refusals, (), plan.private
    )
    return Region.of(own, kernel)


def _plans(site: Site, stores: Sequence[Store]) -> Iterator[LoopsPlan]:
    """The longest wins, and of two as long the first."""
    given = site.config if isinstance(site.config, LoopsConfig) else None
    together = list(aligned(stores[:_MOST_STORES]))
    as_written = _team(site, stores, stores)
    for count, variables in filter(None, [as_written]):
        yield TeamPlan(site, stores[:count], given, variables)
    if not worth_sharing(site.store) or not as_written or given:
        yield from _maps(site, stores, together, given)
    for count, variables in filter(None, [_team(site, together, stores)]):
        yield TeamPlan(site, together[:count], given, variables)
    small = list(takewhile(partial(_is_small, site), stores[:_MOST_STORES]))
    if len(small) > 1 and not (site.target.is_cpu or any(find("reduce", *store.inputs) for store in small)):
        yield TeamPlan(site, small, given, frozenset())


def _maps(
    site: Site, stores: Sequence[Store], together: Sequence[Store], given: LoopsConfig | None
) -> Iterator[MapPlan]:
    is_gpu = not site.target.is_cpu
    width = usual_width(stores[:1]) if is_gpu else 1
    nests = (scalar_nest(store, frozenset(), has_atomics=is_gpu) for store in together)
    options = joined(map(unrolled, nests) if is_gpu else nests, width)
    # A store that would cost the others their vectors keeps its own kernel.
    widths = [widened(nest, width).width for nest in options]
    count = max(at + 1 for at, own in enumerate(widths) if own == max(widths))
    for length in dict.fromkeys([count, 1] if given else [count]):
        nest, private = without_temps(options[length - 1], partial(site.is_private, stores=stores[:length]))
        yield MapPlan(site, together[:length], given, nest, private)


def _team(site: Site, stores: Sequence[Store], written: Sequence[Store]) -> tuple[int, frozenset[Node]] | None:
    """How many of the first stores sit in the loops of a shared reduction, and those loops."""
    found, common = None, {loop.var for loop in stores[0].loops}
    for count, (store, outer) in enumerate(zip(stores, outer_variables(stores)), 1):
        common &= {loop.var for loop in store.loops}
        if outer is None or not outer <= common:
            continue
        is_renamed = any(one is not own for one, own in zip(stores[:count], written))
        is_small = count == 1 or outer or all(_is_small(site, one) for one in stores[:count])
        if is_small and (not is_renamed or _loses_nothing(site, stores[:count], outer)):
            found = count, outer
    return found


def _loses_nothing(site: Site, stores: Sequence[Store], outer: frozenset[Node]) -> bool:
    """Whether stores from separate loops keep their teams and most of their threads in one kernel."""
    longest = 1
    for store in stores:
        inner = [total for total in find("reduce", *store.inputs) if not total.free <= outer]
        if inner and (site.target.is_cpu or not takes_groups(store, outer)):
            return False
        loops = [Loop(*total.args[:2]) for total in worth_sharing(store)]
        longest = max([longest, *(iterations(site, [loop], store.all_loops) for loop in loops)])
    rows = ([loop for loop in store.loops if loop.var not in outer] for store in stores)
    return all(iterations(site, loops, stores[0].loops) <= _MOST_STORED_FOR_A_TERM * longest for loops in rows)


def _is_small(site: Site, store: Store) -> bool:
    """Whether one team is enough for it."""
    facts = Facts().within(*store.loops)
    sizes = [facts.ceiling_of_extent(loop.extent) for loop in store.loops]
    is_counted = not isinstance(next(filter(None, site.patterns[site.at :]), None), Chain)
    own = {loop.extent for loop in site.store.loops if is_counted and site.points <= _LAST_BOUNDED_BUCKET}
    is_known = all(size and (size.op == "const" or (size in own and sizes.count(size) == 1)) for size in sizes)
    own_sums = [Loop(*total.args[:2]) for total in find("reduce", *store.inputs) if total.free]
    terms = max((iterations(site, [loop], store.all_loops) for loop in own_sums), default=1)
    return is_known and iterations(site, store.loops) * terms <= _MOST_FOR_ONE_TEAM


def _private_kernel(run: PrivateRun, site: Site) -> Kernel:
    private = tuple(run.inner_axes)
    return Kernel(
        "loops", run.stores, partial(_render_private, run, site.target), microseconds(site, run.stores, private),
        details=[f"a thread keeps its part of {len(private)} temps to itself"], refusals=site.refusals, private=private,
    )  # fmt: skip


def _render_private(run: PrivateRun, target: Target, name: str, arguments: Arguments) -> KernelSource:
    threads, points = 1 if target.is_cpu else 64, mul(*(loop.extent for loop in run.outer))
    blocks = make("min", ceil_div(points, threads), const(target.processors * (4 if target.is_cpu else 1024)))
    return KernelSource(
        name,
        SKELETON,
        {"THREADS": threads, "TEAM": 1, "CLUSTER": 1},
        private_hooks(
            arguments, run, 1 if target.is_cpu else 4, may_unroll=not (target.is_cpu or target.emulates_warps)
        ),
        Launch(make("max", blocks, ONE), threads, uses_warps=False),
        list(dict.fromkeys(store.line.text for store in run.stores)),
    )
