"""What steers the planner besides the op and the target."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

# Kernels never see a run-time size when they compile. The planner sees only which of these buckets the rows are in.
BUCKET_LIMITS = (2, 8, 16, 32, 64, 128, 256, 1024, 4096)
TYPICAL_ROWS = (1, 8, 16, 32, 64, 128, 256, 512, 2048, 8192)
TYPICAL_SLOTS = (2, 8, 32, 128, 1024)
_MANY_POINTS = (2**19, 2**17, 2**15)
_LENGTHS = (4, 2**7, 2**9, 2**11, 2**13, 2**15, 2**17)


def typical_rows(rows: int) -> int:
    return TYPICAL_ROWS[bisect_left(BUCKET_LIMITS, rows)]


def typical_points(count: int) -> int:
    """A product of sizes, such as a batch's pixels, is often far above the last bucket's rows."""
    return next((points for points in _MANY_POINTS if count > points // 2), typical_rows(count))


def typical_length(length: int) -> int:
    """Of a row whose length only the call knows."""
    return next((typical for typical in _LENGTHS if length <= typical), _LENGTHS[-1])


def typical_slots(slots: int) -> int:
    """A plan for more slots than there are is safe."""
    return next((typical for typical in TYPICAL_SLOTS if slots <= typical), TYPICAL_SLOTS[-1])


def bucket_of(rows: int) -> tuple[int, int | None]:
    """Its first and last row count. The last bucket has no end."""
    at = bisect_left(BUCKET_LIMITS, rows)
    return BUCKET_LIMITS[at - 1] + 1 if at else 0, BUCKET_LIMITS[at] if at < len(BUCKET_LIMITS) else None


@dataclass(frozen=True)
class Config:
    """The parameters of one form of a schedule. Tuning tables store `FORM` and the fields by name."""

    FORM: ClassVar[str]
    SPACE: ClassVar[Mapping[str, Sequence[Any]]]  # each field's values, in order
    OPTIONAL: ClassVar[Mapping[str, Any]] = {}  # fields that a table leaves out where they have these values

    def __str__(self) -> str:
        return " ".join(f"{name}={value}" for name, value in vars(self).items())

    @property
    def is_in_space(self) -> bool:
        return all(value in self.SPACE[name] for name, value in vars(self).items())

    def neighbours(self) -> Iterator[Self]:
        """One step away in one field. They may not fit."""
        for name, values in self.SPACE.items():
            at = values.index(getattr(self, name))
            yield from (replace(self, **{name: values[i]}) for i in (at - 1, at + 1) if 0 <= i < len(values))


@dataclass(frozen=True)
class Choice:
    """Which of an op's bodies runs, and with which configs. The cost model fills in the stages left out."""

    body: int = 0
    configs: tuple[tuple[int, Config], ...] = ()  # by the stage's number

    def having(self, stage: int, config: Config) -> Choice:
        return Choice(self.body, tuple(sorted((dict(self.configs) | {stage: config}).items())))


@dataclass(frozen=True)
class Overrides:
    """Choices taken away from the planner."""

    schedule: str | None = None
    gpu_forms: bool = False  # run the schedules' GPU forms on SYCL's CPU device
    choice: Choice | None = None
    batch_invariant: bool = False  # sum in one order, whatever the number of rows
    strict: bool = False  # a slow plan is an error
    uses_tables: bool = True


NO_OVERRIDES = Overrides()


class Misfit(Exception):
    """A config that was asked for does not fit its stage."""
