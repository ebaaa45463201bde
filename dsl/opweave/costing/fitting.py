"""Fits the weights to timings, and measures how much slower their choices are than the best."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import log

import torch
from torch import Tensor

from ..planner.program import Program
from ..runtime.files import write_atomically
from ..runtime.op import program_for
from ..schedules.choices import Choice, Overrides
from ..schedules.contraction.estimates import WEIGHTS, WEIGHTS_FILE, Counts
from ..schedules.contraction.keyed_block import KeyedConfig
from ..schedules.costs import OVERLAP
from .timings import Timing, traffics

# An error that all choices of a call share changes no choice, so it counts less. So does a choice that is far behind.
_SHARED_ERROR, _FAR_BEHIND = 0.15, 1.3
_PULL = 2e-5  # toward today's weights, which settles those that the timings say little about
_LARGE_ERROR = 0.05
Weights = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Point:
    """One choice of one call under one traffic."""

    call: int
    microseconds: float
    counted: list[Counts]
    others: float  # the estimates that are not fitted


def programs(timing: Timing) -> dict[Choice, Program]:
    case = timing.sample.case
    arguments = case.arguments("meta")
    return {one: program_for(case.op, arguments, timing.target, Overrides(choice=one)) for one in timing.times}


def points(timings: Sequence[Timing]) -> Iterator[Point]:
    call = 0
    for timing in timings:
        planned, slots = programs(timing), timing.sample.settings.get("L", 1)
        for at, traffic in enumerate(traffics(timing.sample)):
            for choice, program in planned.items():
                counted = [kernel.counted(traffic, slots) for kernel in program.kernels if kernel.counted]
                others = sum(kernel.microseconds for kernel in program.kernels if not kernel.counted)
                yield Point(call, timing.times[choice][at], counted, others)
            call += 1


class Model:
    """`Counts.microseconds` for all points at once."""

    def __init__(self, found: Sequence[Point]) -> None:
        kernels = [(at, counts) for at, point in enumerate(found) for counts in point.counted]
        used = ((one.form, name) for _, one in kernels for part in (one.limits, one.steps, one.extras) for name in part)
        self.names = {name: at for at, name in enumerate(dict.fromkeys(used))}
        self._counts = torch.zeros(3, len(kernels), len(self.names), dtype=torch.float64).numpy()
        for row, (_, one) in enumerate(kernels):
            for matrix, part in zip(self._counts, (one.limits, one.steps, one.extras)):
                matrix[row, [self.names[one.form, name] for name in part]] = list(part.values())
        self._owners = torch.tensor([at for at, _ in kernels])
        self._others = torch.tensor([point.others for point in found], dtype=torch.float64)
        self._limits = torch.from_numpy(self._counts[0]) ** OVERLAP

    def microseconds(self, weights: Tensor) -> Tensor:
        _, steps, extras = torch.from_numpy(self._counts)
        each = (self._limits @ weights**OVERLAP + (steps @ weights) ** OVERLAP) ** (1 / OVERLAP) + extras @ weights
        return self._others.index_add(0, self._owners, each)


def fitted(found: Sequence[Point], *, only_routed: bool = False) -> Weights:
    """With `only_routed`, no weight moves that a projection counts too."""
    model = Model(found)
    routed = torch.tensor([form == KeyedConfig.FORM or name.startswith("routed_") for form, name in model.names])
    free = routed | (not only_routed)
    start = torch.tensor([log(WEIGHTS[form][name]) for form, name in model.names], dtype=torch.float64)
    times = torch.tensor([point.microseconds for point in found], dtype=torch.float64).log()
    calls = torch.tensor([point.call for point in found])
    best = times.new_zeros(int(calls.max()) + 1).scatter_reduce(0, calls, times, "amin", include_self=False)
    shares = 1 / (1 + ((times - best[calls]) / log(_FAR_BEHIND)) ** 2)
    shares = shares / torch.zeros_like(best).index_add(0, calls, shares)[calls]
    logarithms = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logarithms], max_iter=600, tolerance_change=1e-12, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        errors = model.microseconds(logarithms.where(free, start).exp()).log() - times
        shared = torch.zeros_like(best).index_add(0, calls, shares * errors)[calls]
        own = errors - (1 - _SHARED_ERROR**0.5) * shared
        each = torch.nn.functional.huber_loss(own, torch.zeros_like(own), "none", _LARGE_ERROR)
        total = (shares * each).sum() / len(best) + _PULL * (logarithms - start).square().mean()
        total.backward()
        return total

    optimizer.step(loss)
    weights = {form: dict(own) for form, own in WEIGHTS.items()}
    for (form, name), value in zip(model.names, logarithms.exp().tolist()):
        weights[form][name] = float(f"{value:.3g}")
    return weights


def store(weights: Weights) -> None:
    write_atomically(WEIGHTS_FILE, (json.dumps(weights, indent=1) + "\n").encode())


def regrets(timing: Timing) -> list[float]:
    """The time of the measured choice with the least estimate over that of the fastest, under each traffic."""
    planned = programs(timing)
    chosen = timing.times[min(planned, key=lambda choice: planned[choice].microseconds)]
    return [time / min(times) for time, times in zip(chosen, zip(*timing.times.values()))]
