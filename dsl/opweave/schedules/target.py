"""What a schedule needs to know about the device and the call."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

# Kernels never see a run-time size when they compile. The planner sees only which of these buckets the rows are in.
BUCKET_LIMITS = (4, 32, 512, 4096)
TYPICAL_ROWS = (2, 24, 160, 2048, 8192)


def typical_rows(rows: int) -> int:
    return TYPICAL_ROWS[bisect_left(BUCKET_LIMITS, rows)]


@dataclass(frozen=True)
class Target:
    dialect: Literal["cuda", "sycl"]
    arch: str
    processors: int
    shared_bytes: int  # the most for one block

    @property
    def is_cpu(self) -> bool:
        return self.arch == "cpu"

    @property
    def is_hopper_or_later(self) -> bool:
        """Such a device has clusters, and kernels that start before the one ahead of them ends."""
        return self.dialect == "cuda" and int(self.arch.removeprefix("sm_").rstrip("a")) >= 90


# For generating source without a device.
TARGETS = {
    target.arch: target
    for target in (
        Target("cuda", "sm_80", 108, 163 * 1024),
        Target("cuda", "sm_90a", 132, 227 * 1024),
        Target("cuda", "sm_100", 148, 227 * 1024),
        Target("cuda", "sm_120", 170, 99 * 1024),
        Target("sycl", "xpu", 20, 64 * 1024),
        Target("sycl", "cpu", 16, 0),
    )
}


@dataclass(frozen=True)
class Overrides:
    """Choices taken away from the planner, for tests and measurements."""

    schedule: str | None = None
    gpu_forms: bool = False  # run the schedules' GPU forms on SYCL's CPU device
    configs: tuple[tuple[int, object], ...] = ()  # by the stage's number


NO_OVERRIDES = Overrides()
