"""Chooses a stage's schedule and config, and lists the others for a sweep."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Generic

from ..analysis.pattern import NoMatch
from .choices import Config, Misfit, Overrides
from .forms import Form, P

_INVARIANT_ROWS = (128, 8, 2048)  # the first chooses the form, and all of them the order of its sums


@dataclass(frozen=True)
class Selection(Generic[P]):
    problem: P
    form: Form[P, Any]
    config: Config
    forms: Sequence[Form[P, Any]]  # that it was chosen from

    @property
    def microseconds(self) -> float:
        return self.form.microseconds(self.problem, self.config)

    def rankings(self) -> list[list[tuple[float, Config]]]:
        """Of each form that fits."""
        return [form.ranked(self.problem) for form in _fitting(self.forms, self.problem)]

    def accepts(self, config: Config) -> bool:
        return _form_for(self.forms, self.problem, config) is not None


def select(
    forms: Sequence[Form[P, Any]], problem: P, overrides: Overrides, given: Config | None
) -> tuple[Selection[P] | None, dict[str, str]]:
    """The selection, if a schedule fits, and why each other schedule was not taken."""
    forms = [form for form in forms if form.is_for(problem.target)]
    problem = replace(problem, is_invariant=overrides.batch_invariant)
    if given:
        if not (form := _form_for(forms, problem, given)):
            raise Misfit(f"{given.FORM} with {given} does not fit")
        return Selection(problem, form, given, forms), {}
    typical = replace(problem, rows=_INVARIANT_ROWS[0]) if overrides.batch_invariant else problem
    forced, refusals = overrides.schedule, {}
    rankings: dict[Form[P, Any], list[tuple[float, Config]]] = {}
    for form in forms:
        try:
            if forced not in (None, form.name):
                raise NoMatch(f"{forced} was asked for")
            if any(other.name == form.name for other in rankings):
                continue
            form.match(typical, forced=bool(forced))
            if not (ranked := form.ranked(typical)):
                raise NoMatch("no config fits the registers and the shared memory")
            rankings[form] = ranked
        except NoMatch as reason:
            refusals[form.title] = str(reason)
    if not rankings:
        return None, refusals
    form = min(rankings, key=lambda form: rankings[form][0][0])
    microseconds, config = rankings.pop(form)[0]
    for other, ranked in rankings.items():
        refusals[other.title] = f"the cost model expects it to take {ranked[0][0] / microseconds:.2f} times as long"
    config = _best_invariant(form, problem) if overrides.batch_invariant else config
    return Selection(problem, form, config, forms), refusals | {"loops": f"{form.name} fits, and comes first"}


def _fitting(forms: Sequence[Form[P, Any]], problem: P) -> list[Form[P, Any]]:
    found = []
    for form in forms:
        with suppress(NoMatch):
            form.match(problem, forced=True)
            found.append(form)
    return found


def _form_for(forms: Sequence[Form[P, Any]], problem: P, config: Config) -> Form[P, Any] | None:
    own = (form for form in _fitting(forms, problem) if isinstance(config, form.config_type) and config.is_in_space)
    return next((form for form in own if form.fits(problem, config)), None)


def _best_invariant(form: Form[P, Any], problem: P) -> Config:
    """The best config among those that sum in the one order that serves few rows and many best."""
    costs: dict[Hashable, list[float]] = defaultdict(list)
    examples: dict[Hashable, Config] = {}
    for rows in _INVARIANT_ROWS:
        best: dict[Hashable, float] = {}
        for microseconds, config in form.ranked(replace(problem, rows=rows)):
            best.setdefault(form.summing_order(config), microseconds)
            examples.setdefault(form.summing_order(config), config)
        for order, microseconds in best.items():
            costs[order].append(microseconds)
    order = min(costs, key=lambda order: (-len(costs[order]), math.prod(costs[order])))
    return next((config for _, config in form.ranked(problem) if form.summing_order(config) == order), examples[order])
