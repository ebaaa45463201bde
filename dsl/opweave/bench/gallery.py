"""Ordinary kernels, written the first way that comes to mind, beside eager torch and torch.compile."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from ..errors import SlowKernelWarning
from ..planner.floors import floor_microseconds
from ..runtime.backend import backend_for
from ..runtime.binding import bind
from ..runtime.op import Op, program_for
from .gallery_workload import EXHIBITS, Exhibit, specs
from .report import Report, summary
from .timing import Work, median_us, require_close

_FLUSHED_FLOATS, _CALLS = 2**25, 4


def against_torch(device: torch.device, exhibits: Sequence[Exhibit] = EXHIBITS) -> Report:
    report = Report("The gallery, with no tuning table", [_row(exhibit, device) for exhibit in exhibits])
    ratios = [ratio for row in report.rows if isinstance(ratio := row["Speed-up"], float)]
    report.notes.append(summary("The speed-up over the faster peer", ratios))
    return report


class Checked(NamedTuple):
    ours: list[Any]
    theirs: list[Any]
    is_slow: bool  # our call warned
    first_seconds: float


def checked(exhibit: Exhibit, device: torch.device) -> Checked:
    """Our arguments and torch's, once both have given the same."""
    op, (ours, theirs) = specs()[exhibit.spec], exhibit.arguments(device)
    with warnings.catch_warnings(record=True, action="always", category=SlowKernelWarning) as caught:
        start, got = time.perf_counter(), _results(op, ours)
        seconds = time.perf_counter() - start
    for one, expected in zip(got, _results(exhibit.in_torch, theirs), strict=True):
        require_close(exhibit.name, one.float(), expected.float(), 2e-2 if one.is_floating_point() else 1e-9)
    return Checked(ours, theirs, any(one.category is SlowKernelWarning for one in caught or ()), seconds)


def _results(function: Callable[..., Any], arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    """What it returns, or else its first argument, which it has written."""
    returned = function(*arguments)
    return returned if isinstance(returned, tuple) else [arguments[0] if returned is None else returned]


def _row(exhibit: Exhibit, device: torch.device) -> dict[str, object]:
    ours, theirs, is_slow, first_seconds = checked(exhibit, device)
    work: dict[str, Work] = {"Eager": partial(exhibit.in_torch, *theirs)}
    if device.type == "cuda" and exhibit.spec == "gated_delta_rule" and find_spec("fla"):
        work["fla-core"] = _in_fla(exhibit, theirs)
    if device.type == "cuda" and not exhibit.is_a_loop:
        torch.compiler.reset()
        work["Compiled"] = partial(torch.compile(lambda *given: exhibit.in_torch(*given), dynamic=False), *theirs)
    times = _cold_us(
        work | {"opweave": partial(specs()[exhibit.spec], *ours)}, device, 1 if is_slow or exhibit.is_a_loop else _CALLS
    )
    ratio = min(times[name] for name in work) / times["opweave"]
    head: dict[str, object] = {"Case": exhibit.name + " (warns)" * is_slow}
    head |= {"Floor": _floor(specs()[exhibit.spec], ours, device)} if device.type == "cuda" else {}
    return {**head, **times, "Speed-up": ratio, "First call, s": first_seconds}


def _in_fla(exhibit: Exhibit, arguments: Sequence[torch.Tensor]) -> Work:
    *inputs, log_decay, rate, state = arguments
    fused = import_module("fla.ops.gated_delta_rule").fused_recurrent_gated_delta_rule
    work = partial(fused, *inputs, g=log_decay, beta=rate, initial_state=state.clone(), output_final_state=True)
    require_close("fla-core", work()[0].float(), exhibit.in_torch(*arguments[:-1], state.clone()).float(), 2e-2)
    return work


def _floor(op: Op, arguments: Sequence[Any], device: torch.device) -> float | str:
    target = backend_for(device).target
    program = program_for(op, arguments, target)
    if any(tensor.is_offsets for tensor in program.arguments.tensors):  # then the data decide how much there is to do
        return ""
    return floor_microseconds(program.kernels, bind(op._spec, arguments).sizes, target)


def _cold_us(work: dict[str, Work], device: torch.device, calls: int) -> dict[str, float]:
    """On a GPU a read of 128 MB empties the L2 before each call, and its own time is taken off."""
    if device.type != "cuda":
        return median_us(work, device, rounds=3)
    flush = torch.zeros(_FLUSHED_FLOATS, device=device).sum
    after_flush = {name: lambda one=one: [(flush(), one())[0] for _ in range(calls)] for name, one in work.items()}
    times = median_us({**after_flush, "": lambda: [flush() for _ in range(calls)]}, device, rounds=2 * calls + 1)
    return {name: (times[name] - times[""]) / calls for name in work}
