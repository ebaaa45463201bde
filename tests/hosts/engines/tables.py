"""The records of runs as Markdown. Each ratio is between engines of one run."""

from collections import defaultdict
from statistics import median

from opweave.bench.report import Report

from .settings import BASE, OURS

_ABSENT = "-"


def markdown(records):
    groups = defaultdict(list)
    for record in records:
        groups[f"{record['host']} on {record['device']}, torch {record['torch']}"].append(record)
    reports = []
    for place, runs in groups.items():
        speeds = Report(f"Tokens a second: {place}", [row for run in runs for row in _speeds(run)])
        distances = Report(f"Logprobs' distance from f32: {place}", [row for run in runs for row in _distances(run)])
        distances.notes = list(dict.fromkeys(note for run in runs for note in _notes(run)))
        reports += [speeds, distances]
    return "\n".join(report.markdown() for report in reports)


def _peer(run):
    return next((name for name in run["engines"] if name not in (BASE, OURS)), _ABSENT)


def _figures(run, kind):
    """Without LoRA, with the host's and with ours. An engine that failed, or is not checked yet, has none."""
    engines = [run["engines"].get(name, {}) for name in (BASE, _peer(run), OURS)]
    return [engine.get(kind, {}) if "distances" in engine and "failure" not in engine else {} for engine in engines]


def _cell(value, digits):
    return _ABSENT if value is None else f"{value:.{digits}f}"


def _ratio(ours, theirs):
    return _cell(ours / theirs if ours is not None and theirs else None, 3)


def _speeds(run):
    engines = _figures(run, "rates")
    for batch in max(engines, key=len):
        base, peer, ours = (median(rates[batch]) if rates else None for rates in engines)
        spread = max((max(rates[batch]) - min(rates[batch])) / median(rates[batch]) for rates in engines if rates)
        yield {
            "Model": run["model"], "Host's setting": _peer(run), "Batch": batch,
            "Without LoRA": _cell(base, 0), "Host's LoRA": _cell(peer, 0), "opweave": _cell(ours, 0),
            "Ours / without": _ratio(ours, base), "Ours / host's": _ratio(ours, peer), "Widest spread": f"{spread:.0%}",
        }  # fmt: skip


def _distances(run):
    engines = _figures(run, "distances")
    for phase in ("prompt", "decode") * any(engines):
        base, peer, ours = (found.get(phase) for found in engines)
        yield {
            "Model": run["model"], "Host's setting": _peer(run), "Tokens": phase.title(),
            "Without LoRA": _cell(base, 4), "Host's LoRA": _cell(peer, 4), "opweave": _cell(ours, 4),
            "Ours / host's": _ratio(ours, peer), "Wrong adapter": _cell(engines[-1].get("wrong adapter"), 4),
        }  # fmt: skip


def _notes(run):
    if run["options"]:
        yield f"- {run['model']} ran with {', '.join(f'`{name}={value}`' for name, value in run['options'].items())}."
    for name, engine in run["engines"].items():
        if "failure" in engine or "distances" not in engine:
            yield f"- {run['model']}, {name}: **no figures**, since {engine.get('failure', 'the run was cut short')}."
        else:
            yield f"- {run['model']}, {name}: {'; '.join(filter(None, (engine['mode'], engine['plug-in'])))}."
