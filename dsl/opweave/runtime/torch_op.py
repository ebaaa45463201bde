"""Registers an op with torch, for `torch.compile`, fake tensors and tensor subclasses."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from ..codegen.names import ascii_name
from ..ir.parameters import DTypeParameter, Parameter, ScalarParameter, SizeParameter, TensorParameter, WidthsParameter
from .autograd import Layout
from .overloads import DerivedOverloads, empty_results
from .sorted_rows import SortedRows
from .training import Training

_library = torch.library.Library("opweave", "FRAGMENT")
_names: set[str] = set()
_plain_keys: set[int] = set()  # sets of dispatch keys in which a device's comes next after autograd's
_DEVICE_KEYS = frozenset((torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA, torch._C.DispatchKey.XPU))


class TorchOp:
    """Its overload `decomposed` runs the op out of place, with a backward, and then copies what it writes."""

    def __init__(self, training: Training) -> None:
        spec = training.spec
        self._spec, self._training, self._forms = spec, training, [_form(parameter) for parameter in spec.parameters]
        name = _free_name(ascii_name(spec.name))
        fields = ", ".join(_schema(parameter, at) for at, parameter in enumerate(spec.parameters))
        returns = "Tensor" if spec.output_count == 1 else f"({', '.join(['Tensor'] * (spec.output_count or 0))})"
        _library.define(f"{name}({fields}) -> {returns}")
        _library.impl(name, self._run, "CompositeExplicitAutograd")
        _library.impl(name, self._with_autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(f"opweave::{name}", self._fake, lib=_library)
        _library.define(f"{name}.decomposed({fields}, str digest) -> {returns}")
        _library.impl(f"{name}.decomposed", lambda *flat: self._decompose(flat[:-1]), "CompositeImplicitAutograd")
        self._derived = DerivedOverloads(_library, name, training)
        packet = getattr(torch.ops.opweave, name)
        self.overload, self._decomposed = packet.default, packet.decomposed

    def call(self, arguments: Sequence[Any]) -> Any:
        """Dynamo traces this, so it keeps to plain Python."""
        flat: list[Any] = []
        is_decomposed = False
        for form, value in zip(self._forms, arguments):
            for tensor in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(tensor, torch.Tensor) and tensor.requires_grad and torch.is_grad_enabled():
                    is_decomposed = True
            # torch 2.13 gives a custom op the wrong offset for some views that it mutates.
            if form == "written" and torch.compiler.is_compiling() and _is_partial_view(value):
                is_decomposed = True
            if form == "split":
                flat.append([] if value is None else list(value) if isinstance(value, (tuple, list)) else [value])
            elif form == "grouped" and isinstance(value, SortedRows):
                flat += [value._buffer, [value._num_slots, value._capacity, int(value._padded), value._length]]
            elif form == "grouped":
                flat += [value, []]
            else:
                flat.append(value)
        return self._decomposed(*flat, self._training.digest) if is_decomposed else self.overload(*flat)

    def _run(self, *flat: Any) -> Any:
        return self._training.op._run(tuple(self._from_schema(flat)), dispatched=True)

    def _with_autograd(self, keys: torch._C.DispatchKeySet, *flat: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*flat):
            return self._decompose(flat)
        if keys.raw_repr() in _plain_keys:  # a compiled graph's call saves a second pass into Python
            return self._run(*flat)
        rest = keys & torch._C._after_autograd_keyset
        if rest.highestPriorityTypeId() in _DEVICE_KEYS:
            _plain_keys.add(keys.raw_repr())
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload.redispatch(rest, *flat)

    def _decompose(self, flat: Sequence[Any]) -> Any:
        layout = Layout(self._training, arguments := self._from_schema(flat), self._derived)
        return layout.call(arguments, layout.tensors_in(arguments))

    def _from_schema(self, flat: Sequence[Any]) -> list[Any]:
        values, arguments = iter(flat), []
        for form in self._forms:
            value = next(values)
            if form == "grouped" and (plan := next(values)):
                value = SortedRows(value, plan[0], plan[1], bool(plan[2]), plan[3])
            elif form == "split":
                value = value[0] if len(value) == 1 else value or None
            arguments.append(value)
        return arguments

    def _fake(self, *flat: Any) -> Any:
        outputs = empty_results(self._spec, self._from_schema(flat))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None


def _free_name(stem: str) -> str:
    """A name that is neither another op's, nor an attribute of torch's namespace, nor a keyword of its schemas."""
    for name in itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2))):
        with suppress(RuntimeError):
            torch._C.parse_schema(f"opweave::{name}() -> ()")
            if name not in _names and not hasattr(torch.ops.opweave, name):
                break
    _names.add(name)
    return name


def _is_partial_view(tensor: torch.Tensor | None) -> bool:
    if tensor is None or tensor._base is None:
        return False
    return not (tensor.is_contiguous() and tensor._base.is_contiguous() and tensor.numel() == tensor._base.numel())


def _form(parameter: Parameter) -> str:
    if not isinstance(parameter, TensorParameter):
        return "plain"
    if parameter.type.split_axis is not None:
        return "split"
    if parameter.type.grouped:
        return "grouped"
    return "written" if parameter.written else "plain"


def _schema(parameter: Parameter, at: int) -> str:
    name = f"{ascii_name(parameter.name)}_{at}"
    if isinstance(parameter, TensorParameter):
        maybe = "?" * parameter.type.optional
        return {
            "split": f"Tensor[] {name}",
            "grouped": f"Tensor{maybe} {name}, SymInt[] {name}_plan",
            "written": f"Tensor(a{at}!){maybe} {name}",
            "plain": f"Tensor{maybe} {name}",
        }[_form(parameter)]
    if isinstance(parameter, ScalarParameter):
        return f"{'float' if parameter.node.kind == 'float' else 'SymInt'} {name}"
    if isinstance(parameter, DTypeParameter):
        return f"ScalarType {name}"
    if isinstance(parameter, SizeParameter):
        return f"{'int' if parameter.static else 'SymInt'} {name}"
    return f"{'int[]' if isinstance(parameter, WidthsParameter) else type(parameter.default).__name__} {name}"
