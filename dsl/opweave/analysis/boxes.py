"""What a copy engine can move as boxes of a tensor. Past the tensor's ends it reads zeros and writes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..ir.dtypes import DType
from ..ir.nodes import Node, find, is_data_free, make, substitute, var
from ..ir.program import Loop, Tensor
from .access import run_along
from .contraction import Contraction
from .polynomial import Polynomial

PANEL = 64  # elements in a swizzled line, and columns in one product
_MOST_AXES = 5
_ALIGNMENT_BYTES, _LINE_BYTES = 16, 128
_SWIZZLED_LINES = 8  # after which the pattern of a swizzle repeats


@dataclass(frozen=True)
class Box:
    load: Node
    axes: tuple[int, ...]  # the contiguous one, the other one that the box spans, then the rest
    page: int = 0  # lines, if it must not cross a multiple of so many


def box_of(operand: Node, dtype: DType, inner: Node, outer: Node, exact: Sequence[Loop]) -> Box | None:
    """The box whose lines run along the variable `inner`, one for each value of `outer`.

    The `exact` loops must each run over a whole axis, since only the tensor's own end stops a box.
    """
    if operand.op != "load":
        return None
    tensor: Tensor = operand.payload
    if tensor.parts or tensor.element != dtype or len(tensor.shape) > _MOST_AXES:
        return None
    spanned = []
    for variable in (inner, outer):
        axes = [axis for axis, index in enumerate(operand.args) if variable in index.free]
        if len(axes) != 1 or Polynomial.of(index := operand.args[axes[0]]).slope(variable) != 1:
            return None
        if any(loop.var is variable and (index, tensor.shape[axes[0]]) != (variable, loop.extent) for loop in exact):
            return None
        spanned += axes
    step = _ALIGNMENT_BYTES // tensor.element.size
    is_aligned = (
        tensor.layout.alignment == step and Polynomial.of(operand.args[spanned[0]]).divisor({inner: step}) % step == 0
    )
    if spanned[0] == spanned[1] or spanned[0] != tensor.layout.unit_axis or not is_aligned:
        return None
    if not is_data_free(*(operand.args[axis] for axis in spanned)):
        return None
    return Box(operand, (*spanned, *(axis for axis in range(len(tensor.shape)) if axis not in spanned)))


def paged_box_of(operand: Node, dtype: DType, inner: Node, outer: Node, exact: Sequence[Loop]) -> Box | None:
    """As `box_of`, where `outer` may also run through pages, as j does in cache[table[j // 16], j % 16, d]."""
    for place in operand.args if operand.op == "load" else ():
        if place.op == "mod" and place.args[0] is outer and place.args[1].op == "const":
            page, line = place.args[1].payload, var()
            on_a_page = substitute(operand, {place: line, make("floordiv", *place.args): var()})
            box = None if outer in on_a_page.free else box_of(on_a_page, dtype, inner, line, exact)
            return Box(operand, box.axes, page) if box and page > 0 and page % _SWIZZLED_LINES == 0 else None
    return box_of(operand, dtype, inner, outer, exact)


@dataclass(frozen=True)
class StagedBox:
    """What a block's columns read of one stored tensor, over a slab of the depth. It mirrors `Boxed` in C++."""

    load: Node
    axes: tuple[int, ...]
    along_depth: bool
    repeats: tuple[int, int]  # the columns and the depths that share an element
    length: int  # of a line
    lines: int

    @property
    def piece(self) -> int:
        """The bytes of a line that one copy takes."""
        return min(_LINE_BYTES, self.bytes // self.lines)

    @property
    def bytes(self) -> int:
        return int(self.lines * self.length * self.load.payload.element.size)

    @property
    def swizzle(self) -> int:
        return self.piece if self.lines >= 8 and self.piece > _ALIGNMENT_BYTES else 0


def staged_box(load: Node, pattern: Contraction, columns: int, depth: int) -> StagedBox | None:
    tensor: Tensor = load.payload
    spans: list[tuple[int, int, int]] = []
    for variable, extent in ((pattern.column.var, columns), (pattern.depth.var, depth)):
        moving = [axis for axis, index in enumerate(load.args) if variable in index.free]
        index = load.args[moving[0]] if len(moving) == 1 else None
        is_quotient = index and index.op == "floordiv" and index.args[0] is variable and index.args[1].op == "const"
        repeat = index.args[1].payload if index and is_quotient else int(index is variable)
        if (
            index
            and variable is pattern.column.var
            and (offset := (Polynomial.of(index) - Polynomial.of(variable)).constant)
        ):
            repeat = int(moving[0] != tensor.layout.unit_axis or offset % _ALIGNMENT_BYTES == 0)
        if repeat < 1 or (extent % repeat and repeat % extent):
            return None
        spans.append((moving[0], repeat, max(1, extent // repeat)))
    axes, repeats, lengths = zip(*spans)
    size, is_whole = tensor.element.size, not tensor.parts and len(tensor.shape) <= _MOST_AXES
    if not (
        is_whole and tensor.layout.unit_axis in axes and size <= 4 and is_data_free(*(load.args[at] for at in axes))
    ):
        return None
    inner = axes.index(tensor.layout.unit_axis)
    if min(tensor.layout.alignment, lengths[inner]) * size < _ALIGNMENT_BYTES:
        return None
    order = (axes[inner], axes[1 - inner], *(axis for axis in range(len(tensor.shape)) if axis not in axes))
    return StagedBox(load, order, bool(inner), (repeats[0], repeats[1]), lengths[inner], lengths[1 - inner])


def can_stage_output(pattern: Contraction, width: int) -> bool:
    """Whether its epilogue loads nothing per element, and its columns go in runs of `width`."""
    store, column = pattern.store, pattern.column.var
    widths = pattern.segments.source if pattern.segments else ()
    if not isinstance(widths, tuple) or any(one % width for one in widths[:-1]):
        return False
    if store.tensor.element.size != 2 or pattern.followers or Polynomial.of(pattern.column.extent).divisor({}) % 8:
        return False
    by_column = [load for load in find("load", store.value) if column in load.free]
    return all(pattern.row.var not in load.free and run_along(load, column) for load in by_column)


def output_box(pattern: Contraction, width: int, *, may_store_anything: bool) -> Box | None:
    store = pattern.store
    if not can_stage_output(pattern, width) or (store.guards and not may_store_anything):
        return None
    if (pattern.side and pattern.side.sum_dtype != store.tensor.dtype) or not is_data_free(*store.indices):
        return None
    return box_of(
        store.target, store.tensor.element, pattern.column.var, pattern.row.var, (pattern.row, pattern.column)
    )


def stores_whole_rows(pattern: Contraction, width: int) -> bool:
    """Whether staged results can leave in aligned vectors, each row to its own place or not at all."""
    store, column = pattern.store, pattern.column.var
    run = run_along(store.target, column)
    is_aligned = run and run.contiguous and run.alignment(store.tensor, column, 8) == 8 and not store.tensor.parts
    return bool(is_aligned) and can_stage_output(pattern, width) and not any(column in one.free for one in store.guards)
