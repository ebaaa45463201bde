"""A ranking's config and its kernels. A block takes a row, or a part of one whose best a second kernel ranks again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from types import MappingProxyType

from ...analysis.access import run_along
from ...analysis.bounds import Facts
from ...analysis.nests import boxed
from ...analysis.safety import validity
from ...analysis.specialize import contiguous_layout
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource
from ...codegen.row_hooks import unflatten
from ...codegen.sweeps import Sweep, has_inner_loop, packs_of
from ...ir import nodes
from ...ir.dtypes import I64
from ...ir.nodes import ZERO, Node, add, all_of, const, find, make, mul, substitute
from ...ir.program import Loop, Ranking, Store, Tensor
from ...ir.standings import LAST
from ..along import AlongPlan, in_parts
from ..choices import Config
from ..costs import power_of_two
from ..expected import expected
from ..loops.config import LoopsConfig
from ..loops.plan import WITH_ARRAYS, run_hooks, team_source
from ..loops.team_hooks import write_stores

_SKELETON = WITH_ARRAYS.including("common/standings.h", "common/best.h")
_ITEMS_OF_A_THREAD, _USUAL_BLOCK, _LARGE_BLOCK, _BLOCKS_FOR_A_PROCESSOR = 16, 256, 512, 4
_USUAL_RANKS, _MOST_RANKS = 64, 2048  # the most that one pass over a row gives


@dataclass(frozen=True)
class TopKConfig(Config):
    threads: int
    width: int  # lanes of a vector
    parts: int = 1  # of a row, each with a block of its own

    FORM = "top_k"
    SPACE = MappingProxyType({
        "threads": (1, 32, 64, 128, 256, 512), "width": (1, 2, 4, 8, 16), "parts": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    })  # fmt: skip


@dataclass(frozen=True)
class Pass:
    """One kernel: for each point, the highest values of `standing` along `items` go to `target`."""

    points: Sequence[Loop]
    items: Loop
    standing: Node
    ranks: Loop
    target: Node
    config: TopKConfig


@dataclass(frozen=True)
class TopKPlan(AlongPlan[TopKConfig]):
    ranking: Ranking

    @property
    def ranks(self) -> int:
        """To expect."""
        return expected(self.ranking.tensor.shape[-1], _USUAL_RANKS)

    @property
    def ranks_of_a_pass(self) -> int:
        return self._capacity(self.config.threads) // 2

    def _capacity(self, threads: int) -> int:
        return max(2 * threads, 64, 2 * min(power_of_two(self.ranks), _MOST_RANKS))

    @cached_property
    def _widest(self) -> int:
        item, standing = self.along.var, self.ranking.standing
        runs = [load for load in find("load", standing) if (run := run_along(load, item)) and run.contiguous]
        return 1 if has_inner_loop(item, standing) else 16 // max((one.payload.element.size for one in runs), default=4)

    def _for_rows_of(self, length: int, widest: int, parts: int = 1) -> TopKConfig:
        target = self.site.target
        if target.is_cpu:
            return TopKConfig(1, widest, parts)
        threads = min(power_of_two(length / _ITEMS_OF_A_THREAD), _USUAL_BLOCK)
        threads = max(32, threads, min(power_of_two(self.ranks), _LARGE_BLOCK))
        threads = min(threads, 64) if target.emulates_warps else threads
        return TopKConfig(threads, min(widest, power_of_two(length / threads)), parts)

    @cached_property
    def usual(self) -> TopKConfig:
        target = self.site.target
        wanted = target.processors * (1 if target.is_cpu else _BLOCKS_FOR_A_PROCESSOR) / self.point_count
        most = min(self.length / (_USUAL_BLOCK * _ITEMS_OF_A_THREAD), self.length / self.ranks / 8, wanted)
        parts = min(power_of_two(most), TopKConfig.SPACE["parts"][-1]) if most > 2 else 1
        return self._for_rows_of(ceil(self.length / parts), self._widest, parts)

    def _takes(self, config: TopKConfig) -> bool:
        return (config.threads == 1) == self.site.target.is_cpu and config.width <= self._widest

    def passes(self) -> tuple[list[Pass], list[Tensor]]:
        """With the scratch between them. A score that meets a bad value comes last."""
        config, tensor, item = self.config, self.ranking.tensor, self.along.var
        box, guards = boxed(list(self.points), self.store)
        items = Loop(item, make("where", all_of(guards), self.along.extent, ZERO))
        is_good = all_of(validity(self.ranking.standing, Facts().within(*self.ranking.loops)))
        standing, ranks = (
            make("where", is_good, self.ranking.standing, make("sub", LAST, item)),
            Loop(nodes.var("rank"), tensor.shape[-1]),
        )
        point = [loop.var for loop in box]
        whole = Pass(box, items, standing, ranks, make("load", *point, ranks.var, payload=tensor), config)
        if config.parts == 1:
            return [whole], []
        part, count = Loop(nodes.var("part"), const(config.parts)), mul(const(config.parts), ranks.extent)
        scratch = Tensor(f"{tensor.name}_of_parts", I64, (*tensor.shape[:-1], count), "temp")
        scratch.layout = contiguous_layout(scratch)
        own, position = in_parts(items, part, config.width)
        kept = make("load", *point, add(mul(part.var, ranks.extent), ranks.var), payload=scratch)
        first = Pass([*box, part], own, substitute(standing, {item: position}), ranks, kept, config)
        again, merging = Loop(nodes.var("item"), count), self._for_rows_of(config.parts * self.ranks, 2)
        last = replace(whole, items=again, standing=make("load", *point, again.var, payload=scratch), config=merging)
        return [first, last], [scratch]

    def render(self, own: Pass, followers: Sequence[Store], name: str, arguments: Arguments) -> KernelSource:
        threads, target = own.config.threads, self.site.target
        function, points = Function(arguments, Facts().within(*own.points)), mul(*(loop.extent for loop in own.points))
        unflatten(function, own.points, "point")
        capacity = self._capacity(threads)
        with function.block("", fence=True):
            _write_ranks(function, own, capacity)
        if followers:
            function.line("team.sync();")
            write_stores(function, followers, frozenset(loop.var for loop in own.points), threads, 1, target)
        hooks = run_hooks(arguments, points, function, [f"Best<{threads}, {capacity}>::Shared best"])
        config, stores = LoopsConfig(threads, threads, own.config.width), [self.store, *followers]
        return team_source(name, config, target, stores, hooks, points, _SKELETON, 80, 8 * capacity + 16)


def _write_ranks(function: Function, own: Pass, capacity: int) -> None:
    threads, width, items = own.config.threads, own.config.width, own.items
    needed = ceil(items.extent.payload / threads / width) if items.extent.op == "const" else _ITEMS_OF_A_THREAD
    turns = 1 if has_inner_loop(items.var, own.standing) else max(1, min(needed, _ITEMS_OF_A_THREAD // width))
    takes_one_pass = own.ranks.extent.op == "const" and own.ranks.extent.payload <= capacity // 2
    function.line(f"Best<{threads}, {capacity}> best{{arrays.best}};")
    count = function.value(own.ranks.extent)
    with function.block(f"for (int done = 0; done < {count}; done += best.MOST)", pragma="unroll 1"):
        function.line(f"best.start(team, {count} - done);")
        sweep = Sweep(function, items, threads, width, turns, items.extent.op == "const" and needed <= turns)
        runs = [
            load for load in find("load", own.standing) if load.free <= {items.var, *(one.var for one in own.points)}
        ]
        with sweep.rounds():
            arrays = sweep.fetch([load for load in runs if run_along(load, items.var)])
            function.line(f"Pack<i64, {width}> standings[{turns}]{{}};")
            with sweep.each_turn() as code:
                standing = code.settled(own.standing)
                with code.each(packs_of(code, arrays, own.standing)) as live:
                    live = code.lanes.any_live if code.lanes.whole else live
                    function.line(f"standings[turn].set(i, {live} ? {function.value(standing)} : NO_STANDING);")
            function.line(f"best.add(team, standings, {'false' if takes_one_pass else 'done > 0'});")
        function.line("best.finish(team);")
        with function.block(f"for (int rank = team.member; rank < best.wanted; rank += {threads})"):
            function.facts = function.facts.within(own.ranks)
            function.know(own.ranks.var, "(done + rank)")
            function.line("{}[{}] = best[rank];".format(*function.element(own.target)))
