"""The code of one point of a team: its steps in order, with a barrier wherever two may meet in memory."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

from ...codegen.function import Function, bare
from ...codegen.sweeps import Sweep, Totals, packs_of
from ...codegen.target import Target
from ...codegen.vectors import VectorCode, skew_of, write_element
from ...ir import nodes
from ...ir.nodes import Node, find
from ...ir.program import Store, Tensor
from ...ir.softmax import LEAST_TOP
from .nest_hooks import write_point
from .nests import scalar_nest
from .residence import Residence, Version
from .steps import Defining, Looping, Reducing, Step, Storing, steps_of

Access = tuple[Node, bool]  # and whether a sweep gives each element to one member


class TeamWriter:
    def __init__(self, function: Function, residence: Residence, private: Collection[Tensor], may_idle: bool) -> None:
        """Where teams share a warp, one that `may_idle` repeats another's point and stores nothing."""
        self.function, self.residence, self.private = function, residence, private
        self.held, self.arrays = residence.held(), dict[Version, str]()
        self.groups: dict[Node, str] = {}
        self.reads: set[Access] = set()  # since the last barrier
        self.writes: set[Access] = set()
        self.live = [nodes.var("live", "bool")] * may_idle
        for live in self.live:
            function.know(live, "team.live")
        self.skew = ""

    def write(self) -> None:
        self._start_loads()
        for step, version in self.residence.versions():
            in_registers = {load for load in step.runs if self.residence.turns(step) and version(load) in self.arrays}
            runs = set(step.runs)
            self._touch([(load, load in runs) for load in find("load", *step.roots) if load not in in_registers])
            self._take(step, version)
            if isinstance(step, Storing | Looping):
                self.function.forget(step.store.tensor)

    def _take(self, step: Step, version: Callable[[Node], Version]) -> None:
        if isinstance(step, Defining):
            self._define(step.result, step.value)
        elif isinstance(step, Reducing):
            self._reduce(step, version)
        elif isinstance(step, Looping):
            self._loop(step)
        elif isinstance(step, Storing):
            self._store_row(step, version) if step.position else self._store_element(step)

    def _start_loads(self) -> None:
        """All that is known to be needed, so that its latencies overlap."""
        function, steps = self.function, self.residence.steps
        if target := self.residence.shifted:
            (lane,) = (variable for variable in target.free if not function.knows(variable))
            self.skew = skew_of(function, target, lane, self.residence.width)
        for step in (step for step in steps if step.position and self.residence.turns(step)):
            early = [load for load in step.runs if (load, 0) in self.held and (load, 0) not in self.arrays]
            early = [load for load in early if sum(not function.knows(variable) for variable in load.free) == 1]
            self._touch([(load, load in early) for load in find("load", *early)])
            self.arrays |= {(load, 0): array for load, array in self._sweep(step).fetch(early).items()}
        for load in find("load", *(root for step in steps for root in step.roots)):
            is_given = all(one.payload.role == "in" for one in find("load", load))
            if is_given and all(map(function.knows, load.free)) and not find("reduce", load):
                function.value(load)

    def _touch(self, accesses: Sequence[Access], *, writes: bool = False) -> None:
        """A member may use its own elements without a barrier."""
        earlier = self.writes | self.reads if writes else self.writes
        if any(a.payload is b.payload and not (a is b and own and also) for a, own in accesses for b, also in earlier):
            self.function.line("team.sync();")
            self.reads, self.writes = set(), set()
        (self.writes if writes else self.reads).update(accesses)

    def _define(self, result: Node, value: Node) -> None:
        name = self.function.names.fresh(result.payload.name)
        self.function.line(f"const {self.function.type_of(result)} {name} = {bare(self.function.value(value))};")
        self.function.know(result, name)

    def _sweep(self, step: Step) -> Sweep:
        residence = self.residence
        assert step.position
        if isinstance(step, Reducing) and step.has_inner_loop:
            return Sweep(self.function, step.position, residence.members, 1)
        turns, skew = residence.turns(step), self.skew * residence.is_shifted(step)
        each = turns or residence.turns_of_a_round(step)
        return Sweep(self.function, step.position, residence.members, residence.width, each, bool(turns), skew)

    def _fetch(self, sweep: Sweep, step: Step, version: Callable[[Node], Version]) -> dict[Node, str]:
        if not sweep.is_one_round:
            return sweep.fetch(step.runs) if sweep.turns > 1 else {}
        arrays = {load: self.arrays[version(load)] for load in step.runs if version(load) in self.arrays}
        arrays |= sweep.fetch([load for load in step.runs if load not in arrays])
        self.arrays |= {version(load): array for load, array in arrays.items() if version(load) in self.held}
        return arrays

    def _reduce(self, step: Reducing, version: Callable[[Node], Version]) -> None:
        function, sweep = self.function, self._sweep(step)
        if step.total:
            self._reduce_online(step, step.total, sweep, version)
            return
        totals = Totals.start(function, step.how, step.term, sweep.width)
        with sweep.rounds():
            arrays = self._fetch(sweep, step, version)
            with sweep.each_turn() as code:
                totals.add(code, step.term, packs_of(code, arrays, step.term))
        totals.shared(function, step.result)

    def _reduce_online(self, step: Reducing, total: Node, sweep: Sweep, version: Callable[[Node], Version]) -> None:
        function, name = self.function, self.function.names.fresh("online")
        function.line(f"OnlineSum {name};")
        with sweep.rounds():
            arrays = self._fetch(sweep, step, version)
            function.line(f"Pack<float, {sweep.width}> {(scores := function.names.fresh('scores'))}[{sweep.turns}];")
            with sweep.each_turn() as code:
                term = code.settled(step.term)
                with code.each(packs_of(code, arrays, step.term)) as live:
                    live = code.lanes.any_live if code.lanes.whole else live
                    function.line(f"{scores}[turn].set(i, {live} ? {function.value(term)} : OnlineSum::nothing());")
            function.line(f"{name}.add({scores});")
        Totals(f"Pack<float, 1>{{{name}.top}}", "Max", "float", 1).shared(function, step.result)
        top = function.value(nodes.make("max", step.result, LEAST_TOP))
        Totals(f"Pack<float, 1>{{{name}.total_at({bare(top)})}}", "Sum", "float", 1).shared(function, total)

    def _store_element(self, step: Storing) -> None:
        function, store = self.function, step.store
        if store.tensor not in self.private:
            for root in step.roots:  # every member loads before one stores
                function.value(root)
            self._touch([(store.target, False)], writes=True)
            write_element(function, store, [*self.live, *store.guards], "team.member == 0")

    def _store_row(self, step: Storing, version: Callable[[Node], Version]) -> None:
        function, store, sweep = self.function, step.store, self._sweep(step)
        assert step.position
        after, is_stored = (store.target, version(store.target)[1] + 1), store.tensor not in self.private
        kept = sweep.declare(store.target) if after in self.held and self.residence.passes_on(step) else None
        known = {group.result: self.groups[group.result] for group in step.groups if group.result in self.groups}
        for group in (group for group in step.groups if sweep.is_one_round and group.result not in known):
            name = function.names.fresh(f"{group.how}s")
            function.line(f"{function.type_of(group.result)} {name}[{sweep.turns}];")
            self.groups[group.result] = f"{name}[turn]"
        self._touch([(store.target, step.each == 1)] * is_stored, writes=True)
        self.reads.update((load, load in step.runs) for load in find("load", *step.roots))
        varying = {step.position.var, *(group.result for group in step.groups)}
        uniform = [*self.live, *(guard for guard in store.guards if guard.free.isdisjoint(varying))]
        with sweep.rounds():
            arrays = self._fetch(sweep, step, version)
            with sweep.each_turn() as code:
                self._reduce_groups(code, step, arrays, known)
                self._store_vector(code, step, arrays, uniform, kept)
        self.arrays |= {after: kept} if kept else {}

    def _reduce_groups(
        self, code: VectorCode, step: Storing, arrays: Mapping[Node, str], known: Mapping[Node, str]
    ) -> None:
        function, width = self.function, code.lanes.width
        for group in step.groups:
            if group.result in known:
                function.know(group.result, known[group.result])
                continue
            totals = Totals.start(function, group.how, group.term, width)
            totals.add(code, group.term, packs_of(code, arrays, group.term))
            totals.shared(function, group.result, group.length // width)
            if group.result in self.groups:
                function.line(f"{self.groups[group.result]} = {function.value(group.result)};")

    def _store_vector(
        self, code: VectorCode, step: Storing, arrays: Mapping[Node, str], uniform: Sequence[Node], kept: str | None
    ) -> None:
        function, store = self.function, step.store
        is_stored, others = store.tensor not in self.private, [one for one in store.guards if one not in uniform]
        if step.each > 1:
            leads, store = f"{code.lanes.base} % {step.each} == 0", store.map(code.at_base)
            if is_stored:
                write_element(function, store, [*self.live, *store.guards], code.lanes.any_live, leads)
        elif others and is_stored:
            with function.guarded(uniform):
                code.store(store, others, packs_of(code, arrays, store.value))
        elif is_stored or kept:
            value = code.computed(store.value, store.tensor.element, packs_of(code, arrays, store.value))
            if kept:
                function.line(f"{kept} = {value};")
            if is_stored:
                with function.guarded(uniform):
                    code.put(store, kept or value)

    def _loop(self, step: Looping) -> None:
        function, nest = self.function, step.nest
        nest = replace(nest, stores=(replace(nest.store, guards=(*self.live, *nest.store.guards)),))
        self._touch([(nest.store.target, False)], writes=True)
        self.reads.update((load, False) for load in find("load", *step.roots))
        header = f"for (i64 at = team.member; at < {function.value(nest.points)}; at += {self.residence.members})"
        with function.block("", fence=True), function.block(header):
            write_point(function, nest, "at")


def write_stores(
    function: Function,
    stores: Sequence[Store],
    outer: frozenset[Node],
    members: int,
    width: int,
    target: Target,
    may_idle: bool = False,
) -> None:
    """For another schedule's team, which knows the variables in `outer`."""
    nests = [scalar_nest(store, outer, has_atomics=members > 1) for store in stores]
    steps = steps_of(nests, outer, width, sweeps_stores=members > 1)
    residence = Residence(steps, members, width, None, target.most_held_words // 2 * (members > 1))
    with function.block("", fence=True):
        TeamWriter(function, residence, (), may_idle).write()
    function.line("team.sync();")
