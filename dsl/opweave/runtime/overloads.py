"""The two overloads under which torch sees all of an op's derived ops.

They exist once the op is declared, and a string in each call says which derived op is meant. So a graph from torch's
caches runs in a process that has derived nothing yet.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

from ..errors import ArgumentError
from ..ir.dtypes import BY_NAME, BY_TORCH
from ..lang.spec import Spec
from .binding import bind
from .sorted_rows import SortedRows
from .training import Trained, Training, out_of_place, written_places

if TYPE_CHECKING:
    from .op import Op

_SCHEMA = "(Tensor[] tensors, SymInt[] integers, float[] floats, str call) -> Tensor[]"


class DerivedOverloads:
    """Neither writes an argument: `saving` returns the new values of the `InOut` ones after its results."""

    def __init__(self, library: torch.library.Library, name: str, training: Training) -> None:
        self._training, self._name = training, name
        for overload in ("saving", "backward"):
            library.define(f"{name}.{overload}{_SCHEMA}")
            library.impl(f"{name}.{overload}", self._run, "CompositeExplicitAutograd")
            torch.library.register_fake(f"opweave::{name}.{overload}", self._fake, lib=library)

    def call(
        self, trained: Trained | None, backward: tuple[Sequence[bool], int] | None, arguments: Sequence[Any]
    ) -> Any:
        """The forward, or the backward that `Trained.backward` gives for these arguments."""
        tensors, integers, floats, forms = _packed(arguments)
        which = trained and [trained.derivation.statics, trained.derivation.wanted, trained.interface]
        overload = getattr(getattr(torch.ops.opweave, self._name), "saving" if backward is None else "backward")
        return overload(tensors, integers, floats, json.dumps([which, backward, forms], separators=(",", ":")))

    def _run(self, *packed: Any) -> list[torch.Tensor]:
        return out_of_place(*self._unpacked(*packed))

    def _fake(self, *packed: Any) -> list[torch.Tensor]:
        op, arguments = self._unpacked(*packed)
        written = (arguments[at] for at in written_places(op._spec, arguments))
        return [*empty_results(op._spec, arguments), *(one.new_empty(one.shape) for one in written)]

    def _unpacked(
        self, tensors: list[Any], integers: list[int], floats: list[float], call: str
    ) -> tuple[Op, list[Any]]:
        (which, backward, forms), op = _decoded(call), self._training.op
        if which:
            trained = self._training.trained(*which[:2])
            if trained.interface != which[2]:
                raise ArgumentError(
                    f"{op.__name__}: this graph was traced with another backward than the op has now. "
                    "Call torch.compiler.reset(), and remove torch's cache (TORCHINDUCTOR_CACHE_DIR)"
                )
            op = trained.forward if backward is None else trained.backward(*backward)[1]
        sources = {"tensor": iter(tensors), "int": iter(integers), "float": iter(floats)}
        return op, [_value(form, sources) for form in forms]


def empty_results(spec: Spec, arguments: Sequence[Any]) -> list[torch.Tensor]:
    binding = bind(spec, arguments)
    return [
        torch.empty(binding.shape(tensor.shape), dtype=binding.dtype(tensor.dtype).torch, device=binding.device)
        for tensor in binding.body.outputs
    ]


def _packed(arguments: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any], list[Any]]:
    """The tensors, the integers and the floats, and a form for each argument that says how to put it together."""
    found: dict[str, list[Any]] = {"tensor": [], "int": [], "float": []}

    def form(value: Any) -> Any:
        if isinstance(value, SortedRows):
            return [
                "plan",
                *map(form, (value._buffer, value._num_slots, value._capacity, value._padded, value._length)),
            ]
        if isinstance(value, tuple | list):
            return ["tuple", *map(form, value)]
        if isinstance(value, torch.dtype):
            return ["dtype", BY_TORCH[value].name]
        if isinstance(value, bool | str | None):
            return ["value", value]
        kind = (
            "tensor" if isinstance(value, torch.Tensor) else "int" if isinstance(value, int | torch.SymInt) else "float"
        )
        found[kind].append(value)
        return kind

    forms = [*map(form, arguments)]
    return found["tensor"], found["int"], found["float"], forms


def _value(form: Any, sources: dict[str, Any]) -> Any:
    if isinstance(form, str):
        return next(sources[form])
    if form[0] in ("value", "dtype"):
        return form[1] if form[0] == "value" else BY_NAME[form[1]].torch
    parts = [_value(one, sources) for one in form[1:]]
    return SortedRows(*parts) if form[0] == "plan" else tuple(parts)


@lru_cache(4096)
def _decoded(call: str) -> Any:
    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    return as_tuples(json.loads(call))
