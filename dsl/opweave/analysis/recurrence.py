"""Finds the machine in a recurrence, by running its stores on expressions."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, reduce

from ..ir import nodes
from ..ir.dtypes import F32, I64
from ..ir.nodes import ONE, TRUE, ZERO, Node, all_of, anonymous, flatten, make, substitute
from ..ir.program import Loop, Recurrence, Store, Tensor, by_ordered_loop, tensors_read
from .bounds import Facts
from .conflicts import colliding_loops, determined, never_meet
from .machine import Machine, Phase, State, Total
from .nests import boxed, in_storage_order
from .ordering import points_of, renamed
from .pattern import NoMatch
from .polynomial import Polynomial
from .safety import store_validity, validity
from .updates import as_update, of_kind

Element = tuple[Tensor, tuple[Polynomial, ...]]  # the same for every spelling of its indices
_MOST_DEPTH = 200


def as_machine(recurrence: Recurrence, private: Collection[Tensor] = ()) -> Machine:
    """Raises NoMatch. The `private` tensors are never read from memory, nor stored there."""
    return _Builder(recurrence, private).machine()


def _element(load: Node) -> Element:
    return load.payload, tuple(map(Polynomial.of, load.args))


def _any_of(conditions: Sequence[Node]) -> Node:
    return reduce(lambda a, b: make("or", a, b), dict.fromkeys(conditions))


def _as_stored(value: Node, tensor: Tensor) -> Node:
    is_skipped = tensor.element == I64 or (value.kind == "float" and not tensor.element.is_narrow)
    return value if is_skipped else make("cast", value, payload=tensor.element)


@dataclass
class _Moment:
    """What the stores of a phase have done so far."""

    states: dict[Node, Node] = field(default_factory=dict)
    outputs: dict[Element, Store] = field(default_factory=dict)
    totals: dict[Node, Total] = field(default_factory=dict)

    def phase(self, private: Collection[Tensor]) -> Phase:
        outputs = tuple(store for store in self.outputs.values() if store.tensor not in private)
        changed = {state: value for state, value in self.states.items() if value is not state}
        return Phase(tuple(self.totals.values()), outputs, changed)


class _Builder:
    def __init__(self, recurrence: Recurrence, private: Collection[Tensor]) -> None:
        self._private, self._written, self._points = private, set(recurrence.written), points_of(recurrence)
        loops = [loop for loop, _ in by_ordered_loop(recurrence.stores) if loop]
        if len(loops) > 1 or any(store.ordered_loops[1:] for store in recurrence.stores):
            raise NoMatch("it has more than one ordered loop")
        self._steps, self._position = loops[0], self._find_position(recurrence.stores)
        if self._is_changing(self._steps.extent):
            raise NoMatch("it stores its own length")
        self._box, box_guards = boxed(list(self._points), recurrence.stores[0])
        self._stores = [self._normal(store, box_guards) for store in recurrence.stores]
        self._targets = {_element(store.target): store for store in reversed(self._stores)}
        self._variables: dict[Element, Node] = {}
        self._states: dict[Node, State] = {}
        self._carried: dict[Node, tuple[Node, Store]] = {}  # a state's load, and the store of the step before
        self._check_targets()

    def _find_position(self, stores: Sequence[Store]) -> Loop | None:
        inner = [[loop for loop in store.loops if not (loop in self._points or loop.is_ordered)] for store in stores]
        loops = [loop for own in inner for loop in own]
        if any(own[1:] for own in inner) or len({loop.extent for loop in loops}) > 1:
            raise NoMatch("its stores have several inner loops")
        if any(map(colliding_loops, stores)):
            raise NoMatch("the iterations of an inner loop may collide")
        if loops and (loops[0].extent.op != "const" or loops[0].extent.payload < 1):
            raise NoMatch("an inner loop has no fixed length")
        return Loop(nodes.var(loops[0].var.payload.name), loops[0].extent) if loops else None

    def _normal(self, store: Store, box_guards: Sequence[Node]) -> Store:
        """With all its guards, and with the position for its inner loop."""
        guards = (*box_guards, *store.guards, *store_validity(store, Facts()))
        leaves = dict.fromkeys(leaf for guard in guards for leaf in flatten(guard, "and"))
        store, position = replace(store, guards=tuple(leaves)), self._position
        inner = [loop for loop in store.loops if not (loop in self._points or loop.is_ordered)]
        return renamed(store, {inner[0].var: position.var}) if inner and position else store

    def _is_changing(self, *roots: Node) -> bool:
        return not self._written.isdisjoint(tensors_read(*roots))

    def _is_steady(self, node: Node) -> bool:
        return self._steps.var not in node.free and not self._is_changing(node)

    def _tells(self, store: Store, variable: Node) -> bool:
        """Whether its element says what this variable is, at one point."""
        known = determined([*store.indices, *(loop.var for loop in self._points)], Facts().within(*store.loops))
        return variable in known and not self._is_changing(*store.indices)

    def _never_meet(self, store: Store, user: Store, load: Node) -> bool:
        same = tuple(loop.var for loop in self._points)
        user = replace(user, loops=(*user.loops, self._position)) if self._position else user
        return store.tensor is not load.payload or never_meet(store, store.indices, user, load.args, same)

    def _check_targets(self) -> None:
        for element, store in self._targets.items():
            others = [one for one in self._stores if one is not store]
            if not self._is_changing(*store.indices):
                others = [one for one in others if _element(one.target) != element]
            if not all(self._never_meet(store, one, one.target) for one in others):
                raise NoMatch(f"two stores may meet in {store.tensor.name}")
            is_vector = self._position in store.loops
            if self._position and is_vector and not self._tells(store, self._position.var):
                raise NoMatch(f"the elements of {store.tensor.name} move along the inner loop")
            if all(map(self._is_steady, store.indices)) and not store.tensor.refinement:
                self._variables[element] = self._new_state(store.tensor, is_vector)

    def _new_state(self, tensor: Tensor, is_vector: bool) -> Node:
        variable, dtype = nodes.var(tensor.name, tensor.element.kind), tensor.element
        self._states[variable] = State(F32 if dtype.kind == "float" and not dtype.is_narrow else dtype, is_vector)
        return variable

    def _from_memory(self, load: Node) -> Node:
        return of_kind(ZERO, load) if load.payload in self._private else load

    def _read(self, load: Node, user: Store, moment: _Moment) -> Node:
        """Of a tensor that the recurrence writes."""
        element, name = _element(load), load.payload.name
        if load.payload.refinement:
            raise NoMatch(f"it reads {name}, whose values it must check")
        if variable := self._variables.get(element):
            return moment.states.get(variable, variable)
        if (store := self._targets.get(element)) and self._tells(store, self._steps.var):
            stored = moment.outputs.get(element)
            return self._after(stored, load) if stored else self._from_memory(load)
        before = _element(substitute(load, {self._steps.var: nodes.add(self._steps.var, ONE)}))
        if (store := self._targets.get(before)) and self._tells(store, self._steps.var) and self._advances(store):
            variable = self._variables[element] = self._new_state(store.tensor, self._position in store.loops)
            self._carried[variable] = load, store
            return variable
        if all(self._never_meet(store, user, load) for store in self._targets.values()):
            return self._from_memory(load)
        raise NoMatch(f"it reads an element of {name} that is neither a state nor that of the step before")

    def _advances(self, store: Store) -> bool:
        """By a constant, so that the element before the first is none of its own."""
        return any(Polynomial.of(index).slope(self._steps.var) for index in store.indices)

    def _after(self, store: Store, load: Node) -> Node:
        return make("where", all_of(store.guards), _as_stored(store.value, store.tensor), self._from_memory(load))

    def _run(self, store: Store, moment: _Moment, but: Collection[Node] = ()) -> None:
        uniform = {self._steps.var, *(loop.var for loop in self._points)}

        @cache
        def now(node: Node) -> Node:
            if (
                self._position
                and node.op == "reduce"
                and node.args[1] is self._position.extent
                and node.free <= uniform
            ):
                term = now(substitute(node.args[2], {node.args[0]: self._position.var}))
                identity = anonymous(make("reduce", self._position.var, node.args[1], term, payload=node.payload))
                total = Total(nodes.var(node.payload, node.kind), node.payload, term)
                return moment.totals.setdefault(identity, total).result
            if node.op == "load" and node.payload in self._written:
                if self._is_changing(*node.args):
                    raise NoMatch(f"a state chooses what it reads of {node.payload.name}")
                return self._read(node, store, moment)
            return make(node.op, *map(now, node.args), payload=node.payload) if node.args else node

        element, loops = _element(store.target), tuple(loop for loop in store.loops if loop == self._position)
        own = replace(store, loops=loops, guards=tuple(guard for guard in store.guards if guard not in but)).map(now)
        test = all_of(own.guards)
        if own.value.depth > _MOST_DEPTH:
            raise NoMatch("a step is too long")
        if (variable := self._variables.get(element)) and variable not in self._carried:
            value = _as_stored(own.value, store.tensor)
            moment.states[variable] = make("where", test, value, moment.states.get(variable, variable))
        elif earlier := moment.outputs.get(element):
            either = _any_of([all_of(earlier.guards), test])
            value = make("where", test, own.value, earlier.value)
            moment.outputs[element] = replace(own, guards=(either,) * (either is not TRUE), value=value)
        else:
            moment.outputs[element] = own

    def machine(self) -> Machine:
        inside = [store for store in self._stores if store.ordered_loops]
        first, kept = self._stores.index(inside[0]), dict(self._variables)
        whole = [guard for guard in inside[0].guards if all(guard in store.guards for store in inside)]
        whole = [guard for guard in whole if self._is_steady(guard) and guard.free <= {one.var for one in self._points}]
        start = _Moment({state: self._from_memory(self._targets[element].target) for element, state in kept.items()})
        step, end = _Moment(), _Moment()
        for at, store in enumerate(self._stores):
            self._run(store, step if store.ordered_loops else start if at < first else end, whole * (store in inside))
        for variable, (load, store) in self._carried.items():
            step.states[variable] = self._after(step.outputs[_element(store.target)], store.target)
            start.states[variable] = self._first_read(substitute(load, {self._steps.var: ZERO}), store, start)
        for element, variable in kept.items():
            if element[0] not in self._private:
                end.outputs[element] = self._written_back(element, end.states.get(variable, variable))
        looping = replace(step.phase(self._private), loop=self._steps, guards=tuple(whole))
        order = in_storage_order(max(reversed(inside), key=lambda store: len(store.target.free)))
        points = tuple(self._box[self._points.index(loop)] for loop in order if loop in self._points)
        machine = Machine(points, self._position, self._states, ())
        phases = machine.with_phases([start.phase(self._private), looping, end.phase(self._private)]).phases
        return machine.with_phases([phases[0], self._with_updates(phases[1], inside), phases[2]])

    def _first_read(self, load: Node, writer: Store, start: _Moment) -> Node:
        """The element before the first that an ordered store writes."""
        if variable := self._variables.get(_element(load)):
            return start.states[variable]
        others = [store for store in self._targets.values() if store is not writer]
        if not all(self._never_meet(store, writer, load) for store in others):
            raise NoMatch(f"another store may give {load.payload.name} its first value")
        return self._from_memory(load)

    def _written_back(self, element: Element, value: Node) -> Store:
        """It may store what it has loaded, so no other point may own the element."""
        stores = [store for store in self._stores if _element(store.target) == element]
        loops = tuple(loop for loop in stores[0].loops if not loop.is_ordered)
        tests = [[guard for guard in store.guards if self._is_steady(guard)] for store in stores]
        for store, test in zip(stores, tests):
            if colliding_loops(replace(store, loops=loops, guards=tuple(test))):
                raise NoMatch(f"the points of {store.tensor.name} are apart only at some steps")
        guards = (_any_of([*map(all_of, tests)]), *validity(stores[0].target, Facts().within(*loops)))
        own = tuple(loop for loop in loops if loop == self._position)
        return replace(stores[0], loops=own, guards=tuple(guard for guard in guards if guard is not TRUE), value=value)

    def _with_updates(self, phase: Phase, stores: Sequence[Store]) -> Phase:
        """A scan stores its steps in any order, and composes each state's updates alone."""
        changing = set(phase.states)
        for total in phase.totals:
            changing |= {total.result} if total.term.free & changing else set()
        updates = {state: as_update(value, state, self._states[state].dtype) for state, value in phase.states.items()}
        found = {state: one for state, one in updates.items() if one and phase.states[state].free & changing <= {state}}
        outputs = (store for store in stores if any(one.tensor is store.tensor for one in phase.outputs))
        are_apart = all(
            _element(store.target) in self._variables or self._tells(store, self._steps.var) for store in outputs
        )
        return replace(phase, updates=found) if len(found) == len(updates) and are_apart else phase
