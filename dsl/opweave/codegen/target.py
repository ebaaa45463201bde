"""The devices that source is written for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    dialect: Literal["cuda", "sycl"]
    arch: str
    processors: int
    shared_bytes: int  # the most for one block
    device: str = ""  # its name, by which tuning tables are found

    @property
    def emulates_warps(self) -> bool:
        """The schedules' GPU forms, made to run on SYCL's CPU device."""
        return self.arch == "emulated"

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
        Target("cuda", "sm_90a", 132, 227 * 1024, "NVIDIA H100 80GB HBM3"),
        Target("cuda", "sm_100", 148, 227 * 1024),
        Target("cuda", "sm_120", 170, 99 * 1024),
        Target("sycl", "xpu", 20, 64 * 1024),
        Target("sycl", "emulated", 4, 64 * 1024),
        Target("sycl", "cpu", 16, 0),
    )
}
