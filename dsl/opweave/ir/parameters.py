"""What an op takes: one parameter class per kind of argument."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from inspect import Parameter as _Parameter
from typing import Any

from .dtypes import DType, DTypeVariable, Packing
from .nodes import Node, Symbol
from .program import Refinement

REQUIRED: Any = _Parameter.empty


@dataclass(frozen=True)
class Widths:
    """A tuple of `count` integers that sum to `total`."""

    total: Node
    count: Node


@dataclass(frozen=True)
class Packed:
    """What the words of a tensor hold."""

    packing: Packing
    axis: int
    length: Node  # in elements, along that axis


@dataclass(frozen=True)
class TensorType:
    dtype: DType | DTypeVariable
    shape: tuple[Node, ...]
    refinement: Refinement | None = None
    optional: bool = False
    fill: Node | None = None  # the value of every element when the argument is absent
    broadcast_axes: tuple[int, ...] = ()
    unit_axis: int | None = None  # the argument may have one more axis here, of size 1
    split_axis: int | None = None  # the argument may be a tuple of tensors, cut along this axis
    split_parts: Node | Widths | None = None  # into so many equal parts, or these widths
    grouped: bool = False
    frozen: bool = False
    packed: Packed | None = None  # `dtype` and `shape` are then those of the words

    def map(self, rewrite: Callable[[Node], Node]) -> TensorType:
        return replace(
            self,
            shape=tuple(map(rewrite, self.shape)),
            refinement=self.refinement and replace(self.refinement, limit=rewrite(self.refinement.limit)),
            fill=self.fill and rewrite(self.fill),
            split_parts=rewrite(self.split_parts) if isinstance(self.split_parts, Node) else self.split_parts,
            packed=self.packed and replace(self.packed, length=rewrite(self.packed.length)),
        )


@dataclass(frozen=True)
class TensorParameter:
    name: str
    type: TensorType
    written: bool

    @property
    def default(self) -> Any:
        return None if self.type.optional else REQUIRED


@dataclass(frozen=True)
class ScalarParameter:
    """A number that kernels read at run time."""

    name: str
    node: Node
    default: Any


@dataclass(frozen=True)
class SizeParameter:
    """An integer that gives a size its value."""

    name: str
    symbol: Symbol
    static: bool  # the spec sees a Python int
    default: Any = REQUIRED


@dataclass(frozen=True)
class DTypeParameter:
    """A torch dtype that gives a dtype variable its value."""

    name: str
    variable: DTypeVariable
    default: Any = REQUIRED


@dataclass(frozen=True)
class WidthsParameter:
    name: str
    widths: Widths
    default: Any = REQUIRED


@dataclass(frozen=True)
class StaticParameter:
    """A Python value that the spec branches on. Without `choices`, any value of the default's type."""

    name: str
    default: bool | int | float | str
    choices: tuple[Any, ...] = ()


Parameter = TensorParameter | ScalarParameter | SizeParameter | DTypeParameter | WidthsParameter | StaticParameter


def size_expressions(parameter: Parameter) -> Iterator[Node]:
    """Every expression of sizes in a parameter's type."""
    if isinstance(parameter, WidthsParameter):
        yield from (parameter.widths.total, parameter.widths.count)
    elif isinstance(parameter, TensorParameter):
        kind = parameter.type
        yield from kind.shape
        limit = kind.refinement and kind.refinement.limit
        yield from (node for node in (limit, kind.fill, kind.split_parts) if isinstance(node, Node))
