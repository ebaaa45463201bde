"""What steers the planner besides the op and the target."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass

# Kernels never see a run-time size when they compile. The planner sees only which of these buckets the rows are in.
BUCKET_LIMITS = (4, 32, 512, 4096)
TYPICAL_ROWS = (2, 24, 160, 2048, 8192)


def typical_rows(rows: int) -> int:
    return TYPICAL_ROWS[bisect_left(BUCKET_LIMITS, rows)]


@dataclass(frozen=True)
class Overrides:
    """Choices taken away from the planner, for tests and measurements."""

    schedule: str | None = None
    gpu_forms: bool = False  # run the schedules' GPU forms on SYCL's CPU device
    configs: tuple[tuple[int, object], ...] = ()  # by the stage's number


NO_OVERRIDES = Overrides()
