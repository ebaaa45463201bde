"""`sweep`: shares cells between lanes, keeps to the budget, and stores the winners."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from numbers import Real
from pathlib import Path

import torch

from ..errors import ArgumentError
from ..ir.fingerprint import fingerprint
from ..runtime import tables
from ..runtime.backend import backend_for
from ..runtime.table_format import Entry, Table
from ..schedules.choices import Choice
from ..testing import Case
from .cells import cells_of
from .journal import Journal
from .lane import Findings, Lane
from .workers import Compilers, Stopped, Worker

_CORES_PER_LANE, _BYTES_PER_LANE = 2, 9e9
_COPIES_OF_ARGUMENTS = 4  # the timer's two, and the f32 values that they are drawn as


@dataclass(frozen=True)
class Progress:
    cells: int
    finished_cells: int
    candidates: int  # measured or dropped so far


@dataclass(frozen=True)
class Outcome:
    """Of the cases that share one entry of a table. A time is the mean over them, or inf if there is none."""

    name: str
    cases: tuple[Case, ...]
    microseconds: float
    untuned_microseconds: float  # of the cost model's choice
    candidates: int
    dropped: tuple[str, ...]  # each candidate that was wrong, crashed or hung, and why
    finished: bool


@dataclass(frozen=True)
class Sweep:
    outcomes: tuple[Outcome, ...]
    tables: tuple[Path, ...]  # the files written

    @property
    def finished(self) -> bool:
        """If not, the same call goes on from where this one stopped."""
        return all(outcome.finished for outcome in self.outcomes)


def sweep(
    cases: Case | Iterable[Case],
    device: torch.device | str | None = None,
    *,
    budget: float | None = None,
    folder: str | os.PathLike[str] | None = None,
    width: int = 6,
    jobs: int | None = None,
    timeout: float = 20,
    progress: Callable[[Progress], object] = lambda _: None,
) -> Sweep:
    """Find each case's fastest body and configs, and store them in the tuning tables that later calls look up.

    `budget` and `timeout` are seconds: for the whole sweep, and for a candidate to count as hung. `width` is how many
    candidates each step of the search tries, and `jobs` how many compile at once. It runs on tensors of its own.
    """
    for name, value, kind in (
        ("budget", budget, Real),
        ("timeout", timeout, Real),
        ("width", width, int),
        ("jobs", jobs, int),
    ):
        if value is not None and not (isinstance(value, kind) and value > 0):
            raise ArgumentError(f"sweep: {name} is {value!r}, expected a {'whole ' * (kind is int)}number above 0")
    deadline, chosen = time.monotonic() + (budget or inf), _resolved(device)
    target = backend_for(chosen).target
    cells = cells_of([cases] if isinstance(cases, Case) else cases, target)
    folder = tables.user_folder() if folder is None else Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()  # so that it fails now, and not after the sweep
    found = [Findings(cell, Journal(cell, target.device)) for cell in cells]

    def report() -> None:
        progress(Progress(len(found), sum(one.is_finished for one in found), sum(len(one.times) for one in found)))

    _run(found, chosen, jobs or len(os.sched_getaffinity(0)), width, timeout, deadline, report)
    result = Sweep(tuple(map(_outcome, found)), tuple(_store(found, folder, target.device)))
    for one in found if result.finished else ():
        one.journal.remove()
    return result


def _resolved(device: torch.device | str | None) -> torch.device:
    chosen = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if chosen.type in ("cuda", "xpu") and chosen.index is None:
        return torch.device(chosen.type, getattr(torch, chosen.type).current_device())
    return chosen


def _run(
    found: Sequence[Findings],
    device: torch.device,
    cores: int,
    width: int,
    timeout: float,
    deadline: float,
    report: Callable[[], None],
) -> None:
    ended, device_lock, reporting, waiting = threading.Event(), threading.Lock(), threading.Lock(), iter(found)

    def should_stop() -> bool:
        return ended.is_set() or time.monotonic() > deadline

    def report_alone() -> None:
        with reporting:
            report()

    def work() -> None:
        lane = Lane(device, compilers, Worker(should_stop), device_lock, width, timeout, report_alone)
        try:
            with suppress(Stopped):
                for findings in waiting:
                    lane.tune(findings)
        finally:
            lane.worker.close()

    # While one lane times its candidates on a GPU, the others' compile.
    needed = max(_BYTES_PER_LANE, *(_COPIES_OF_ARGUMENTS * findings.cell.bytes for findings in found))
    room = torch.cuda.get_device_properties(device).total_memory // needed if device.type == "cuda" else 1
    lanes = max(1, min(len(found), cores // _CORES_PER_LANE, int(room)))
    compilers, threads = Compilers(backend_for(device).target, cores, should_stop), ThreadPoolExecutor(lanes)
    try:
        for job in as_completed([threads.submit(work) for _ in range(lanes)]):
            job.result()
    finally:
        ended.set()
        threads.shutdown()
        compilers.close()


def _winner(findings: Findings) -> tuple[Choice, float, float]:
    """With its time and that of the cost model's choice, for one case."""
    times, count = findings.final_times or findings.times, len(findings.cell.cases)
    best = min(times, key=times.__getitem__, default=Choice())
    return best, times.get(best, inf) / count, times.get(findings.untuned, inf) / count if times else inf


def _outcome(findings: Findings) -> Outcome:
    cell, (_, best, untuned) = findings.cell, _winner(findings)
    return Outcome(
        str(cell), tuple(cell.cases), best, untuned, len(findings.times), tuple(findings.dropped), findings.is_finished
    )


def _store(found: Sequence[Findings], folder: Path, device: str) -> Iterator[Path]:
    for op in dict.fromkeys(findings.cell.op for findings in found):
        entries = []
        for findings in (findings for findings in found if findings.cell.op is op):
            cell, (choice, best, untuned) = findings.cell, _winner(findings)
            # An unfinished search may not have reached what an older table already holds.
            if best < inf and (findings.is_finished or cell.program(None).choice in findings.times):
                note = f"{cell}: {best:.1f} us, untuned {untuned:.1f}"
                entries.append(Entry(cell.variant.key, cell.bucket, choice, note))
        if entries:
            yield tables.store(folder, Table(device, op.__name__, fingerprint(op._spec.sample_bodies), tuple(entries)))
            op._forget_plans()
