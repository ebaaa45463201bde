"""Takes cells through their searches, one after another, on a worker of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from math import inf
from typing import Any

import torch

from ..errors import BackendError
from ..runtime.table_format import choice_record
from ..schedules.choices import Choice
from . import station
from .cells import Cell
from .journal import Journal
from .search import Search, finalists
from .workers import Compilers, Failed, Worker

_OPENING_SECONDS = 1800.0
_ROUNDS, _FINAL_ROUNDS = 5, 15


@dataclass
class Findings:
    """What is known of a cell so far. A time is the sum over its cases."""

    cell: Cell
    journal: Journal
    times: dict[Choice, float] = field(default_factory=dict)
    final_times: dict[Choice, float] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)
    is_finished: bool = False

    @property
    def untuned(self) -> Choice:
        return self.cell.variant.untuned(self.cell.rows).choice

    @property
    def standard(self) -> Choice | None:
        """The first choice that passed, with whose results all others must agree."""
        return next((choice for choice, time in self.times.items() if time < inf), None)


@dataclass
class Lane:
    device: torch.device
    compilers: Compilers
    worker: Worker
    device_lock: threading.Lock  # held by whoever runs anything on the device
    width: int
    timeout: float
    on_progress: Callable[[], None]
    _open: Cell | None = None
    _slowest: float = 0  # the seconds that measuring one choice of the open cell has taken

    def tune(self, findings: Findings) -> None:
        """Raises Stopped if the sweep ends first."""
        self._slowest = 0
        Search(findings.cell, self.width, findings.times, lambda choices: self._measure(findings, choices)).run()
        last = finalists(findings.times, findings.untuned)
        if len(last) > 1:
            self._compile(findings, last if findings.journal.get(_key(last)) is None else ())
            if not isinstance(result := self._result(findings, last, _FINAL_ROUNDS), str):
                findings.final_times = {choice: sum(times) for choice, times in zip(last, result)}
            else:  # one of them fails only now and then, so none can be trusted
                findings.dropped.append(f"one of the fastest: {result}")
                findings.times.update(dict.fromkeys(findings.times, inf))
        findings.is_finished = True
        self.on_progress()

    def _measure(self, findings: Findings, choices: Sequence[Choice]) -> None:
        self._compile(findings, [choice for choice in choices if findings.journal.get(_key([choice])) is None])
        for choice in choices:
            result = self._result(findings, [choice], _ROUNDS)
            findings.times[choice] = inf if isinstance(result, str) else sum(result[0])
            if isinstance(result, str):
                configs = "; ".join(f"{config.FORM} {config}" for _, config in choice.configs)
                findings.dropped.append(f"{configs}: {result}")
            self.on_progress()

    def _compile(self, findings: Findings, choices: Sequence[Choice]) -> None:
        """All of them before any is timed: on a CPU, compiling would slow the timing."""
        jobs: list[tuple[Choice, Future[None]]] = []
        for choice in choices:
            self._ensure_open(findings.cell)
            try:
                sources = self.worker.call(_OPENING_SECONDS, station.sources, choice)
                jobs += [(choice, self.compilers.submit(source)) for source in sources]
            except Failed as failure:
                findings.journal.add(_key([choice]), str(failure))
        for choice, job in jobs:
            try:
                job.result()
            except Failed as failure:
                findings.journal.add(_key([choice]), f"its compiler failed: {failure}")

    def _result(self, findings: Findings, choices: Sequence[Choice], rounds: int) -> Any:
        """Each choice's times, or why there are none."""
        if findings.journal.get(key := _key(choices)) is None:
            self._ensure_open(findings.cell)
            # Until one has been measured, nothing says how long these sizes take.
            seconds = self.timeout + 10 * self._slowest if self._slowest else 10 * self.timeout
            with self.device_lock:
                start = time.monotonic()
                try:
                    result = self.worker.call(
                        seconds * len(choices) * rounds / _ROUNDS, station.measure, choices, rounds, findings.standard
                    )
                    self._slowest = max(self._slowest, time.monotonic() - start)
                except Failed as failure:
                    result = str(failure)
            findings.journal.add(key, result)
        return findings.journal.get(key)

    def _ensure_open(self, cell: Cell) -> None:
        if self.worker.is_running and self._open is cell:
            return
        try:
            if not self.worker.is_running:
                self.worker.call(_OPENING_SECONDS, station.warm_up, self.device)
            with self.device_lock:
                makers = [case._maker() for case in cell.cases]
                self.worker.call(_OPENING_SECONDS, station.open_cell, cell.op._spec, makers, self.device)
        except Failed as failure:
            raise BackendError(f"cannot set up {cell} on {self.device}: {failure}") from None
        self._open = cell


def _key(choices: Sequence[Choice]) -> object:
    return [choice_record(choice) for choice in choices]
