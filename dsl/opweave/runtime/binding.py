"""Checks a call's arguments against the spec's types, and finds its sizes and dtypes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch

from ..analysis.limits import MOST_SIZE
from ..analysis.sizes import solve
from ..analysis.specialize import capacity_symbol
from ..errors import ArgumentError
from ..ir import nodes
from ..ir.dtypes import BY_TORCH, I32, DType, DTypeVariable, choices, is_mixed, resolve
from ..ir.nodes import Node, Symbol
from ..ir.parameters import (
    DTypeParameter,
    ScalarParameter,
    SizeParameter,
    StaticParameter,
    TensorParameter,
    TensorType,
    Widths,
    WidthsParameter,
)
from ..ir.program import Body, sizes_in
from ..ir.text import shape_text, text
from ..lang.spec import Spec
from .sorted_rows import SortedRows
from .symbolic import evaluate, is_broken


@dataclass(frozen=True)
class View:
    """A tensor, or one part of a tuple, with exactly the axes that the spec gives it."""

    tensor: torch.Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def even_strides(self) -> tuple[int, ...]:
        """An axis of size 1 may have any stride. Here it continues a neighbour, so that the two can count as one.

        That is the next axis, unless that is a row's own: x[:, -1:, :] has rows as far apart as its first axis says.
        """
        strides, following, step = [], 1, 0
        for axis, (size, stride) in reversed(list(enumerate(zip(self.shape, self.strides)))):
            outer = [one for length, one in zip(self.shape[:axis], self.strides) if length != 1]
            strides.append(stride if size != 1 else outer[-1] if outer and step == 1 else following)
            following, step = strides[-1] * size, step if size == 1 else stride
        return tuple(strides[::-1])

    def logical(self) -> torch.Tensor:
        return self.tensor.detach().as_strided(self.shape, self.strides)

    def expanded(self, whole: Sequence[int], but: int | None) -> View:
        """To that shape, along every axis but one."""
        shape = tuple(self.shape[axis] if axis == but else size for axis, size in enumerate(whole))
        strides = (stride if given == size else 0 for given, size, stride in zip(self.shape, shape, self.strides))
        return View(self.tensor, shape, tuple(strides))


@dataclass
class Binding:
    bodies: tuple[Body, ...]
    statics: tuple[Any, ...]
    device: torch.device
    sizes: dict[Symbol, int]
    dtypes: dict[DTypeVariable, DType]
    views: dict[str, list[View]]
    split_axes: dict[str, int]  # of the arguments that came as tuples
    plans: dict[str, SortedRows]
    scalars: dict[Node, float]

    @property
    def body(self) -> Body:
        return self.bodies[0]

    def dtype(self, dtype: DType | DTypeVariable) -> DType:
        return resolve(dtype, self.dtypes)

    def shape(self, sizes: Sequence[Node]) -> tuple[int, ...]:
        return tuple(evaluate(size, self.sizes) for size in sizes)

    def logical_tensors(self) -> dict[str, torch.Tensor]:
        """Each argument as the one tensor that the spec indexes. This copies tuples, so it is for checks alone."""
        whole = {name: views[0].logical() for name, views in self.views.items()}
        whole |= {
            name: torch.cat([view.logical() for view in self.views[name]], axis)
            for name, axis in self.split_axes.items()
        }
        rows = {tensor.name: tensor.shape[0] for tensor in self.body.tensors if tensor.name in self.plans}
        return whole | {name: plan._keys(evaluate(rows[name], self.sizes)) for name, plan in self.plans.items()}


@dataclass(frozen=True)
class _Equation:
    """An argument says that `size` is `value`."""

    size: Node
    value: int
    argument: str
    what: str
    may_be_one: bool = False  # a broadcast axis


@dataclass
class _Binder:
    spec: Spec
    equations: list[_Equation] = field(default_factory=list)
    sizes: dict[Symbol, int] = field(default_factory=dict)
    dtypes: dict[DTypeVariable, DType] = field(default_factory=dict)
    origins: dict[Symbol | DTypeVariable, str] = field(default_factory=dict)
    device: tuple[torch.device, str] | None = None

    def error(self, name: str, message: str) -> ArgumentError:
        return ArgumentError(f"{self.spec.name}: {name} {message}")

    def integer(self, name: str, value: Any) -> int:
        if isinstance(value, torch.SymInt):
            return value  # type: ignore[return-value]
        if isinstance(value, bool | torch.Tensor) or not hasattr(value, "__index__"):
            raise self.error(name, f"is {_described(value)}, expected an int")
        return operator.index(value)

    def size(self, name: str, value: Any) -> int:
        if (size := self.integer(name, value)) < 0:
            raise self.error(name, f"is {size}, expected 0 or more")
        return size

    def scalar(self, parameter: ScalarParameter, value: Any) -> float:
        if parameter.node.kind == "int":
            return self.integer(parameter.name, value)
        if not isinstance(value, Real | torch.SymFloat | torch.SymInt):
            raise self.error(parameter.name, f"is {_described(value)}, expected a Python number")
        return value  # type: ignore[return-value]

    def static(self, parameter: StaticParameter, value: Any) -> Any:
        kind = type(parameter.default)
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.error(parameter.name, f"is {_described(value)}, expected a {kind.__name__}")
        if parameter.choices and value not in parameter.choices:
            raise self.error(parameter.name, f"is {value!r}, expected one of {', '.join(map(repr, parameter.choices))}")
        return kind(value)

    def widths(self, parameter: WidthsParameter, value: Any) -> tuple[int, ...]:
        if not isinstance(value, tuple | list) or not value:
            raise self.error(parameter.name, f"is {_described(value)}, expected a tuple of one or more widths")
        widths = tuple(int(self.size(f"{parameter.name}[{at}]", width)) for at, width in enumerate(value))
        self.equations.append(
            _Equation(parameter.widths.count, len(widths), parameter.name, f"is {widths}, whose length is")
        )
        self.equations.append(
            _Equation(parameter.widths.total, sum(widths), parameter.name, f"is {widths}, whose sum is")
        )
        return widths

    def on_device(self, name: str, tensor: torch.Tensor) -> None:
        self.device = device, origin = self.device or (tensor.device, name)
        if tensor.device != device:
            raise self.error(name, f"is on {tensor.device}, expected {device} (from {origin})")

    def dtype(self, name: str, declared: DType | DTypeVariable, given: torch.dtype, verb: str = "has dtype") -> None:
        allowed, origin = choices(declared), ""
        if isinstance(declared, DTypeVariable) and declared in self.dtypes:
            allowed, origin = (self.dtypes[declared],), f" (from {self.origins[declared]})"
        if BY_TORCH.get(given) not in allowed:
            raise self.error(name, f"{verb} {given}, expected {' or '.join(str(one.torch) for one in allowed)}{origin}")
        if isinstance(declared, DTypeVariable):
            self.dtypes[declared] = BY_TORCH[given]
            self.origins.setdefault(declared, name)

    def view(self, name: str, kind: TensorType, tensor: Any, is_part: bool) -> View:
        if not isinstance(tensor, torch.Tensor):
            raise self.error(name, f"is {_described(tensor)}, expected a tensor {shape_text(kind.shape)}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            raise self.error(name, "is sparse, nested or a negated view, expected a plain strided tensor")
        self.on_device(name, tensor)
        self.dtype(name, kind.dtype, tensor.dtype)
        axes = list(range(tensor.dim()))
        if kind.unit_axis is not None and len(axes) == len(kind.shape) + 1 and tensor.shape[kind.unit_axis] == 1:
            del axes[kind.unit_axis]
        missing = len(kind.shape) - len(axes)
        what = f"has shape {list(tensor.shape)}"
        if missing < 0 or (missing and kind.fill is None):
            also = "" if kind.unit_axis is None else f", or that with an axis of size 1 at {kind.unit_axis}"
            raise self.error(name, f"{what}, expected {shape_text(kind.shape)}{also}")
        for logical, axis in enumerate(axes):
            if not (is_part and logical == kind.split_axis):
                equation = _Equation(
                    kind.shape[logical],
                    tensor.shape[axis],
                    name,
                    f"{what}, whose axis {axis} is",
                    logical in kind.broadcast_axes,
                )
                self.equations.append(equation)
        shape, strides = ([sizes[axis] for axis in axes] for sizes in (tensor.shape, tensor.stride()))
        return View(tensor, (*shape, *[1] * missing), (*strides, *[0] * missing))

    def parts(self, name: str, kind: TensorType, value: Sequence[Any]) -> list[View]:
        assert kind.split_axis is not None and kind.split_parts is not None
        views = [self.view(f"{name}[{at}]", kind, part, is_part=True) for at, part in enumerate(value)]
        count = kind.split_parts.count if isinstance(kind.split_parts, Widths) else kind.split_parts
        total = sum(view.shape[kind.split_axis] for view in views)
        self.equations.append(_Equation(count, len(views), name, "is a tuple whose length is"))
        self.equations.append(_Equation(kind.shape[kind.split_axis], total, name, "is a tuple whose widths sum to"))
        return views

    def solve(self) -> None:
        """Plain sizes go first, so that a mismatch is blamed on the compound or broadcast one."""
        waiting = sorted(
            self.equations,
            key=lambda equation: (equation.may_be_one and bool(equation.value == 1), equation.size.op != "size"),
        )
        while self._solve_one(waiting):
            pass
        for equation in self.equations:
            if not (equation.may_be_one and equation.value == 1) and equation.value != evaluate(
                equation.size, self.sizes
            ):
                raise self.error(
                    equation.argument, f"{equation.what} {equation.value}, expected {self.explained(equation.size)}"
                )

    def _solve_one(self, equations: Sequence[_Equation]) -> bool:
        for equation in equations:
            if solution := solve(equation.size, equation.value, self.sizes):
                symbol, value = solution
                self.sizes[symbol], self.origins[symbol] = value, equation.argument
                return True
        return False

    def explained(self, size: Node) -> str:
        known = [f"{symbol.name} = {self.sizes[symbol]} (from {self.origins[symbol]})" for symbol in sizes_in(size)]
        return known[0] if size.op == "size" else f"{text(size)} with {', '.join(known)}" if known else text(size)

    def check_parts(self, parameter: TensorParameter, views: list[View], statics: Sequence[Any]) -> None:
        kind = parameter.type
        given = tuple(view.shape[kind.split_axis or 0] for view in views)
        for other, widths in zip(self.spec.parameters, statics):
            if isinstance(other, WidthsParameter) and other.widths == kind.split_parts and given != widths:
                raise self.error(parameter.name, f"has parts of widths {given}, expected {widths} (from {other.name})")
        if isinstance(kind.split_parts, Node) and any(width != given[0] for width in given):
            raise self.error(parameter.name, f"has parts of widths {given}, expected equal ones")

    def check_plan(self, parameter: TensorParameter, plan: SortedRows) -> None:
        kind = parameter.type
        assert kind.refinement
        if plan._num_slots != evaluate(kind.refinement.limit, self.sizes):
            raise self.error(
                parameter.name,
                f"was routed for {plan._num_slots} slots, expected {self.explained(kind.refinement.limit)}",
            )
        rows = evaluate(kind.shape[0], self.sizes)
        if plan._length > rows or (plan._length < rows and not plan._padded):
            advice = "Call its update()" + (", or route with padded=True" if plan._length < rows else "")
            raise self.error(
                parameter.name, f"holds {plan._length} rows, expected {self.explained(kind.shape[0])}. {advice}"
            )
        self.sizes[capacity_symbol(parameter.name)] = plan._capacity


def _described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor"
    return f"{value!r:.40}" if isinstance(value, Real | str | None) else f"a {type(value).__name__}"


def bind(spec: Spec, arguments: Sequence[Any]) -> Binding:
    """This reads no data, so it works on fake tensors and symbolic sizes."""
    binder = _Binder(spec)
    statics: list[Any] = []
    views: dict[str, list[View]] = {}
    plans: dict[str, SortedRows] = {}
    scalars: dict[Node, float] = {}
    for parameter, value in zip(spec.parameters, arguments):
        name = parameter.name
        static: Any = None
        if isinstance(parameter, ScalarParameter):
            scalars[parameter.node] = binder.scalar(parameter, value)
        elif isinstance(parameter, StaticParameter):
            statics.append(binder.static(parameter, value))
            continue
        elif isinstance(parameter, WidthsParameter):
            statics.append(binder.widths(parameter, value))
            continue
        elif isinstance(parameter, DTypeParameter):
            if not isinstance(value, torch.dtype):
                raise binder.error(name, f"is {_described(value)}, expected a torch dtype")
            binder.dtype(name, parameter.variable, value, "is")
            static = BY_TORCH[value].kind
        elif isinstance(parameter, SizeParameter):
            size = binder.size(name, value)
            binder.equations.append(_Equation(nodes.size(parameter.symbol), size, name, "is"))
            static = int(size) if parameter.static else None
        else:
            kind = parameter.type
            static = value is not None or not kind.optional
            if kind.grouped and isinstance(value, SortedRows) and isinstance(kind.dtype, DTypeVariable):
                binder.on_device(name, value._buffer)
                plans[name], binder.dtypes[kind.dtype] = value, I32
            elif kind.split_axis is not None and isinstance(value, tuple | list) and value:
                views[name] = (
                    binder.parts(name, kind, value) if len(value) > 1 else [binder.view(name, kind, value[0], False)]
                )
            elif static:
                views[name] = [binder.view(name, kind, value, is_part=False)]
            static = resolve(kind.dtype, binder.dtypes).kind if static and is_mixed(kind.dtype) else static
        statics.append(static)

    binder.solve()
    for symbol in spec.sizes:
        if symbol not in binder.sizes:  # only a plan could have given it
            name, plan = next(iter(plans.items()))
            is_rows = any(
                p.name == name and isinstance(p, TensorParameter) and symbol in sizes_in(*p.type.shape)
                for p in spec.parameters
            )
            binder.sizes[symbol], binder.origins[symbol] = plan._length if is_rows else plan._num_slots, name
        if isinstance(size := binder.sizes[symbol], int) and size > MOST_SIZE:
            raise binder.error(
                binder.origins[symbol], f"has a size of {size} along one axis, and the most is {MOST_SIZE}"
            )
    split_axes = {}
    for parameter in spec.parameters:
        if not isinstance(parameter, TensorParameter):
            continue
        name, kind = parameter.name, parameter.type
        if name in plans:
            binder.check_plan(parameter, plans[name])
        elif len(views.get(name, ())) > 1:
            binder.check_parts(parameter, views[name], statics)
            split_axes[name] = kind.split_axis or 0
        if name in views and name not in plans and (kind.broadcast_axes or kind.fill is not None):
            shape = [evaluate(size, binder.sizes) for size in kind.shape]
            views[name] = [view.expanded(shape, but=split_axes.get(name)) for view in views[name]]

    bodies = spec.bodies(tuple(statics))
    for requirement in (requirement for body in bodies for requirement in body.requirements):
        if is_broken(requirement.condition, binder.sizes):
            names = " and ".join(dict.fromkeys(binder.origins[symbol] for symbol in sizes_in(requirement.condition)))
            raise binder.error(
                names or "the arguments",
                f"must meet {requirement.line.text}: here {binder.explained(requirement.condition)}"
                if not requirement.reason
                else f"do not fit: {requirement.reason}, and here {binder.explained(requirement.condition)}",
            )
    if binder.device is None:
        raise binder.error("the call", "has no tensor to give it a device")
    return Binding(
        bodies, tuple(statics), binder.device[0], binder.sizes, binder.dtypes, views, split_axes, plans, scalars
    )
