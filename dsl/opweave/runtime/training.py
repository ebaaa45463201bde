"""The ops that train an op. Each is derived when a call first needs it."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import gradients
from ..gradients.spec import BackwardSpec, Derivation
from ..ir.fingerprint import fingerprint
from ..ir.parameters import TensorParameter
from ..ir.program import Body, Tensor
from ..ir.text import shape_text
from ..lang.backward import BackwardFunction
from ..lang.spec import Spec, Statics
from .binding import Binding

if TYPE_CHECKING:
    from .op import Op

_CHUNKS, _TAPE_BYTES = (1, 2, 4, 8, 16), 2**31


class Trained:
    """The ops of one derivation."""

    def __init__(self, derivation: Derivation, op: Op, make: Callable[[Spec], Op]) -> None:
        self.derivation, self._make = derivation, make
        self.forward = op if derivation.saving is derivation.forward else make(derivation.saving)
        self._backwards: dict[tuple[tuple[bool, ...], int], tuple[BackwardSpec, Op]] = {}

    def backward(self, results: tuple[bool, ...] | None = None, chunks: int = 1) -> tuple[BackwardSpec, Op]:
        if (key := (self.derivation.results if results is None else results, chunks)) not in self._backwards:
            spec = self.derivation.backward(*key)
            self._backwards[key] = spec, self._make(spec)
        return self._backwards[key]

    def chunks(self, binding: Binding) -> int:
        """Each costs kernels of its own, so they are as few as keep a recurrence's tapes small."""
        if not self.derivation.tapes:
            return 1

        def size(tensors: Iterable[Tensor]) -> int:
            return sum(prod(binding.shape(one.shape)) * binding.dtype(one.dtype).size for one in tensors)

        tapes, own = size(self.derivation.tapes), size(one for one in binding.body.tensors if one.role != "temp")
        return next((one for one in _CHUNKS if tapes <= one * torch.sym_max(_TAPE_BYTES, 4 * own)), _CHUNKS[-1])

    @cached_property
    def interface(self) -> str:
        """What a traced graph takes for granted of these ops."""
        spec, _ = self.backward()
        tensors = (one for one in spec.parameters if isinstance(one, TensorParameter))
        taken = " ".join(f"{one.name}:{one.type.dtype.name}{shape_text(one.type.shape)}" for one in tensors)
        return f"{taken} {spec.saved} {spec.takes} {spec.gives}"


class Training:
    """`make` turns a spec into an op."""

    def __init__(self, op: Op, make: Callable[[Spec], Op]) -> None:
        self.op, self.spec, self._make = op, op._spec, make
        self.forget()

    def forget(self) -> None:
        self._known: dict[tuple[Statics, tuple[str, ...]], Trained] = {}
        bodies = [*self.spec.sample_bodies, *([self._sample_backward()] if self.spec.own_backward else [])]
        # torch finds a graph on disk by the calls in it, so each call says which spec and which rules it is from.
        self.digest = fingerprint(bodies) + _rules()

    def _sample_backward(self) -> Body:
        return Derivation(self.spec, self.spec.sample_statics, ()).traced_own()

    def use_backward(self, function: Callable[..., Any]) -> None:
        """It is traced now, so that mistakes show where it is declared."""
        spec, backward = self.spec, BackwardFunction(self.spec.name, function)
        if spec.own_backward:
            raise backward.line.error(f"{spec.name} already has the backward at line {spec.own_backward.line.number}")
        spec.own_backward = backward
        try:
            self._sample_backward()
        except BaseException:
            spec.own_backward = None
            raise

    def trained(self, statics: Statics, wanted: Sequence[str]) -> Trained:
        if (key := (statics, tuple(wanted))) not in self._known:
            self._known[key] = Trained(Derivation(self.spec, *key), self.op, self._make)
        return self._known[key]


def constants(spec: Spec, binding: Binding) -> list[Any]:
    """The sizes and dtypes that a backward is offered."""
    dtypes = (binding.dtypes.get(variable) for variable in spec.dtype_variables)
    return [*(binding.sizes[symbol] for symbol in spec.sizes), *(dtype and dtype.torch for dtype in dtypes)]


def as_tuple(returned: Any) -> tuple[torch.Tensor, ...]:
    return () if returned is None else returned if isinstance(returned, tuple) else (returned,)


def out_of_place(op: Op, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """What the op returns, and then a written copy of each `InOut` argument."""
    given, written = [*arguments], written_places(op._spec, arguments)
    for at in written:
        given[at] = given[at].clone(memory_format=torch.contiguous_format)
    return [*as_tuple(op._run(tuple(given), dispatched=True)), *(given[at] for at in written)]


def written_places(spec: Spec, arguments: Sequence[Any]) -> list[int]:
    parameters = enumerate(spec.parameters)
    return [
        at for at, one in parameters if isinstance(one, TensorParameter) and one.written and arguments[at] is not None
    ]


@cache
def _rules() -> str:
    files = sorted(Path(gradients.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]
