"""Chooses a stage's schedule and config, and lists the others for a sweep."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ..analysis.contraction import NoMatch
from .chain import ChainProblem
from .chain_cpu import ChainCpu
from .chain_warpgroups import ChainWarpgroups
from .chain_warps import ChainWarps
from .choices import Config, Overrides
from .forms import Form
from .gather import Gathering, GatherProblem, Scattering
from .problem import Problem
from .stream import Stream
from .stream_cpu import StreamCpu
from .tiled import Tiled
from .warpgroups import TiledWarpgroups

P = TypeVar("P", Problem, ChainProblem, GatherProblem)
SCHEDULES = ("chain", "tiled", "stream", "scatter", "gather", "loops")
FORMS: tuple[Form[Any, Any], ...] = (
    ChainWarpgroups(), ChainWarps(), ChainCpu(), TiledWarpgroups(), Tiled(), Stream(), StreamCpu(),
    Scattering(), Gathering(),
)  # fmt: skip
_INVARIANT_ROWS = (128, 8, 2048)  # the first chooses the form, and all of them the order of its sums


class Misfit(Exception):
    """A config that was asked for does not fit its stage."""


@dataclass(frozen=True)
class Selection(Generic[P]):
    problem: P
    schedule: Form[P, Any]
    config: Config

    @property
    def microseconds(self) -> float:
        return self.schedule.microseconds(self.problem, self.config)

    def rankings(self) -> list[list[tuple[float, Config]]]:
        """Of each form that fits."""
        return [form.ranked(self.problem) for form in _fitting(self.problem)]

    def accepts(self, config: Config) -> bool:
        return _form_for(self.problem, config) is not None


def select(problem: P, overrides: Overrides, given: Config | None) -> tuple[Selection[P] | None, dict[str, str]]:
    """The selection, if a schedule fits, and why each other schedule was not taken."""
    problem = replace(problem, is_invariant=overrides.batch_invariant)
    if given:
        if not (schedule := _form_for(problem, given)):
            raise Misfit(f"{given.FORM} with {given} does not fit")
        return Selection(problem, schedule, given), {}
    typical = replace(problem, rows=_INVARIANT_ROWS[0]) if overrides.batch_invariant else problem
    forced, refusals = overrides.schedule, {}
    rankings: dict[Form[P, Any], list[tuple[float, Config]]] = {}
    for schedule in _forms(problem):
        try:
            if forced not in (None, schedule.name):
                raise NoMatch(f"{forced} was asked for")
            if any(form.name == schedule.name for form in rankings):
                continue
            schedule.match(typical, forced=bool(forced))
            if not (ranked := schedule.ranked(typical)):
                raise NoMatch("no config fits the registers and the shared memory")
            rankings[schedule] = ranked
        except NoMatch as reason:
            refusals[schedule.title] = str(reason)
    if not rankings:
        return None, refusals
    schedule = min(rankings, key=lambda form: rankings[form][0][0])
    microseconds, config = rankings.pop(schedule)[0]
    for other, ranked in rankings.items():
        refusals[other.title] = f"the cost model expects it to take {ranked[0][0] / microseconds:.2f} times as long"
    config = _best_invariant(schedule, problem) if overrides.batch_invariant else config
    return Selection(problem, schedule, config), refusals | {"loops": f"{schedule.name} fits, and comes first"}


def _forms(problem: P) -> list[Form[P, Any]]:
    return [form for form in FORMS if type(problem) is form.problem_type and form.is_for(problem.target)]


def _fitting(problem: P) -> list[Form[P, Any]]:
    found = []
    for form in _forms(problem):
        with suppress(NoMatch):
            form.match(problem, forced=True)
            found.append(form)
    return found


def _form_for(problem: P, config: Config) -> Form[P, Any] | None:
    forms = (form for form in _fitting(problem) if isinstance(config, form.config_type) and config.is_in_space)
    return next((form for form in forms if form.fits(problem, config)), None)


def _best_invariant(schedule: Form[P, Any], problem: P) -> Config:
    """The best config among those that sum in the one order that serves few rows and many best."""
    costs: dict[Hashable, list[float]] = defaultdict(list)
    examples: dict[Hashable, Config] = {}
    for rows in _INVARIANT_ROWS:
        best: dict[Hashable, float] = {}
        for microseconds, config in schedule.ranked(replace(problem, rows=rows)):
            best.setdefault(schedule.summing_order(config), microseconds)
            examples.setdefault(schedule.summing_order(config), config)
        for order, microseconds in best.items():
            costs[order].append(microseconds)
    order = min(costs, key=lambda order: (-len(costs[order]), math.prod(costs[order])))
    return next(
        (config for _, config in schedule.ranked(problem) if schedule.summing_order(config) == order), examples[order]
    )
