"""A call described by a few names and values, from which its arguments are made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..analysis.sizes import solve
from ..errors import ArgumentError
from ..ir import nodes
from ..ir.dtypes import BY_NAME, DType, DTypeVariable
from ..ir.nodes import Symbol, evaluate
from ..ir.parameters import (
    REQUIRED,
    DTypeParameter,
    Parameter,
    ScalarParameter,
    SizeParameter,
    StaticParameter,
    TensorParameter,
    Widths,
    WidthsParameter,
)
from ..lang.spec import Spec
from ..runtime.binding import bind
from ..runtime.checks import evaluator_for
from ..runtime.op import Op
from ..runtime.routing import route
from .tensors import (
    LAYOUTS,
    PATTERNS,
    fill_with_nan,
    laid_out,
    patterned_indices,
    random_values,
    random_words,
    refined_values,
    unique_indices,
)


def forms_of(parameter: TensorParameter) -> list[str]:
    """The words that say how an argument is given, besides its layout."""
    kind = parameter.type
    allowed = {
        "given": kind.optional,
        "absent": kind.optional,
        "short": kind.fill is not None and bool(kind.shape),
        "broadcast": bool(kind.broadcast_axes),
        "unit": kind.unit_axis is not None,
        "tuple": kind.split_axis is not None,
        "bare": kind.grouped,
        "plan": kind.grouped,
        "partial": kind.grouped,
        "i32": bool(kind.refinement),
        "i64": bool(kind.refinement),
    }
    return [form for form, is_allowed in allowed.items() if is_allowed]


def poisoned(spec: Spec, made: list[Any]) -> list[Any]:
    """These arguments, with NaN where the spec does not read them."""
    binding = bind(spec, made)
    for name, read in evaluator_for(binding).elements_read().items():
        views, axis = binding.views.get(name, []), binding.split_axes.get(name)
        is_input = any(tensor.name == name and tensor.role == "in" for tensor in binding.body.tensors)
        masks = [read] if axis is None else read.split([view.shape[axis] for view in views], axis)
        for view, mask in zip(views, masks):
            if is_input and view.tensor.is_floating_point() and 0 not in view.strides:
                fill_with_nan(view.logical(), ~mask)
    return made


class Case:
    """`Case(op, T=8, F="f16", b="tuple+transposed")`. What is not named takes its example or its default.

    A name is a size, a dtype variable or a parameter. A tensor parameter takes words joined by "+".
    """

    def __init__(self, op: Op, /, **settings: Any) -> None:
        self.op, self.settings = op, settings
        spec = op._spec
        variables = {variable.name: variable for variable in spec.dtype_variables}
        known = [
            *(symbol.name for symbol in spec.sizes),
            *variables,
            *(parameter.name for parameter in spec.parameters),
        ]
        for name in settings.keys() - set(known):
            raise ArgumentError(f"{spec.name} has no {name}; it has {', '.join(dict.fromkeys(known))}")
        self._sizes = self._solve_sizes()
        self._words = {p.name: self._read_words(p) for p in spec.parameters if isinstance(p, TensorParameter)}

    def __repr__(self) -> str:
        return f"Case({', '.join([self.op.__name__, *(f'{name}={value!r}' for name, value in self.settings.items())])})"

    @property
    def sizes(self) -> dict[str, int]:
        return {symbol.name: self._sizes[symbol] for symbol in self.op._spec.sizes}

    def arguments(
        self, device: torch.device | str = "cpu", *, seed: int = 0, integers: bool = False, poison: bool = False
    ) -> list[Any]:
        """Random arguments. `integers` makes results exact; `poison` puts NaN where the spec does not read."""
        device, spec = torch.device(device), self.op._spec
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
        made = [
            self._tensor(parameter, generator, integers)
            if isinstance(parameter, TensorParameter)
            else self._value(parameter)
            for parameter in spec.parameters
        ]
        return poisoned(spec, made) if poison else made

    def _maker(self, **changes: Any) -> Callable[[Op], Case]:
        """It gives these settings to another op with the same parameters, and can go to another process."""
        return partial(type(self), **self.settings | changes)

    def _count(self, name: str, value: Any) -> int:
        if type(value) is not int or value < 0:
            raise ArgumentError(f"{name} is {value!r}, expected a whole number of 0 or more")
        return value

    def _solve_sizes(self) -> dict[Symbol, int]:
        spec = self.op._spec
        sizes = {
            symbol: self._count(symbol.name, self.settings[symbol.name])
            for symbol in spec.sizes
            if symbol.name in self.settings
        }
        for parameter in spec.parameters:
            equations = []
            if parameter.name in self.settings and isinstance(parameter, SizeParameter):
                equations = [(nodes.size(parameter.symbol), self._count(parameter.name, self.settings[parameter.name]))]
            elif parameter.name in self.settings and isinstance(parameter, WidthsParameter):
                widths = self._given_widths(parameter)
                equations = [(parameter.widths.count, len(widths)), (parameter.widths.total, sum(widths))]
            sizes.update(filter(None, (solve(size, value, sizes) for size, value in equations)))
        return {symbol: sizes.get(symbol, symbol.example) for symbol in spec.sizes}

    def _given_widths(self, parameter: WidthsParameter) -> tuple[int, ...]:
        given = self.settings[parameter.name]
        return tuple(
            self._count(parameter.name, width) for width in (given if isinstance(given, tuple | list) else [given])
        )

    def _widths(self, parts: Widths | nodes.Node, total: int) -> Sequence[int]:
        for parameter in self.op._spec.parameters:
            if isinstance(parameter, WidthsParameter) and parameter.widths == parts and parameter.name in self.settings:
                return self._given_widths(parameter)
        count = max(1, evaluate(parts.count if isinstance(parts, Widths) else parts, self._sizes))
        return (total - total // count * (count - 1), *[total // count] * (count - 1))

    def _read_words(self, parameter: TensorParameter) -> set[str]:
        refinement = parameter.type.refinement
        kind, words = refinement and refinement.kind, set(str(self.settings.get(parameter.name, "")).split("+")) - {""}
        patterns = [*PATTERNS * (kind == "index"), *["full"] * (kind in ("index", "extent"))]
        allowed = [*forms_of(parameter), *LAYOUTS, *patterns]
        for word in words - set(allowed):
            raise ArgumentError(f"{parameter.name} cannot be {word!r}; it can be {', '.join(allowed)}, joined by +")
        return words

    def _value(self, parameter: Parameter) -> Any:
        if isinstance(parameter, WidthsParameter):
            return tuple(self._widths(parameter.widths, evaluate(parameter.widths.total, self._sizes)))
        if isinstance(parameter, SizeParameter):
            return self.settings.get(parameter.name, self._sizes[parameter.symbol])
        if isinstance(parameter, DTypeParameter):
            return self._chosen(parameter.variable, parameter.name).torch
        assert isinstance(parameter, ScalarParameter | StaticParameter)
        return self.settings.get(parameter.name, 1 if parameter.default is REQUIRED else parameter.default)

    def _dtype(self, parameter: TensorParameter) -> DType:
        declared, words = parameter.type.dtype, self._words[parameter.name]
        if parameter.type.refinement:
            return BY_NAME["i64" if "i64" in words else "i32"]
        return self._chosen(declared) if isinstance(declared, DTypeVariable) else declared

    def _chosen(self, variable: DTypeVariable, other_name: str = "") -> DType:
        allowed, key = (
            {dtype.name: dtype for dtype in variable.choices},
            other_name if other_name in self.settings else variable.name,
        )
        if (name := self.settings.get(key, next(iter(allowed)))) not in allowed:
            raise ArgumentError(f"{key} is {name!r}, expected {' or '.join(allowed)}")
        return allowed[name]

    def _tensor(self, parameter: TensorParameter, generator: torch.Generator | None, integers: bool) -> Any:
        kind, words, dtype = parameter.type, self._words[parameter.name], self._dtype(parameter)
        if kind.optional and (not words or "absent" in words):
            return None
        sizes = [
            1 if "broadcast" in words and axis in kind.broadcast_axes else evaluate(size, self._sizes)
            for axis, size in enumerate(kind.shape)
        ]
        shape = tuple(sizes[:-1] if "short" in words else sizes)
        limit = evaluate(kind.refinement.limit, self._sizes) if kind.refinement else 0
        if generator is None:
            values = torch.empty(shape, dtype=dtype.torch, device="meta")
        elif kind.refinement and kind.refinement.is_unique:
            values = unique_indices(parameter.name, shape, limit, kind.refinement.has_none, generator).to(dtype.torch)
        elif kind.refinement and "full" in words:
            highest = limit - (kind.refinement.kind == "index")
            values = torch.full(shape, highest, dtype=dtype.torch, device=generator.device)
        elif words.intersection(PATTERNS):
            values = patterned_indices(shape, limit, "runs" in words, generator).to(dtype.torch)
        elif kind.refinement:
            values = refined_values(kind.refinement.kind, shape, -kind.refinement.has_none, limit, generator).to(
                dtype.torch
            )
        elif kind.packed:
            values = random_words(shape, dtype, generator)
        else:
            values = random_values(shape, dtype, integers, generator)
        if generator and kind.refinement and kind.refinement.far_none:
            values = torch.where(values < 0, max(kind.refinement.far_none, dtype.ends[0]), values)

        def finished(part: torch.Tensor) -> torch.Tensor:
            part = laid_out(part, words)
            return part.unsqueeze(kind.unit_axis or 0) if "unit" in words else part

        if "tuple" in words and kind.split_parts and kind.split_axis is not None:
            widths = self._widths(kind.split_parts, shape[kind.split_axis])
            return tuple(map(finished, values.split(list(widths), kind.split_axis)))
        if kind.grouped and not words & {"bare", "broadcast"}:
            rows = len(values) * 2 // 3 if "partial" in words else len(values)
            return route(finished(values)[:rows], limit, rows + 5, padded="partial" in words)
        return finished(values)
