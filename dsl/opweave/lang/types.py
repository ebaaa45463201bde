"""The types of a spec's arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

from ..ir import dtypes, nodes
from ..ir.nodes import Node
from ..ir.parameters import TensorType, Widths
from ..ir.program import Refinement
from .trace import mistake
from .values import Number, Value, integer, lift

In: TypeAlias = Annotated[Any, "In"]
InOut: TypeAlias = Annotated[Any, "InOut"]
Out: TypeAlias = Annotated[Any, "Out"]
Static: TypeAlias = Annotated[Any, "Static"]
Float: TypeAlias = Annotated[Any, "Float"]
Int: TypeAlias = Annotated[Any, "Int"]


def _size(value: object) -> Node:
    node = integer(value, "a size")._node
    if node.free or not nodes.is_data_free(node):
        raise mistake(f"a size is made of Size() values and integers, and {value!r} is not")
    return node


class Element:
    """An element type. Index it with sizes to get a tensor type: `f32[T, N]`."""

    def __init__(self, dtype: dtypes.DType | dtypes.DTypeVariable, refinement: Refinement | None = None) -> None:
        self._dtype, self._refinement = dtype, refinement

    def __getitem__(self, shape: Value | int | tuple[Value | int, ...]) -> TensorType:
        sizes = tuple(map(_size, shape if isinstance(shape, tuple) else (shape,)))
        if self._refinement is None:
            return TensorType(self._dtype, sizes)
        if self._refinement.kind in ("lengths", "offsets") and len(sizes) != 1:
            raise mistake(f"a {self._refinement.kind}() tensor has one axis")
        return TensorType(dtypes.DTypeVariable(dtypes.INDICES), sizes, self._refinement)


f16, bf16, f32 = Element(dtypes.F16), Element(dtypes.BF16), Element(dtypes.F32)
i32, i64 = Element(dtypes.I32), Element(dtypes.I64)


class DType(Element):
    """A dtype variable: one of `choices`, by default bf16, f16 or f32. Tensors that share it share their dtype."""

    def __init__(self, *choices: Element) -> None:
        allowed = tuple(dtype for choice in choices for dtype in dtypes.choices(choice._dtype)) or dtypes.FLOATS
        if len({dtype.kind for dtype in allowed}) > 1:
            raise mistake("a dtype variable holds floats or integers, not both")
        super().__init__(dtypes.DTypeVariable(allowed))


def _refined(kind: Literal["index", "extent", "lengths", "offsets"], limit: object, none: bool = False) -> Element:
    return Element(dtypes.I64, Refinement(kind, _size(limit), none))


def index(limit: Value | int, *, none: Literal[-1] | None = None) -> Element:
    """Integers in [0, limit), or -1 for "none" if `none=-1`."""
    if none not in (None, -1):
        raise mistake(f"the sentinel of an index is -1, not {none}")
    return _refined("index", limit, none is not None)


def extent(limit: Value | int) -> Element:
    """Integers in [0, limit]: a loop's trip count."""
    return _refined("extent", limit)


def lengths(total: Value | int) -> Element:
    """Non-negative integers that sum to at most `total`, for `ragged`."""
    return _refined("lengths", total)


def offsets(limit: Value | int) -> Element:
    """Non-decreasing integers in [0, limit], one more than there are segments, for `ragged`."""
    return _refined("offsets", limit)


@dataclass(frozen=True)
class _UncountedWidths:
    total: Node

    def __getitem__(self, count: Value | int) -> Widths:
        return Widths(self.total, _size(count))


def widths(total: Value | int) -> _UncountedWidths:
    """`widths(N)[S]` is a Static tuple of S integers that sum to N, for `ragged`."""
    return _UncountedWidths(_size(total))


@dataclass(frozen=True)
class Choices:
    values: tuple[bool | int | float | str, ...]


def one_of(*values: bool | int | float | str) -> Choices:
    """A Static argument with these values, the first by default."""
    if len({type(value) for value in values}) != 1:
        raise mistake("one_of() takes one or more values of one type")
    return Choices(values)


def _checked(kind: TensorType, axis: int = 0, spare: int = 0) -> TensorType:
    if not isinstance(kind, TensorType):
        raise mistake(f"expected a tensor type such as f32[T, N], got {kind!r}")
    if axis and not 0 <= axis < len(kind.shape) + spare:
        raise mistake(f"axis {axis} is outside a tensor of {len(kind.shape)} axes")
    return kind


def optional(kind: TensorType) -> TensorType:
    """The argument may be None, and then the spec sees None."""
    return replace(_checked(kind), optional=True)


def fill(kind: TensorType, value: Number) -> TensorType:
    """The argument may be None, and then every element is `value`. It may also lack its last axes."""
    return replace(_checked(kind), optional=True, fill=lift(value)._node)


def broadcast(kind: TensorType, *, axis: int) -> TensorType:
    """The argument may have size 1 along `axis`, which then repeats."""
    return replace(_checked(kind, axis), broadcast_axes=(*kind.broadcast_axes, axis))


def unit_axis(kind: TensorType, *, axis: int) -> TensorType:
    """The argument may have one more axis, of size 1, at `axis`."""
    return replace(_checked(kind, axis, spare=1), unit_axis=axis)


def split(kind: TensorType, *, axis: int, parts: Value | int | Widths) -> TensorType:
    """The argument may be a tuple of tensors: the tensor cut along `axis` into equal `parts`, or by widths."""
    if _checked(kind, axis).refinement:
        raise mistake("an index, extent, lengths or offsets tensor cannot be split")
    return replace(kind, split_axis=axis, split_parts=parts if isinstance(parts, Widths) else _size(parts))


def grouped(kind: TensorType) -> TensorType:
    """The argument may be a plan from `route`, which has the rows sorted by this index already."""
    if not (_checked(kind).refinement and kind.refinement.has_none and len(kind.shape) == 1):  # type: ignore[union-attr]
        raise mistake("grouped() takes a one-axis index with a sentinel, as in grouped(index(L, none=-1)[T])")
    return replace(kind, grouped=True)
