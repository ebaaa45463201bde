"""A cell is what one entry of a tuning table covers: a variant of an op, and a bucket of rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..codegen.target import Target
from ..errors import ArgumentError
from ..ir.nodes import evaluate
from ..ir.program import sizes_in
from ..planner.program import Program
from ..runtime.binding import bind
from ..runtime.op import Op
from ..runtime.variants import Rows, Variant
from ..schedules.choices import NO_OVERRIDES, TYPICAL_ROWS, Choice, bucket_of
from ..testing import Case

MOST_DECODE_TOKENS, _PREFILL_TOKENS = 256, 4096


@dataclass
class Cell:
    """Its cases are timed together, and the sum of their times counts."""

    op: Op
    variant: Variant
    rows: Rows
    cases: list[Case] = field(default_factory=list)
    bytes: int = 0  # of their arguments

    @property
    def bucket(self) -> tuple[int, int | None]:
        return bucket_of(max(self.rows[0]).rows)

    def program(self, choice: Choice | None) -> Program:
        return self.variant.program(self.rows, choice)

    def __str__(self) -> str:
        """The settings that its cases share."""
        first = self.cases[0].settings
        common = [name for name, value in first.items() if all(case.settings.get(name) == value for case in self.cases)]
        return " ".join([self.op.__name__, *(f"{name}={first[name]}".replace(" ", "") for name in common)])


def rows_for_each(variant: Variant, name: str) -> int:
    """The most rows that a kernel has for each of a run-time size, as the experts' products have k for each token."""
    own = (count for count in variant.planners[0].row_counts if [one.name for one in sizes_in(count)] == [name])
    return max((evaluate(count, dict.fromkeys(sizes_in(count), 1)) for count in own), default=1) or 1


def counts_for_each_bucket(factor: int) -> list[int]:
    """Of a size that gives `factor` rows for each. The last bucket has no end, and gets a whole prefill."""
    *bounded, last = (max(1, rows // factor) for rows in TYPICAL_ROWS)
    return list(dict.fromkeys([*bounded, max(last, _PREFILL_TOKENS)]))


def cells_of(cases: Iterable[Case], target: Target) -> list[Cell]:
    cells: dict[object, Cell] = {}
    for case in cases:
        if not isinstance(case, Case):
            raise ArgumentError(f"sweep: cases holds a {type(case).__name__}, expected only opweave.testing.Case")
        binding = bind(case.op._spec, case.arguments("meta"))
        shapes = [view.shape for views in binding.views.values() for view in views]
        if any(0 in shape for shape in shapes) and (empty := [name for name, size in case.sizes.items() if not size]):
            raise ArgumentError(f"{case.op.__name__}: {empty[0]} is 0, which leaves nothing to time")
        variant = case.op._variants.get(binding, target, NO_OVERRIDES)
        cell = Cell(case.op, variant, variant.rows(binding.sizes))
        cell = cells.setdefault((case.op, variant.key, cell.bucket), cell)
        cell.cases.append(case)
        cell.bytes += sum(view.tensor.nbytes for views in binding.views.values() for view in views)
    if not cells:
        raise ArgumentError("sweep: cases is empty")
    return list(cells.values())
