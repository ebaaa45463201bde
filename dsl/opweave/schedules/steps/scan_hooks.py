"""The loops of a machine whose states are scalars. A thread's lanes are consecutive steps, which it takes in order.

In a team, each member first composes its lanes' updates, and a scan of those gives it the states to start from.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...analysis.access import run_along
from ...analysis.limits import MOST_SIZE
from ...analysis.machine import Machine, Phase
from ...analysis.polynomial import Polynomial
from ...analysis.updates import start_of
from ...codegen.function import Function, bare
from ...codegen.names import c_type, narrowed
from ...codegen.vectors import Lanes, VectorCode, skew_of, write_element
from ...ir import nodes
from ...ir.nodes import Node
from ...ir.program import Loop, Store
from ..loops.nests import can_shift
from .config import StepsConfig
from .machine_hooks import MachineWriter


class ScanWriter(MachineWriter):
    def __init__(self, function: Function, machine: Machine, config: StepsConfig, may_shift: bool) -> None:
        super().__init__(function, machine, config)
        self._may_shift = may_shift

    def _loop(self, phase: Phase, loop: Loop) -> None:
        function, width, each = self.function, self.config.width, self.config.team * self.config.width
        targets = [store.target for store in phase.outputs if self._may_shift and not self._is_steered(store)]
        long = Loop(loop.var, nodes.const(MOST_SIZE))  # a shift costs little, whatever the length turns out to be
        odd = next((one for one in targets if width > 1 and can_shift(one, long, width, *phase.roots)), None)
        skew = skew_of(function, odd, loop.var, width) if odd else ""
        length, end = self._lengths(phase, loop, skew)
        is_whole = Polynomial.of(loop.extent).divisor({}) % width == 0 and not skew
        lanes = Lanes(loop.var, width, "0", length, whole=is_whole, is_shifted=bool(skew))

        def lanes_from(first: str) -> VectorCode:
            base = function.names.fresh(loop.var.payload.name or "step")
            function.line(f"const int {base} = {first} + team.member * {width}{f' - {skew}' * bool(skew)};")
            return VectorCode(function, replace(lanes, base=base))

        def fetch(first: str) -> None:
            with function.block("", fence=True):
                code = lanes_from(first)
                for load, name in buffers.items():
                    function.line(f"{name} = {code.fetch(load)};")

        # A round's loads start before the round ahead of it does its steps.
        code, first = VectorCode(function, lanes), function.names.fresh("first")
        buffers = {load: function.names.fresh(f"{load.payload.name}_next") for load in code.runs(*phase.roots)}
        for load, name in buffers.items():
            function.line(f"{code.raw_type(load)} {name};")
        fetch("0")
        with function.block(f"for (int {first} = 0; {first} < {end}; {first} += {each})", pragma="unroll 1"):
            raws = {load: function.names.fresh(f"{load.payload.name}_bits") for load in buffers}
            for load, name in raws.items():
                function.line(f"const auto {name} = {buffers[load]};")
            fetch(f"{first} + {each}")
            code = lanes_from(first)
            self._round(code, phase.map(code.settled), {load: code.unpacked(load, raw) for load, raw in raws.items()})

    def _is_steered(self, store: Store) -> bool:
        """Whether a state decides where it stores, or whether it does."""
        return any(not node.free.isdisjoint(self.names) for node in (*store.guards, *store.indices))

    def _round(self, code: VectorCode, phase: Phase, packs: Mapping[Node, str]) -> None:
        function, own = self.function, dict(self.names)
        if self.config.team > 1:
            own |= self._scan(code, phase, packs)
        results = {store: function.names.fresh("value") for store in phase.outputs if not self._is_steered(store)}
        for store, name in results.items():
            kind = "float" if store.value.kind == "float" else c_type(store.tensor.element)
            function.line(f"Pack<{kind}, {self.config.width}> {name}{{}};")
        with code.each(packs) as live:
            for state in self.names:
                function.define(state, own[state])
            values = {state: bare(function.value(value)) for state, value in phase.states.items()}
            for store in phase.outputs:
                if store in results:
                    function.line(f"{results[store]}.set(i, {bare(function.value(store.value))});")
                else:
                    write_element(function, store, [*self.storing, *store.guards], live)
            for state, value in values.items():
                function.line(f"if ({live}) {own[state]} = {value};")
        for store, name in results.items():
            self._put(code, store, name, packs)

    def _put(self, code: VectorCode, store: Store, values: str, packs: Mapping[Node, str]) -> None:
        function, lane = self.function, code.lanes.var
        varying = [guard for guard in store.guards if lane in guard.free]
        with function.guarded([*self.storing, *(guard for guard in store.guards if guard not in varying)]):
            if not varying and run_along(store.target, lane):
                code.put(store, narrowed(store.tensor.element, values) if store.value.kind == "float" else values)
                return
            value = nodes.var("value", store.value.kind)
            with code.each({**packs, value: values}) as live:
                write_element(function, replace(store, value=value), varying, live)

    def _scan(self, code: VectorCode, phase: Phase, packs: Mapping[Node, str]) -> dict[Node, str]:
        """Gives the variables that hold this member's states. The machine's own move on to the round's end."""
        function, updates = self.function, phase.updates or {}
        composed = {state: function.names.fresh(f"{state.payload.name}_update") for state in updates}
        for state, one in updates.items():
            kind = "float" if state.kind == "float" else "i64"
            shape = f"{one.how.title()}, {kind}, {str(one.scales).lower()}, {str(one.resets).lower()}"
            start = function.value(start_of(one.how, self.machine.states[state].dtype))
            function.line(f"Update<{shape}> {composed[state]}{{{start}}};")
        with code.each(packs) as live:
            for state in (state for state in self.names if state not in updates):
                function.define(state, self.names[state])
            for state, one in updates.items():
                parts = ", ".join(bare(function.value(part)) for part in (one.keeps, one.scale, one.term))
                function.line(f"if ({live}) {composed[state]}.{'add_composed' if one.is_composed else 'add'}({parts});")
        own = {state: function.names.fresh(state.payload.name) for state in updates}
        for state, name in own.items():
            function.line(f"auto {name} = scan<{self.config.team}>(team, {composed[state]}, {self.names[state]});")
        return own
