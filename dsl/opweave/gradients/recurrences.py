"""Passes gradients back through `steps`, by a recurrence that takes the same steps in reverse.

    for s in steps(S):                     for s in steps(S - 1, -1, -1):
        h = a[s] * h + x[s]      gives         d_h += d_y[s]
        y[s] = h                               d_h *= a[s]

The gradients of a and x are ordinary stages, which read tapes of h and d_h. The backward runs the steps again to fill
those, so no state is kept between the passes. In several chunks, it fills and uses them for one chunk at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import replace

from ..analysis.conflicts import addend, sum_collisions
from ..analysis.ordering import with_order_settled
from ..ir import nodes
from ..ir.dtypes import DType, DTypeVariable
from ..ir.nodes import ONE, Node, add, const, make, mul
from ..ir.program import Loop, Recurrence, Store, Tensor, by_ordered_loop, tensors_read
from ..transforms.editing import box_of
from .flows import Flow
from .ordered import is_settled, piece_of, unordered, with_own_variables
from .reversed_steps import ReversedSteps, Roles, Use
from .rules import NOTHING
from .saving import read_by, with_other_tensors
from .stages import Stages, axes_of
from .tapes import Steps

Start = Callable[[Tensor], Tensor | None]  # a copy of a state as it was ahead of the steps, if it held anything


class Reversal:
    """`later` are the tensors that later stages write, and `hiding` those whose replaced values need a gradient."""

    def __init__(self, recurrence: Recurrence, later: Set[Tensor], hiding: Set[Tensor], stages: Stages) -> None:
        self._stores, self._hiding, self._stages = with_order_settled(recurrence).stores, hiding, stages
        written, self._line = set(recurrence.written), recurrence.line
        for store in self._stores:
            if written.intersection(tensors_read(*(loop.extent for loop in store.all_loops))):
                raise store.line.error("no gradient can be derived where steps() changes the length of a loop")
        # Where a state decides which values are replaced, only the reversed steps know which gradients to clear.
        chosen = {one.tensor for one in self._stores if written.intersection(tensors_read(*one.inputs[:-1]))}
        self._settled = {one for one in written - (chosen & hiding) if is_settled(one, self._stores)}
        self._states = written - (self._settled - later)
        self._tapes: list[Tensor] = []  # each chunk uses the same ones
        self._unused: list[Tensor] = []

    @property
    def tapes_to_cut(self) -> list[Tensor]:
        """Those that more chunks would shorten."""
        return self._tapes if self._single_loop else []

    @property
    def _single_loop(self) -> Loop | None:
        loops = {loop for store in self._stores for loop in store.ordered_loops}
        return loops.pop() if len(loops) == 1 and all(nodes.is_fixed(loop.extent) for loop in loops) else None

    def changes_gradient_of(self, tensor: Tensor) -> bool:
        return tensor not in self._settled or tensor in read_by(self._stores)

    def run(self, active: Set[Tensor], gradients: Mapping[Tensor, Tensor], start: Start, chunks: int) -> list[Use]:
        """Adds the stages. `gradients` has a tensor for each active one that the steps write."""
        roles = Roles(active, self._settled, self._states, gradients)
        whole, loop = self._reversed(self._stores, None, roles), self._single_loop
        if chunks == 1 or not loop or not self._tapes:
            self._add_chunk(whole, self._starts([whole], [], start)[0])
            return whole.uses
        uses = [use for use in whole.uses if not self._reads_a_tape(use)]
        self._tapes, length = [], box_of([Loop(loop.var, nodes.ceil_div(loop.extent, chunks))])[0] or ONE
        pieces = [piece_of(self._stores, loop, mul(const(number), length), length) for number in range(chunks)]
        parts, sums = [self._reversed(stores, length, roles) for stores in pieces], dict[Tensor, Tensor]()
        for part, states in reversed([*zip(parts, self._starts(parts, pieces[:-1], start))]):
            self._add_chunk(part, states)
            for use in filter(self._reads_a_tape, part.uses):
                self._add_to(sums, *use)
        return uses + [_whole(tensor, total) for tensor, total in sums.items()]

    def ahead_of_steps(self, tensor: Tensor, gradient: Tensor) -> Tensor:
        """After `run`: the gradient of what the tensor held before, which is none for a value that was replaced."""
        replacing = [store for store in self._stores if store.tensor is tensor and not addend(store)]
        if not (replacing and tensor in self._settled & self._hiding):
            return gradient
        rest = self._stages.filled(f"{gradient.name}_before", gradient.dtype, gradient, self._line)
        for store in replacing:
            self._stages.add(unordered(replace(store, tensor=rest, value=NOTHING)))
        return rest

    def _reversed(self, stores: Sequence[Store], length: Node | None, roles: Roles) -> ReversedSteps:
        self._unused = [*self._tapes]
        return ReversedSteps(Steps(stores, self._allocate, length), roles, self._stages)

    def _allocate(self, name: str, dtype: DType | DTypeVariable, shape: Sequence[Node]) -> Tensor:
        tape = next((one for one in self._unused if (one.dtype, one.shape) == (dtype, tuple(shape))), None)
        if tape:
            self._unused.remove(tape)
        else:
            self._tapes.append(tape := self._stages.temp(name, dtype, shape))
        return tape

    def _starts(
        self, parts: Sequence[ReversedSteps], between: Sequence[Sequence[Store]], start: Start
    ) -> list[dict[Tensor, Tensor]]:
        """For each chunk, copies of the states that it needs, as they are at its first step."""
        needed = dict.fromkeys(store.tensor for part in parts for store in part.again if store.tensor in self._states)
        starts = [{one: start(one) or self._like(one) for one in needed}]
        for number, stores in enumerate(between, 1):
            starts.append({})
            for one, last in starts[-2].items():
                if number > 1 or start(one):
                    starts[-1][one] = self._stages.filled(f"{one.name}_chunk{number}", one.dtype, last, self._line)
                else:
                    starts[-1][one] = self._like(one)
            self._add([store for store in stores if store.tensor in needed], starts[-1])
        return starts

    def _add_chunk(self, chunk: ReversedSteps, states: Mapping[Tensor, Tensor]) -> None:
        self._add(chunk.again, states)
        for store in chunk.ahead:
            self._stages.add(sum_collisions(unordered(store)))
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
        for _, run in by_ordered_loop(with_own_variables(stores, [loop for one in stores for loop in one.loops])):
            self._stages.all.append(with_other_tensors(Recurrence(run), tensors))

    def _add_to(self, sums: dict[Tensor, Tensor], load: Node, flow: Flow) -> None:
        """The next chunk overwrites the tapes, so their gradients are taken now."""
        if (tensor := load.payload) not in sums:
            sums[tensor] = self._stages.zeros(f"d_{tensor.name}", tensor, self._line)
        value = add(make("load", *load.args, payload=sums[tensor]), flow.value)
        self._stages.add(sum_collisions(Store(flow.loops, flow.tests, sums[tensor], load.args, value, self._line)))


def _whole(tensor: Tensor, gradient: Tensor) -> Use:
    axes = axes_of(tensor)
    at = [axis.var for axis in axes]
    return make("load", *at, payload=tensor), Flow(axes, (), make("load", *at, payload=gradient))
