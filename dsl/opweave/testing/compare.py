"""Compares a kernel's results with the float64 evaluator's, within the bound that the spec's roundings allow."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..errors import OpweaveError
from ..reference.evaluator import Sample
from ..runtime.binding import Binding, bind
from ..runtime.checks import check_values, evaluator_for
from ..runtime.op import Op


class MismatchError(OpweaveError, AssertionError):
    """A kernel's result is not what its spec says."""


@dataclass(frozen=True)
class Expected:
    """A float64 or int64 result, and how far from it each element may be. Elements never stored may be anything."""

    value: torch.Tensor
    bound: torch.Tensor

    def assert_matches(self, got: torch.Tensor, name: str = "the result") -> float:
        """Returns the largest error as a fraction of its bound."""
        if got.shape != self.value.shape:
            raise MismatchError(f"{name} has shape {list(got.shape)}, expected {list(self.value.shape)}")
        wide = got.to(self.value)
        error = (wide - self.value).abs().double()
        is_same = (wide == self.value) | (wide.isnan() & self.value.isnan()) | self.bound.isinf()
        wrong = ~(is_same | (error <= self.bound))
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise MismatchError(
                f"{name}{list(at)} is {wide[at].item()}, expected {self.value[at].item()} within "
                f"{self.bound[at].item():.3g}; {int(wrong.sum())} of {wrong.numel()} elements are wrong"
            )
        return float(torch.where(is_same, 0.0, error / self.bound).max()) if got.numel() else 0.0


def _expected(op: Op, binding: Binding) -> dict[str, Expected]:
    refined = [tensor for tensor in binding.body.tensors if tensor.refinement and tensor.name in binding.views]
    values = [
        (tensor.name, tensor.refinement, binding.views[tensor.name][0].tensor)
        for tensor in refined
        if tensor.refinement
    ]
    check_values(op.__name__, binding.sizes, values, lambda: binding)
    expected = results_of(binding, 0)
    for body in range(1, len(binding.bodies)):
        for name, other in results_of(binding, body).items():
            if name not in expected:
                raise MismatchError(f"{op.__name__}: body {body} writes {name}, and the first body does not")
            first = expected[name]
            Expected(first.value, first.bound + other.bound).assert_matches(
                other.value, f"{op.__name__}: {name} of body {body}"
            )
            # Any body may run, and each has its own roundings.
            gap = (other.value - first.value).abs().double().nan_to_num(0.0, 0.0)
            expected[name] = Expected(first.value, torch.maximum(first.bound, other.bound + gap))
    return expected


def results_of(binding: Binding, body: int, sample: Sample | None = None) -> dict[str, Expected]:
    """One body's results, by the names that the first body has for them."""
    names = {own.name: first.name for own, first in zip(binding.bodies[body].outputs, binding.body.outputs)}
    results = evaluator_for(binding, body).run(sample)
    return {names.get(name, name): Expected(result.value, result.slack) for name, result in results.items()}


def evaluate(op: Op, /, *arguments: Any, **keywords: Any) -> dict[str, Expected]:
    """What a call would write and return, by the spec's names. It compiles nothing and changes no argument."""
    return _expected(op, bind(op._spec, op._complete(arguments, keywords)))


def check(op: Op, /, *arguments: Any, **keywords: Any) -> float:
    """Run the op, and raise MismatchError if a result is wrong or memory around a written tensor has changed.

    Returns the largest error as a fraction of its bound.
    """
    binding = bind(op._spec, op._complete(arguments, keywords))
    expected = _expected(op, binding)
    written = {
        tensor.name: binding.views[tensor.name][0].tensor.detach()
        for tensor in binding.body.tensors
        if tensor.role == "inout"
    }
    before = {name: _storage(tensor).clone() for name, tensor in written.items()}
    returned = op(*arguments, **keywords)
    for name, tensor in written.items():
        for other in written.values():
            if other.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr():
                before[name].view(other.dtype).as_strided(other.shape, other.stride(), other.storage_offset()).copy_(
                    other
                )
        if not torch.equal(before[name], _storage(tensor)):
            raise MismatchError(f"{op.__name__} wrote outside {name}")
    outputs = returned if isinstance(returned, tuple) else (returned,)
    results = written | {tensor.name: output for tensor, output in zip(binding.body.outputs, outputs)}
    return max(
        (want.assert_matches(results[name], f"{op.__name__}: {name}") for name, want in expected.items()), default=0.0
    )


def _storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
