"""Draws reports as time against tokens."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import BackendError
from .report import Report

_COLOURS = {"Floor": "#999999", "cuBLAS": "#000000", "vLLM": "#e69f00", "triton_v2": "#009e73", "opweave": "#0050d0"}
_FEW_ADAPTERS = 8


def figure_type() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise BackendError(
            '--plot needs Matplotlib; install it with `pip install ".[plot]"` in an opweave checkout'
        ) from error
    return Figure


def draw(reports: Sequence[Report], device: str, path: Path) -> None:
    """A row of panels for each report, and a column for each rank."""
    ranks = list(dict.fromkeys(row["Rank"] for report in reports for row in report.rows))
    figure = figure_type()(figsize=(5.2 * len(ranks), 3.5 * len(reports) + 0.4), layout="constrained")
    panels = figure.subplots(len(reports), len(ranks), squeeze=False, sharey="row")
    for report, line in zip(reports, panels):
        for rank, axes in zip(ranks, line):
            _panel(axes, report, [row for row in report.rows if row["Rank"] == rank])
            axes.set_title(f"{report.title}, rank {rank}", fontsize=10)
        line[0].set_ylabel(
            f"Time over {report.relative_to} with no LoRA" if report.relative_to else "Microseconds a layer"
        )
        line[0].legend(frameon=False, fontsize=9)
    figure.suptitle(f"{device}. Solid: up to {_FEW_ADAPTERS} adapters. Dashed: more. Lower is better.", fontsize=10)
    figure.savefig(path, dpi=110)


def _panel(axes: Any, report: Report, rows: Sequence[dict[str, Any]]) -> None:
    for name in report.series:
        for has_many, style in ((False, "-"), (True, "--")):
            own = [row for row in rows if (row["Adapters"] > _FEW_ADAPTERS) == has_many]
            times = [row[name] / (row[report.relative_to] if report.relative_to else 1) for row in own]
            axes.plot(
                [row["Tokens"] for row in own], times, style, color=_COLOURS.get(name, "#cc79a7"),
                marker="" if name in ("Floor", report.relative_to) else "o", markersize=3,
                linewidth=2.2 if name == "opweave" else 1.2, label=None if has_many else name,
            )  # fmt: skip
    tokens = sorted({row["Tokens"] for row in rows})
    axes.set(xscale="log", yscale="log", xlabel="Tokens")
    axes.set_xticks(tokens, map(str, tokens))
    if report.relative_to:
        axes.set_yticks(ticks := [0.8, 1, 1.25, 1.5, 2, 3, 4], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
