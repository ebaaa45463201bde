"""From a checked call to its program. Calls that differ only in run-time sizes or strides share a variant."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import gcd
from typing import Any

from ..analysis.limits import MOST_SIZE, wrapping_at
from ..analysis.safety import has_unproved_access
from ..analysis.specialize import VECTOR_BYTES, ArgumentClass, Specialization, specialize
from ..codegen.target import Target
from ..errors import ArgumentError, ScheduleError, SlowKernelWarning
from ..ir.fingerprint import fingerprint
from ..ir.nodes import Node, Symbol
from ..ir.parameters import DTypeParameter, TensorParameter
from ..ir.program import Layout, Tensor, sizes_in
from ..ir.text import text
from ..lang.spec import Spec
from ..planner.planner import Bucket, Planner
from ..planner.program import Program
from ..planner.slowness import report_of, slowness_of
from ..schedules.choices import BUCKET_LIMITS, NO_OVERRIDES, Choice, Misfit, Overrides, typical_points
from ..transforms.pipeline import is_reshaped, transformed
from . import tables
from .binding import Binding, View
from .table_format import CallKey

Rows = tuple[tuple[Bucket, ...], ...]  # for each body, what its planner takes from the run-time sizes

_TRUSTED_HINT = 1.1


class Variant:
    """An op's bodies, specialized. A tuning table or the cost model chooses among them and their configs."""

    def __init__(self, spec: Spec, binding: Binding, how: Specialization, target: Target, overrides: Overrides) -> None:
        self._spec, self._target, self._overrides = spec, target, overrides
        self.specialized = [specialize(body, how) for body in binding.bodies]
        bodies = [transformed(body, target) for body in self.specialized]
        self._is_reshaped = any(map(is_reshaped, bodies))
        self.planners = [Planner(spec.name, number, body, target, overrides) for number, body in enumerate(bodies)]
        self.needs_access_check = any(map(has_unproved_access, self.specialized))
        self.key = call_key(spec, binding, how)
        self._programs: dict[tuple[Rows, Choice | None], Program] = {}
        self._bodies = [*binding.bodies, *bodies]
        self._has_warned = False
        self._safe_bits: set[tuple[int, ...]] = set()

    def check_sizes(self, sizes: Mapping[Symbol, int]) -> None:
        """Kernels take it that products of sizes do not wrap; see `analysis/limits.py`. One look serves many sizes."""
        bits = tuple((size.bit_length() + 3) // 4 * 4 for size in sizes.values())
        if bits in self._safe_bits:
            return
        if not self._wrapping({symbol: min(1 << count, MOST_SIZE) for symbol, count in zip(sizes, bits)}):
            self._safe_bits.add(bits)
        elif node := self._wrapping(sizes):
            raise ArgumentError(f"{self._spec.name}: at these sizes {text(node)} may overflow; split the call")

    def _wrapping(self, sizes: Mapping[Symbol, int]) -> Node | None:
        return next(filter(None, (wrapping_at(body, sizes) for body in self._bodies)), None)

    def report_slowness(self, program: Program, sizes: Mapping[Symbol, int], is_strict: bool) -> None:
        """It warns once. A schedule that was asked for by name is the caller's own choice."""
        if (self._has_warned or self._overrides.schedule) and not is_strict:
            return
        if found := slowness_of(program, sizes):
            message = report_of(program, found)
            if is_strict:
                raise ScheduleError(message)
            self._has_warned = True
            warnings.warn_explicit(message, SlowKernelWarning, found[0].line.file, found[0].line.number)

    def rows(self, sizes: Mapping[Symbol, int]) -> Rows:
        return tuple(planner.buckets(sizes) for planner in self.planners)

    def program(self, rows: Rows, choice: Choice | None = None) -> Program:
        if (rows, choice) not in self._programs:
            self._programs[rows, choice] = (
                self._chosen(rows, choice) if choice else self._tuned(rows) or self.untuned(rows)
            )
        return self._programs[rows, choice]

    def untuned(self, rows: Rows) -> Program:
        # Bodies round differently, so a row's bits must not follow the choice between them.
        keeps_first = self._overrides.batch_invariant or self._overrides.schedule
        programs = [self._chosen(rows, Choice(body)) for body in range(1 if keeps_first else len(self.planners))]
        return min(programs, key=lambda program: program.microseconds)

    def _chosen(self, rows: Rows, choice: Choice) -> Program:
        try:
            if not 0 <= choice.body < len(self.planners):
                raise Misfit(f"there is no body {choice.body}")
            return self.planners[choice.body].program(rows[choice.body], dict(choice.configs))
        except Misfit as reason:
            raise ScheduleError(f"{self._spec.name}: {reason}") from None

    def _tuned(self, rows: Rows) -> Program | None:
        for path, entry, relative in self._entries:
            if entry.covers(max(rows[0]).rows) and relative:
                return self._hinted(rows, entry.choice, f"the tuning table {path}, as a hint from an {relative}")
            if entry.covers(max(rows[0]).rows):
                choice = self._still_fitting(rows, entry.choice) if self._is_reshaped else entry.choice
                some = ", but for kernels that have changed since it was made" * (choice != entry.choice)
                try:
                    like = ", from a call with other layouts or optional arguments" * (entry.call != self.key)
                    return replace(self._chosen(rows, choice), origin=f"the tuning table {path}{like}{some}")
                except ScheduleError as error:
                    if entry.call == self.key:
                        tables.ignore(path, f"for one call, {error}")
                    return replace(self.untuned(rows), origin=f"the cost model, since in the table {path}, {error}")
        return None

    def _hinted(self, rows: Rows, choice: Choice, origin: str) -> Program | None:
        """A relative's choice counts unless the cost model expects this device to be much better off with its own."""
        with suppress(ScheduleError):
            hinted = self._chosen(rows, self._still_fitting(rows, choice))
            if hinted.microseconds <= _TRUSTED_HINT * self.untuned(rows).microseconds:
                return replace(hinted, origin=origin)
        return None

    def _still_fitting(self, rows: Rows, choice: Choice) -> Choice:
        kept = Choice(choice.body)
        for number, config in choice.configs:
            with suppress(ScheduleError):
                self._chosen(rows, wider := kept.having(number, config))
                kept = wider
        return kept

    @cached_property
    def _entries(self) -> list[tables.Found]:
        if self._overrides != NO_OVERRIDES or not self._target.device:
            return []
        spec = self._spec
        # A table from before a body was added still names the same bodies.
        known = [fingerprint(spec.sample_bodies[: count + 1]) for count in range(len(spec.sample_bodies))]
        return tables.entries_for(spec.name, known, self._target.device, self.key)


class Variants:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._known: dict[tuple[Any, ...], Variant] = {}

    def get(self, binding: Binding, target: Target, overrides: Overrides) -> Variant:
        how, overrides = _specialization(self._spec, binding, target), replace(overrides, choice=None, strict=False)
        key = binding.statics, how, target, overrides
        if key not in self._known:
            self._known[key] = Variant(self._spec, binding, how, target, overrides)
        return self._known[key]


def first_of_each_program(factor: int) -> list[int]:
    """Of a size with one row for each in some kernels, and `factor` in others, whose plans outlast the buckets."""
    ends = [2**power for power in range(31) if typical_points(2**power) != typical_points(2**power + 1)]
    return sorted({1, *(limit + 1 for limit in BUCKET_LIMITS), *(end // factor + 1 for end in ends)})


def call_key(spec: Spec, binding: Binding, how: Specialization) -> CallKey:
    """It has no names, and leaves out the optional arguments that only an epilogue reads."""
    layouts = {argument.name: argument.layout for argument in how.arguments}
    statics, dtypes, alignments, details = [], {}, [], []
    for parameter, static in zip(spec.parameters, binding.statics):
        if isinstance(parameter, DTypeParameter):
            statics.append(binding.dtype(parameter.variable).name)
        elif not isinstance(parameter, TensorParameter):
            statics.append(static)
        elif parameter.type.refinement:
            details += [static] * parameter.type.optional
        elif not parameter.type.optional:
            dtypes[parameter.type.dtype] = binding.dtype(parameter.type.dtype).name
            alignments.append(layouts[parameter.name].alignment)
            details.append(layouts[parameter.name].unit_axis)
    return CallKey(
        json.dumps([[size for _, size in how.sizes], [*dtypes.values()], statics, alignments]), json.dumps(details)
    )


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
    nested = _nested_axes(views[0], unit)
    if unit is None or target.is_cpu:  # x86 loads at any address
        return Layout(unit, 1, nested)
    size = views[0].tensor.element_size()
    steps = [view.strides[axis] for view in views for axis in axes if axis != unit]
    starts = [
        (view.tensor.storage_offset() * size if view.tensor.is_meta else view.tensor.data_ptr()) // size
        for view in views
    ]
    return Layout(unit, gcd(VECTOR_BYTES // size, *steps, *starts), nested)


def _nested_axes(view: View, unit: int | None) -> tuple[int, ...]:
    strides = view.even_strides
    pairs = (axis for axis, size in enumerate(view.shape[1:]) if strides[axis] == strides[axis + 1] * size)
    return tuple(axis for axis in pairs if axis != unit and (axis + 1 != unit or strides[axis + 1] == 1))
