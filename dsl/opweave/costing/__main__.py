"""`python -m opweave.costing`."""

import os
from pathlib import Path

import typer

from ..bench.report import summary
from . import fitting, measuring, timings
from .samples import LEFT_OUT, expert_layers, projections

app = typer.Typer(add_completion=False)


@app.command()
def measure(file: Path, seconds: float = 300, seed: int = 0, experts: bool = False) -> None:
    """Add timings of projections, or of layers of experts, from this GPU to the file. Another seed draws others."""
    measuring.measure(file, expert_layers if experts else projections, seconds, seed, len(os.sched_getaffinity(0)))


@app.command()
def fit(file: Path, experts: bool = False) -> None:
    """Fit the weights to the projections' timings, or the experts' own weights to theirs, and store them."""
    used = [timing for timing in _timings(file, experts) if timing.sample.model not in LEFT_OUT]
    fitting.store(fitting.fitted(list(fitting.points(used)), only_routed=experts))


@app.command()
def regret(file: Path, experts: bool = False) -> None:
    """Print the time of the stored weights' choices over that of the fastest."""
    found = _timings(file, experts)
    for title, is_left_out in (("In the fit", False), ("Left out", True)):
        each = [fitting.regrets(timing) for timing in found if (timing.sample.model in LEFT_OUT) == is_left_out]
        for at, traffic in enumerate(("even traffic", "Zipf traffic", "one adapter")[: max(map(len, each), default=0)]):
            print(summary(f"{title}, {traffic}", [ratios[at] for ratios in each if at < len(ratios)]))


def _timings(file: Path, experts: bool) -> list[timings.Timing]:
    return [timing for timing in timings.read(file) if timing.sample.has_experts == experts]


if __name__ == "__main__":
    app()
