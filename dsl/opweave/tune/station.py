"""What runs in a worker that has the device: it holds one cell's tensors, and checks and times candidates on them."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..ir.parameters import TensorParameter
from ..ir.program import sizes_in
from ..lang.spec import Spec
from ..runtime.backend import backend_for
from ..runtime.binding import bind
from ..runtime.op import Op, overriding, program_for
from ..schedules.choices import Choice, Overrides
from ..testing import Case
from .timer import Timer
from .verdict import Verdict

_LONG_MICROSECONDS = 500


@dataclass
class _Station:
    op: Op
    device: torch.device
    timers: list[Timer]
    verdicts: list[Verdict]


_opened: list[_Station] = []


def warm_up(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))  # the default stream cannot be captured
    else:
        torch.set_num_threads(1)  # idle OpenMP threads spin beside the kernels
    backend_for(device)


def open_cell(spec: Spec, makers: Sequence[Callable[[Op], Case]], device: torch.device) -> None:
    _opened.clear()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    op = Op(spec)
    cases = [make(op) for make in makers]
    timers = [Timer(case, device, _activations(case, device)) for case in cases]
    _opened.append(_Station(op, device, timers, [Verdict(op, timer.arguments) for timer in timers]))
    if device.type == "cuda":
        torch.cuda.empty_cache()


def _activations(case: Case, device: torch.device) -> set[str]:
    """A contraction's arguments that have its rows."""
    binding, target = bind(case.op._spec, arguments := case.arguments("meta")), backend_for(device).target
    if all(kernel.schedule == "loops" for kernel in program_for(case.op, arguments, target).kernels):
        return set()
    rows = set(sizes_in(*case.op._variants.get(binding, target, Overrides()).planners[0].row_counts))
    tensors = (parameter for parameter in case.op._spec.parameters if isinstance(parameter, TensorParameter))
    return {parameter.name for parameter in tensors if rows.intersection(sizes_in(*parameter.type.shape))}


def sources(choice: Choice) -> list[str]:
    """This leaves the device alone."""
    (station,) = _opened
    target, overrides = backend_for(station.device).target, Overrides(choice=choice)
    programs = [program_for(station.op, timer.arguments, target, overrides) for timer in station.timers]
    return list(dict.fromkeys(source for program in programs for source in program.units))


def measure(choices: Sequence[Choice], rounds: int, standard: Choice | None) -> list[list[float]]:
    """Checks the choices, times them in turns, and gives the median microseconds of each one's cases.

    `standard` is the first choice that passed, perhaps in a process that has crashed since.
    """
    (station,) = _opened
    for verdict in station.verdicts:
        if standard and not verdict.has_standard:
            with overriding(choice=standard):
                verdict.check(standard.body)
    runs: list[tuple[Choice, Callable[[], float], list[float]]] = []
    for choice in choices:
        with overriding(choice=choice):
            for timer, verdict in zip(station.timers, station.verdicts):
                verdict.check(choice.body)
                runs.append((choice, timer.prepared(), []))
    for turn in range(rounds):
        for choice, run, times in random.sample(runs, len(runs)):
            if 2 * turn < rounds or min(times) < _LONG_MICROSECONDS or len(choices) > 1:
                with overriding(choice=choice):
                    times.append(run())
    return [[statistics.median(times) for own, _, times in runs if own == choice] for choice in choices]
