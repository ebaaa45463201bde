"""The calls that train an op, as cases: its forward, which also returns what is saved, and its backward."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch

from ..errors import ArgumentError
from ..gradients.spec import BackwardSpec
from ..ir.dtypes import BY_TORCH, FLOATS, choices
from ..ir.parameters import TensorParameter
from ..lang.spec import Spec
from ..runtime.binding import bind
from ..runtime.op import Op, overriding
from ..runtime.overloads import empty_results
from ..runtime.training import constants, out_of_place
from .cases import Case, poisoned
from .tensors import random_values


def training_cases(case: Case, wanted: Sequence[str] | None = None) -> list[Case]:
    """The forward's case and then the backward's, for a call in which the `wanted` arguments need a gradient.

    By default those are all float tensors that the case gives, but for frozen ones. A backward that only hands on
    the gradients it gets has no case.
    """
    spec = case.op._spec
    binding = bind(spec, case.arguments("meta"))
    given = [name for name, views in binding.views.items() if BY_TORCH[views[0].tensor.dtype] in FLOATS]
    names = [name for name in gradient_names(spec, wanted) if wanted or name in given]
    for name in (name for name in names if name not in given):
        raise ArgumentError(f"{spec.name}: {name} is absent or holds codes, so it has no gradient. Try {name}=given")
    if not names:
        raise ArgumentError(f"{spec.name} is given no tensor that can have a gradient")
    trained = case.op._training.trained(binding.statics, names)
    backward, op = trained.backward(None, trained.chunks(binding))
    if not (any(trained.derivation.results) or backward.takes_gradient_of):
        raise ArgumentError(f"{spec.name} has no result that can have a gradient")
    forward = case._maker()(trained.forward)
    return [forward, BackwardCase(op, forward)] if backward.output_count else [forward]


def gradient_names(spec: Spec, wanted: Iterable[str] | None) -> list[str]:
    """In the order of the parameters, as a call has them."""
    tensors = (one for one in spec.parameters if isinstance(one, TensorParameter))
    floats = {one.name: one.type for one in tensors if set(choices(one.type.dtype)) & set(FLOATS)}
    for name in (name for name in wanted or () if name not in floats):
        raise ArgumentError(f"{spec.name} has no float tensor {name!r}; it has {', '.join(floats) or 'none'}")
    return [name for name, kind in floats.items() if (name in wanted if wanted else not kind.frozen)]


class BackwardCase(Case):
    """It has its forward's settings. What is saved comes from running that forward, and the gradients are random."""

    def __init__(self, op: Op, forward: Case) -> None:
        self.op, self.settings, self._forward, self._sizes = op, forward.settings, forward, forward._sizes

    def _maker(self, **changes: Any) -> Callable[[Op], Case]:
        return partial(_remade, self._forward._maker(**changes))

    def arguments(
        self, device: torch.device | str = "cpu", *, seed: int = 0, integers: bool = False, poison: bool = False
    ) -> list[Any]:
        spec, forward, device = self.op._spec, self._forward.op, torch.device(device)
        assert isinstance(spec, BackwardSpec)
        given = self._forward.arguments(device, seed=seed, integers=integers)
        binding, returned = bind(forward._spec, given), empty_results(forward._spec, given)
        if spec.saved and device.type != "meta":
            with overriding(schedule=None, choice=None, strict=False):  # those are meant for the backward
                returned = out_of_place(forward, given)
        written = [binding.views[name][0].tensor for name in spec.takes_gradient_of]
        generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed + 1)

        def gradient(like: torch.Tensor) -> torch.Tensor:
            if generator is None or BY_TORCH[like.dtype] not in FLOATS:
                return like.new_empty(like.shape)
            return random_values(tuple(like.shape), BY_TORCH[like.dtype], integers, generator)

        saved = [returned[at] for at in spec.saved]
        offered = [*given, *constants(forward._spec, binding), *saved, *map(gradient, (*written, *returned))]
        made = [offered[at] for at in spec.takes]
        return poisoned(spec, made) if poison else made


def _remade(make_forward: Callable[[Op], Case], op: Op) -> Case:
    assert isinstance(op._spec, BackwardSpec)
    return BackwardCase(op, make_forward(_op_of(op._spec.saving)))


_op_of = cache(Op)
