"""A benchmark's table, as Markdown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Report:
    title: str
    rows: list[dict[str, object]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    series: list[str] = field(default_factory=list)  # the columns to plot against the tokens
    relative_to: str = ""  # the column that the plot divides them by

    def markdown(self) -> str:
        columns = list(dict.fromkeys(name for row in self.rows for name in row))
        lines = [
            columns,
            ["---"] * len(columns),
            *([_cell(row.get(name, "")) for name in columns] for row in self.rows),
        ]
        table = [*(f"| {' | '.join(line)} |" for line in lines), ""] if columns else []
        return "\n".join([f"### {self.title}", "", *table, *self.notes, ""])


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def summary(what: str, ratios: Iterable[float]) -> str:
    values = list(ratios)
    mean = statistics.geometric_mean(values)
    return f"- {what}: {mean:.2f}x in geometric mean, from {min(values):.2f}x to {max(values):.2f}x."
