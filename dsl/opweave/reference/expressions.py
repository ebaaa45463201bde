"""Expressions in float64. Each loop is an axis, and values broadcast along the loops that they do not use."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from ..analysis.reach import Steps, loads_reached
from ..errors import BadValueError
from ..ir import nodes
from ..ir.dtypes import F32, FP8, DType, DTypeVariable, resolve
from ..ir.nodes import Node, Symbol, find
from ..ir.program import (
    Body,
    Loop,
    Tensor,
    tensors_read,
)
from ..ir.text import text
from . import arithmetic, codes, standings
from .arithmetic import Bounded


@dataclass(frozen=True)
class Place:
    """Inside some loops and conditions."""

    axes: Mapping[Node, int]
    variables: Mapping[Node, torch.Tensor]
    masks: tuple[torch.Tensor, ...] = ()
    scopes: tuple[tuple[Node | None, dict[Node, Bounded]], ...] = field(default_factory=lambda: ((None, {}),))

    def given(self, mask: torch.Tensor) -> Place:
        return replace(self, masks=(*self.masks, mask))

    def values_beside(self, node: Node) -> dict[Node, Bounded]:
        """No value depends on a mask, so it is kept with the innermost of its variables."""
        return next(values for variable, values in reversed(self.scopes) if variable is None or variable in node.free)

    def reached(self, among: torch.Tensor) -> torch.Tensor:
        """The points of `among` that some iteration reaches."""
        masks = list(self.masks)
        for axis in sorted(set(self.axes.values()), reverse=True):  # sums first, or their masks would multiply
            along = [mask for mask in masks if mask.dim() and mask.shape[axis] > 1]
            if along and not (among.dim() and among.shape[axis] > 1):
                masks = [mask for mask in masks if not any(mask is other for other in along)]
                masks.append(functools.reduce(torch.logical_and, along).any(axis, keepdim=True))
        return functools.reduce(torch.logical_and, masks, among)


def _sums_floats(test: Node) -> bool:
    return any(total.kind == "float" for total in find("reduce", test))


class Expressions:
    """Their values, over the tensors as they stand."""

    def __init__(
        self,
        body: Body,
        sizes: Mapping[Symbol, int],
        dtypes: Mapping[DTypeVariable, DType],
        arguments: Mapping[str, torch.Tensor],
        scalars: Mapping[Node, float],
        device: torch.device,
    ) -> None:
        self._body, self._sizes, self._dtypes, self._scalars, self._device = body, sizes, dtypes, scalars, device
        self._arguments = arguments
        self._written: dict[Tensor, Bounded] = {}
        self._decoded: dict[Tensor, torch.Tensor] = {}
        self._read: dict[str, torch.Tensor] | None = None
        self._watched: Tensor | None = None  # if only one tensor's loads are to be followed
        self._of_standings: set[Tensor] = set()
        self._regrouped: set[Node] = set()  # the sums that a scan may take in another order

    def _check_loads(self, root: Node, place: Place) -> None:
        @functools.cache
        def after(steps: Steps) -> Place:
            if not steps:
                return place
            before, last = after(steps[:-1]), steps[-1]
            return self._open(last, before) if isinstance(last, Loop) else before.given(self._value(last, before).value)

        for load, steps in self._followed(root):
            self._check_load(load, after(steps))

    def _followed(self, root: Node) -> Iterator[tuple[Node, Steps]]:
        """For a watched tensor, a test of a sum of floats passes: it would cost as much as the op itself."""
        for load, steps in loads_reached(root):
            if self._watched is None:
                yield load, steps
            elif self._watched is load.payload:
                yield load, tuple(step for step in steps if isinstance(step, Loop) or not _sums_floats(step))

    def _open(self, loop: Loop, place: Place, steps: torch.Tensor | None = None) -> Place:
        extent = self._value(loop.extent, place).value
        shape = [1] * (max(place.axes.values()) + 1)
        shape[place.axes[loop.var]] = -1
        # An empty loop keeps one masked point, so that no axis has size zero.
        steps = (torch.arange(max(int(extent.max()), 1)) if steps is None else steps).to(self._device).view(shape)
        variables, scopes = {**place.variables, loop.var: steps}, (*place.scopes, (loop.var, {}))
        return replace(place.given(steps < extent), variables=variables, scopes=scopes)

    def _is_standing(self, node: Node) -> bool:
        if node.op == "where" or (node.op, node.payload) in (("reduce", "max"), ("max", None)):
            return node.kind == "int" and any(map(self._is_standing, node.args[-2:]))
        return node.op == "standing" or (node.op == "load" and node.payload in self._of_standings)

    def _dtype(self, dtype: DType | DTypeVariable) -> DType:
        return resolve(dtype, self._dtypes)

    def _contents(self, tensor: Tensor) -> Bounded:
        if tensor in self._written:
            return self._written[tensor]
        if tensor.role in ("in", "inout"):
            return Bounded(self._numbers(tensor))
        shape = [nodes.evaluate(size, self._sizes) for size in tensor.shape]
        unknown = torch.full((), torch.inf, dtype=torch.float64, device=self._device)
        return Bounded(torch.zeros(shape, dtype=torch.uint8, device=self._device), unknown.expand(shape))

    def _numbers(self, tensor: Tensor) -> torch.Tensor:
        """torch can do little with its narrow floats, so those are decoded once."""
        given, dtype = self._arguments[tensor.name], self._dtype(tensor.dtype)
        if dtype.is_narrow and dtype.kind == "float" and tensor not in self._decoded:
            self._decoded[tensor] = codes.decoded(given.view(torch.uint8).int(), dtype, torch.bfloat16)
        return self._decoded.get(tensor, given)

    def _indices(self, load: Node, place: Place) -> list[torch.Tensor]:
        """Clamped, for the points at which the access does not happen."""
        sizes = (nodes.evaluate(size, self._sizes) for size in load.payload.shape)
        return [self._value(node, place).value.clamp(0, max(size - 1, 0)) for node, size in zip(load.args, sizes)]

    def _check_load(self, load: Node, place: Place, *, is_read: bool = True) -> None:
        for axis, (node, size_node) in enumerate(zip(load.args, load.payload.shape)):
            index, size = self._value(node, place).value, nodes.evaluate(size_node, self._sizes)
            outside = (index < 0) | (index >= size)
            if outside.any() and (outside := place.reached(outside)).any():
                first = int(index.expand_as(outside)[outside][0])
                sources = ", ".join(dict.fromkeys(tensor.name for tensor in tensors_read(node)))
                raise BadValueError(
                    f"{load.payload.name}: the index {text(node)} reaches {first}, and axis {axis} has size {size}"
                    + (f"; check the values of {sources}" if sources else "")
                )
        if is_read and self._read and load.payload.name in self._read and self._read[load.payload.name].numel():
            anywhere, *indices = torch.broadcast_tensors(
                self._constant(True, "bool").value, *self._indices(load, place)
            )
            live, *indices = torch.broadcast_tensors(place.reached(anywhere), *indices)
            self._read[load.payload.name][tuple(index[live] for index in indices)] = True

    def _value(self, node: Node, place: Place) -> Bounded:
        if node not in (values := place.values_beside(node)):
            values[node] = self._compute(node, place)
        return values[node]

    def _constant(self, value: float, kind: str) -> Bounded:
        dtype = {"bool": torch.bool, "int": torch.int64, "float": torch.float64}[kind]
        constant = Bounded(torch.tensor(value, dtype=dtype, device=self._device))
        return arithmetic.rounded(constant, F32) if kind == "float" else constant

    def _compute(self, node: Node, place: Place) -> Bounded:
        op, args = node.op, node.args
        if op in ("const", "size", "scalar"):
            value = (
                node.payload if op == "const" else self._sizes[node.payload] if op == "size" else self._scalars[node]
            )
            return self._constant(value, node.kind)
        if op == "var":
            return Bounded(place.variables[node])
        if op == "load":
            return self._load(node, place)
        if op == "reduce":
            inside = self._open(Loop(*args[:2]), place)
            terms, is_fp8 = self._value(args[2], inside), self._multiplies_fp8(node)
            if node.payload == "max" and self._is_standing(args[2]):
                return standings.best(terms, inside.masks[-1], place.axes[args[0]])
            return arithmetic.reduced(node.payload, terms, inside.masks[-1], place.axes[args[0]], is_fp8)
        first = self._value(args[0], place)
        if op == "segment":
            return Bounded(self._segment_of(node.payload, first.value))
        if op == "lookup":
            table = torch.tensor(node.payload, device=self._device)
            return Bounded(table[first.value.clamp(0, len(table) - 1)])
        if op == "standing":
            return standings.standing(first, self._value(args[1], place).value)
        if op == "place":
            return standings.place(first)
        if op == "field":
            return Bounded(codes.field(first.value, self._value(args[1], place).value, node.payload))
        if op == "bits":
            return arithmetic.code_of(first, node.payload)
        if op == "cast":
            dtype = self._dtype(node.payload)
            return (arithmetic.rounded if dtype.kind == args[0].kind else arithmetic.truncated)(first, dtype)
        if op == "where":
            return arithmetic.select(first, self._value(args[1], place), self._value(args[2], place))
        operands = first, *(self._value(arg, place) for arg in args[1:])
        result = arithmetic.apply(op, *operands)
        return arithmetic.regrouped(result, *operands) if node in self._regrouped else result

    def _multiplies_fp8(self, total: Node) -> bool:
        loads = [load for load in find("load", total.args[2]) if total.args[0] in load.free]
        casts = [self._dtype(cast.payload) for cast in find("cast", total.args[2])]
        return sum(dtype in FP8 for dtype in [*(self._dtype(load.payload.dtype) for load in loads), *casts]) > 1

    def _load(self, node: Node, place: Place) -> Bounded:
        contents, at = self._contents(node.payload), tuple(self._indices(node, place))
        if not contents.value.numel():
            return self._constant(0, node.kind)
        value = contents.value[at].to(torch.float64 if node.kind == "float" else torch.int64)
        error = None if contents.error is None else contents.error[at]
        for doubt in (doubt for index in node.args if (doubt := self._value(index, place).error) is not None):
            error = torch.where(doubt > 0, torch.inf, 0.0 if error is None else error).double().expand_as(value)
        if (promise := node.payload.refinement) and promise.far_none:
            value = torch.where(value == promise.none, -1, value)
        return Bounded(
            value.clone() if node.payload in self._written else value,
            error.clone() if error is not None and error.any() else None,
        )

    def _segment_of(self, source: Tensor | tuple[int, ...], position: torch.Tensor) -> torch.Tensor:
        is_offsets = isinstance(source, Tensor) and source.is_offsets
        values = (
            self._contents(source).value.long()
            if isinstance(source, Tensor)
            else torch.tensor(source, device=self._device)
        )
        edges = values if is_offsets else torch.cat([values.new_zeros(1), values.cumsum(0)])
        segment = torch.searchsorted(edges.contiguous(), position.contiguous(), right=True) - 1
        return torch.where(segment < len(edges) - 1, segment, -1)
