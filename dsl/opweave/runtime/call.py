"""A call that is ready to launch: everything that follows from shapes, strides and dtypes is worked out once."""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from math import prod
from typing import Any

import torch

from ..analysis.dense import DenseProduct
from ..analysis.limits import MOST_SIZE
from ..codegen.module import KernelSource
from ..errors import ArgumentError
from ..ir.nodes import evaluate
from ..ir.parameters import ScalarParameter, TensorParameter
from ..lang.spec import Spec
from ..planner.program import Program
from . import checks
from .backend import Backend, Geometry, Launcher
from .binding import Binding, bind
from .library import LibraryCall, library_call
from .sorted_rows import SortedRows

Repeat = Callable[[torch.Tensor, SortedRows], torch.Tensor]
_SCRATCH_ALIGNMENT = 256
_increment_version = torch._C._increment_version
# os.environ encodes its key at each look-up, which costs a tenth of a launch.
_environment: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]


class Call:
    """Holds no tensor, so it keeps no memory alive."""

    def __init__(
        self, spec: Spec, binding: Binding, backend: Backend, program: Program, needs_access_check: bool
    ) -> None:
        self._spec, self._device, self._needs_access_check = spec, binding.device, needs_access_check
        self._always_checks = binding.device.type == "cpu"
        self._scalars = [at for at, parameter in enumerate(spec.parameters) if isinstance(parameter, ScalarParameter)]
        self._survey_arguments(binding)

        strides = {name: [view.strides for view in views] for name, views in binding.views.items()}
        for tensor in program.arguments.tensors:
            if tensor.merged_from and tensor.name in binding.views:
                strides[tensor.name] = [tensor.strides(binding.views[tensor.name][0].even_strides)]
        self._allocations: list[tuple[Any, ...]] = []  # an output's shape and dtype, or an offset into the scratch
        self._scratch_bytes = 0
        made = [tensor for tensor in program.arguments.tensors if tensor.role in ("out", "temp")]
        for tensor in made:
            shape = binding.shape(tensor.given_shape)
            if min(shape, default=0) < 0:
                raise ArgumentError(f"{spec.name}: these sizes give {tensor.name} the shape {list(shape)}")
            strides[tensor.name] = [tensor.strides([prod(shape[axis + 1 :]) for axis in range(len(shape))])]
            if tensor.role == "out":
                self._allocations.append((shape, tensor.element.torch))
            else:
                self._allocations.append((self._scratch_bytes,))
                self._scratch_bytes += (
                    -(-max(1, prod(shape)) * tensor.element.size // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
                )
        outputs = [tensor.name for tensor in made if tensor.role == "out"]
        self._output_order = [outputs.index(tensor.name) for tensor in program.outputs]

        if (most := max((evaluate(count, binding.sizes) for count in program.counts), default=0)) > MOST_SIZE:
            raise ArgumentError(
                f"{spec.name}: these sizes make {most} tiles or iterations, and the most is {MOST_SIZE}; split the call"
            )
        self._pack, self._tail = program.arguments.head.pack, program.arguments.tail(strides, binding.sizes)
        geometry = Geometry(binding.sizes, strides)
        # Each run of kernels is one launcher, and a library's product comes between two runs.
        self._steps: list[tuple[Launcher | None, LibraryCall | None]] = []
        needed = [
            step
            for step in program.steps
            if not isinstance(step, KernelSource) or evaluate(step.launch.blocks, binding.sizes)
        ]
        for is_compiled, steps in groupby(needed, lambda step: isinstance(step, KernelSource)):
            if is_compiled:
                kernels = [step for step in steps if isinstance(step, KernelSource)]
                self._steps.append((backend.launcher(program, kernels, geometry), None))
            else:
                products = [step for step in steps if isinstance(step, DenseProduct)]
                self._steps += [
                    (None, library_call(product, [*self._names, *outputs], geometry)) for product in products
                ]
        self._sizes = binding.sizes

    def _survey_arguments(self, binding: Binding) -> None:
        """Number the tensors as `Op` lists them: in the parameters' order, with tuples spread out."""
        flat: list[tuple[TensorParameter, torch.Tensor]] = []
        for parameter in self._spec.parameters:
            if isinstance(parameter, TensorParameter):
                plan = binding.plans.get(parameter.name)
                tensors = [plan._buffer] if plan else [view.tensor for view in binding.views.get(parameter.name, ())]
                flat += [(parameter, tensor) for tensor in tensors]
        self._names = [parameter.name for parameter, _ in flat]
        self._written = [at for at, (parameter, _) in enumerate(flat) if parameter.written]
        # The imaginary part of a conjugate is a negated view, and has no unit stride.
        self._may_be_negated = [at for at, (_, tensor) in enumerate(flat) if 1 not in tensor.stride()]
        self._refined = [
            (parameter.name, parameter.type.refinement, at)
            for at, (parameter, _) in enumerate(flat)
            if parameter.type.refinement and parameter.name not in binding.plans
        ]
        for at in self._written:
            checks.check_elements_apart(self._spec.name, self._names[at], flat[at][1])
        spans = [checks.extent_bytes(tensor) for _, tensor in flat]
        self._pairs = [
            (at, other, -spans[other], spans[at]) for at in self._written for other in range(len(flat)) if other != at
        ]

    def run(self, arguments: Sequence[Any], tensors: Sequence[torch.Tensor], values: list[Any]) -> Any:
        """`values` starts as the tensors' addresses, and grows into the head of the argument struct."""
        for at in self._may_be_negated:
            if tensors[at].is_neg():
                bind(self._spec, arguments)  # which refuses it
        for at, other, low, high in self._pairs:
            if low < values[other] - values[at] < high:
                checks.check_apart(self._spec.name, self._names[at], tensors[at], self._names[other], tensors[other])
        if self._always_checks or _environment.get(b"OPWEAVE_CHECK") == b"1":
            self._check_data(arguments, tensors)

        outputs = []
        if self._allocations:
            # From torch's allocator at each call, so that streams, threads and graphs share none.
            scratch = self._scratch_bytes and torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            for allocation in self._allocations:
                if len(allocation) == 1:
                    values.append(scratch.data_ptr() + allocation[0])  # type: ignore[union-attr]
                else:
                    outputs.append(torch.empty(allocation[0], dtype=allocation[1], device=self._device))
                    values.append(outputs[-1].data_ptr())
        for at in self._scalars:
            values.append(arguments[at])
        try:
            packed = self._pack(*values) + self._tail
        except (struct.error, OverflowError) as error:
            names = ", ".join(self._spec.parameters[at].name for at in self._scalars)
            raise ArgumentError(f"{self._spec.name}: one of {names} does not fit its type: {error}") from None
        for launch, multiply in self._steps:
            if launch:
                launch(packed, values)
            elif multiply:
                multiply([*tensors, *outputs])
        for at in self._written:
            _increment_version((tensors[at],))
        if len(outputs) > 1:
            return tuple(outputs[at] for at in self._output_order)
        return outputs[0] if outputs else None

    def repeater(self, addresses: Sequence[int], plan_at: int, shape: Sequence[int]) -> Repeat | None:
        """For an op that only returns one tensor, which gets that shape, and leaves nothing to a library."""
        launch, outputs = (
            self._steps[0][0] if len(self._steps) == 1 else None,
            [one for one in self._allocations if one[1:]],
        )
        if not launch or self._written or self._scalars or len(outputs) != 1:
            return None
        fixed, pack, tail, dtype = [*addresses], self._pack, self._tail, outputs[0][1]
        offsets = [None if one[1:] else one[0] for one in self._allocations]
        scratch_bytes, new_bytes = self._scratch_bytes, partial(torch.UntypedStorage, device=self._device)

        def repeat(first: torch.Tensor, plan: SortedRows) -> torch.Tensor:
            output, scratch = first.new_empty(shape, dtype=dtype), new_bytes(scratch_bytes)
            start = scratch.data_ptr()
            values = fixed + [output.data_ptr() if offset is None else start + offset for offset in offsets]
            values[0], values[plan_at] = first.data_ptr(), plan._buffer.data_ptr()
            launch(pack(*values) + tail, values)
            return output

        return repeat

    def _check_data(self, arguments: Sequence[Any], tensors: Sequence[torch.Tensor]) -> None:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return  # reading the data would end the capture
        name = self._spec.name
        refined = [(what, kind, tensors[at]) for what, kind, at in self._refined]
        checks.check_values(name, self._sizes, refined, lambda: bind(self._spec, arguments))
        if self._needs_access_check:
            checks.check_accesses(name, bind(self._spec, arguments))
