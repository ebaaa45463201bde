"""Checks a candidate's results at the sizes that it is timed at."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..analysis.chain import has_nested_reductions
from ..ir.nodes import find
from ..ir.program import Loop, Store
from ..runtime.binding import bind
from ..runtime.op import Op
from ..testing import Expected, MismatchError
from ..testing.compare import results_of

_OUTER_SAMPLES, _INNER_SAMPLES, _SCORE_SAMPLES = 12, 128, 2


@dataclass(frozen=True)
class _Sampled:
    places: torch.Tensor  # flat
    expected: Expected


class Verdict:
    """The evaluator is too slow for whole results, so it gives a sample of their elements. All the others must agree
    with the first candidate that passed."""

    def __init__(self, op: Op, arguments: Sequence[Any]) -> None:
        self._op, self._arguments, self._binding = op, arguments, bind(op._spec, arguments)
        inout = [tensor.name for tensor in self._binding.body.tensors if tensor.role == "inout"]
        self._written = {name: self._binding.views[name][0].tensor for name in inout}
        self._originals = {name: _with_guards(tensor).clone() for name, tensor in self._written.items()}
        self._sampled = [self._evaluate(body) for body in range(len(self._binding.bodies))]
        self._first: dict[str, torch.Tensor] = {}

    @property
    def has_standard(self) -> bool:
        return bool(self._first)

    def _evaluate(self, body: int) -> dict[str, _Sampled]:
        has_chain = any(map(has_nested_reductions, self._binding.bodies[body].stores))
        results = results_of(self._binding, body, _sample_of_chains if has_chain else _sample)
        if any(result.bound.isinf().all() for result in results.values()):  # the stages' samples did not meet
            results = results_of(self._binding, body)
        found = {}
        for name, result in results.items():
            places = result.bound.flatten().isfinite().nonzero().flatten()
            found[name] = _Sampled(places, Expected(result.value.take(places), result.bound.take(places)))
        return found

    def check(self, body: int) -> None:
        """Call the op, and raise MismatchError unless it is right."""
        for name, tensor in self._written.items():
            _with_guards(tensor).copy_(self._originals[name])
        with _poisoned_allocations():
            returned = self._op(*self._arguments)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        results = self._written | {tensor.name: output for tensor, output in zip(self._binding.body.outputs, outputs)}
        for name, sampled in self._sampled[body].items():
            sampled.expected.assert_matches(_widened(results[name]).take(sampled.places), f"a sample of {name}")
            if name in self._first and not self._agrees(name, _with_guards(results[name])):
                raise MismatchError(f"{name} differs from that of the first candidate")
        self._first = self._first or {name: _with_guards(result).clone() for name, result in results.items()}

    def _agrees(self, name: str, result: torch.Tensor) -> bool:
        bounds = [sampled[name].expected.bound for sampled in self._sampled if name in sampled]
        absolute = 2 * max((float(bound.max()) for bound in bounds if bound.numel()), default=0)
        relative = 2 * torch.finfo(result.dtype).eps if result.is_floating_point() else 0
        return torch.allclose(_widened(result), _widened(self._first[name]), relative, absolute, equal_nan=True)


def _sample(store: Store, loop: Loop, count: int) -> torch.Tensor | None:
    """Loops of one length get one sample, so that a stage finds what the one before it stored."""
    is_outer = loop is store.loops[0]
    wanted = _OUTER_SAMPLES if is_outer else _INNER_SAMPLES
    if count <= wanted or (store.tensor.role == "temp" and not is_outer):
        return None
    return _drawn(count, wanted)


def _sample_of_chains(store: Store, loop: Loop, count: int) -> torch.Tensor | None:
    """Each iteration of a loop that the scores vary with reads all keys. What leads to a chain is cheap beside it."""
    inner = [one for total in find("reduce", store.value) for one in find("reduce", total.args[2])]
    is_costly = any(loop.var in one.free for one in inner) and count > _SCORE_SAMPLES + 2
    return _drawn(count, _SCORE_SAMPLES) if is_costly else None


def _drawn(count: int, wanted: int) -> torch.Tensor:
    """With the first and the last."""
    drawn = torch.randint(count, (wanted,), generator=torch.Generator().manual_seed(count))
    steps: torch.Tensor = torch.cat([drawn, torch.tensor([0, count - 1])]).unique()
    return steps


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """torch can do little with its narrow floats."""
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.element_size() == 1 else tensor


def _with_guards(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """In this mode `torch.empty` gives NaN, and not the right results that the last candidate left there."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
