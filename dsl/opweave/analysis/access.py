"""How a load or store moves through memory as one loop variable steps across a vector's lanes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from math import gcd

from ..ir.nodes import TRUE, Node, const, find, is_data_free, make, mul, rewriter, var
from ..ir.program import Store, Tensor
from ..ir.text import text
from .polynomial import Polynomial

WIDEST_VECTOR = 64  # lanes: 16 bytes of 2-bit codes
_LONGEST_STEP = 8


@dataclass(frozen=True)
class Run:
    """Consecutive indices along one axis of a tensor. Any other access is uniform or a gather."""

    axis: int
    contiguous: bool
    position: Node  # of the first lane, within its part of a tuple
    room: Node  # the size of that part along the axis

    def alignment(self, tensor: Tensor, lane: Node, width: int) -> int:
        """The elements that the address is a multiple of, when `lane` is a multiple of `width`."""
        return gcd(width, tensor.layout.alignment, Polynomial.of(self.position).divisor({lane: width}))

    def is_whole(self, lane: Node, width: int) -> bool:
        """Whether a vector lies either inside the tensor or outside it, never across its end."""
        return all(Polynomial.of(node).divisor({lane: width}) % width == 0 for node in (self.position, self.room))


def local_indices(load: Node) -> tuple[Node, ...]:
    """The indices within the part of a tuple that holds the element."""
    tensor: Tensor = load.payload
    indices = list(load.args[: len(tensor.shape)])
    if tensor.parts:
        if len(set(tensor.parts)) == 1:
            start = mul(load.args[-1], const(tensor.parts[0]))
        else:
            start = make("lookup", load.args[-1], payload=(0, *accumulate(tensor.parts[:-1])))
        indices[tensor.split_axis] = (Polynomial.of(indices[tensor.split_axis]) - Polynomial.of(start)).node()
    return tuple(indices)


def local_shape(load: Node) -> list[Node]:
    tensor: Tensor = load.payload
    shape = list(tensor.shape)
    if tensor.parts:
        shape[tensor.split_axis] = make("lookup", load.args[-1], payload=tensor.parts)
    return shape


def run_along(load: Node, lane: Node) -> Run | None:
    tensor: Tensor = load.payload
    moving = [axis for axis, index in enumerate(load.args) if varies_within_a_vector(index, lane)]
    if len(moving) != 1 or moving[0] >= len(tensor.shape) or tensor.refinement:
        return None
    axis, index = moving[0], load.args[moving[0]]
    is_digit = index.op == "mod" and _holds_whole_vectors(index, lane)
    if not is_digit and (Polynomial.of(index).slope(lane) != 1 or sum(lane in other.free for other in load.args) > 1):
        return None
    return Run(axis, axis == tensor.layout.unit_axis, local_indices(load)[axis], local_shape(load)[axis])


def _holds_whole_vectors(node: Node, lane: Node) -> bool:
    """Whether it is a quotient or a remainder whose groups no vector straddles, as k // 128 and k % 128 are."""
    return (group_length(node, lane) or 1) % WIDEST_VECTOR == 0


def varies_within_a_vector(root: Node, lane: Node) -> bool:
    def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
        return STEP if node.op == "floordiv" and _holds_whole_vectors(node, lane) else None

    return lane in root.free and lane in rewriter(rule)(root).free


@dataclass(frozen=True)
class Interleaved:
    """Every `step`th element of consecutive ones, as x[2 * d + 1] is, or taps[n, 1] where a row has a few taps."""

    step: int
    offset: int
    first: Node  # the access at an offset of 0
    axis: int  # that the lanes move along

    @property
    def spans_rows(self) -> bool:
        return bool(self.axis != self.first.payload.layout.unit_axis)


def interleaved_along(load: Node, lane: Node) -> Interleaved | None:
    tensor: Tensor = load.payload
    moving, unit = [axis for axis, index in enumerate(load.args) if lane in index.free], tensor.layout.unit_axis
    if len(moving) != 1 or unit is None or tensor.parts or tensor.refinement:
        return None
    index, step, offset = Polynomial.of(load.args[unit]), 0, 0
    if moving == [unit]:
        step = index.slope(lane) or 0
        offset = index.terms.get((), 0) % max(step, 1)
    elif moving[0] in tensor.layout.nested and moving == [unit - 1] and index.constant is not None:
        is_short = tensor.shape[unit].op == "const" and Polynomial.of(load.args[unit - 1]).slope(lane) == 1
        step, offset = tensor.shape[unit].payload if is_short else 0, index.constant
    if not (2 <= step <= _LONGEST_STEP and 0 <= offset < step):
        return None
    first = make("load", *load.args[:unit], (index - offset).node(), *load.args[unit + 1 :], payload=tensor)
    return Interleaved(step, offset, first, moving[0])


def turned_loads(store: Store, lane: Node, across: Node) -> list[Node]:
    """Those of its value that are strided along the lanes, and contiguous along another variable."""

    def is_contiguous_along(load: Node, variable: Node) -> bool | None:
        run = run_along(load, variable)
        return run.contiguous if run else None

    loads = [load for load in find("load", store.value) if is_data_free(*load.args) and load is not store.target]
    return [one for one in loads if is_contiguous_along(one, lane) is False and is_contiguous_along(one, across)]


def is_contiguous(reduction: Node) -> bool:
    """Whether every load that varies along it reads neighbouring elements."""
    runs = [run_along(load, reduction.args[0]) for load in find("load", reduction) if reduction.args[0] in load.free]
    return all(run and run.contiguous for run in runs)


def is_across(reduction: Node) -> bool:
    """Whether it runs down columns: its neighbouring results read neighbouring elements, and its terms do not."""
    every = reduction.free | {reduction.args[0]}
    loads = [load for load in find("load", reduction) if load.free == every]

    def is_along(variable: Node) -> bool:
        return all((run := run_along(load, variable)) and run.contiguous for load in loads)

    return not is_along(reduction.args[0]) and any(map(is_along, reduction.free))


@dataclass(frozen=True)
class Repeat:
    """A load whose element serves `count` consecutive values of a variable: a word's fields, or a scale's group."""

    count: int
    quotient: Node  # the index along the axis that moves
    load: Node  # the same load, with `STEP` for that index


STEP = var("step")


def group_length(node: Node, variable: Node) -> int | None:
    """c, if the node is (variable + a multiple of c) // c, or the same with %."""
    if node.op not in ("floordiv", "mod") or node.args[1].op != "const" or node.args[1].payload < 2:
        return None
    position, count = Polynomial.of(node.args[0]), int(node.args[1].payload)
    is_aligned = position.slope(variable) == 1 and position.divisor({variable: count}) % count == 0
    return count if is_aligned and is_data_free(node.args[0]) else None


def repeat_along(load: Node, lane: Node) -> Repeat | None:
    moving = [index for index in load.args if lane in index.free]
    if len(moving) != 1 or moving[0].op != "floordiv" or not (count := group_length(moving[0], lane)):
        return None
    stepping = make("load", *(STEP if index is moving[0] else index for index in load.args), payload=load.payload)
    return Repeat(count, moving[0], stepping) if run_along(stepping, STEP) else None


def is_unaligned(load: Node, lane: Node, width: int, is_shifted: bool = False) -> bool:
    """Whether a load takes 16 bytes of 16-bit elements from rows that start anywhere, as at width 2049."""
    run, tensor = run_along(load, lane), load.payload
    starts_anywhere = is_shifted or tensor.layout.alignment < 4
    return bool(run and run.contiguous and (width, tensor.element.size) == (8, 2) and starts_anywhere)


def describe_access(load: Node, lane: Node, width: int) -> str:
    """For `explain`."""
    return f"{load.payload.name}: {width} lanes along {text(lane)}, {_label(load, lane, width)}"


def _label(load: Node, lane: Node, width: int) -> str:
    if lane not in load.free:
        return "uniform"
    if (repeat := repeat_along(load, lane)) and not (repeat.count % width and width % repeat.count):
        words = width // repeat.count
        return f"one element for each {repeat.count}" + (f", {_label(repeat.load, STEP, words)}" if words > 1 else "")
    if woven := interleaved_along(load, lane):
        return f"one of each {woven.step} neighbours"
    run = run_along(load, lane)
    if run is None:
        return "gather"
    if not run.contiguous:
        return "strided"
    if is_unaligned(load, lane, width):
        return "contiguous, unaligned (loaded as two vectors and shifted)"
    return f"contiguous, {run.alignment(load.payload, lane, width) * load.payload.element.size}-byte accesses"


@lru_cache(256)
def loads_along(operand: Node, *variables: Node) -> tuple[Node, ...]:
    return tuple(load for load in find("load", operand) if load.free.issuperset(variables))


def padding_of(operand: Node) -> tuple[Node, Node]:
    """The test outside which it is zero, and its value inside."""
    is_padded = operand.op == "where" and operand.args[2] is const(0.0)
    return (operand.args[0], operand.args[1]) if is_padded else (TRUE, operand)
