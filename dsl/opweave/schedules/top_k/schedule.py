"""The region of a ranking: with the short stores behind it that use its ranks, such as a softmax of the best."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ...analysis.conflicts import colliding_loops
from ...analysis.ordering import on_points
from ...analysis.pattern import NoMatch
from ...ir import nodes
from ...ir.nodes import Node, find
from ...ir.program import Loop, Ranking, Stage, Store, sizes_in, tensors_read
from ..along import run_time_count
from ..choices import Config
from ..expected import usual_count
from ..kernel import Kernel
from ..schedule import Region, Schedule, Site
from .config import TopKConfig
from .plan import TopKPlan

_MOST_FOR_A_THREAD = 64  # iterations of a follower, or terms
_START_MICROSECONDS, _ITEMS_PER_MICROSECOND = 3.0, 1e6  # counted from the code, and not fitted


class Rankings(Schedule[Ranking]):
    names = ("top_k",)

    def match(self, stages: Sequence[Stage], at: int) -> Ranking:
        if not isinstance(stage := stages[at], Ranking):
            raise NoMatch("it is no top_k()")
        return stage

    def row_count(self, pattern: Ranking) -> Node:
        return run_time_count(pattern.loops[:-1], pattern.of_items)

    def length(self, pattern: Ranking) -> Node:
        return pattern.most_items

    @property
    def config_types(self) -> tuple[type[Config], ...]:
        return (TopKConfig,)

    def region(self, pattern: Ranking, site: Site) -> Region:
        plan = TopKPlan(site, pattern.loops[:-1], pattern.loops[-1], pattern.of_items, pattern)
        (*first, last), scratch = plan.passes()
        followers = _followers(plan)
        stages: tuple[Stage, ...] = (pattern, *site.behind[: len(followers)])
        estimate = _START_MICROSECONDS + min(plan.point_count, 2**20) * plan.length / _ITEMS_PER_MICROSECOND
        details = [f"keeps the best of each of {plan.config.parts} parts of a row"]
        kernels = [
            Kernel(
                "top_k",
                (pattern,),
                partial(plan.render, one, ()),
                _START_MICROSECONDS,
                details=details,
                scratch=(*scratch,),
            )
            for one in first
        ]
        details = [f"the same team then stores {store.tensor.name}" for store in followers]
        render = partial(plan.render, last, followers)
        return Region.of(
            stages, *kernels, Kernel("top_k", stages, render, estimate, pattern.number, plan, details, site.refusals)
        )


def _followers(plan: TopKPlan) -> list[Store]:
    """With the ranking's loops. They do not depend on the config, so that a sweep keeps the same kernels."""
    site, ranking = plan.site, plan.ranking
    rank = Loop(nodes.var(), ranking.tensor.shape[-1])
    at = (*(loop.var for loop in plan.points), rank.var)
    done = [ranking.of_items, Store((*plan.points, rank), (), ranking.tensor, at, nodes.ZERO, ranking.line)]
    for store, pattern in zip(site.behind, site.patterns[site.at + 1 :]):
        uses_ranks = not {one.tensor for one in done}.isdisjoint(tensors_read(*store.inputs))
        moved = next(on_points(store, plan.points, done), None) if uses_ranks and pattern is None else None
        if not moved or colliding_loops(moved) or _work(moved, plan) > _MOST_FOR_A_THREAD * max(32, plan.usual.team):
            break
        done.append(moved)
    return done[2:]


def _work(store: Store, plan: TopKPlan) -> int:
    """At one point."""
    inner = [loop for loop in store.all_loops if loop not in plan.points]
    nests = [
        [loop for loop in inner if loop.var in (*total.free, total.args[0])] for total in find("reduce", *store.inputs)
    ]
    ranks = dict.fromkeys(sizes_in(plan.ranking.tensor.shape[-1]), plan.ranks)
    return max(usual_count(loops, store.all_loops, ranks, 2**20) for loops in (store.loops[len(plan.points) :], *nests))
