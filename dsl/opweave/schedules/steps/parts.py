"""Cuts a scan into parts, as two machines. The first composes each part's updates, and stores them.

The second applies those of the parts ahead of its own to the first states, in their order, and then takes its steps.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ...analysis.machine import Machine, Phase, State
from ...analysis.specialize import contiguous_layout
from ...analysis.updates import Update, of_kind, start_of
from ...ir import nodes
from ...ir.dtypes import F32, I32, I64
from ...ir.nodes import ONE, TRUE, ZERO, Node, const, make
from ...ir.program import Line, Loop, Store, Tensor
from ..along import in_parts


@dataclass
class Parts:
    """The last part's updates are of no use, so its place in the scratch holds the first states."""

    whole: Machine
    count: int
    unit: int  # steps, of which a part has a multiple
    line: Line
    name: str
    scratch: dict[Node, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._part = Loop(nodes.var("part"), const(self.count))
        self._is_last = make("eq", self._part.var, const(self.count - 1))
        self._main = self.whole.main.along(*in_parts(self.whole.steps, self._part, self.unit))
        self._updates = self._main.updates or {}
        self._states = dict(self.whole.states)
        self._scales = {one: self._beside(one, "scale") for one, update in self._updates.items() if update.scales}
        self._keeps = {one: self._beside(one, "keeps") for one, update in self._updates.items() if update.resets}

    def _beside(self, state: Node, what: str) -> Node:
        dtype = I32 if what == "keeps" else F32 if state.kind == "float" else I64
        variable = nodes.var(f"{state.payload.name}_{what}", dtype.kind)
        self._states[variable] = State(dtype, self._states[state].is_vector)
        return variable

    def _kept(self, state: Node, part: Node) -> Store:
        own = [self.whole.position] if self.whole.position and self._states[state].is_vector else []
        if state not in self.scratch:
            shape = (self._part.extent, *(loop.extent for loop in (*self.whole.points, *own)))
            name = f"{state.payload.name}_{len(self.scratch)}_of_{self.name}"
            tensor = self.scratch[state] = Tensor(name, self._states[state].dtype, shape, "temp")
            tensor.layout = contiguous_layout(tensor)
        indices = (part, *(loop.var for loop in (*self.whole.points, *own)))
        return Store(tuple(own), (), self.scratch[state], indices, state, self.line)

    def _machine(self, *phases: Phase) -> Machine:
        return Machine((self._part, *self.whole.points), self.whole.position, self._states, ()).with_phases(phases)

    def composing(self) -> Machine:
        start, main = self.whole.phases[0], self._main
        first, states, updates = dict(start.states), dict(main.states), dict(self._updates)
        for state, update in self._updates.items():
            first[state] = make("where", self._is_last, first[state], start_of(update.how, self._states[state].dtype))
            if scale := self._scales.get(state):
                first[scale], updates[scale] = (
                    of_kind(ONE, scale),
                    Update("sum", TRUE, update.scale, of_kind(ZERO, scale)),
                )
                states[scale] = make("mul", scale, update.scale)
            if keeps := self._keeps.get(state):
                first[keeps], updates[keeps] = ONE, Update("min", TRUE, ONE, make("int", update.keeps))
                states[keeps] = updates[keeps].applied_to(keeps)
        guards = (*main.guards, make("not", self._is_last))
        looping = replace(main, outputs=(), states=states, updates=updates, guards=guards)
        end = Phase((), tuple(self._kept(state, self._part.var) for state in first), {})
        return self._machine(replace(start, states=first), looping, end)

    def finishing(self) -> Machine:
        ahead = Loop(nodes.var("ahead"), self._part.var)

        def kept(state: Node | None, otherwise: Node) -> Node:
            return self._kept(state, ahead.var).target if state else otherwise

        first = {state: self._kept(state, const(self.count - 1)).target for state in self.whole.phases[0].states}
        updates = {
            state: Update(
                update.how,
                make("ne", kept(self._keeps.get(state), ONE), ZERO),
                kept(self._scales.get(state), update.scale),
                kept(state, state),
                is_composed=True,
            )
            for state, update in self._updates.items()
        }
        applying = Phase((), (), {state: one.applied_to(state) for state, one in updates.items()}, ahead, (), updates)
        end = self.whole.phases[-1]
        end = replace(end, outputs=tuple(replace(one, guards=(self._is_last, *one.guards)) for one in end.outputs))
        return self._machine(Phase((), (), first), applying, self._main, end)
