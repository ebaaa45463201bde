"""The code of one point of a machine. A team shares a vector of states, and every member has the scalar ones."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from math import ceil

from ...analysis.access import run_along
from ...analysis.machine import Machine, Phase
from ...codegen.function import Function, bare
from ...codegen.names import c_type
from ...codegen.sweeps import Sweep, Totals, packs_of
from ...codegen.vectors import VectorCode, write_element
from ...ir import nodes
from ...ir.dtypes import F32, I64
from ...ir.nodes import ZERO, Node, all_of, find, make
from ...ir.program import Loop, Store, tensors_read
from .config import StepsConfig

_CHAINS = 4  # of dependent additions, in a thread's totals


def streamed(machine: Machine, phase: Phase) -> list[Node]:
    """The loads of a loop that no state steers, and that so may start some steps early."""
    assert phase.loop
    position = machine.position
    known = {phase.loop.var, *(loop.var for loop in (*machine.points, position) if loop)}
    return [
        load
        for load in find("load", *phase.roots)
        if load.free <= known
        and not (load.payload.refinement or find("reduce", load))
        and (not position or position.var not in load.free or run_along(load, position.var))
    ]


def turns_of(machine: Machine, config: StepsConfig) -> int:
    """The vectors of each state that one member holds."""
    return ceil(machine.position.extent.payload / config.team / config.width) if machine.position else 0


class MachineWriter:
    def __init__(self, function: Function, machine: Machine, config: StepsConfig, *, prefetches: bool = True) -> None:
        self.function, self.machine, self.config, self._prefetches = function, machine, config, prefetches
        self.names = {state: function.names.fresh(state.payload.name) for state in machine.states}
        self.vectors = {state: f"{self.names[state]}[turn]" for state, one in machine.states.items() if one.is_vector}
        self.storing = [nodes.var("live", "bool")] * (1 < config.team < config.threads)  # see `Loops`
        self._read = set(tensors_read(*(root for phase in machine.phases for root in phase.roots)))

    def write(self) -> None:
        function = self.function
        for live in self.storing:
            function.know(live, "team.live")
        for state, name in self.names.items():
            kind = "float" if state.kind == "float" else "i64"
            if state in self.vectors:
                function.line(f"Pack<{kind}, {self.config.width}> {name}[{turns_of(self.machine, self.config)}]{{}};")
            else:
                function.line(f"{kind if kind == 'float' else c_type(self.machine.states[state].dtype)} {name} = 0;")
        for phase in (phase for phase in self.machine.phases if phase.outputs or phase.states):
            with function.block("", fence=True):
                self._loop(phase, phase.loop) if phase.loop else self._step(phase, {}, [])

    def _lengths(self, phase: Phase, loop: Loop, more: str = "") -> tuple[str, str]:
        """The point's own, and how far the loop runs. Teams that share a warp must shuffle together."""
        function, length = self.function, self.function.names.fresh("length")
        own = make("where", all_of(phase.guards), loop.extent, ZERO)
        function.line(f"const int {length} = {function.count(own)};")
        function.facts, end = function.facts.within(loop), f"{length} + {more}" if more else length
        if 1 < self.config.team < 32 and (own.free or more):
            function.line(
                f"const int {(longest := function.names.fresh('longest'))} = among_neighbours<Max, 32>({end});"
            )
            return length, longest
        return length, end

    def _sweep(self) -> Sweep:
        assert self.machine.position
        turns = turns_of(self.machine, self.config)
        return Sweep(self.function, self.machine.position, self.config.team, self.config.width, turns, True)

    def _loop(self, phase: Phase, loop: Loop) -> None:
        """If it `prefetches`, a round's loads start before the round ahead of it does its steps."""
        function, ahead, position = self.function, self.config.ahead, self.machine.position
        assert position
        length, end = self._lengths(phase, loop)
        loads = streamed(self.machine, phase)
        arrays = self._sweep().fetch([one for one in loads if position.var in one.free and loop.var not in one.free])
        buffers = {load: self._buffer(load) for load in loads if loop.var in load.free}
        early, late = (buffers, {}) if self._prefetches else ({}, buffers)
        self._fetch(early, loop, "0", length)
        first = function.names.fresh("first")
        with function.block(f"for (int {first} = 0; {first} < {end}; {first} += {ahead})", pragma="unroll 1"):
            self._fetch(late, loop, first, length)
            rounds = {load: function.names.fresh(f"{load.payload.name}_round") for load in buffers}
            for load, name in rounds.items():
                function.line(f"const auto {name} = {buffers[load]};")
            self._fetch(early, loop, f"{first} + {ahead}", length)
            with function.block(f"for (int at = 0; at < {ahead}; ++at)", pragma="unroll"):
                step = function.names.fresh(loop.var.payload.name or "step")
                function.line(f"const int {step} = {first} + at;")
                function.know(loop.var, step, test := f"{step} < {length}")
                function.know(live := nodes.var("live", "bool"), f"({test})")
                for load, name in rounds.items():
                    if position.var in load.free:
                        arrays[load] = f"{name}.packs[at][turn]"
                    else:
                        own = f"{name}.packs[at][0][0]"
                        function.know(load, f"widen({own})" if load.kind == "float" else own)
                self._step(phase, arrays, [live])

    def _buffer(self, load: Node) -> str:
        name, element = self.function.names.fresh(f"{load.payload.name}_next"), c_type(load.payload.element)
        is_vector = self.machine.position and self.machine.position.var in load.free
        shape = (self.config.width, turns_of(self.machine, self.config)) if is_vector else (1, 1)
        self.function.line(f"Round<{element}, {shape[0]}, {shape[1]}, {self.config.ahead}> {name};")
        return name

    def _fetch(self, buffers: Mapping[Node, str], loop: Loop, first: str, length: str) -> None:
        function = self.function
        if not buffers:
            return
        with function.block(f"for (int at = 0; at < {self.config.ahead}; ++at)", pragma="unroll"):
            step = function.names.fresh(loop.var.payload.name or "step")
            function.line(f"const int {step} = {first} + at;")
            function.know(loop.var, step, f"{step} < {length}")
            with self._sweep().each_turn() as code:
                for load, name in buffers.items():
                    fetched = code.fetch(settled := code.settled(load))
                    if code.lanes.var in load.free:
                        function.line(f"{name}.packs[at][turn] = {code.unpacked(settled, fetched)};")
                    else:
                        function.line(f"if (turn == 0) {name}.packs[at][0] = {fetched};")

    def _step(self, phase: Phase, arrays: Mapping[Node, str], live: Sequence[Node]) -> None:
        function, used = self.function, frozenset[Node]().union(*(root.free for root in phase.roots))
        for state in (state for state in self.names if state in used and state not in self.vectors):
            function.define(state, self.names[state])
        for total in phase.totals:
            totals = Totals.start(
                function, total.how, total.term, min(self.config.width, max(1, _CHAINS // self.config.repeat))
            )
            with self._sweep().each_turn() as code:
                totals.add(code, total.term, packs_of(code, arrays, total.term) | self.vectors)
            totals.shared(function, total.result)
        scalars = {state: function.value(value) for state, value in phase.states.items() if state not in self.vectors}
        if any(store.loops for store in phase.outputs) or len(scalars) < len(phase.states):
            with self._sweep().each_turn() as code:
                self._vector_step(code, phase, arrays, live)
        self._store_elements([store for store in phase.outputs if not store.loops], live)
        with function.guarded(self._keeping(phase, live)) if scalars else nullcontext():
            for state, value in scalars.items():
                function.line(f"{self.names[state]} = {bare(value)};")

    def _keeping(self, phase: Phase, live: Sequence[Node]) -> Sequence[Node]:
        """Steps past the end may spoil states that nothing needs afterwards."""
        is_last = phase is self.machine.main and not self.machine.phases[-1].roots
        return () if is_last else live

    def _vector_step(self, code: VectorCode, phase: Phase, arrays: Mapping[Node, str], live: Sequence[Node]) -> None:
        function, varying = self.function, {code.lanes.var, *self.vectors}
        values = {state: value for state, value in phase.states.items() if state in self.vectors}
        stores = [store for store in phase.outputs if store.loops]
        # All loads come before the stores, which may be to the same elements.
        roots = [*values.values(), *(node for store in stores for node in (*store.guards, store.value))]
        packs = packs_of(code, arrays, *roots) | self.vectors
        computed = {
            state: code.computed(value, F32 if value.kind == "float" else I64, packs) for state, value in values.items()
        }
        for store in stores:
            uniform = [guard for guard in store.guards if guard.free.isdisjoint(varying)]
            with function.guarded([*self.storing, *live, *uniform]):
                code.store(store, [code.settled(guard) for guard in store.guards if guard not in uniform], packs)
        with function.guarded(self._keeping(phase, live)) if computed else nullcontext():
            for state, pack in computed.items():
                function.line(f"{self.vectors[state]} = {pack};")

    def _store_elements(self, stores: Sequence[Store], live: Sequence[Node]) -> None:
        for node in (node for store in stores for node in store.inputs):
            self.function.value(node)
        if self.config.team > 1 and any(store.tensor in self._read for store in stores):
            self.function.line("team.sync();")  # every member loads before one stores
        for store in stores:
            write_element(self.function, store, [*self.storing, *live, *store.guards], "team.member == 0")
