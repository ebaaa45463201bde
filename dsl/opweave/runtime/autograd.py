"""Gives the results of an eager call a `grad_fn`, whose backward is derived from the spec."""

from __future__ import annotations

import contextvars
import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError
from ..gradients.spec import BackwardSpec, Derivation, has_gradient
from ..ir.dtypes import BY_TORCH
from ..ir.parameters import TensorParameter
from ..lang.spec import Spec
from .binding import bind
from .sorted_rows import SortedRows

Run = Callable[..., Any]


class _Place(NamedTuple):
    argument: int
    part: int | None  # of a tuple


class Trained:
    """The ops of one derivation."""

    def __init__(self, derivation: Derivation, forward: Run, make: Callable[[Spec], Run]) -> None:
        self.derivation, self.forward, self._make = derivation, forward, make
        self._backwards: dict[tuple[bool, ...] | None, tuple[BackwardSpec, Run]] = {}

    def backward(self, results: tuple[bool, ...] | None = None) -> tuple[BackwardSpec, Run]:
        if results not in self._backwards:
            spec = self.derivation.backward(results)
            self._backwards[results] = spec, self._make(spec)
        return self._backwards[results]


class Gradients:
    """An op's backwards. `make` turns a spec into an op."""

    def __init__(self, spec: Spec, forward: Run, make: Callable[[Spec], Run]) -> None:
        self.spec, self._forward, self._make = spec, forward, make
        self._known: dict[tuple[Any, ...], Trained] = {}

    def trained(self, statics: tuple[Any, ...], wanted: tuple[str, ...]) -> Trained:
        if (key := (statics, wanted)) not in self._known:
            derivation = Derivation(self.spec, *key)
            forward = self._forward if derivation.saving is self.spec else self._make(derivation.saving)
            self._known[key] = Trained(derivation, forward, self._make)
        return self._known[key]

    def call(self, arguments: Sequence[Any]) -> Any:
        call = _Call(self, arguments)
        tensors = call.take_tensors()
        # Autograd cannot follow a write into a view beside other results, but it follows a copy.
        views = {at: tensors[at] for at in call.written if tensors[at]._is_view()}
        tensors = [one.clone() if at in views else one for at, one in enumerate(tensors)]
        results = _apply(call, *tensors)[: self.spec.output_count]
        for at, view in views.items():
            view.copy_(tensors[at])
        return results[0] if len(results) == 1 else results or None


class _Call:
    """It keeps no tensor, so that autograd decides how long they live, and sees when they change."""

    def __init__(self, gradients: Gradients, arguments: Sequence[Any]) -> None:
        self.spec, self.context = gradients.spec, contextvars.copy_context()
        self._arguments = [[*one] if isinstance(one, tuple | list) else one for one in arguments]
        self.places = [
            _Place(at, part)
            for at, value in enumerate(self._arguments)
            if isinstance(self.spec.parameters[at], TensorParameter) and value is not None
            for part in (range(len(value)) if isinstance(value, list) else (None,))
        ]
        binding, needing = bind(self.spec, arguments), [one for one in self.places if self._at(one).requires_grad]
        self.statics, self.wanted = binding.statics, tuple(dict.fromkeys(self.parameter(one).name for one in needing))
        if codes := [self.parameter(one).name for one in needing if BY_TORCH[self._at(one).dtype].is_narrow]:
            raise ArgumentError(f"{self.spec.name}: {codes[0]} holds 8-bit codes, which cannot have a gradient")
        for place in needing:
            owner = self._at(place)._base if self._at(place)._is_view() else self._at(place)
            if (parameter := self.parameter(place)).written and owner.is_leaf:
                raise ArgumentError(
                    f"{self.spec.name}: {parameter.name} is written, and is a leaf with a gradient. Pass a clone"
                )
        self.written = [at for at, place in enumerate(self.places) if self.parameter(place).written]
        # Derived now, so that what cannot be is refused before anything is written.
        self.trained = gradients.trained(self.statics, self.wanted)
        backward, _ = self.trained.backward(tuple(map(has_gradient, binding.body.outputs)))
        self.copied = [at for at in self.written if self.parameter(self.places[at]).name in backward.reads]

    def parameter(self, place: _Place) -> TensorParameter:
        parameter = self.spec.parameters[place.argument]
        assert isinstance(parameter, TensorParameter)
        return parameter

    def _at(self, place: _Place) -> Any:
        value = self._arguments[place.argument]
        return value._buffer if isinstance(value, SortedRows) else value if place.part is None else value[place.part]

    def take_tensors(self) -> list[torch.Tensor]:
        tensors = [self._at(place) for place in self.places]
        self._arguments = self.arguments([None] * len(tensors))
        return tensors

    def arguments(self, tensors: Sequence[torch.Tensor | None]) -> list[Any]:
        arguments: list[Any] = [
            copy.copy(one) if isinstance(one, list | SortedRows) else one for one in self._arguments
        ]
        for (at, part), tensor in zip(self.places, tensors):
            if isinstance(arguments[at], SortedRows):
                arguments[at]._buffer = tensor
            elif part is None:
                arguments[at] = tensor
            else:
                arguments[at][part] = tensor
        return arguments


class _Derived(torch.autograd.Function):
    """It returns the op's results, and then its `InOut` arguments."""

    @staticmethod
    def forward(context: Any, call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        saved: list[torch.Tensor | None] = [*tensors]
        for at in call.written:
            saved[at] = tensors[at].clone() if at in call.copied else None
        returned = call.trained.forward(*call.arguments(tensors))
        results = () if returned is None else returned if isinstance(returned, tuple) else (returned,)
        written = [tensors[at] for at in call.written]
        context.call, context.kinds = call, [(one.shape, one.dtype, one.device) for one in tensors]
        context.save_for_backward(*saved, *(results[at] for at in call.trained.derivation.saved))
        context.mark_dirty(*written)
        context.set_materialize_grads(False)
        return *results[: call.spec.output_count], *written

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        call: _Call = context.call
        if torch.is_grad_enabled():
            raise ArgumentError(f"{call.spec.name}: a second derivative cannot be derived; leave out create_graph")
        kept, count = list(context.saved_tensors), call.spec.output_count
        tensors, upstream = kept[: len(call.places)], kept[len(call.places) :]
        spec, run = call.trained.backward(tuple(one is not None for one in given[:count]))
        for at, gradient in zip(call.written, given[count:]):
            shape, dtype, device = context.kinds[at]
            gradient = torch.zeros(shape, dtype=dtype, device=device) if gradient is None else gradient.contiguous()
            tensors[at] = tensors[at] if at in call.copied else gradient  # only its shape is used
            upstream += [gradient] * (call.parameter(call.places[at]).name in spec.takes_gradient_of)
        # An expanded or transposed gradient would compile kernels of its own, and slow ones.
        upstream += [one.contiguous() for one in given[:count] if one is not None]
        returned = call.context.copy().run(run, *call.arguments(tensors), *upstream)  # this is autograd's own thread
        found = dict(zip(call.wanted, returned if isinstance(returned, tuple) else (returned,)))
        shapes = {place: shape for place, (shape, *_) in zip(call.places, context.kinds)}
        return None, *(
            _as_given(found[call.parameter(place).name], call.parameter(place), place, shapes) if is_needed else None
            for place, is_needed in zip(call.places, context.needs_input_grad[1:])
        )


_apply: Run = _Derived.apply


def _as_given(
    gradient: torch.Tensor, parameter: TensorParameter, place: _Place, shapes: dict[_Place, torch.Size]
) -> torch.Tensor:
    """From the shape that the spec indexes to the caller's, which may be a part, be broadcast or have a unit axis."""
    kind = parameter.type

    def logical(shape: torch.Size) -> list[int]:
        axes = [size for axis, size in enumerate(shape) if len(shape) <= gradient.dim() or axis != kind.unit_axis]
        return axes + [1] * (gradient.dim() - len(axes))

    if place.part is not None and kind.split_axis is not None:
        widths = [logical(shape)[kind.split_axis] for one, shape in shapes.items() if one.argument == place.argument]
        gradient = gradient.split(widths, kind.split_axis)[place.part] if len(widths) > 1 else gradient
    return gradient.sum_to_size(logical(shapes[place])).reshape(shapes[place])
