"""`python -m opweave.costing`."""

import os
from pathlib import Path

import typer

from . import measuring

app = typer.Typer(add_completion=False)


@app.command()
def measure(file: Path, seconds: float = 300, seed: int = 0) -> None:
    """Add timings from this GPU to the file. Another seed draws other calls."""
    measuring.measure(file, seconds, seed, len(os.sched_getaffinity(0)))


@app.command()
def fit(file: Path) -> None:
    """Fit the weights to the file's timings, and print their regret."""


if __name__ == "__main__":
    app()
