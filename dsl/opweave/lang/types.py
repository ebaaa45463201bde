"""The types of a spec's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

from ..analysis.polynomial import Polynomial
from ..ir import dtypes, nodes
from ..ir.nodes import Node
from ..ir.parameters import Packed, TensorType, Widths
from ..ir.program import Refinement
from .trace import mistake
from .values import Number, Value, hint, integer, lift

In: TypeAlias = Annotated[Any, "In"]
InOut: TypeAlias = Annotated[Any, "InOut"]
Out: TypeAlias = Annotated[Any, "Out"]
Static: TypeAlias = Annotated[Any, "Static"]
Float: TypeAlias = Annotated[Any, "Float"]
Int: TypeAlias = Annotated[Any, "Int"]


def _size(value: object) -> Node:
    node = integer(value, "a size")._node
    if not nodes.is_fixed(node):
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
boolean = Element(dtypes.BOOLEAN)
i8, u8, i4, u4, u2 = map(Element, (dtypes.I8, dtypes.U8, dtypes.I4, dtypes.U4, dtypes.U2))
e4m3, e5m2, e8m0, e2m1 = map(Element, (dtypes.E4M3, dtypes.E5M2, dtypes.E8M0, dtypes.E2M1))


class DType(Element):
    """A dtype variable: one of `choices`, by default bf16, f16 or f32. Tensors that share it share their dtype."""

    def __init__(self, *choices: Element) -> None:
        allowed = tuple(dtype for choice in choices for dtype in dtypes.choices(choice._dtype)) or dtypes.FLOATS
        if any(dtype.bits < 8 for dtype in allowed):
            raise mistake("a dtype variable holds the dtypes of torch tensors, and none is smaller than a byte")
        if dtypes.BOOLEAN in allowed:
            raise mistake("a boolean reads as a condition and not as a number, so no dtype variable holds it")
        super().__init__(dtypes.DTypeVariable(allowed))


def _refined(kind: Literal["index", "extent", "lengths", "offsets"], limit: object, **more: Any) -> Element:
    return Element(dtypes.I64, Refinement(kind, _size(limit), **more))


def index(limit: Value | int, *, none: int | None = None, unique: bool = False) -> Element:
    """Integers in [0, limit), or the negative sentinel `none`. `unique` promises that only the sentinel repeats."""
    if none is not None and not (isinstance(none, int) and nodes.LOWEST <= none < 0):
        raise mistake(f"the sentinel of an index is a negative int such as -1, not {none!r}")
    if not isinstance(unique, bool):
        raise mistake(f"unique takes True or False, not {unique!r}")
    return _refined("index", limit, none=none, is_unique=unique)


def extent(limit: Value | int, *, usual: int | None = None) -> Element:
    """Integers in [0, limit]: a loop's trip count. Kernels are chosen for the `usual` one, or else for the limit."""
    return _refined("extent", limit, usual=hint(usual))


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


def packed(kind: TensorType, *, axis: int, word: Element = u8, order: Sequence[int] | None = None) -> TensorType:
    """The argument is a u8 or i32 tensor whose words each hold several elements, consecutive along `axis`.

    Element i of a word lies in field `order[i]`, counted from the lowest bits. By default that is field i.
    """
    dtype, holder = _checked(kind, axis).dtype, getattr(word, "_dtype", None)
    if not (isinstance(dtype, dtypes.DType) and dtype.bits < 8 and kind.shape) or kind != TensorType(dtype, kind.shape):
        raise mistake("packed() takes a plain tensor type of u2, u4, i4 or e2m1; put other wrappers around it")
    if holder not in (dtypes.U8, dtypes.I32):
        raise mistake("the word of packed() is u8 or i32")
    count, length = holder.bits // dtype.bits, Polynomial.of(kind.shape[axis])
    if sorted(fields := tuple(range(count) if order is None else order)) != list(range(count)):
        raise mistake(f"a word holds {count} elements, so order has each number from 0 to {count - 1} once")
    # A length such as 2 * H stays linear, so that the words alone can give H its value.
    whole = Polynomial({monomial: factor // count for monomial, factor in length.terms.items()}).node()
    words = nodes.ceil_div(kind.shape[axis], count) if length.divisor({}) % count else whole
    shape = (*kind.shape[:axis], words, *kind.shape[axis + 1 :])
    return TensorType(holder, shape, packed=Packed(dtypes.Packing(dtype, fields), axis, kind.shape[axis]))


def optional(kind: TensorType) -> TensorType:
    """The argument may be None, and then the spec sees None."""
    return replace(_checked(kind), optional=True)


def fill(kind: TensorType, value: Number) -> TensorType:
    """The argument may be None, and then every element is `value`. It may also lack its last axes."""
    if _checked(kind).packed:
        raise mistake("fill() takes no packed tensor; use optional()")
    return replace(kind, optional=True, fill=lift(value)._node)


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


def frozen(kind: TensorType) -> TensorType:
    """The caller promises that the kernel just ahead of a call does not write the argument, so it may be read early."""
    return replace(_checked(kind), frozen=True)


def grouped(kind: TensorType) -> TensorType:
    """The argument may be a plan from `route`, which has the rows sorted by this index already."""
    if not (_checked(kind).refinement and kind.refinement.none == -1 and len(kind.shape) == 1):  # type: ignore[union-attr]
        raise mistake("grouped() takes a one-axis index with the sentinel -1, as in grouped(index(L, none=-1)[T])")
    return replace(kind, grouped=True)
