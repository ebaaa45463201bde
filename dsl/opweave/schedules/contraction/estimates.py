"""What a form counts in a kernel, and the fitted weights that make microseconds of that. `make costs` fits them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..costs import slowest

WEIGHTS_FILE = Path(__file__).with_name("weights.json")
WEIGHTS: dict[str, dict[str, float]] = json.loads(WEIGHTS_FILE.read_bytes())


@dataclass(frozen=True)
class Counts:
    """Each has a weight of the same name."""

    form: str
    limits: Mapping[str, float]  # microseconds of things that go on at once
    steps: Mapping[str, float] = field(default_factory=dict)  # that follow each other, and are one more limit together
    extras: Mapping[str, float] = field(default_factory=dict)  # that nothing hides

    def scaled(self, factor: float) -> Counts:
        parts = self.limits, self.steps, self.extras
        return Counts(self.form, *({name: factor * count for name, count in part.items()} for part in parts))

    def adding(self, **extras: float) -> Counts:
        return replace(self, extras={**self.extras, **extras})

    @property
    def microseconds(self) -> float:
        weights = WEIGHTS[self.form]
        limits, steps, extras = (
            [weights[name] * count for name, count in part.items() if count]
            for part in (self.limits, self.steps, self.extras)
        )
        return slowest(*limits, sum(steps)) + sum(extras)
