"""The file of timings: a line for each sample, with its choices' microseconds under each traffic."""

from __future__ import annotations

import json
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from ..codegen.target import Target
from ..schedules.choices import Choice, Config
from ..schedules.contraction.traffic import Traffic
from ..schedules.registry import CONFIG_TYPES
from .samples import Sample

_TYPES = {one.FORM: one for one in CONFIG_TYPES}


@dataclass(frozen=True)
class Timing:
    sample: Sample
    target: Target
    times: dict[Choice, list[float]]

    def line(self) -> str:
        choices = [
            [choice.body, {number: [config.FORM, *astuple(config)] for number, config in choice.configs}, times]
            for choice, times in self.times.items()
        ]
        record = [astuple(self.target), *astuple(self.sample), choices]
        return json.dumps(record, separators=(",", ":")) + "\n"


def traffics(sample: Sample) -> list[Traffic]:
    """All slots evenly, by Zipf's law, and one slot of the usual rank. For experts, the first two over those."""
    rows, slots = sample.settings["T"], sample.settings.get("L", 0)
    if sample.has_experts:
        return [spread(rows * sample.settings["TOP"], sample.settings["E"]) for spread in (Traffic.drawn, Traffic.zipf)]
    others = [Traffic.zipf(rows, slots), Traffic.even(rows, 1, is_full=False)] if slots else []
    return [Traffic.even(rows, slots), *others]


def read(path: Path) -> list[Timing]:
    found = []
    for target, model, op, settings, choices in map(json.loads, path.read_bytes().splitlines()):
        times = {
            Choice(body, tuple((int(number), _config(*config)) for number, config in configs.items())): own
            for body, configs, own in choices
        }
        found.append(Timing(Sample(model, op, settings), Target(*target), times))
    return found


def _config(form: str, *values: object) -> Config:
    """A field that was added since has its default."""
    return _TYPES[form](**{field.name: value for field, value in zip(fields(_TYPES[form]), values)})
