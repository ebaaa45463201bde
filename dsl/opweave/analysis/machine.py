"""A recurrence as a machine: a few states that fit registers, and a function that gives the next ones at each step.

A state is an element that every step stores again, as h[b, d] is, or one that the next step reads, as out[t, s] is by
out[t, s - 1]. It is a scalar for each point, or a vector along one inner loop, the position.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ..ir.dtypes import DType
from ..ir.nodes import Node, add, const, mul, substitute, var
from ..ir.program import Loop, Store
from .updates import Update


@dataclass(frozen=True)
class State:
    dtype: DType  # f32 for all floats whose rounding may be skipped
    is_vector: bool


@dataclass(frozen=True)
class Total:
    """A reduction along the position."""

    result: Node
    how: str
    term: Node


@dataclass(frozen=True)
class Phase:
    """One step, or each step of a loop. All its expressions see the states as they were before the step."""

    totals: tuple[Total, ...]  # in order
    outputs: tuple[Store, ...]  # whose only loop is the position, if they have one
    states: Mapping[Node, Node]  # the next value of each variable that changes
    loop: Loop | None = None
    guards: tuple[Node, ...] = ()  # of the whole loop
    updates: Mapping[Node, Update] | None = None  # of all its states, if a scan may take the loop

    @cached_property
    def roots(self) -> list[Node]:
        stored = (node for store in self.outputs for node in store.inputs)
        return [*(total.term for total in self.totals), *stored, *self.states.values()]

    def map(self, rewrite: Callable[[Node], Node]) -> Phase:
        updates = self.updates and {
            state: replace(one, keeps=rewrite(one.keeps), scale=rewrite(one.scale), term=rewrite(one.term))
            for state, one in self.updates.items()
        }
        return replace(
            self,
            totals=tuple(replace(total, term=rewrite(total.term)) for total in self.totals),
            outputs=tuple(store.map(rewrite) for store in self.outputs),
            states={state: rewrite(value) for state, value in self.states.items()},
            updates=updates,
        )

    def along(self, loop: Loop, step: Node) -> Phase:
        """Another loop, at each of whose iterations it takes this step of its own."""
        own = {self.loop.var: step} if self.loop else {}
        return replace(self.map(lambda node: substitute(node, own)), loop=loop)

    def side_by_side(self, copies: Sequence[Mapping[Node, Node]]) -> Phase:
        """Once with each set of variables. It runs in order."""
        rewrites = [partial(substitute, replacements=copy) for copy in copies]
        return replace(
            self,
            totals=tuple(Total(own(one.result), one.how, own(one.term)) for one in self.totals for own in rewrites),
            outputs=tuple(store.map(own) for store in self.outputs for own in rewrites),
            states={own(state): own(value) for state, value in self.states.items() for own in rewrites},
            updates=None,
        )

    def pruned(self, wanted: Collection[Node]) -> tuple[Phase, set[Node]]:
        """With what its outputs and these states need. Also gives the variables that it then needs at its start."""
        needed = _free(node for store in self.outputs for node in store.inputs) | set(wanted).difference(self.states)
        kept = set(wanted)
        while True:
            before = len(needed), len(kept)
            kept |= needed if self.loop else set()
            needed |= _free(value for state, value in self.states.items() if state in kept)
            needed |= _free(total.term for total in self.totals if total.result in needed)
            if before == (len(needed), len(kept)):
                break
        phase = replace(
            self,
            totals=tuple(total for total in self.totals if total.result in needed),
            states={state: value for state, value in self.states.items() if state in kept},
            updates=self.updates and {state: one for state, one in self.updates.items() if state in kept},
        )
        return phase, needed | (kept if self.loop else set())


@dataclass(frozen=True)
class Machine:
    points: tuple[Loop, ...]  # the fastest in memory last
    position: Loop | None
    states: Mapping[Node, State]
    phases: tuple[Phase, ...]

    @property
    def main(self) -> Phase:
        """The last that has a loop."""
        return [phase for phase in self.phases if phase.loop][-1]

    @property
    def steps(self) -> Loop:
        assert self.main.loop
        return self.main.loop

    def can_repeat(self, count: int) -> bool:
        """Whether so many neighbouring points take the same steps."""
        if not self.points or self.points[-1].extent.op != "const" or self.points[-1].extent.payload % count:
            return False
        return self.points[-1].var not in _free(
            node for phase in self.phases if phase.loop for node in (phase.loop.extent, *phase.guards)
        )

    def repeated(self, count: int) -> Machine:
        """Each of its points stands for `count` neighbours, which so share the loads that they have in common."""
        *outer, last = self.points
        group = Loop(var(last.var.payload.name), const(last.extent.payload // count))
        own = [*self.states, *(total.result for phase in self.phases for total in phase.totals)]
        copies = [
            {last.var: add(mul(group.var, const(count)), const(at))}
            | {one: var(one.payload.name, one.kind) for one in own}
            for at in range(count)
        ]
        states = {copy[variable]: state for variable, state in self.states.items() for copy in copies}
        return Machine(
            (*outer, group), self.position, states, tuple(phase.side_by_side(copies) for phase in self.phases)
        )

    def with_phases(self, phases: Sequence[Phase]) -> Machine:
        """Without the states that no output needs."""
        pruned, wanted = list[Phase](), set[Node]()
        for phase in reversed(phases):
            phase, wanted = phase.pruned(wanted)
            pruned.insert(0, phase)
        states = {
            variable: one for variable, one in self.states.items() if any(variable in own.states for own in pruned)
        }
        return replace(self, states=states, phases=tuple(pruned))


def _free(roots: Iterable[Node]) -> set[Node]:
    return set[Node]().union(*(root.free for root in roots))
