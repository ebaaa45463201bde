"""A cell is what one entry of a tuning table covers: a variant of an op, and a bucket of rows."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..codegen.target import Target
from ..errors import ArgumentError
from ..planner.program import Program
from ..runtime.binding import bind
from ..runtime.op import Op
from ..runtime.variants import Rows, Variant
from ..schedules.choices import NO_OVERRIDES, Choice, bucket_of
from ..testing import Case


@dataclass
class Cell:
    """Its cases are timed together, and the sum of their times counts."""

    op: Op
    variant: Variant
    rows: Rows
    cases: list[Case] = field(default_factory=list)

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
        cells.setdefault((case.op, variant.key, cell.bucket), cell).cases.append(case)
    if not cells:
        raise ArgumentError("sweep: cases is empty")
    return list(cells.values())
