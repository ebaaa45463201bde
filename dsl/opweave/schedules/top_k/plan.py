"""A ranking's kernels. A block takes a row, or a part of one whose best a second kernel ranks again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

from ...analysis.access import run_along
from ...analysis.bounds import Facts
from ...analysis.limits import MOST_SIZE
from ...analysis.nests import boxed
from ...analysis.safety import validity
from ...analysis.specialize import contiguous_layout
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource
from ...codegen.row_hooks import unflatten
from ...codegen.sweeps import has_inner_loop
from ...ir import nodes
from ...ir.dtypes import I64
from ...ir.nodes import ZERO, add, all_of, const, find, make, mul, substitute
from ...ir.program import Loop, Ranking, Store, Tensor
from ...ir.standings import LAST
from ..along import AlongPlan, in_parts
from ..costs import power_of_two
from ..expected import expected
from ..loops.config import LoopsConfig
from ..loops.plan import SKELETON, WITH_ARRAYS, run_hooks, team_source
from ..loops.team_hooks import write_stores
from .config import TopKConfig
from .hooks import ITEMS_OF_A_THREAD, Pass, write_from_list, write_from_registers

_USUAL_BLOCK, _LARGE_BLOCK, _BLOCKS_FOR_A_PROCESSOR = 256, 512, 2
_FEW_RANKS, _BLOCK_OF_TEAMS, _THREADS_FOR_A_PROCESSOR = 16, 128, 128
_USUAL_RANKS, _MOST_RANKS = 64, 2048  # the most that one pass over a row gives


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
            return TopKConfig(1, 1, widest, parts)
        threads = min(power_of_two(length / ITEMS_OF_A_THREAD), _USUAL_BLOCK)
        threads = max(32, threads, min(power_of_two(self.ranks), _LARGE_BLOCK))
        threads = min(threads, 64) if target.emulates_warps else threads
        return TopKConfig(threads, threads, min(widest, power_of_two(length / threads)), parts)

    def _for_short_rows(self) -> TopKConfig:
        target = self.site.target
        wanted = min(power_of_two(target.processors * _THREADS_FOR_A_PROCESSOR / self.point_count), 32)
        items = min(ITEMS_OF_A_THREAD, target.most_held_words // 4)
        team = max(power_of_two(self._longest / items), min(wanted, power_of_two(self._longest / 2)))
        team, threads = (min(team, 16), 32) if target.emulates_warps else (min(team, 32), _BLOCK_OF_TEAMS)
        return TopKConfig(threads, team, min(self._widest, power_of_two(self._longest / team)))

    @property
    def _longest(self) -> int:
        most = self.ranking.most_items
        return max(1, most.payload) if most.op == "const" else MOST_SIZE

    @cached_property
    def usual(self) -> TopKConfig:
        target = self.site.target
        short = self._for_short_rows()  # a whole warp is faster with a list
        if self._takes(short) and short.team < 32 and self.ranks <= _FEW_RANKS:
            return short
        wanted = target.processors * (1 if target.is_cpu else _BLOCKS_FOR_A_PROCESSOR) / self.point_count
        most = min(self.length / (_USUAL_BLOCK * ITEMS_OF_A_THREAD), self.length / self.ranks / 8, wanted)
        parts = min(power_of_two(most / 1.5), TopKConfig.SPACE["parts"][-1]) if most > 2 else 1
        return self._for_rows_of(ceil(self.length / parts), self._widest, parts)

    def _takes(self, config: TopKConfig) -> bool:
        target = self.site.target
        if (config.threads == 1) != target.is_cpu or config.team > config.threads or config.width > self._widest:
            return False
        if config.team == config.threads:
            return True
        is_held = self._longest <= config.team * ITEMS_OF_A_THREAD and not has_inner_loop(
            self.along.var, self.ranking.standing
        )
        # Emulated warps meet at barriers, so a block has one.
        return (
            is_held and config.team <= 32 and config.parts == 1 and (config.threads == 32 or not target.emulates_warps)
        )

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
        config, target = own.config, self.site.target
        function, points = Function(arguments, Facts().within(*own.points)), mul(*(loop.extent for loop in own.points))
        unflatten(function, own.points, "point")
        is_short, capacity = config.team < config.threads, self._capacity(config.threads)
        with function.block("", fence=True):
            write_from_registers(function, own, self._longest) if is_short else write_from_list(function, own, capacity)
        if followers:
            function.line("team.sync();")
            known = frozenset(loop.var for loop in own.points)
            write_stores(function, followers, known, config.team, 1, target, may_idle=is_short)
        arrays = [] if is_short else [f"Best<{config.threads}, {capacity}>::Shared best"]
        hooks, size = run_hooks(arguments, points, function, arrays), (8 * capacity + 16) * len(arrays)
        skeleton = (WITH_ARRAYS if arrays else SKELETON).including("common/standings.h", "common/best.h")
        launch, stores = LoopsConfig(config.threads, config.team, config.width), [self.store, *followers]
        return team_source(name, launch, target, stores, hooks, points, skeleton, 80, size)
