"""Passes gradients back through `steps`, by a recurrence that takes the same steps in reverse.

    for s in steps(S):                     for s in steps(S - 1, -1, -1):
        h = a[s] * h + x[s]      gives         d_h += d_y[s]
        y[s] = h                               d_h *= a[s]

The gradients of a and x are ordinary stages, which read tapes of h and d_h. The backward runs the steps again to fill
those, so no state is kept between the passes. In several chunks, it fills and uses them for one chunk at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, combinations_with_replacement

from ..analysis.bounds import Facts
from ..analysis.conflicts import addend, colliding_loops, meet_across_iterations, never_meet, sum_collisions
from ..analysis.ordering import points_of, renamed, with_order_settled
from ..analysis.polynomial import Polynomial
from ..ir import nodes
from ..ir.dtypes import F32, DType, DTypeVariable
from ..ir.nodes import ONE, Node, add, const, make, mul, substitute
from ..ir.program import Loop, Recurrence, Store, Tensor, by_ordered_loop, tensors_read
from ..transforms.editing import box_of
from .flows import Flow
from .passing import activity, flows_to_loads
from .rules import NOTHING
from .saving import read_by, with_other_tensors
from .stages import Stages, axes_of
from .tapes import Moment, Steps, Tapes, outer_loops, segment_start

Start = Callable[[Tensor], Tensor | None]  # a copy of a state as it was ahead of the steps, if it held anything
Use = tuple[Node, Flow]  # a load of a tensor that the recurrence does not write, and its gradient


@dataclass(frozen=True)
class _Chunk:
    again: list[Store]  # the forward's stores that fill its tapes
    ahead: list[Store]  # sums into the states' gradients that need no order
    backwards: list[Store]
    uses: list[Use]


class Reversal:
    """`later` are the tensors that later stages write. `gradients` gets a tensor for each active one written here."""

    def __init__(self, recurrence: Recurrence, active: Set[Tensor], later: Set[Tensor], stages: Stages) -> None:
        self._stores, self._active, self._stages = with_order_settled(recurrence).stores, active, stages
        self._written, self._line = set(recurrence.written), recurrence.line
        for store in self._stores:
            if self._written.intersection(tensors_read(*(loop.extent for loop in store.all_loops))):
                raise store.line.error("no gradient can be derived where steps() changes the length of a loop")
        self.settled = {tensor for tensor in self._written if _is_settled(tensor, self._stores)}
        self._states = self._written - (self.settled - later)
        self._tapes: list[Tensor] = []  # each chunk uses the same ones
        self._unused: list[Tensor] = []
        self.overwritten: list[Store] = []  # stores of zero, to the gradient of each settled element that is replaced

    @property
    def tapes_to_cut(self) -> list[Tensor]:
        """Those that more chunks would shorten."""
        return self._tapes if self._single_loop else []

    @property
    def _single_loop(self) -> Loop | None:
        loops = {loop for store in self._stores for loop in store.ordered_loops}
        return loops.pop() if len(loops) == 1 and all(nodes.is_fixed(loop.extent) for loop in loops) else None

    def changes_gradient_of(self, tensor: Tensor) -> bool:
        return tensor not in self.settled or tensor in read_by(self._stores)

    def run(self, gradients: Mapping[Tensor, Tensor], start: Start, chunks: int) -> list[Use]:
        """Adds the stages, which turn `gradients` into those of the values ahead of the steps."""
        whole = self._reversed(self._stores, None, gradients)
        loop = self._single_loop
        if chunks == 1 or not loop or not self._tapes:
            self._add_chunk(whole, self._starts([whole], [], start)[0])
            return whole.uses
        uses = [use for use in whole.uses if not self._reads_a_tape(use)]
        self._tapes, length = [], box_of([Loop(loop.var, nodes.ceil_div(loop.extent, chunks))])[0] or ONE
        pieces = [_piece(self._stores, loop, mul(const(number), length), length) for number in range(chunks)]
        parts, sums = [self._reversed(stores, length, gradients) for stores in pieces], dict[Tensor, Tensor]()
        for part, states in reversed([*zip(parts, self._starts(parts, pieces[:-1], start))]):
            self._add_chunk(part, states)
            for use in filter(self._reads_a_tape, part.uses):
                self._add_to(sums, *use)
        return uses + [_whole(tensor, total) for tensor, total in sums.items()]

    def _starts(
        self, parts: Sequence[_Chunk], between: Sequence[Sequence[Store]], start: Start
    ) -> list[dict[Tensor, Tensor]]:
        """For each chunk, copies of the states that it needs, as they are at its first step."""
        needed = dict.fromkeys(store.tensor for part in parts for store in part.again if store.tensor in self._states)
        starts = [{one: start(one) or self._like(one) for one in needed}]
        for number, stores in enumerate(between, 1):
            starts.append({})
            for one, last in starts[-2].items():
                has_values, name = number > 1 or start(one), f"{one.name}_chunk{number}"
                starts[-1][one] = (
                    self._stages.filled(name, one.dtype, last, self._line) if has_values else self._like(one)
                )
            self._add([store for store in stores if store.tensor in needed], starts[-1])
        return starts

    def _add_chunk(self, chunk: _Chunk, states: Mapping[Tensor, Tensor]) -> None:
        self._add(chunk.again, states)
        for store in chunk.ahead:
            self._stages.add(sum_collisions(_unordered(store)))
        self._add(chunk.backwards, {})

    def _reads_a_tape(self, use: Use) -> bool:
        load, flow = use
        return any(one in self._tapes for one in tensors_read(load, *flow.tests, flow.value))

    def _like(self, tensor: Tensor) -> Tensor:
        again = self._stages.temp(f"{tensor.name}_again", tensor.dtype, tensor.shape)
        again.refinement = tensor.refinement
        return again

    def _add(self, stores: Sequence[Store], tensors: Mapping[Tensor, Tensor]) -> None:
        """With these tensors in the place of the states."""
        variables = {loop.var: _fresh(loop) for store in stores for loop in store.loops}
        for _, run in by_ordered_loop([renamed(store, variables) for store in stores]):
            self._stages.all.append(with_other_tensors(Recurrence(run), tensors))

    def _add_to(self, sums: dict[Tensor, Tensor], load: Node, flow: Flow) -> None:
        """The next chunk overwrites the tapes, so their gradients are taken now."""
        if (tensor := load.payload) not in sums:
            sums[tensor] = self._stages.zeros(f"d_{tensor.name}", tensor, self._line)
        value = add(make("load", *load.args, payload=sums[tensor]), flow.value)
        self._stages.add(sum_collisions(Store(flow.loops, flow.tests, sums[tensor], load.args, value, self._line)))

    def _allocate(self, name: str, dtype: DType | DTypeVariable, shape: Sequence[Node]) -> Tensor:
        tape = next((one for one in self._unused if (one.dtype, one.shape) == (dtype, tuple(shape))), None)
        if tape:
            self._unused.remove(tape)
        else:
            self._tapes.append(tape := self._stages.temp(name, dtype, shape))
        return tape

    def _reversed(self, stores: Sequence[Store], length: Node | None, gradients: Mapping[Tensor, Tensor]) -> _Chunk:
        self._unused, steps = [*self._tapes], Steps(stores, self._allocate, length)
        values, adjoint = Tapes(stores, self._states, steps), list[Store]()
        waiting: list[tuple[Moment, Node, Flow]] = []
        for place, store in reversed([*enumerate(stores)]):
            if store.tensor in gradients:
                waiting += self._pass_back(Moment(place, store), values, gradients, adjoint)
        changing = {store.tensor for store in adjoint}.difference(gradients.get(one) for one in self.settled)
        slopes, uses = Tapes(adjoint, changing, steps), []
        for moment, load, flow in waiting:
            flow, outer = (
                flow.map(slopes.reading(moment, flow.loops, [*flow.tests, flow.value])),
                outer_loops(moment.like),
            )
            free = _unordered(Store((*outer, *flow.loops), flow.tests, load.payload, load.args, flow.value, self._line))
            uses.append((free.target, Flow(free.loops, free.guards, free.value)))
        again = _leading_to(values.tensors, values.with_recording(), self._states)
        written = {store.tensor for store in adjoint}
        ahead = [
            store
            for store in adjoint
            if store.tensor not in changing
            and written.isdisjoint(tensors_read(*store.inputs[:-1], store.value.args[1]))
        ]
        return _Chunk(again, ahead, _backwards([one for one in slopes.with_recording() if one not in ahead]), uses)

    def _pass_back(
        self, moment: Moment, values: Tapes, gradients: Mapping[Tensor, Tensor], adjoint: list[Store]
    ) -> list[tuple[Moment, Node, Flow]]:
        """Appends what a step of the store does to the states' gradients, and returns the flows to other tensors."""
        store, term, outer = moment.like, addend(moment.like), outer_loops(moment.like)
        if not term and colliding_loops(store):
            raise store.line.error(
                "no gradient can be derived where the last of several iterations within a step wins an element"
            )
        then = values.reading(moment, (), store.inputs)
        own = replace(store, guards=tuple(map(then, store.guards)), indices=tuple(map(then, store.indices)))
        own, is_settled = replace(own, tensor=gradients[store.tensor], value=NOTHING), store.tensor in self.settled
        seed, is_replaced = own, not (term or is_settled)
        self.overwritten += [_unordered(own)] if is_settled and not term else []
        if not is_settled and _may_read_its_element_by_another_index(store):
            seed = replace(own, tensor=self._stages.temp(f"{own.tensor.name}_held", F32, own.tensor.shape))
            adjoint += map(_with_own_inner_loops, [replace(seed, value=own.target), *[own] * is_replaced])
            is_replaced = False
        start = Flow(store.loops[len(outer) :], store.guards, make("load", *store.indices, payload=seed.tensor))
        now, others = Moment(len(adjoint), replace(store, value=NOTHING)), []
        for load, flow in flows_to_loads(
            term or store.value, start, activity(self._active), lambda _, flow: flow, lambda node: node
        ):
            then = values.reading(moment, flow.loops, [*load.args, *flow.tests, flow.value])
            flow, indices = flow.map(then), tuple(map(then, load.args))
            if load is store.target and is_replaced:
                own = replace(
                    own, value=replace(flow, tests=tuple(t for t in flow.tests if t not in own.guards)).masked
                )
            elif load.payload in gradients:
                value = add(make("load", *indices, payload=gradients[load.payload]), flow.value)
                added = Store((*outer, *flow.loops), flow.tests, gradients[load.payload], indices, value, store.line)
                adjoint.append(_with_own_inner_loops(sum_collisions(added)))
            else:
                others.append((now, make("load", *indices, payload=load.payload), flow))
        adjoint += [_with_own_inner_loops(own)] if is_replaced and own.value is not own.target else []
        return others


def _is_settled(tensor: Tensor, stores: Sequence[Store]) -> bool:
    """Whether each element is stored once, and read only after that, as y is in `y[s] = y[s - 1] + x[s]`."""
    own = [(at, store) for at, store in enumerate(stores) if store.tensor is tensor]
    first = own[0][1]
    if len(first.ordered_loops) > 1 or any(store.ordered_loops != first.ordered_loops for store in stores):
        return False
    if not all(one.indices == other.indices and _exclude(one, other) for (_, one), (_, other) in combinations(own, 2)):
        return False
    step, written = first.ordered_loops[0].var, {store.tensor for store in stores}
    inner = {loop.var for store in stores for loop in store.all_loops} - {loop.var for loop in outer_loops(first)}
    for axis, index in enumerate(first.indices):
        slope = Polynomial.of(index).slope(step)
        if slope and index.free.isdisjoint(inner) and written.isdisjoint(tensors_read(index)):
            gaps = [
                (at, (Polynomial.of(load.args[axis]) - Polynomial.of(index)).constant)
                for at, store in enumerate(stores)
                for load in store.loads
                if load.payload is tensor and not (load is store.target and addend(store))
            ]
            return all(gap is not None and (gap * slope < 0 or (not gap and at > own[-1][0])) for at, gap in gaps)
    return False


def _exclude(one: Store, other: Store) -> bool:
    """Whether their guards never both hold."""
    facts = Facts().within(*one.loops, *other.loops)
    pairs = (one, other), (other, one)
    tests = ((a.guards, guard) for a, b in pairs for guard in b.guards if guard.is_data_free)
    return one.loops == other.loops and any(
        facts.given([test for test in given if test.is_data_free]).proves(make("not", guard)) for given, guard in tests
    )


def _may_read_its_element_by_another_index(store: Store) -> bool:
    same = tuple(loop.var for loop in outer_loops(store))
    loads = (load for load in store.loads if load.payload is store.tensor and load is not store.target)
    return not all(never_meet(store, store.indices, store, load.args, same) for load in loads)


def _leading_to(tapes: Collection[Tensor], stores: Sequence[Store], states: Set[Tensor]) -> list[Store]:
    needed = set(tapes)
    while more := read_by(store for store in stores if store.tensor in needed).intersection(states) - needed:
        needed |= more
    return [store for store in stores if store.tensor in needed]


def _backwards(stores: Sequence[Store]) -> list[Store]:
    """With each ordered loop turned around."""
    turned = []
    for store in stores:
        for loop in (loop for loop in store.loops if loop.is_ordered):
            extent = next(one.extent for one in store.loops if one.var is loop.var)
            last = make("sub", make("sub", extent, ONE), loop.var)
            store = store.map(partial(substitute, replacements={loop.var: last}))
        turned.append(store)
    # Points may read one element that none of them writes, and would then add to its gradient at once.
    points = points_of(Recurrence(tuple(turned))) if turned else ()
    if points and any(meet_across_iterations(*pair, points) for pair in combinations_with_replacement(turned, 2)):
        ordered = {one.var: nodes.ordered_var(one.var.payload.name) for one in points}
        return [renamed(store, ordered) for store in turned]
    return turned


def _piece(stores: Sequence[Store], loop: Loop, first: Node, length: Node) -> list[Store]:
    """At most so many steps of the loop, from `first`."""
    own = Loop(loop.var, make("min", length, make("sub", loop.extent, first)))
    moved = (store.map(partial(substitute, replacements={loop.var: add(first, loop.var)})) for store in stores)
    return [replace(store, loops=tuple(own if one == loop else one for one in store.loops)) for store in moved]


def _fresh(loop: Loop) -> Node:
    return (nodes.ordered_var if loop.is_ordered else nodes.var)(loop.var.payload.name)


def _with_own_inner_loops(store: Store) -> Store:
    return renamed(store, {loop.var: _fresh(loop) for loop in store.loops[len(outer_loops(store)) :]})


def _unordered(store: Store) -> Store:
    """The steps of segments become one loop over positions, as `ragged` has, which shows that they never meet."""
    for loop in store.ordered_loops:
        if start := segment_start(loop, outer_loops(store)):
            return _unordered(_ragged(store, loop, start))
    return renamed(store, {loop.var: nodes.var(loop.var.payload.name) for loop in store.ordered_loops})


def _ragged(store: Store, steps: Loop, start: Node) -> Store:
    position = Loop(nodes.var(steps.var.payload.name), start.payload.refinement.limit)
    segment = make("segment", position.var, payload=start.payload)
    solved = {start.args[0]: segment, steps.var: make("sub", position.var, substitute(start, {start.args[0]: segment}))}

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        is_simplified = node.op == "load" and steps.var in node.free
        return (
            make("load", *(Polynomial.of(one).node() for one in args), payload=node.payload)
            if is_simplified
            else solved.get(node)
        )

    loops = tuple(position if one.var is start.args[0] else one for one in store.loops if one != steps)
    rewrite = nodes.rewriter(rule)
    moved = replace(store, loops=loops).map(rewrite)
    return replace(moved, guards=(make("le", nodes.ZERO, segment), *moved.guards), indices=rewrite(store.target).args)


def _whole(tensor: Tensor, gradient: Tensor) -> Use:
    axes = axes_of(tensor)
    at = [axis.var for axis in axes]
    return make("load", *at, payload=tensor), Flow(axes, (), make("load", *at, payload=gradient))
