"""A spec: a Python function's parameters, and its body traced once per set of static arguments."""

from __future__ import annotations

import inspect
import traceback
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..analysis.sizes import solvable
from ..errors import OpweaveError
from ..ir import dtypes, nodes
from ..ir.dtypes import DTypeVariable, Kind
from ..ir.nodes import Symbol
from ..ir.parameters import (
    REQUIRED,
    Parameter,
    ScalarParameter,
    SizeParameter,
    StaticParameter,
    TensorParameter,
    TensorType,
    Widths,
    WidthsParameter,
    size_expressions,
)
from ..ir.program import Body, Line, Tensor, sizes_in
from .tensors import TensorValue
from .trace import Trace, active
from .types import Choices, DType, f32, i64
from .values import Size, Value

Statics = tuple[Any, ...]  # per parameter: its Python value, whether a tensor is present, or None


class Spec:
    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self.name, self.doc, self.module = function.__name__, inspect.getdoc(function) or "", function.__module__
        self.functions = [function]
        self.line = _definition_line(function)
        _name_symbols({**function.__globals__, **scope})
        signature = inspect.signature(function, eval_str=True, locals=scope)
        self.parameters = tuple(map(self._parameter, signature.parameters.values()))
        self.sizes = self._bound_sizes()
        self.dtype_variables = list(dict.fromkeys(self._name_dtype_variables()))
        self._bodies: dict[Statics, tuple[Body, ...]] = {}
        self.output_count: int | None = None
        # Traced now, so that mistakes show where the op is declared.
        self.sample_body = self.sample_bodies[0]

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the bodies traced so far, since it may not be able to import the functions."""
        return vars(self) | {"functions": []}

    @property
    def sample_bodies(self) -> tuple[Body, ...]:
        return self.bodies(tuple(map(_sample, self.parameters)))

    def bodies(self, statics: Statics) -> tuple[Body, ...]:
        """Ways to compute one thing, of which the first is the op's own."""
        if statics not in self._bodies:
            self._bodies[statics] = self._trace_all(self.functions, statics)
        return self._bodies[statics]

    def add_body(self, function: Callable[..., Any]) -> None:
        names = [parameter.name for parameter in self.parameters]
        if list(inspect.signature(function).parameters) != names:
            raise _definition_line(function).error(
                f"another body of {self.name} takes its parameters: {', '.join(names)}"
            )
        _name_symbols(function.__globals__)
        self._trace_all([*self.functions, function], tuple(map(_sample, self.parameters)))
        self.functions.append(function)
        self._bodies.clear()

    def _trace_all(self, functions: Sequence[Callable[..., Any]], statics: Statics) -> tuple[Body, ...]:
        bodies = tuple(self._trace(function, statics) for function in functions)
        results = [[(tensor.dtype, tensor.shape) for tensor in body.outputs] for body in bodies]
        for function, result in zip(functions, results):
            if result != results[0]:
                raise _definition_line(function).error(
                    f"every body of {self.name} must return tensors of the same types"
                )
        return bodies

    def _error(self, name: str, message: str) -> OpweaveError:
        line = self.line
        for number in range(line.number, line.number + 2 * self.functions[0].__code__.co_argcount + 2):
            if f"{name}:" in Line(line.file, number).text:
                return Line(line.file, number).error(f"{name}: {message}")
        return line.error(f"{name}: {message}")

    def _parameter(self, declared: inspect.Parameter) -> Parameter:
        name, kind = declared.name, declared.default
        role = typing.get_args(declared.annotation)[-1:]
        if declared.kind is not declared.POSITIONAL_OR_KEYWORD:
            raise self._error(name, "a spec takes plain parameters, without *, ** or /")
        if role in (("In",), ("InOut",)) and isinstance(kind, TensorType):
            if role == ("InOut",) and kind != TensorType(kind.dtype, kind.shape, optional=kind.optional):
                raise self._error(name, "an InOut argument takes a plain or optional tensor type")
            return TensorParameter(name, kind, written=role == ("InOut",))
        if role in (("Static",), ("Int",)) and isinstance(kind, Size):
            return SizeParameter(name, kind._node.payload, static=role == ("Static",))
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
        raise self._error(
            name,
            "annotate each parameter and give its type as the default, as in `x: In = F[T, K]`, "
            "`y: InOut = F[T, N]`, `eps: Float = 1e-6` or `causal: Static = True`",
        )

    def _bound_sizes(self) -> list[Symbol]:
        """The sizes that every call gives a value, in the order of their first use."""
        given = []
        for parameter in self.parameters:
            if isinstance(parameter, SizeParameter):
                given.append(nodes.size(parameter.symbol))
            elif isinstance(parameter, WidthsParameter):
                given += [parameter.widths.total, parameter.widths.count]
            elif isinstance(parameter, TensorParameter) and not parameter.type.optional:
                given += parameter.type.shape
        for number, symbol in enumerate(sizes_in(*given)):
            symbol.name = symbol.name or f"size{number}"
        bound = solvable(given)
        for parameter in self.parameters:
            for symbol in sizes_in(*size_expressions(parameter)):
                if symbol not in bound:
                    raise self._error(parameter.name, _unbound(symbol))
        return sizes_in(*given)

    def _name_dtype_variables(self) -> typing.Iterator[DTypeVariable]:
        for parameter in self.parameters:
            if isinstance(parameter, TensorParameter) and isinstance(dtype := parameter.type.dtype, DTypeVariable):
                dtype.name = dtype.name or parameter.name
                yield dtype

    def _trace(self, function: Callable[..., Any], statics: Statics) -> Body:
        trace, start = Trace(), _definition_line(function)
        arguments = [_argument(trace, parameter, static) for parameter, static in zip(self.parameters, statics)]
        token = active.set(trace)
        try:
            returned = function(*arguments)
        except OpweaveError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if frame.filename == start.file), None)
            line = Line(frame.filename, frame.lineno or 0) if frame else start
            raise line.error(f"{type(error).__name__}: {error}") from error
        finally:
            active.reset(token)
        outputs = self._outputs(trace, returned, start)
        self._check(trace, start)
        scalars = tuple(parameter.node for parameter in self.parameters if isinstance(parameter, ScalarParameter))
        return Body(tuple(trace.tensors), scalars, tuple(trace.stages), outputs, tuple(trace.requirements))

    def _outputs(self, trace: Trace, returned: object, start: Line) -> tuple[Tensor, ...]:
        values = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        outputs = []
        for value in values:
            if not (isinstance(value, TensorValue) and value._tensor.role == "temp"):
                raise start.error(f"a spec returns tensors from empty() or zeros(), each once, not {value!r}")
            if value._tensor not in trace.writes:
                raise trace.made_at[value._tensor].error("this tensor is returned, and nothing is stored in it")
            value._tensor.role = "out"
            outputs.append(value._tensor)
        if self.output_count not in (None, len(outputs)):
            raise start.error("a spec returns the same number of tensors in every body, for any static arguments")
        self.output_count = len(outputs)
        return tuple(outputs)

    def _check(self, trace: Trace, start: Line) -> None:
        if line := trace.left_early or (trace.loops and trace.opened_at[trace.loops[0].var]):
            raise line.error("this loop has no order, so it cannot be left early. Use when() to skip iterations")
        if not trace.stages:
            raise start.error("the spec stores nothing")
        for node, line in trace.sizes_used.items():
            for symbol in sizes_in(node):
                if symbol not in self.sizes:
                    raise line.error(_unbound(symbol))
        given = {tensor.dtype for tensor in trace.tensors if tensor.role in ("in", "inout")}
        used = [(tensor.dtype, line) for tensor, line in trace.made_at.items()]
        used += [(cast.payload, stage.line) for stage in trace.stages for cast in nodes.find("cast", *stage.inputs)]
        for dtype, line in used:
            if dtype not in given and isinstance(dtype, dtypes.DTypeVariable):
                raise line.error(f"no argument gives the dtype variable {dtype.name} its value")
        names: set[str] = set()
        for tensor in trace.tensors:
            tensor.name = tensor.name or tensor.role
            while tensor.name in names:
                tensor.name += "2"
            names.add(tensor.name)


def _unbound(symbol: Symbol) -> str:
    return (
        f"the size {symbol.name or 'here'} is unbound: no required argument gives it a value. "
        "Use it in a tensor's shape, or take it as `n: Static = N`"
    )


def _definition_line(function: Callable[..., Any]) -> Line:
    line = Line(function.__code__.co_filename, function.__code__.co_firstlineno)
    while line.text.startswith("@"):
        line = Line(line.file, line.number + 1)
    return line


def _name_symbols(scope: Mapping[str, Any]) -> None:
    for name, value in scope.items():
        if isinstance(value, Size):
            value._node.payload.name = value._node.payload.name or name
        elif isinstance(value, DType) and isinstance(value._dtype, DTypeVariable):
            value._dtype.name = value._dtype.name or name


def _sample(parameter: Parameter) -> Any:
    if isinstance(parameter, TensorParameter):
        return True
    if isinstance(parameter, SizeParameter):
        return 2 if parameter.static else None
    if isinstance(parameter, WidthsParameter):
        count = parameter.widths.count
        return (2,) * (count.payload if count.op == "const" else 2)
    return parameter.default if isinstance(parameter, StaticParameter) else None


def _argument(trace: Trace, parameter: Parameter, static: Any) -> Any:
    if isinstance(parameter, TensorParameter):
        kind = parameter.type
        tensor = Tensor(parameter.name, kind.dtype, kind.shape, "inout" if parameter.written else "in", kind.refinement)
        if not static:
            return None if kind.fill is None else TensorValue(tensor, kind.fill)
        trace.tensors.append(tensor)
        return TensorValue(tensor)
    if isinstance(parameter, ScalarParameter):
        return Value(parameter.node)
    if isinstance(parameter, SizeParameter) and not parameter.static:
        return Value(nodes.size(parameter.symbol))
    return static
