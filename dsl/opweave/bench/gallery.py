"""Ordinary kernels, written the first way that comes to mind, beside eager torch and torch.compile."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..errors import SlowKernelWarning
from .gallery_workload import EXHIBITS, Exhibit, specs
from .report import Report, summary
from .timing import Work, median_us, require_close

_FLUSHED_FLOATS, _CALLS = 2**25, 4


def against_torch(device: torch.device, exhibits: Sequence[Exhibit] = EXHIBITS) -> Report:
    report = Report("The gallery, with no tuning table", [_row(exhibit, device) for exhibit in exhibits])
    ratios = [ratio for row in report.rows if isinstance(ratio := row["Speed-up"], float)]
    report.notes.append(summary("The speed-up over the faster peer", ratios))
    return report


def checked(exhibit: Exhibit, device: torch.device) -> tuple[list[Any], list[Any], bool]:
    """Our arguments and torch's, once both have given the same, and whether our call warned that it is slow."""
    op, (ours, theirs) = specs()[exhibit.spec], exhibit.arguments(device)
    with warnings.catch_warnings(record=True, action="always", category=SlowKernelWarning) as caught:
        got = _results(op, ours)
    for one, expected in zip(got, _results(exhibit.in_torch, theirs), strict=True):
        require_close(exhibit.name, one.float(), expected.float(), 2e-2)
    return ours, theirs, any(warning.category is SlowKernelWarning for warning in caught or ())


def _results(function: Callable[..., Any], arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    """What it returns, or else its first argument, which it has written."""
    returned = function(*arguments)
    return returned if isinstance(returned, tuple) else [arguments[0] if returned is None else returned]


def _row(exhibit: Exhibit, device: torch.device) -> dict[str, object]:
    ours, theirs, is_slow = checked(exhibit, device)
    work: dict[str, Work] = {"Eager": partial(exhibit.in_torch, *theirs)}
    if device.type == "cuda":
        torch.compiler.reset()
        work["Compiled"] = partial(torch.compile(lambda *given: exhibit.in_torch(*given), dynamic=False), *theirs)
    times = _cold_us(work | {"opweave": partial(specs()[exhibit.spec], *ours)}, device, 1 if is_slow else _CALLS)
    ratio = min(times[name] for name in work) / times["opweave"]
    return {"Case": exhibit.name + " (warns)" * is_slow, **times, "Speed-up": ratio}


def _cold_us(work: dict[str, Work], device: torch.device, calls: int) -> dict[str, float]:
    """On a GPU a read of 128 MB empties the L2 before each call, and its own time is taken off."""
    if device.type != "cuda":
        return median_us(work, device, rounds=3)
    flush = torch.zeros(_FLUSHED_FLOATS, device=device).sum
    after_flush = {name: lambda one=one: [(flush(), one())[0] for _ in range(calls)] for name, one in work.items()}
    times = median_us({**after_flush, "": lambda: [flush() for _ in range(calls)]}, device, rounds=2 * calls + 1)
    return {name: (times[name] - times[""]) / calls for name in work}
