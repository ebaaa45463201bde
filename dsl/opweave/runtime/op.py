"""`@op`: a spec as a function of torch tensors."""

from __future__ import annotations

import importlib
import os
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from math import gcd
from operator import attrgetter
from types import MappingProxyType
from typing import Any

import torch

from ..analysis.specialize import VECTOR_BYTES
from ..codegen.target import TARGETS, Target
from ..errors import ArgumentError
from ..gradients.spec import DerivedSpec
from ..ir.parameters import REQUIRED, ScalarParameter
from ..lang.calls import inlined, is_traced
from ..lang.spec import Spec
from ..lang.views import View
from ..planner.program import Program
from ..schedules.choices import NO_OVERRIDES, Overrides
from .autocast import Autocast
from .autograd import Layout
from .backend import backend_for
from .binding import bind
from .call import Call
from .signature import PLAIN_TENSORS, ArgumentKinds, tensor_facts, training_facts
from .torch_op import TorchOp
from .training import Training
from .variants import Variants

_MOST_CALLS = 4096  # prepared, per op
_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride
_misalignment = (VECTOR_BYTES - 1).__and__
_is_grad_enabled, _requires_grad = torch.is_grad_enabled, attrgetter("requires_grad")
_is_compiling, _dispatch_modes = torch.compiler.is_compiling, torch._C._len_torch_dispatch_stack
_overrides: ContextVar[Overrides | None] = ContextVar("opweave_overrides", default=None)
current_overrides = _overrides.get


@contextmanager
def overriding(**changes: Any) -> Iterator[None]:
    """Inside, calls have these fields of `Overrides` changed."""
    token = _overrides.set(replace(_overrides.get() or NO_OVERRIDES, **changes))
    try:
        yield
    finally:
        _overrides.reset(token)


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside, in this thread, the bits of a row's result do not depend on the other rows or on their number."""
    return overriding(batch_invariant=bool(enabled))


def strict(enabled: bool = True) -> AbstractContextManager[None]:
    """Inside, in this thread, a call that would give a `SlowKernelWarning` raises `ScheduleError` and does not run."""
    return overriding(strict=bool(enabled))


class Op:
    """Call it with tensors. It compiles a kernel at the first call with new widths, dtypes or layouts.

    Called with the tensors of another spec, it becomes a part of that one.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec, self._variants = spec, Variants(spec)
        self._calls: dict[tuple[Any, ...], Call] = {}
        self._training, self._autocast = Training(self, Op), Autocast(spec)
        self._layouts: dict[Hashable, Layout] = {}
        self._kinds: dict[tuple[type, ...], ArgumentKinds] = {}
        self._defaults = {parameter.name: parameter.default for parameter in spec.parameters}
        self._is_scalar = [isinstance(parameter, ScalarParameter) for parameter in spec.parameters]
        self.__name__, self.__doc__ = spec.name, spec.doc
        if not isinstance(spec, DerivedSpec):
            self._torch_op = self._registered()

    def _registered(self) -> TorchOp:
        return TorchOp(self._training)

    # A derived op runs under the name of its forward, and seldom needs one of its own.
    _torch_op = cached_property(_registered)

    def __repr__(self) -> str:
        return f"<opweave op {self.__name__}({', '.join(self._defaults)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        """By its place in its module, as a function is."""
        module = self._spec.module
        for path, value in _contents(sys.modules.get(module)):
            if value is self:
                return _imported, (module, *path)
        raise pickle.PicklingError(f"cannot pickle the op {self.__name__}, since {module} has no global name for it")

    def __copy__(self) -> Op:
        return self

    def __deepcopy__(self, _: object) -> Op:
        return self

    @property
    def torch_op(self) -> Any:
        """The op's overload under `torch.ops.opweave`."""
        return self._torch_op.overload

    def body(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate another way to compute the op, with the same parameter names and results.

        A tuning table or the cost model chooses between the bodies, and `testing.check` compares them.
        """
        self._spec.add_body(function)
        self._forget_plans()
        self._forget_gradients()
        return function

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate a spec that gives the op's gradients, in the place of the derived one.

        It takes any of the op's parameters, results and temps by name, and `y_gradient` for a result or `InOut` y.
        It returns a dict from the names of arguments to their gradients.
        """
        self._training.use_backward(function)
        self._forget_gradients()
        return function

    def _forget_gradients(self) -> None:
        self._training.forget()
        self._layouts.clear()

    def with_views(self, name: str, /, **views: View) -> Op:
        """A new op, in which each named `In` tensor is replaced by its view's parameters."""
        return Op(self._spec.with_views(name, views, sys._getframe(1).f_globals["__name__"]))

    def _forget_plans(self) -> None:
        self._variants, self._calls = Variants(self._spec), {}

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != len(self._is_scalar):
            arguments = self._complete(arguments, keywords)
        # torch's dispatcher would add half a launch's time, so plain eager calls go around it.
        if _is_compiling() or _dispatch_modes():
            if is_traced(arguments):
                return inlined(self._spec, arguments)
            return self._torch_op.call(self._autocast.cast(arguments) or arguments)
        return self._run(arguments)

    def _complete(self, given: Sequence[Any], keywords: dict[str, Any]) -> tuple[Any, ...]:
        names = [parameter.name for parameter in self._spec.parameters]
        if len(given) > len(names):
            raise ArgumentError(f"{self.__name__} takes {len(names)} arguments ({', '.join(names)}), not {len(given)}")
        for name in keywords:
            if name not in names[len(given) :]:
                raise ArgumentError(
                    f"{self.__name__}: {name} is {'given twice' if name in names else 'not an argument'}"
                )
        rest = [keywords.get(name, self._defaults[name]) for name in names[len(given) :]]
        for name, value in zip(names[len(given) :], rest):
            if value is REQUIRED:
                raise ArgumentError(f"{self.__name__}: {name} is missing")
        return (*given, *rest)

    def _prepared(self, arguments: Sequence[Any]) -> Call | None:
        """None if the call runs on other tensors than these, as under autocast."""
        call: Call | None = self._run(arguments, runs=False)
        return call

    def _run(self, arguments: Sequence[Any], dispatched: bool = False, runs: bool = True) -> Any:
        kinds = self._kinds.get(types := tuple(map(type, arguments)))
        if kinds is None:
            if is_traced(arguments):
                return inlined(self._spec, arguments)
            kinds = self._kinds[types] = ArgumentKinds(types, self._is_scalar)
        if kinds.has_subclass and not dispatched:
            return self._dispatch(arguments)
        tensors, values = (
            (kinds.tensors(arguments), kinds.values(arguments)) if kinds.is_flat else kinds.spread(arguments)
        )
        if _is_grad_enabled() and any(map(_requires_grad, tensors)) and runs and not dispatched:
            return self._trained(arguments, tensors, (kinds, values))
        try:
            addresses = list(map(_address, tensors))
            signature = (
                kinds, _overrides.get(), values, *map(tensor_facts, tensors), *map(_strides, tensors),
                gcd(VECTOR_BYTES, *addresses) < VECTOR_BYTES and (*map(_misalignment, addresses),),
            )  # fmt: skip
        except RuntimeError:  # a tensor has no plain storage, which `bind` explains
            bind(self._spec, arguments)
            raise
        call = self._calls.get(signature)
        if call is None:
            if cast := not dispatched and self._autocast.cast(arguments):
                return self._run(cast) if runs else None
            if any(tensor.is_meta or not (dispatched or type(tensor) in PLAIN_TENSORS) for tensor in tensors):
                return self._dispatch(arguments)
            if len(self._calls) >= _MOST_CALLS:
                self._calls.clear()
            call = self._calls[signature] = self._prepare(arguments)
        return call.run(arguments, tensors, addresses) if runs else call

    def _trained(self, arguments: Sequence[Any], tensors: Sequence[torch.Tensor], others: Hashable) -> Any:
        try:
            signature = others, *map(training_facts, tensors)
        except RuntimeError:  # a nested tensor has no shape
            bind(self._spec, arguments)
            raise
        layout = self._layouts.get(signature)
        if layout is None:
            if cast := self._autocast.cast(arguments):
                return self._run(cast)
            if any(tensor.is_meta or type(tensor) not in PLAIN_TENSORS for tensor in tensors):
                return self._dispatch(arguments)
            if len(self._layouts) >= _MOST_CALLS:
                self._layouts.clear()
            layout = self._layouts[signature] = Layout(self._training, arguments)
        return layout.call(arguments, tensors)

    def _dispatch(self, arguments: Sequence[Any]) -> Any:
        arguments = self._autocast.cast(arguments) or arguments
        bind(self._spec, arguments)  # for our messages in place of the schema's
        return self._torch_op.call(arguments)

    def _prepare(self, arguments: Sequence[Any]) -> Call:
        binding, overrides = bind(self._spec, arguments), _overrides.get() or NO_OVERRIDES
        backend = backend_for(binding.device)
        variant = self._variants.get(binding, target_on(binding.device, overrides), overrides)
        variant.check_sizes(binding.sizes)
        program = variant.program(variant.rows(binding.sizes), overrides.choice)
        variant.report_slowness(program, binding.sizes, overrides.strict or os.environ.get("OPWEAVE_STRICT") == "1")
        return Call(self._spec, binding, backend, program, variant.needs_access_check)


def _contents(module: object) -> Iterator[tuple[tuple[Any, ...], object]]:
    """Its globals, and then what its classes, dicts, lists and tuples hold."""
    scope = dict(getattr(module, "__dict__", {}))
    yield from (((name,), value) for name, value in scope.items())
    for name, holder in scope.items():
        holder = vars(holder) if isinstance(holder, type) else holder
        holder = dict(enumerate(holder)) if isinstance(holder, list | tuple) else holder
        if isinstance(holder, dict | MappingProxyType):
            yield from (((name, key), value) for key, value in list(holder.items()))


def _imported(module: str, name: str, *key: Any) -> Any:
    """Pickles name this function, so it keeps its name and its arguments."""
    found = getattr(importlib.import_module(module), name)
    return (vars(found) if isinstance(found, type) else found)[key[0]] if key else found


def target_on(device: torch.device, overrides: Overrides) -> Target:
    return TARGETS["emulated"] if overrides.gpu_forms and device.type == "cpu" else backend_for(device).target


def program_for(op: Op, arguments: Sequence[Any], target: Target, overrides: Overrides = NO_OVERRIDES) -> Program:
    """What a call would run on `target`. The tensors may be meta tensors."""
    binding = bind(op._spec, op._complete(arguments, {}))
    variant = op._variants.get(binding, target, overrides)
    return variant.program(variant.rows(binding.sizes), overrides.choice)


def op(function: Callable[..., Any]) -> Op:
    """Declare an op. The function is traced now, so a mistake in it raises `SpecError` here."""
    return Op(Spec(function, sys._getframe(1).f_locals))
