"""The code that ranks one row: from a list in shared memory, or from a small team's registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from ...analysis.access import run_along
from ...codegen.function import Function
from ...codegen.sweeps import Sweep, has_inner_loop, packs_of
from ...ir.nodes import Node, find
from ...ir.program import Loop
from .config import TopKConfig

ITEMS_OF_A_THREAD = 16  # in one round


@dataclass(frozen=True)
class Pass:
    """One kernel: for each point, the highest values of `standing` along `items` go to `target`."""

    points: Sequence[Loop]
    items: Loop
    standing: Node
    ranks: Loop
    target: Node
    config: TopKConfig


def write_from_list(function: Function, own: Pass, capacity: int) -> None:
    threads, width, items = own.config.threads, own.config.width, own.items
    needed = ceil(items.extent.payload / threads / width) if items.extent.op == "const" else ITEMS_OF_A_THREAD
    turns = 1 if has_inner_loop(items.var, own.standing) else max(1, min(needed, ITEMS_OF_A_THREAD // width))
    takes_one_pass = own.ranks.extent.op == "const" and own.ranks.extent.payload <= capacity // 2
    function.line(f"Best<{threads}, {capacity}> best{{arrays.best}};")
    count = function.value(own.ranks.extent)
    with function.block(f"for (int done = 0; done < {count}; done += best.MOST)", pragma="unroll 1"):
        function.line(f"best.start(team, {count} - done);")
        sweep = Sweep(function, items, threads, width, turns, items.extent.op == "const" and needed <= turns)
        with sweep.rounds():
            _write_standings(sweep, own)
            function.line(f"best.add(team, standings, {'false' if takes_one_pass else 'done > 0'});")
        function.line("best.finish(team);")
        with function.block(f"for (int rank = team.member; rank < best.wanted; rank += {threads})"):
            function.facts = function.facts.within(own.ranks)
            function.know(own.ranks.var, "(done + rank)")
            function.line("{}[{}] = best[rank];".format(*function.element(own.target)))


def write_from_registers(function: Function, own: Pass, longest: int) -> None:
    team, width = own.config.team, own.config.width
    _write_standings(Sweep(function, own.items, team, width, ceil(longest / team / width), True), own)
    with function.loop(own.ranks, "unroll 1"):
        function.line("const i64 best = take_best(team, standings);")
        function.line("if (team.live && team.member == 0) {}[{}] = best;".format(*function.element(own.target)))


def _write_standings(sweep: Sweep, own: Pass) -> None:
    function, item = sweep.function, own.items.var
    known = {item, *(loop.var for loop in own.points)}
    arrays = sweep.fetch([load for load in find("load", own.standing) if load.free <= known and run_along(load, item)])
    function.line(f"Pack<i64, {sweep.width}> standings[{sweep.turns}]{{}};")
    with sweep.each_turn() as code:
        standing = code.settled(own.standing)
        with code.each(packs_of(code, arrays, own.standing)) as live:
            live = code.lanes.any_live if code.lanes.whole else live
            function.line(f"standings[turn].set(i, {live} ? {function.value(standing)} : NO_STANDING);")
