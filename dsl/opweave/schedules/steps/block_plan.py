"""Any other recurrence. A block or a thread takes a point, and runs each step's stores as `loops` would."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ...analysis.bounds import Facts
from ...analysis.nests import boxed
from ...analysis.private import inner_axes
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.module import KernelSource
from ...codegen.names import c_type
from ...codegen.row_hooks import unflatten
from ...ir.nodes import ZERO, Node, add, all_of, const, find, make, mul
from ...ir.program import Loop, Recurrence, Store, Tensor, by_ordered_loop, tensors_read
from ..along import AlongPlan
from ..costs import power_of_two
from ..expected import PLAIN_LENGTH, usual_count
from ..loops.plan import SKELETON, WITH_ARRAYS, run_hooks, team_source
from ..loops.team_hooks import write_stores
from .config import StepsConfig

_MOST_SHARED_BYTES, _MOST_OWN_BYTES = 40 * 1024, 512  # of a block's arrays, and of a thread's
_MOST_FOR_ONE_THREAD, _LARGE_BLOCK, _WIDTH = 8, 512, 4


@dataclass(frozen=True)
class _Array:
    """A point's part of a temp, which stays on the chip."""

    tensor: Tensor
    axes: tuple[int, ...]  # that the point does not decide

    def stride(self, axis: int) -> int:
        """Along -1, that of the whole."""
        return int(prod(max(1, self.tensor.shape[later].payload) for later in self.axes if later > axis))

    @property
    def bytes(self) -> int:
        return -(-self.stride(-1) * self.tensor.element.size // 16) * 16


class _FunctionWithArrays(Function):
    def __init__(self, arguments: Arguments, facts: Facts) -> None:
        super().__init__(arguments, facts)
        self.arrays: dict[Tensor, tuple[str, _Array]] = {}

    def element(self, load: Node) -> tuple[str, str]:
        if load.payload not in self.arrays:
            return super().element(load)
        name, array = self.arrays[load.payload]
        offset = add(ZERO, *(mul(load.args[axis], const(array.stride(axis))) for axis in array.axes))
        return name, bare(self.value(offset))

    def span(self, load: Node) -> str:
        if load.payload not in self.arrays:
            return super().span(load)
        name, array = self.arrays[load.payload]
        return f"{name}, {name} + {array.stride(-1)}"

    def stride(self, load: Node, axis: int) -> str:
        return (
            str(self.arrays[load.payload][1].stride(axis))
            if load.payload in self.arrays
            else super().stride(load, axis)
        )


@dataclass(frozen=True)
class BlockPlan(AlongPlan[StepsConfig]):
    recurrence: Recurrence
    private: Sequence[Tensor]  # the temps that no other stage touches
    reason: str  # why registers do not hold its states

    @cached_property
    def widest_step(self) -> int:
        """The most iterations that a team could share."""
        counts = [1]
        for store in self.recurrence.stores:
            inner = [loop for loop in store.loops if not (loop.is_ordered or loop in self.points)]
            nests = [inner] if inner else [[Loop(*total.args[:2])] for total in find("reduce", *store.inputs)]
            counts += [usual_count(loops, store.all_loops, {}, PLAIN_LENGTH) for loops in nests]
        return max(counts)

    @cached_property
    def usual(self) -> StepsConfig:
        if self.site.target.is_cpu:
            return StepsConfig(1, 1, _WIDTH)
        if self.widest_step <= _MOST_FOR_ONE_THREAD:
            return StepsConfig(32, 1, 1)
        team = min(max(32, power_of_two(self.widest_step)), 64 if self.site.target.emulates_warps else _LARGE_BLOCK)
        return StepsConfig(team, team, _WIDTH if self.widest_step >= _WIDTH * team else 1)

    def _takes(self, config: StepsConfig) -> bool:
        is_plain = config.ahead == config.parts == config.repeat == config.stride == 1 and config.width <= _WIDTH
        return is_plain and config.team in (1, config.threads) and config.is_shaped_for(self.site.target)

    @cached_property
    def arrays(self) -> list[_Array]:
        room, found = _MOST_SHARED_BYTES if self.config.team == self.config.threads else _MOST_OWN_BYTES, []
        accesses = [load for store in self.recurrence.stores for load in (store.target, *store.loads)]
        for tensor in (tensor for tensor in self.private if not tensor.refinement):
            axes = inner_axes([load for load in accesses if load.payload is tensor], self.points)
            if axes is not None and (array := _Array(tensor, axes)).bytes <= room:
                found.append(array)
                room -= array.bytes
        return found

    def details(self) -> list[str]:
        place = "shared memory holds" if self.config.team > 1 else "a thread keeps"
        held = [f"{place} {', '.join(array.tensor.name for array in self.arrays)}"] * bool(self.arrays)
        return [f"runs in order, and not from registers, since {self.reason}", *held]

    def render(self, name: str, arguments: Arguments) -> KernelSource:
        config, box = self.config, boxed(list(self.points), self.store)[0]
        function, points = _FunctionWithArrays(arguments, Facts().within(*box)), mul(*(loop.extent for loop in box))
        unflatten(function, box, "point")
        shared = []
        for array in self.arrays:
            own, element = function.names.fresh(array.tensor.name), array.tensor.element
            declaration = f"alignas(16) {c_type(element)} {own}[{array.bytes // element.size}]"
            function.arrays[array.tensor] = f"arrays.{own}" if config.team > 1 else own, array
            shared.append(declaration) if config.team > 1 else function.line(f"{declaration};")
        self._write(function, stores := self.recurrence.stores, ())
        hooks, skeleton = run_hooks(arguments, points, function, shared), WITH_ARRAYS if shared else SKELETON
        size = sum(array.bytes for array in self.arrays) if shared else 0
        return team_source(name, config.of_loops, self.site.target, stores, hooks, points, skeleton, 128, size)

    def _write(self, function: Function, stores: Sequence[Store], around: tuple[Loop, ...]) -> None:
        known = frozenset(loop.var for loop in (*self.points, *around))
        for loop, run in by_ordered_loop(stores, len(around)):
            if loop is None:
                write_stores(function, run, known, self.config.team, self.config.width, self.site.target)
                continue
            length, step = function.names.fresh("length"), function.names.fresh(loop.var.payload.name or "step")
            function.line(f"int {length};")
            with function.block("", fence=True):
                own = make("where", all_of(self._guards_of_all(run, known)), loop.extent, ZERO)
                function.line(f"{length} = {function.count(own)};")
            if any(tensor.role != "in" for tensor in tensors_read(own)):
                function.line("team.sync();")  # the loop may be empty, and a later store may change its length
            with function.block(f"for (int {step} = 0; {step} < {length}; ++{step})", pragma="unroll 1", fence=True):
                function.facts = function.facts.within(loop)
                function.know(loop.var, step)
                self._write(function, run, (*around, loop))

    def _guards_of_all(self, stores: Sequence[Store], known: frozenset[Node]) -> list[Node]:
        """Those that no step changes. Where one fails, the loop's length may be anything."""
        stored = {store.tensor for store in stores}
        guards = [guard for guard in stores[0].guards if all(guard in store.guards for store in stores)]
        steady = [guard for guard in guards if guard.free <= known and stored.isdisjoint(tensors_read(guard))]
        return [*boxed(list(self.points), self.store)[1], *steady]
