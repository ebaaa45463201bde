"""Records what a recurrence's states hold at each step, so that a later stage can read it.

A tape is a temp with an axis for each loop of a read. A state that an elementwise store has changed earlier in the step
is computed from the tape ahead of that store, so most states need one tape.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from ..analysis.bounds import Facts
from ..analysis.safety import validity
from ..ir import nodes
from ..ir.dtypes import F32, I64, DType, DTypeVariable, choices
from ..ir.nodes import Node, add, all_of, anonymous, find, make, substitute
from ..ir.program import Loop, Store, Tensor, tensors_read
from ..transforms.editing import box_of
from .ordered import outer_loops, segment_start

Allocate = Callable[[str, DType | DTypeVariable, Sequence[Node]], Tensor]


@dataclass(frozen=True)
class Moment:
    """Just ahead of the store at this place, in the outer loops of `like`."""

    place: int
    like: Store


@dataclass(frozen=True)
class Steps:
    """What the tapes of the forward's states and of their gradients share."""

    stores: Sequence[Store]  # the forward's
    allocate: Allocate
    length: Node | None  # a tape has room for so many steps of the one ordered loop; by default, for all

    def guards(self, outer: Sequence[Loop]) -> list[Node]:
        """Those around all the stores, which may be what keeps the points apart."""
        variables, written = {loop.var for loop in outer}, {store.tensor for store in self.stores}

        def is_common(guard: Node) -> bool:
            is_steady = guard.free <= variables and written.isdisjoint(tensors_read(guard))
            return is_steady and all(guard in store.guards for store in self.stores)

        return [*takewhile(is_common, self.stores[0].guards)]

    def axes(self, like: Store) -> list[tuple[Node, Node]]:
        """A tape's index and size for each outer loop, in the order in which the spec's own tensors have them."""
        outer = outer_loops(like)
        axes = {loop.var: (loop.var, size) for loop, size in zip(outer, box_of(outer))}
        for loop in like.ordered_loops:
            if self.length:
                axes[loop.var] = loop.var, self.length
            elif start := segment_start(loop, outer):  # the steps of all segments lie end to end
                axes[loop.var] = add(start, loop.var), start.payload.refinement.limit
                del axes[start.args[0]]
        accesses = (one for store in self.stores for one in (store.target, *store.loads) if outer[-1].var in one.free)
        model = max(accesses, key=lambda one: len(one.free.intersection(axes)), default=like.target)

        def place(variable: Node) -> int:
            return next((axis for axis, index in enumerate(model.args) if variable in index.free), -1)

        return [(axes[one][0], _bounded(axes[one][1], like)) for one in sorted(axes, key=place)]


class Tapes:
    def __init__(self, stores: Sequence[Store], states: Collection[Tensor], steps: Steps) -> None:
        self._stores, self._states, self._steps = stores, set(states), steps
        self._known: dict[object, tuple[Store, tuple[Node, ...]]] = {}  # with the variables of its inner loops
        self._places: dict[Store, int] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [store.tensor for store in self._places]

    def with_recording(self) -> list[Store]:
        ahead = [[one for one, place in self._places.items() if place == at] for at in range(len(self._stores) + 1)]
        return [one for at, own in enumerate(ahead) for one in (*own, *self._stores[at : at + 1])]

    def reading(self, moment: Moment, loops: Sequence[Loop], roots: Sequence[Node]) -> Callable[[Node], Node]:
        """A rewrite of these expressions into ones that read no state, and give what they would at that moment."""
        own = (*moment.like.loops, *loops, *(Loop(*total.args[:2]) for total in find("reduce", *roots)))
        return self._reading(moment, {loop.var: loop for loop in own}, set(find("reduce", moment.like.value)))

    def _reading(self, moment: Moment, loops: Mapping[Node, Loop], sums: Collection[Node]) -> Callable[[Node], Node]:
        """Those `sums` are the store's own. A tape of one is smaller than tapes of its terms."""
        stored = {loop.var for loop in moment.like.loops}

        @cache
        def read(node: Node) -> Node:
            if not self._changes(node):
                return node
            if node.op == "load" and node.payload in self._states:
                return self._computed(moment, node, loops) or self._recorded(moment, node, loops)
            if node in sums and node.free <= stored and not validity(node, Facts().within(*moment.like.loops)):
                return self._recorded(moment, node, loops)
            if node.op != "load" and node.payload in self._states:
                raise moment.like.line.error("no gradient can be derived through segments that steps() changes")
            return make(node.op, *map(read, node.args), payload=node.payload)

        return read

    def _changes(self, *roots: Node) -> bool:
        return not self._states.isdisjoint(tensors_read(*roots))

    def _last_store(self, place: int, tensors: Collection[Tensor]) -> int:
        return next((at for at in reversed(range(place)) if self._stores[at].tensor in tensors), -1)

    def _computed(self, moment: Moment, load: Node, loops: Mapping[Node, Loop]) -> Node | None:
        """From the elementwise store that has written it earlier in the step."""
        if (at := self._last_store(moment.place, [load.payload])) < 0:
            return None
        store, outer = self._stores[at], outer_loops(moment.like)
        is_exact = load.kind == "float" and not any(one.is_narrow for one in choices(load.payload.dtype))
        if not is_exact or outer_loops(store) != outer or find("reduce", *store.inputs) or self._changes(*load.args):
            return None
        inner, solved = {loop.var: loop.extent for loop in store.loops[len(outer) :]}, {}
        for own, index, size in zip(store.indices, load.args, load.payload.shape):
            if inner.get(own) is size and own not in solved:
                solved[own] = index
            elif own is not index or not own.free.isdisjoint(inner):
                return None
        if len(solved) < len(inner):
            return None
        earlier = self._reading(Moment(at, moment.like), loops, ())
        guards = [one for one in store.guards if one not in self._steps.guards(outer)]
        value = earlier(substitute(store.value, solved))
        return make("where", earlier(substitute(all_of(guards), solved)), value, earlier(load)) if guards else value

    def _recorded(self, moment: Moment, node: Node, loops: Mapping[Node, Loop]) -> Node:
        outer, like = outer_loops(moment.like), moment.like
        variables = tuple(one for one in find("var", node) if one in node.free and loops[one] not in outer)
        boxes = dict(zip(loops, box_of([*loops.values()])))
        sizes = [boxes[one] for one in variables]
        numbered = {one: nodes.numbered_var(number) for number, one in enumerate(variables)}
        version = self._last_store(moment.place, set(tensors_read(node)))
        key = version, outer, anonymous(substitute(node, numbered)), *sizes
        if key not in self._known:
            inner = [Loop(nodes.var(one.payload.name), _bounded(size, like)) for one, size in zip(variables, sizes)]
            value = substitute(node, {one: loop.var for one, loop in zip(variables, inner)})
            guards = self._steps.guards(outer)
            # The read itself may be under a `where` that keeps it in range.
            in_range = validity(value, Facts().within(*outer, *inner).given(guards))
            guards += [test for test in in_range if not find("valid", test)]
            axes = [*self._steps.axes(like), *((loop.var, loop.extent) for loop in inner)]
            source = node.payload if node.op == "load" else like.tensor
            is_copy = node.op == "load" and (node.kind == "int" or any(one.is_narrow for one in choices(source.dtype)))
            dtype = source.dtype if is_copy else F32 if node.kind == "float" else I64
            tape = self._steps.allocate(f"{source.name}_tape", dtype, [size for _, size in axes])
            tape.refinement = source.refinement if is_copy and source.refinement and _is_elementwise(source) else None
            store = Store((*outer, *inner), tuple(guards), tape, tuple(index for index, _ in axes), value, like.line)
            self._known[key] = store, tuple(loop.var for loop in inner)
        store, own = self._known[key]
        self._places[store] = min(self._places.get(store, moment.place), moment.place)
        return substitute(store.target, dict(zip(own, variables)))


def _is_elementwise(tensor: Tensor) -> bool:
    """Whether its type promises something of each element alone."""
    promise = tensor.refinement
    return bool(promise and promise.kind in ("index", "extent") and not promise.is_unique)


def _bounded(size: Node | None, store: Store) -> Node:
    if size is None:
        raise store.line.error(
            "no gradient can be derived through steps() where a loop's length has no bound. "
            "Give the tensor that it comes from a type such as extent()"
        )
    return size
