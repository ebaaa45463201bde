"""Goes through a body's stages backwards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

from ..analysis.conflicts import addend, colliding_loops, never_meet, sum_collisions
from ..ir.dtypes import F32, I32, choices
from ..ir.nodes import ONE, ZERO, Node, add, find, make, substitute
from ..ir.program import Body, Line, Loop, Recurrence, Stage, Store, Tensor, tensors_read, written_by
from .elements import at_each_element
from .flows import Flow
from .pairs import Pairs
from .passing import activity, flows_to_loads
from .products import Products
from .quantized import without_quantization
from .recurrences import Reversal
from .rules import NOTHING
from .saving import needed_for, read_by, reading, savable, with_other_tensors
from .stages import Stages, axes_of
from .statistics import Statistics

Use = tuple[tuple[Node, ...], Flow]  # the indices of a load, and its gradient


@dataclass(frozen=True)
class Backward:
    """In terms of the forward's tensors."""

    forward: Body
    ahead: tuple[Stage, ...]  # the forward's stages, with copies of what they overwrite
    stages: tuple[Stage, ...]
    given: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    tapes: tuple[Tensor, ...]  # of recurrences, which more chunks would shorten

    @property
    def worth_saving(self) -> list[Tensor]:
        costly = savable(self.ahead)
        read = read_by(needed_for(self.outputs, (*self.ahead, *self.stages), costly))
        return [tensor for tensor in self.forward.tensors if tensor in costly & read]

    def body(self, saved: Collection[Tensor]) -> Body:
        """It takes the forward's arguments, then these tensors as the forward left them, then the gradients."""
        forward = self.forward
        arguments = [one for one in forward.tensors if one.role in ("in", "inout")]
        inputs = {one: replace(one, role="in", is_frozen=False) for one in (*arguments, *saved)}
        # What the forward wrote is written again, into temps. That of an `InOut` starts as the argument was.
        starts = Stages({one.name for stage in (*self.ahead, *self.stages) for one in stage.written})
        new = {one: replace(one, role="temp") for one in forward.outputs} | inputs
        for one in arguments:
            if one in written_by(forward.stages):
                new[one] = starts.filled(f"{one.name}_again", one.dtype, inputs[one], forward.stages[0].line)
        again = needed_for(self.outputs, (*self.ahead, *self.stages), saved)
        stages = needed_for(self.outputs, [*starts.all, *(with_other_tensors(stage, new) for stage in again)])
        # A kernel takes its arguments' addresses in the order of the parameters.
        made = dict.fromkeys(tensor for stage in stages for tensor in stage.written)
        tensors = *inputs.values(), *self.given, *made
        return Body(tensors, forward.scalars, tuple(stages), self.outputs, forward.requirements)


def backward_of(forward: Statistics, given: Mapping[Tensor, Tensor], wanted: Sequence[Tensor], chunks: int) -> Backward:
    """`given` has an input with the gradient of some results and `InOut` arguments. It returns those of `wanted`.

    A recurrence goes back in so many `chunks` of its steps. Raises SpecError with the line that it cannot derive.
    """
    return _Backward(forward, given, wanted).derived(chunks)


class _Backward:
    def __init__(self, forward: Statistics, given: Mapping[Tensor, Tensor], wanted: Sequence[Tensor]) -> None:
        self._forward, self._recalls, self._given, self._wanted = forward.body, forward.loads, given, wanted
        self._stages = Stages({tensor.name for tensor in (*forward.body.tensors, *given.values())})
        self._products = Products(self._stages)
        self._copies: dict[tuple[int, Tensor], Store] = {}  # of a tensor as it was ahead of a stage
        self._uses: dict[Tensor, list[Use]] = defaultdict(list)  # since it was last written, going backwards
        self._wholes = dict(given)  # likewise, a tensor with the gradient of each element

    def derived(self, chunks: int) -> Backward:
        stages, active = self._forward.stages, [set(self._wanted)]  # ahead of each stage
        for stage in stages:
            moves = any(map(activity(active[-1]), (store.value for store in stage.stores)))
            active.append(active[-1] | {one for one in stage.written if moves and one.dtype.kind == "float"})
        tapes: list[Tensor] = []
        for at, stage in reversed(list(enumerate(stages))):
            if not any(one in active[at + 1] and (one in self._wholes or self._uses[one]) for one in stage.written):
                continue
            if isinstance(stage, Recurrence):
                tapes += self._pass_back_through_steps(at, stage, active[at], active[at + 1], chunks)
            if isinstance(stage, Store):
                self._pass_back(at, stage, active[at])
        outputs = tuple(self._gathered(tensor, stages[0].line, role="out") for tensor in self._wanted)
        ahead: list[Stage] = []
        for at, stage in enumerate(stages):
            ahead += [copy for (place, _), copy in self._copies.items() if place == at]
            ahead.append(replace(stage, by_library=False) if isinstance(stage, Store) else stage)
        return Backward(
            self._forward, tuple(ahead), tuple(self._stages.all), tuple(self._given.values()), outputs, tuple(tapes)
        )

    def _pass_back(self, at: int, store: Store, active: Set[Tensor]) -> None:
        tensor, term = store.tensor, addend(store)
        if not term and colliding_loops(store) and store.target in store.loads:
            raise store.line.error("no gradient can be derived where several iterations read and replace an element")
        self._wholes[tensor] = gradient = self._gathered(tensor, store.line)
        originals = {self._copy(at, one): one for one in tensors_read(*store.inputs) if self._changes(one, at)}
        as_it_was = reading({one: copy for copy, one in originals.items()})
        seen = store.map(as_it_was)
        wins = () if term else self._wins(seen, colliding_loops(store))
        seed = Flow(seen.loops, (*seen.guards, *wins), make("load", *seen.indices, payload=gradient))
        is_active = activity({*active, *(copy for copy, one in originals.items() if one in active)})
        if not term and tensor in active and self._hides_earlier_values(at, store):
            rest = self._stages.filled(f"{gradient.name}_before", gradient.dtype, gradient, store.line)
            self._wholes[tensor] = rest
            self._stages.add(replace(seen, tensor=rest, value=NOTHING, by_library=False))
        smooth = without_quantization(self._forward, at, self._wanted)
        value = as_it_was(smooth(term or store.value))
        # A slope that depends on a sum takes it as the forward computed it.
        sums = {**{one: as_it_was(one) for one in find("reduce", store.value)}, **self._recalls[store]}
        stored = {key: total for one, total in sums.items() if (key := as_it_was(smooth(one))) is not total}
        at_a_sum, recalled = partial(self._products.as_an_operand, seen), partial(substitute, replacements=stored)
        pairs = Pairs(self._stages, seen, is_active, recalled)
        for load, flow in flows_to_loads(value, seed, is_active, at_a_sum, recalled, pairs):
            self._uses[originals.get(load.payload, load.payload)].append(
                (load.args, self._products.by_key(seen, load, flow))
            )

    def _wins(self, store: Store, colliding: Sequence[Loop]) -> Iterator[Node]:
        """Tests that an iteration is the last to store its element. A store of its own variable shows which that is."""
        kept = {loop.var for loop in colliding}.union(*(one.free for one in store.guards))
        ties = [*(index.free for index in store.indices), *(loop.extent.free | {loop.var} for loop in store.loops)]
        while more := {one for tied in ties if tied & kept for one in tied} - kept:
            kept |= more
        axes = [(index, size) for index, size in zip(store.indices, store.tensor.shape) if index.free & kept]
        at, shape = zip(*axes or [(ZERO, ONE)])
        for loop in colliding:
            last = self._stages.temp(f"last_{loop.var.payload.name}", I32, shape)
            loops = tuple(one for one in store.loops if one.var in kept)
            self._stages.add(marking := Store(loops, store.guards, last, at, loop.var, store.line))
            yield make("eq", marking.target, loop.var)

    def _pass_back_through_steps(
        self, at: int, recurrence: Recurrence, before: Set[Tensor], after: Set[Tensor], chunks: int
    ) -> list[Tensor]:
        """Those tensors are active before and after it. Returns its tapes."""
        stages, line, later = self._stages, recurrence.line, written_by(self._forward.stages[at + 1 :])
        changed = (one for one in tensors_read(*recurrence.inputs) if one in later and one not in recurrence.written)
        originals = {self._copy(at, one): one for one in changed}
        seen = recurrence.map(reading({one: copy for copy, one in originals.items()}))
        hiding = {
            one.tensor for one in recurrence.stores if one.tensor in before and self._hides_earlier_values(at, one)
        }
        reversal = Reversal(seen, later, hiding, stages)
        gradients = {}
        for one in (one for one in recurrence.written if one in after):
            if one not in self._wholes and not self._uses[one]:
                gradients[one] = stages.zeros(f"d_{one.name}", one, line)
            elif reversal.changes_gradient_of(one):
                gradients[one] = stages.filled(f"d_{one.name}", F32, self._gathered(one, line), line)
            else:
                gradients[one] = self._gathered(one, line)

        def start(state: Tensor) -> Tensor | None:
            has_values = state.role == "inout" or state in written_by(self._forward.stages[:at])
            return self._copy(at, state) if has_values else None

        active = {*after, *(copy for copy, one in originals.items() if one in after)}
        for load, flow in reversal.run(active, gradients, start, chunks):
            self._uses[originals.get(load.payload, load.payload)].append((load.args, flow))
        self._wholes |= {one: reversal.ahead_of_steps(one, gradient) for one, gradient in gradients.items()}
        return reversal.tapes_to_cut

    def _changes(self, tensor: Tensor, at: int) -> bool:
        return tensor in written_by(self._forward.stages[at:])

    def _hides_earlier_values(self, at: int, store: Store) -> bool:
        earlier = [one for stage in self._forward.stages[:at] for one in stage.stores if one.tensor is store.tensor]
        may_meet = (not never_meet(one, one.indices, store, store.indices) for one in earlier)
        return store.tensor.role == "inout" or any(may_meet)

    def _copy(self, at: int, tensor: Tensor) -> Tensor:
        if (at, tensor) not in self._copies:
            line = self._forward.stages[at].line
            self._copies[at, tensor] = self._stages.copying(f"{tensor.name}_before", tensor.dtype, tensor, line)
        return self._copies[at, tensor].tensor

    def _gathered(self, tensor: Tensor, line: Line, role: str = "temp") -> Tensor:
        """A tensor with the sum of all gradients of each element. Sums are in f32, and are rounded once."""
        uses, whole, axes = self._uses.pop(tensor, []), self._wholes.pop(tensor, None), axes_of(tensor)
        if whole and not uses and role == "temp":
            return whole
        at, name = tuple(axis.var for axis in axes), f"d_{tensor.name}"
        is_in_pieces = not whole and _are_pieces(uses, tensor, line)
        solved = [None if is_in_pieces else at_each_element(indices, flow, axes) for indices, flow in uses]
        terms = [*filter(None, [make("load", *at, payload=whole) if whole else None, *solved])]
        added = [use for use, term in zip(uses, solved) if not term]
        dtype = F32 if any(one.is_narrow for one in choices(tensor.dtype)) else tensor.dtype
        result = self._stages.temp(name, F32 if added else dtype, tensor.shape)
        self._stages.add(Store(axes, (), result, at, add(*terms or [NOTHING]), line))
        for indices, flow in added:
            value = make("add", make("load", *indices, payload=result), flow.value)
            self._stages.add(sum_collisions(Store(flow.loops, flow.tests, result, indices, value, line)))
        result = self._stages.filled(name, dtype, result, line) if added and dtype != F32 else result
        result.role = "out" if role == "out" else "temp"
        return result


def _are_pieces(uses: Sequence[Use], tensor: Tensor, line: Line) -> bool:
    """Whether several loads never meet, as a gate's and its value's. Their gradients can then share loops and loads."""
    stores = [Store(flow.loops, flow.tests, tensor, indices, NOTHING, line) for indices, flow in uses]
    pairs = list(combinations(stores, 2))
    return bool(pairs) and all(
        one.loops == other.loops and never_meet(one, one.indices, other, other.indices) for one, other in pairs
    )
