"""Goes through the stores of one step backwards."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from ..analysis.conflicts import addend, colliding_loops, never_meet, sum_collisions
from ..ir.dtypes import F32
from ..ir.nodes import Node, add, make
from ..ir.program import Store, Tensor, tensors_read
from .flows import Flow
from .ordered import outer_loops, turned_around, unordered, with_own_variables
from .passing import activity, flows_to_loads
from .rules import NOTHING
from .saving import read_by
from .stages import Stages
from .tapes import Moment, Steps, Tapes

Use = tuple[Node, Flow]  # a load of a tensor that the recurrence does not write, and its gradient


@dataclass(frozen=True)
class Roles:
    """Of the tensors around a recurrence."""

    active: Set[Tensor]
    settled: Set[Tensor]  # each element is stored once, so its gradient is only added to
    states: Set[Tensor]  # a later stage cannot read what they held at a step
    gradients: Mapping[Tensor, Tensor]  # of the active ones that it writes, which the reversed steps update in place


class ReversedSteps:
    """Its stores run in this order: `again`, `ahead`, `backwards`. The `uses` can then be read."""

    def __init__(self, steps: Steps, roles: Roles, stages: Stages) -> None:
        self._roles, self._stages = roles, stages
        self._values, self._stores = Tapes(steps.stores, roles.states, steps), list[Store]()
        self._waiting: list[tuple[Moment, Node, Flow]] = []
        for place, store in reversed([*enumerate(steps.stores)]):
            if store.tensor in roles.gradients:
                self._pass_back(Moment(place, store))
        written = {store.tensor for store in self._stores}
        changing = written.difference(roles.gradients.get(one) for one in roles.settled)
        slopes = Tapes(self._stores, changing, steps)
        self.uses = [_use(slopes, *one) for one in self._waiting]
        # The forward's stores that fill its tapes; sums into gradients that need no order; and the rest.
        self.again = _leading_to(self._values.tensors, self._values.with_recording(), roles.states)
        self.ahead = [
            store
            for store in self._stores
            if store.tensor not in changing
            and written.isdisjoint(tensors_read(*store.inputs[:-1], store.value.args[1]))
        ]
        self.backwards = turned_around([one for one in slopes.with_recording() if one not in self.ahead])

    def _pass_back(self, moment: Moment) -> None:
        store, term, outer, roles = moment.like, addend(moment.like), outer_loops(moment.like), self._roles
        if not term and colliding_loops(store):
            raise store.line.error(
                "no gradient can be derived where the last of several iterations within a step wins an element"
            )
        then = self._values.reading(moment, (), store.inputs)
        guards, indices = tuple(map(then, store.guards)), tuple(map(then, store.indices))
        # What is left for the value that the store has replaced.
        rest = Store(store.loops, guards, roles.gradients[store.tensor], indices, NOTHING, store.line)
        seed, is_replaced = rest.tensor, not (term or store.tensor in roles.settled)
        if store.tensor not in roles.settled and _may_read_its_element_by_another_index(store):
            seed = self._stages.temp(f"{seed.name}_held", F32, seed.shape)
            self._add(replace(rest, tensor=seed, value=rest.target), *[rest] * is_replaced)
            is_replaced = False
        start = Flow(store.loops[len(outer) :], store.guards, make("load", *store.indices, payload=seed))
        now, is_active = Moment(len(self._stores), replace(store, value=NOTHING)), activity(roles.active)
        for load, flow in flows_to_loads(term or store.value, start, is_active, lambda _, flow: flow, lambda one: one):
            then = self._values.reading(moment, flow.loops, [*load.args, *flow.tests, flow.value])
            flow, at = flow.map(then), tuple(map(then, load.args))
            if load is store.target and is_replaced:
                tests = tuple(test for test in flow.tests if test not in guards)
                rest = replace(rest, value=replace(flow, tests=tests).masked)
            elif gradient := roles.gradients.get(load.payload):
                value = add(make("load", *at, payload=gradient), flow.value)
                self._add(sum_collisions(Store((*outer, *flow.loops), flow.tests, gradient, at, value, store.line)))
            else:
                self._waiting.append((now, make("load", *at, payload=load.payload), flow))
        if is_replaced and rest.value is not rest.target:
            self._add(rest)

    def _add(self, *stores: Store) -> None:
        for store in stores:
            self._stores += with_own_variables([store], store.loops[len(outer_loops(store)) :])


def _use(slopes: Tapes, moment: Moment, load: Node, flow: Flow) -> Use:
    flow = flow.map(slopes.reading(moment, flow.loops, [*flow.tests, flow.value]))
    loops = *outer_loops(moment.like), *flow.loops
    free = unordered(Store(loops, flow.tests, load.payload, load.args, flow.value, moment.like.line))
    return free.target, Flow(free.loops, free.guards, free.value)


def _may_read_its_element_by_another_index(store: Store) -> bool:
    same = tuple(loop.var for loop in outer_loops(store))
    loads = (load for load in store.loads if load.payload is store.tensor and load is not store.target)
    return not all(never_meet(store, store.indices, store, load.args, same) for load in loads)


def _leading_to(tapes: Collection[Tensor], stores: Sequence[Store], states: Set[Tensor]) -> list[Store]:
    needed = set(tapes)
    while more := read_by(store for store in stores if store.tensor in needed).intersection(states) - needed:
        needed |= more
    return [store for store in stores if store.tensor in needed]
