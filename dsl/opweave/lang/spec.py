"""A spec: a Python function's parameters, and its body traced once per set of static arguments."""

from __future__ import annotations

import copy
import inspect
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

from ..analysis.sizes import solvable
from ..errors import OpweaveError
from ..ir import nodes
from ..ir.dtypes import DTypeVariable, is_mixed
from ..ir.fingerprint import fingerprint
from ..ir.nodes import Symbol
from ..ir.parameters import (
    DTypeParameter,
    Parameter,
    ScalarParameter,
    SizeParameter,
    TensorParameter,
    TensorType,
    WidthsParameter,
    size_expressions,
)
from ..ir.program import Body, Line, Recurrence, Stage, Store, Tensor, by_ordered_loop, sizes_in
from .backward import BackwardFunction
from .captured import Captured
from .declaration import Declaration, definition_line, name_symbols, sample_static, seen_argument
from .tensors import TensorValue, unstored, zeros
from .trace import Trace, active, mistake
from .views import Splice, View

# Per parameter: its Python value, whether a tensor is present, the kind of a dtype that may be of either, or None.
Statics = tuple[Any, ...]


class Spec:
    def __init__(self, function: Callable[..., Any], scope: Mapping[str, Any]) -> None:
        self.name, self.doc, self.module = function.__name__, inspect.getdoc(function) or "", function.__module__
        self.functions, self._declared = [function], Declaration(function, scope)
        self._captured = [Captured(function)]
        self.line = self._declared.line
        self._splices: dict[str, Splice] = {}
        self.own_backward: BackwardFunction | None = None
        self._analyse()

    def _analyse(self) -> None:
        self.parameters = tuple(
            parameter
            for own in self._declared.parameters
            for parameter in (self._splices[own.name].parameters if own.name in self._splices else (own,))
        )
        self.sizes = self._bound_sizes()
        self.dtype_variables = list(dict.fromkeys(self._name_dtype_variables()))
        self._bodies: dict[Statics, tuple[Body, ...]] = {}
        self.output_count: int | None = None
        self.calls: dict[Spec, Line] = {}  # the ops that it takes in
        # Traced now, so that mistakes show where the op is declared.
        self.sample_body = self.sample_bodies[0]

    def with_views(self, name: str, views: Mapping[str, View], module: str) -> Spec:
        spec, own = copy.copy(self), {parameter.name: parameter for parameter in self._declared.parameters}
        spec.name, spec.module, spec.functions = name, module, [*self.functions]
        spec._captured = [*self._captured]
        every = {key: splice.view for key, splice in self._splices.items()} | dict(views)
        for key, used in views.items():
            replaced = own.get(key)
            if not isinstance(used, View):
                raise mistake(f"{key} is a {type(used).__name__}, expected a function under @view")
            if not isinstance(replaced, TensorParameter) or replaced.written or key in self._splices:
                raise mistake(f"{self.name} has no In tensor {key}")
            kind = replaced.type
            if (
                kind != TensorType(kind.dtype, kind.shape)
                or is_mixed(kind.dtype)
                or len(kind.shape) != len(used._kind.shape)
            ):
                raise mistake(
                    f"{used.__name__} stands only for a plain tensor of {len(used._kind.shape)} axes, not {key}"
                )
            spec.doc += f" Its {key} is {used.__name__}."
        uses = Counter(name for used in every.values() for name in used._names)
        spec._splices = {
            key: Splice(used, parameter, is_one_of_several=any(uses[name] > 1 for name in used._names))
            for key, used in every.items()
            if isinstance(parameter := own[key], TensorParameter)
        }
        spliced = [parameter.name for splice in spec._splices.values() for parameter in splice.parameters]
        _refuse_twins("parameters", [*(name for name in own if name not in every), *spliced])
        spec._analyse()
        _refuse_twins(
            "sizes or dtype variables", [each.name for group in (spec.sizes, spec.dtype_variables) for each in group]
        )
        return spec

    def __copy__(self) -> Spec:
        vars(twin := object.__new__(Spec)).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Another process gets the bodies traced so far, since it may not be able to import the functions."""
        return vars(self) | {"functions": [], "_captured": [], "_splices": {}, "own_backward": None, "calls": {}}

    @property
    def sample_statics(self) -> Statics:
        return tuple(map(sample_static, self.parameters))

    @property
    def sample_bodies(self) -> tuple[Body, ...]:
        return self.bodies(self.sample_statics)

    def bodies(self, statics: Statics) -> tuple[Body, ...]:
        """Ways to compute one thing, of which the first is the op's own."""
        if statics not in self._bodies:
            self._check_unchanged()
            self._bodies[statics] = self._trace_all(self._captured, statics)
        return self._bodies[statics]

    def _check_unchanged(self) -> None:
        if not any(one.may_change for one in (*self._captured, *(one.captured for one in self._splices.values()))):
            return
        for statics, bodies in list(self._bodies.items()):
            if fingerprint(self._trace_all(self._captured, statics)) != fingerprint(bodies):
                raise self.line.error(
                    f"{self.name} reads something that has changed since it was first traced, so its kernels would "
                    "disagree. Make that value an argument, or declare the op again"
                )

    def add_body(self, function: Callable[..., Any]) -> None:
        names = [parameter.name for parameter in self._declared.parameters]
        if list(inspect.signature(function).parameters) != names:
            raise definition_line(function).error(
                f"another body of {self.name} takes its parameters: {', '.join(names)}"
            )
        name_symbols(function.__globals__)
        self._check_unchanged()
        captured = [*self._captured, Captured(function)]
        statics = self.sample_statics
        self._bodies, self._captured = {statics: self._trace_all(captured, statics)}, captured
        self.functions.append(function)

    def _trace_all(self, captured: Sequence[Captured], statics: Statics) -> tuple[Body, ...]:
        functions = [one.function for one in captured]
        bodies = tuple(self._trace(function, statics) for function in functions)
        results = [[(tensor.dtype, tensor.shape) for tensor in body.outputs] for body in bodies]
        for function, result in zip(functions, results):
            if result != results[0]:
                raise definition_line(function).error(
                    f"every body of {self.name} must return tensors of the same types"
                )
        return bodies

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
                    raise self._declared.error(parameter.name, _unbound(symbol))
        return sizes_in(*given)

    def _name_dtype_variables(self) -> Iterator[DTypeVariable]:
        for parameter in self.parameters:
            dtype = parameter.type.dtype if isinstance(parameter, TensorParameter) else None
            dtype = parameter.variable if isinstance(parameter, DTypeParameter) else dtype
            if isinstance(dtype, DTypeVariable):
                dtype.name = dtype.name or parameter.name
                yield dtype

    def _trace(self, function: Callable[..., Any], statics: Statics) -> Body:
        trace, start = Trace(), definition_line(function)
        with _tracing(trace, start):
            returned = function(*self._seen(trace, self.parameters, statics).values())
        outputs = self._outputs(trace, returned, start)
        body = self._body(trace, outputs)
        if not body.stages:
            raise start.error("the spec stores nothing")
        self.calls |= trace.calls
        return body

    def traced_backward(
        self, statics: Statics, given: Sequence[Tensor], absent: Sequence[Tensor]
    ) -> tuple[Body, dict[str, Tensor]]:
        """The user's own, with the tensors of its gradients. It reads the `absent` gradients of results as zero."""
        trace, backward = Trace(), self.own_backward
        assert backward
        with _tracing(trace, backward.line):
            seen = self._seen(trace, [*map(_as_read, self.parameters)], statics)
            arguments = [*trace.tensors]
            left = [replace(one, role="in") for one in self.bodies(statics)[0].tensors if one.role in ("temp", "out")]
            trace.tensors += *left, *given
            seen |= {one.name: TensorValue(one) for one in (*left, *given)}
            seen |= {one.name: TensorValue(one, nodes.ZERO) for one in absent if one.dtype.kind == "float"}
            returned = backward.captured.function(*backward.arguments(seen))
            if isinstance(returned, dict):
                declared = {one.name for one in self._declared.parameters if isinstance(one, TensorParameter)}
                unused = declared.difference(one.name for one in arguments)  # absent, or replaced by a view
                returned = {key: _stored_if_absent(one, absent) for key, one in returned.items() if key not in unused}
        gradients = backward.gradients(returned, trace, arguments, given)
        return self._body(trace, ()), gradients

    def _seen(self, trace: Trace, parameters: Sequence[Parameter], statics: Statics) -> dict[str, Any]:
        """What the function gets for each of its declared parameters."""
        seen = {one.name: seen_argument(trace, one, static) for one, static in zip(parameters, statics)}
        seen |= {name: one.seen([seen[own.name] for own in one.parameters]) for name, one in self._splices.items()}
        return {parameter.name: seen[parameter.name] for parameter in self._declared.parameters}

    def _body(self, trace: Trace, outputs: tuple[Tensor, ...]) -> Body:
        self._check(trace)
        scalars = tuple(parameter.node for parameter in self.parameters if isinstance(parameter, ScalarParameter))
        return Body(
            tuple(trace.tensors), scalars, tuple(_with_recurrences(trace.stages)), outputs, tuple(trace.requirements)
        )

    def _outputs(self, trace: Trace, returned: object, start: Line) -> tuple[Tensor, ...]:
        values = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        outputs = []
        for value in values:
            if not (isinstance(value, TensorValue) and value._tensor.role == "temp"):
                raise start.error(f"a spec returns tensors from empty() or zeros(), each once, not {value!r}")
            if value._tensor not in trace.writes and nodes.ZERO not in value._tensor.shape:
                raise trace.made_at[value._tensor].error("this tensor is returned, and nothing is stored in it")
            value._tensor.role = "out"
            outputs.append(value._tensor)
        if self.output_count not in (None, len(outputs)):
            raise start.error("a spec returns the same number of tensors in every body, for any static arguments")
        self.output_count = len(outputs)
        return tuple(outputs)

    def _check(self, trace: Trace) -> None:
        if line := trace.left_early or (trace.loops and trace.opened_at[trace.loops[0].var]):
            raise line.error("a loop's body is traced once, so it cannot be left early. Use when() to skip iterations")
        for tensor, line in trace.read_unstored:
            if tensor not in trace.writes:
                raise unstored(tensor, line)
        for node, line in trace.sizes_used.items():
            for symbol in sizes_in(node):
                if symbol not in self.sizes:
                    raise line.error(_unbound(symbol))
        used = [(tensor.dtype, line) for tensor, line in trace.made_at.items()]
        used += [(cast.payload, stage.line) for stage in trace.stages for cast in nodes.find("cast", *stage.inputs)]
        for dtype, line in used:
            if isinstance(dtype, DTypeVariable) and dtype not in trace.kinds.values():
                raise line.error(f"no argument gives the dtype variable {dtype.name} its value")
        names: set[str] = set()
        for tensor in trace.tensors:
            tensor.name = tensor.name or tensor.role
            while tensor.name in names:
                tensor.name += "2"
            names.add(tensor.name)


@contextmanager
def _tracing(trace: Trace, start: Line) -> Iterator[None]:
    token = active.set(trace)
    try:
        yield
    except OpweaveError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if frame.filename == start.file), None)
        line = Line(frame.filename, frame.lineno or 0) if frame else start
        raise line.error(f"{type(error).__name__}: {error}") from error
    finally:
        active.reset(token)


def _as_read(parameter: Parameter) -> Parameter:
    if not isinstance(parameter, TensorParameter):
        return parameter
    return TensorParameter(parameter.name, replace(parameter.type, frozen=False), written=False)


def _stored_if_absent(value: object, absent: Sequence[Tensor]) -> object:
    if isinstance(value, TensorValue) and value._tensor in absent:
        return zeros(TensorType(value._tensor.dtype, value._tensor.shape))
    return value


def _with_recurrences(stages: Sequence[Stage]) -> Iterator[Stage]:
    for are_stores, run in groupby(stages, lambda stage: isinstance(stage, Store)):
        if not are_stores:
            yield from run
            continue
        for loop, stores in by_ordered_loop([store for stage in run for store in stage.stores]):
            yield from [Recurrence(stores)] if loop else stores


def _unbound(symbol: Symbol) -> str:
    return (
        f"the size {symbol.name or 'here'} is unbound: no required argument gives it a value. "
        "Use it in a tensor's shape, or take it as `n: Static = N`"
    )


def _refuse_twins(what: str, names: Sequence[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise mistake(f"the op and its views have two {what} named {name}; rename one")
