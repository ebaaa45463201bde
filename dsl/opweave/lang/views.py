"""A view is a storage format: tensors, bundled with the expression that decodes an element from them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ..ir import nodes
from ..ir.dtypes import DTypeVariable, is_mixed
from ..ir.nodes import Node, make, rewriter
from ..ir.parameters import (
    DTypeParameter,
    Parameter,
    ScalarParameter,
    SizeParameter,
    TensorParameter,
    TensorType,
    Widths,
    WidthsParameter,
    size_expressions,
)
from ..ir.program import Loop, Tensor, sizes_in
from .captured import Captured
from .declaration import Declaration
from .functions import cast
from .tensors import TensorValue
from .trace import current, mistake
from .types import Element
from .values import Value, derive, lift


class View:
    """A format that can stand in for a dense `In` argument; see `Op.with_views`."""

    def __init__(self, kind: TensorType, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self._kind, self._captured, self._declared = kind, Captured(function), Declaration(function, scope)
        self.__name__, self.__doc__ = function.__name__, function.__doc__
        self._names = [parameter.name for parameter in self._declared.parameters]
        for parameter in self._declared.parameters:
            is_input = isinstance(parameter, TensorParameter) and not parameter.written
            if isinstance(parameter, TensorParameter) and (
                not is_input or isinstance(parameter.type.split_parts, Widths)
            ):
                raise self._declared.error(parameter.name, "a view takes In tensors that are not split by widths")


def view(kind: TensorType) -> Callable[[Callable[..., Any]], View]:
    """`@view(F[N, K])` on a function that takes the stored tensors and returns `lambda n, k: the element`."""
    is_plain = isinstance(kind, TensorType) and kind == TensorType(kind.dtype, kind.shape) and not is_mixed(kind.dtype)
    if not is_plain or any(size.op != "size" for size in kind.shape) or len(set(kind.shape)) < len(kind.shape):
        raise mistake("view() takes the type that it reads as, with a Size() of its own for each axis, as in F[N, K]")
    return lambda function: View(kind, function, sys._getframe(1).f_locals)


class Splice:
    """A view in the place of one parameter, whose sizes and dtype it takes.

    Where the views of an op share a parameter's name, each has parameters, sizes and dtypes named after its tensor.
    """

    def __init__(self, used: View, replaced: TensorParameter, *, is_one_of_several: bool) -> None:
        self.view, self._replaced, self.captured = used, replaced, used._captured
        self._prefix = f"{replaced.name}_" * is_one_of_several
        own = [size for parameter in used._declared.parameters for size in _sizes_of(parameter)] * is_one_of_several
        self._sizes = {nodes.size(one): nodes.size(replace(one, name=self._prefix + one.name)) for one in own}
        self._sizes |= dict(zip(used._kind.shape, replaced.type.shape))
        self._dtypes: dict[Any, Any] = {used._kind.dtype: replaced.type.dtype}
        self.parameters = tuple(map(self._renamed_parameter, used._declared.parameters))

    def _dtype(self, dtype: Any) -> Any:
        if dtype not in self._dtypes and self._prefix:
            self._dtypes[dtype] = DTypeVariable(dtype.choices, dtype.name and self._prefix + dtype.name)
        return self._dtypes.get(dtype, dtype)

    def _renamed(self, root: Node, indices: Mapping[Node, Node] | None = None) -> Node:
        def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
            if node.op == "cast" and isinstance(node.payload, DTypeVariable):
                return make("cast", *args, payload=self._dtype(node.payload))
            return self._sizes.get(node) or (indices or {}).get(node)

        return rewriter(rule)(root)

    def _renamed_parameter(self, parameter: Parameter) -> Parameter:
        if isinstance(parameter, SizeParameter) and nodes.size(parameter.symbol) in self.view._kind.shape:
            raise self.view._declared.error(parameter.name, "a view takes the sizes of its own type from the op")
        parameter = replace(parameter, name=self._prefix + parameter.name)
        if isinstance(parameter, SizeParameter):
            return replace(parameter, symbol=self._renamed(nodes.size(parameter.symbol)).payload)
        if isinstance(parameter, ScalarParameter) and self._prefix:
            return replace(parameter, node=nodes.scalar(nodes.Symbol(parameter.name), parameter.node.kind))
        if isinstance(parameter, DTypeParameter) and self._prefix:
            return replace(parameter, variable=self._dtype(parameter.variable))
        if isinstance(parameter, WidthsParameter):
            return replace(parameter, widths=Widths(*map(self._renamed, size_expressions(parameter))))
        if not isinstance(parameter, TensorParameter):
            return parameter
        kind = parameter.type
        dtype = self._dtype(kind.dtype) if isinstance(kind.dtype, DTypeVariable) else kind.dtype
        return replace(parameter, type=replace(kind.map(self._renamed), dtype=dtype))

    @contextmanager
    def _in_own_terms(self) -> Iterator[None]:
        """What the view's code says of its own sizes is renamed afterwards."""
        trace = current()
        used, trace.sizes_used, count = trace.sizes_used, {}, len(trace.requirements)
        yield
        trace.sizes_used = used | {self._renamed(node): line for node, line in trace.sizes_used.items()}
        new = trace.requirements[count:]
        trace.requirements[count:] = [replace(one, condition=self._renamed(one.condition)) for one in new]

    def seen(self, arguments: Sequence[Any]) -> TensorValue:
        with self._in_own_terms():
            element = self.captured.function(*arguments)
        if not callable(element):
            raise self.view._declared.line.error("a view returns a function of the indices, as in `lambda n, k: ...`")
        return _ViewValue(self._replaced, lambda indices: self._element(element, indices))

    def _element(self, element: Callable[..., Any], indices: Sequence[Value]) -> Value:
        # The op's indices may hold the very sizes that are renamed, so the view sees stand-ins.
        trace, loops = current(), [Loop(nodes.var(), size) for size in self.view._kind.shape]
        trace.loops += loops
        with self._in_own_terms():
            value = lift(element(*(Value(loop.var) for loop in loops)))
        del trace.loops[-len(loops) :]
        node = self._renamed(value._node, {loop.var: index._node for loop, index in zip(loops, indices)})
        return cast(Element(self._replaced.type.dtype), derive(node, value, *indices))


def _sizes_of(parameter: Parameter) -> list[nodes.Symbol]:
    return [parameter.symbol] if isinstance(parameter, SizeParameter) else sizes_in(*size_expressions(parameter))


class _ViewValue(TensorValue):
    def __init__(self, replaced: TensorParameter, element: Callable[[Sequence[Value]], Value]) -> None:
        super().__init__(Tensor(replaced.name, replaced.type.dtype, replaced.type.shape, "in"))
        self._element = element

    def __getitem__(self, where: object) -> Value:
        return self._element(self._indices(current(), where))
