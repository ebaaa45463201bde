"""From a checked call to its program. Calls that differ only in run-time sizes or strides share a variant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import Any

from ..analysis.safety import has_unproved_access
from ..analysis.specialize import VECTOR_BYTES, ArgumentClass, Specialization, specialize
from ..codegen.target import Target
from ..ir.program import Layout, Tensor, sizes_in
from ..lang.spec import Spec
from ..schedules.choices import Overrides
from ..schedules.planner import Planner
from .binding import Binding, View


@dataclass(frozen=True)
class Variant:
    planner: Planner
    needs_access_check: bool


class Variants:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._known: dict[tuple[Any, ...], Variant] = {}

    def get(self, binding: Binding, target: Target, overrides: Overrides) -> Variant:
        how = _specialization(self._spec, binding, target)
        key = binding.statics, how, target, overrides
        if key not in self._known:
            body = specialize(binding.body, how)
            self._known[key] = Variant(Planner(self._spec.name, body, target, overrides), has_unproved_access(body))
        return self._known[key]


def _specialization(spec: Spec, binding: Binding, target: Target) -> Specialization:
    arguments = []
    for tensor in binding.body.tensors:
        name = tensor.name
        if name in binding.plans:
            arguments.append(ArgumentClass(name, Layout(), is_plan=True))
        elif name in binding.views:
            views, axis = binding.views[name], binding.split_axes.get(name)
            parts = None if axis is None else tuple(view.shape[axis] for view in views)
            arguments.append(ArgumentClass(name, _layout(tensor, views, target), parts, axis or 0))
    return Specialization(
        tuple((symbol, binding.sizes[symbol]) for symbol in spec.sizes if not symbol.runtime),
        tuple((variable, binding.dtypes[variable]) for variable in spec.dtype_variables if variable in binding.dtypes),
        tuple(arguments),
    )


def _layout(tensor: Tensor, views: Sequence[View], target: Target) -> Layout:
    if tensor.refinement:  # read one value at a time, so any strides do
        return Layout()
    # A run-time axis counts even at size 1, or one token would be a variant of its own.
    axes = [
        axis
        for axis, size in enumerate(tensor.shape)
        if any(view.shape[axis] != 1 for view in views) or any(symbol.runtime for symbol in sizes_in(size))
    ]
    unit = next((axis for axis in reversed(axes) if all(view.strides[axis] == 1 for view in views)), None)
    if unit is None or target.is_cpu:  # x86 loads at any address
        return Layout(unit)
    size = views[0].tensor.element_size()
    steps = [view.strides[axis] for view in views for axis in axes if axis != unit]
    starts = [
        (view.tensor.storage_offset() * size if view.tensor.is_meta else view.tensor.data_ptr()) // size
        for view in views
    ]
    return Layout(unit, gcd(VECTOR_BYTES // size, *steps, *starts))
