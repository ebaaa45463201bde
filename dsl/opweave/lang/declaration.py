"""A function's parameters, read from their annotations and defaults, and what its body sees for each."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import OpweaveError
from ..ir import nodes
from ..ir.dtypes import DTypeVariable, Kind, choices, is_mixed
from ..ir.nodes import Symbol
from ..ir.parameters import (
    REQUIRED,
    DTypeParameter,
    Parameter,
    ScalarParameter,
    SizeParameter,
    StaticParameter,
    TensorParameter,
    TensorType,
    Widths,
    WidthsParameter,
)
from ..ir.program import Line, Tensor
from .tensors import PackedValue, TensorValue
from .trace import Trace
from .types import Choices, DType, Element, f32, i64
from .values import Size, Value


class Declaration:
    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self.line = definition_line(function)
        name_symbols({**function.__globals__, **scope})
        declared = inspect.signature(function, eval_str=True, locals=scope).parameters
        self._most_lines = 2 * len(declared) + 2
        self.parameters = tuple(map(self._parameter, declared.values()))

    def error(self, name: str, message: str) -> OpweaveError:
        lines = (Line(self.line.file, self.line.number + step) for step in range(self._most_lines))
        return next((line for line in lines if f"{name}:" in line.text), self.line).error(f"{name}: {message}")

    def _parameter(self, declared: inspect.Parameter) -> Parameter:
        name, kind = declared.name, declared.default
        role = typing.get_args(declared.annotation)[-1:]
        if declared.kind is not declared.POSITIONAL_OR_KEYWORD:
            raise self.error(name, "a spec takes plain parameters, without *, ** or /")
        if role in (("In",), ("InOut",)) and isinstance(kind, TensorType):
            if role == ("InOut",) and kind != TensorType(kind.dtype, kind.shape, optional=kind.optional):
                raise self.error(name, "an InOut argument takes a plain or optional tensor type")
            if (dtype := choices(kind.dtype)[0]).bits < 8:
                raise self.error(name, f"torch has no {dtype.name} tensor, so say how it is stored with packed()")
            return TensorParameter(name, kind, written=role == ("InOut",))
        if role in (("Static",), ("Int",)) and isinstance(kind, Size):
            return SizeParameter(name, kind._node.payload, static=role == ("Static",))
        if role == ("Static",) and isinstance(kind, DType) and isinstance(kind._dtype, DTypeVariable):
            return DTypeParameter(name, kind._dtype)
        if role == ("Static",) and isinstance(kind, Widths):
            return WidthsParameter(name, kind)
        if role == ("Static",) and isinstance(kind, Choices):
            return StaticParameter(name, kind.values[0], kind.values)
        if role == ("Static",) and isinstance(kind, bool | int | float | str):
            return StaticParameter(name, kind, (kind, not kind) if isinstance(kind, bool) else ())
        scalars: list[tuple[str, Kind, Any, Any]] = [("Float", "float", int | float, f32), ("Int", "int", int, i64)]
        for annotation, number_kind, numbers, required in scalars:
            if role == (annotation,) and (kind is required or isinstance(kind, numbers)):
                return ScalarParameter(
                    name, nodes.scalar(Symbol(name), number_kind), REQUIRED if kind is required else kind
                )
        raise self.error(
            name,
            "annotate each parameter and give its type as the default, as in `x: In = F[T, K]`, "
            "`y: InOut = F[T, N]`, `eps: Float = 1e-6` or `causal: Static = True`",
        )


def definition_line(function: Callable[..., Any]) -> Line:
    line = Line(function.__code__.co_filename, function.__code__.co_firstlineno)
    while line.text.startswith("@"):
        line = Line(line.file, line.number + 1)
    return line


def name_symbols(scope: Mapping[str, Any]) -> None:
    for name, value in scope.items():
        if isinstance(value, Size):
            value._node.payload.name = value._node.payload.name or name
        elif isinstance(value, DType) and isinstance(value._dtype, DTypeVariable):
            value._dtype.name = value._dtype.name or name


def sample_static(parameter: Parameter) -> Any:
    if isinstance(parameter, TensorParameter):
        return parameter.type.dtype.kind if is_mixed(parameter.type.dtype) else True
    if isinstance(parameter, DTypeParameter):
        return parameter.variable.kind
    if isinstance(parameter, SizeParameter):
        return 2 if parameter.static else None
    if isinstance(parameter, WidthsParameter):
        count = parameter.widths.count
        return (2,) * (count.payload if count.op == "const" else 2)
    return parameter.default if isinstance(parameter, StaticParameter) else None


def seen_argument(trace: Trace, parameter: Parameter, static: Any) -> Any:
    if isinstance(parameter, TensorParameter):
        kind = parameter.type
        dtype = (
            trace.choose_kind(kind.dtype, static) if static and isinstance(kind.dtype, DTypeVariable) else kind.dtype
        )
        tensor = Tensor(
            parameter.name, dtype, kind.shape, "inout" if parameter.written else "in", kind.refinement, kind.frozen
        )
        if not static:
            return None if kind.fill is None else TensorValue(tensor, kind.fill)
        trace.tensors.append(tensor)
        return PackedValue(tensor, kind.packed) if kind.packed else TensorValue(tensor)
    if isinstance(parameter, DTypeParameter):
        return Element(trace.choose_kind(parameter.variable, static))
    if isinstance(parameter, ScalarParameter):
        return Value(parameter.node)
    if isinstance(parameter, SizeParameter) and not parameter.static:
        return Value(nodes.size(parameter.symbol))
    return static
