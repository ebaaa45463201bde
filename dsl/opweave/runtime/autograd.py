"""Gives a call's results and its `InOut` arguments a `grad_fn`."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import ArgumentError
from ..ir.dtypes import BY_TORCH
from ..ir.parameters import ScalarParameter, TensorParameter
from .binding import Binding, bind
from .overloads import DerivedOverloads
from .signature import plan_facts
from .sorted_rows import SortedRows
from .training import Training, as_tuple, constants, out_of_place

Tensors = Sequence[torch.Tensor]


class _Place(NamedTuple):
    argument: int
    parameter: TensorParameter
    part: int | None  # of a tuple


class Layout:
    """All that a call with gradients needs beside its tensors and scalars. It keeps no tensor.

    With `overloads`, the derived ops go through torch's dispatcher, and the sizes may be symbolic.
    """

    def __init__(self, training: Training, arguments: Sequence[Any], overloads: DerivedOverloads | None = None) -> None:
        spec = training.spec
        self._name, self._count, self._overloads, binding = (
            spec.name,
            spec.output_count or 0,
            overloads,
            bind(spec, arguments),
        )
        self._places = [
            _Place(at, parameter, part)
            for at, (parameter, value) in enumerate(zip(spec.parameters, arguments))
            if isinstance(parameter, TensorParameter) and value is not None
            for part in (range(len(value)) if isinstance(value, tuple | list) else (None,))
        ]
        tensors, places = self.tensors_in(arguments), [*enumerate(self._places)]
        needing = [at for at, one in enumerate(tensors) if one.requires_grad and torch.is_grad_enabled()]
        for name in (self._places[at].parameter.name for at in needing if BY_TORCH[tensors[at].dtype].is_narrow):
            raise ArgumentError(f"{spec.name}: {name} holds 8-bit codes, which cannot have a gradient")
        wanted = tuple(dict.fromkeys(self._places[at].parameter.name for at in needing))
        self._written = [at for at, place in places if place.parameter.written]
        self._inputs = sorted({*needing, *self._written})  # autograd follows these
        # Derived now, so that what cannot be is refused before anything is written.
        self._trained = training.trained(binding.statics, wanted) if wanted else None
        if not self._trained:
            return
        derivation, taken = self._trained.derivation, self._trained.backward()[0].takes
        self._chunks = self._trained.chunks(binding)
        self._kept = [at for at, place in places if place.argument in taken]
        self._plans = {
            at: plan_facts(arguments[one.argument]) for at, one in places if one.parameter.name in binding.plans
        }
        self._scalars = [at for at, one in enumerate(spec.parameters) if isinstance(one, ScalarParameter)]
        hollow = (None if isinstance(one, TensorParameter) else value for one, value in zip(spec.parameters, arguments))
        self._offered = [*hollow, *constants(spec, binding)]
        self._zeros = [
            (number, tensors[at].shape, tensors[at].dtype, tensors[at].device)
            for number, at in enumerate(self._written)
            if self._places[at].parameter.name in derivation.takes_gradient_of
        ]
        self._sources = [
            (wanted.index(self._places[at].parameter.name), _shaping(self._places[at], binding))
            if at in needing
            else None
            for at in self._inputs
        ]

    def tensors_in(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        values = (arguments[at] if part is None else arguments[at][part] for at, _, part in self._places)
        return [value._buffer if isinstance(value, SortedRows) else value for value in values]

    def call(self, arguments: Sequence[Any], tensors: Tensors) -> Any:
        is_in_place = not self._overloads and all([self._can_follow(tensors[at], at) for at in self._written])
        if self._trained:
            for at in self._written:
                self._refuse_a_leaf(tensors[at], at)
            outputs = _apply((self, arguments, tensors, is_in_place), *[tensors[at] for at in self._inputs])
        else:
            assert self._overloads
            outputs = self._overloads.call(None, None, arguments)
        if not is_in_place:
            for at, new in zip(self._written, outputs[self._count :]):
                tensors[at].copy_(new)
        return outputs[0] if self._count == 1 else tuple(outputs[: self._count]) or None

    def _can_follow(self, written: torch.Tensor, at: int) -> bool:
        """Autograd follows a write into a view only if that is a plain one, the first input and the only output."""
        is_alone = not self._count and len(self._written) == 1 and at == self._inputs[0]
        return not written._is_view() or (is_alone and _creation(written) == _PLAIN_VIEW)

    def _refuse_a_leaf(self, written: torch.Tensor, at: int) -> None:
        if written.requires_grad and (written if written._base is None else written._base).is_leaf:
            name = self._places[at].parameter.name
            raise ArgumentError(f"{self._name}: {name} is written, and is a leaf with a gradient. Pass a clone")

    def forward(self, context: Any, arguments: Sequence[Any], tensors: Tensors, is_in_place: bool) -> Tensors:
        trained, written = self._trained, [tensors[at] for at in self._written]
        assert trained
        kept = [tensors[at].clone() if at in self._written else tensors[at] for at in self._kept]
        if is_in_place:
            returned: Tensors = (*as_tuple(trained.forward._run(arguments, dispatched=True)), *written)
            context.mark_dirty(*written)
        elif self._overloads:
            returned = self._overloads.call(trained, None, arguments)
        else:
            returned = out_of_place(trained.forward, arguments)
        results = returned[: self._count]
        context.save_for_backward(*kept, *[returned[at] for at in trained.derivation.saved])
        context.mark_non_differentiable(*[one for one, has in zip(results, trained.derivation.results) if not has])
        context.set_materialize_grads(False)
        # Checkpointing runs the forward again without torch's own test of versions.
        plans = [(at, tensors[at], tensors[at]._version) for at in self._plans if at in self._kept]
        context.call = self, [arguments[at] for at in self._scalars], plans, contextvars.copy_context()
        return (*results, *returned[len(returned) - len(written) :])

    def backward(self, context: Any, given: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        trained, (_, scalars, plans, variables) = self._trained, context.call
        assert trained
        if torch.is_grad_enabled():
            raise ArgumentError(f"{self._name}: a second derivative cannot be derived; leave out create_graph")
        for at, buffer, version in plans:
            if buffer._version != version:
                raise ArgumentError(
                    f"{self._name}: {self._places[at].parameter.name} has been updated since the forward call, so the "
                    "backward would use other slots. Update it after backward(), or route a new plan for each call"
                )
        if not any([one is not None for one in given]):
            return [None] * len(self._inputs)
        # An expanded or transposed gradient would compile kernels of its own, and slow ones.
        given = [None if one is None else one.contiguous() for one in given]
        results, of_written = given[: self._count], given[self._count :]
        upstream = [
            torch.zeros(shape, dtype=dtype, device=device) if of_written[at] is None else of_written[at]
            for at, shape, dtype, device in self._zeros
        ] + [*results]
        spec, op = trained.backward(*(which := (tuple([one is not None for one in results]), self._chunks)))
        offered = self._offer(scalars, context.saved_tensors) + upstream
        arguments = tuple([offered[at] for at in spec.takes])
        found: Sequence[Any] = ()
        if spec.output_count:  # this may be autograd's own thread
            run = variables.copy().run
            found = (
                run(self._overloads.call, trained, which, arguments)
                if self._overloads
                else as_tuple(run(op, *arguments))
            )
        found = (*found, *upstream)
        return [source and source[1](found[spec.gives[source[0]]]) for source in self._sources]

    def _offer(self, scalars: Sequence[float], saved: Tensors) -> list[Any]:
        offered = [*self._offered, *saved[len(self._kept) :]]
        for at, value in zip(self._scalars, scalars):
            offered[at] = value
        for at, tensor in zip(self._kept, saved):
            argument, _, part = self._places[at]
            if at in self._plans:
                offered[argument] = SortedRows(tensor, *self._plans[at])
            else:
                offered[argument] = tensor if part is None else (*(offered[argument] or ()), tensor)
        return offered


class OpweaveFunction(torch.autograd.Function):
    """It returns the op's results, and then its `InOut` arguments or their new values."""

    @staticmethod
    def forward(context: Any, call: tuple[Layout, Sequence[Any], Tensors, bool], *_: torch.Tensor) -> Tensors:
        return call[0].forward(context, *call[1:])

    @staticmethod
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *context.call[0].backward(context, given)


_apply: Callable[..., Tensors] = OpweaveFunction.apply
_creation, _PLAIN_VIEW = torch._C._autograd._get_creation_meta, torch._C._autograd.CreationMeta.DEFAULT


def _shaping(place: _Place, binding: Binding) -> Callable[[torch.Tensor], torch.Tensor]:
    """From the shape that the spec indexes to the caller's, which may be a part, be broadcast or have a unit axis."""
    kind, views = place.parameter.type, binding.views[place.parameter.name]
    view, axis = views[place.part or 0], binding.split_axes.get(place.parameter.name)
    shape, own = view.tensor.shape, view.shape
    start = 0 if axis is None else sum(one.shape[axis] for one in views[: place.part])
    axes = [size for at, size in enumerate(shape) if len(shape) <= len(own) or at != kind.unit_axis]
    summed = [at for at, size in enumerate(own) if at >= len(axes) or (at in kind.broadcast_axes and axes[at] != size)]

    def shaped(gradient: torch.Tensor) -> torch.Tensor:
        gradient = gradient if axis is None else gradient.narrow(axis, start, own[axis])
        gradient = gradient.sum(summed, keepdim=True) if summed else gradient
        return gradient if len(shape) == len(own) else gradient.reshape(shape)

    return shaped
