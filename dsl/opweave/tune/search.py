"""Which choices a sweep tries for a cell. The cost model proposes the first, and the best one's neighbours follow."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import inf

from ..schedules.choices import Choice, Config
from ..schedules.kernel import Kernel
from .cells import Cell

Measure = Callable[[Sequence[Choice]], None]
# How far behind the best a body may be and still be tried, get proposals, and take steps.
_BODY_ESTIMATE, _PROPOSED_TIME, _STEPPED_TIME = 2.0, 1.35, 1.08
_FORM_ESTIMATE = 2.0  # likewise for a form of a schedule
_WORTH_A_STEP = 0.99
_MOST_STEPS = 3


class Search:
    def __init__(self, cell: Cell, width: int, times: dict[Choice, float], measure: Measure) -> None:
        """`measure` adds to `times`, where a dropped choice takes forever. `width` choices are tried at a time."""
        self._cell, self._width, self._times, self._measure = cell, width, times, measure

    def run(self) -> None:
        cell = self._cell
        programs = [cell.program(Choice(body)) for body in range(len(cell.rows))]
        least = min(program.microseconds for program in programs)
        starts = [program.choice for program in programs if program.microseconds <= _BODY_ESTIMATE * least]
        self._try([cell.variant.untuned(cell.rows).choice, cell.program(None).choice, *starts])
        for improve, limit in ((self._propose, _PROPOSED_TIME), (self._step, _STEPPED_TIME)):
            for start in sorted(starts, key=lambda start: self._times[self._best(start)]):
                if self._times[self._best(start)] <= limit * min(self._times.values()):
                    kernels = [kernel for kernel in cell.program(start).kernels if kernel.options]
                    improve(start, sorted(kernels, key=lambda kernel: -kernel.microseconds))

    def _propose(self, start: Choice, kernels: Sequence[Kernel]) -> None:
        for kernel in kernels:
            best, count = self._best(start), self._width * (2 if kernel is kernels[0] else 1)
            self._try(best.having(kernel.number, config) for config in proposals(kernel, count))

    def _step(self, start: Choice, kernels: Sequence[Kernel]) -> None:
        for _ in range(_MOST_STEPS):
            before = self._times[self._best(start)]
            for kernel in kernels:
                best = self._best(start)
                steps = [best.having(kernel.number, config) for config in self._steps(kernel, best)]
                steps = [step for step in steps if step not in self._times]
                steps.sort(key=lambda step: self._cell.program(step).microseconds)
                self._try(steps[: self._width])
            if not self._times[self._best(start)] < _WORTH_A_STEP * before:
                break

    @staticmethod
    def _steps(kernel: Kernel, choice: Choice) -> Iterable[Config]:
        assert kernel.options
        return filter(kernel.options.accepts, dict(choice.configs)[kernel.number].neighbours())

    def _best(self, like: Choice) -> Choice:
        """Of those with the same body."""
        return min((choice for choice in self._times if choice.body == like.body), key=self._times.__getitem__)

    def _try(self, choices: Iterable[Choice]) -> None:
        self._measure([choice for choice in dict.fromkeys(choices) if choice not in self._times])


def proposals(kernel: Kernel, count: int) -> list[Config]:
    """The best by their estimates, first those that differ in several fields. A slower form gets fewer."""
    assert kernel.options
    rankings = sorted(filter(None, kernel.options.rankings()), key=lambda ranking: ranking[0][0])
    limit = _FORM_ESTIMATE * rankings[0][0][0]
    found: list[Config] = []
    for place, ranking in enumerate(rankings):
        wanted = count if place == 0 else (count + 1) // 2
        configs = [config for microseconds, config in ranking if microseconds <= limit]
        unlike: list[Config] = []
        for config in configs:
            if len(unlike) < wanted and all(len(vars(config).items() - vars(other).items()) > 1 for other in unlike):
                unlike.append(config)
        found += list(dict.fromkeys([*unlike, *configs]))[:wanted]
    return found


def finalists(times: dict[Choice, float], untuned: Choice, count: int = 4) -> list[Choice]:
    """The fastest few, to be timed again beside the cost model's choice."""
    fastest = sorted(times, key=times.__getitem__)
    best_of_each_body = {choice.body: choice for choice in reversed(fastest)}.values()
    return [choice for choice in dict.fromkeys([untuned, *fastest[:count], *best_of_each_body]) if times[choice] < inf]
