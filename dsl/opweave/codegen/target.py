"""The devices that source is written for."""

from dataclasses import dataclass
from typing import Any, Literal

# An SM's in bf16, by the instructions that kernels use. Those not listed are consumer chips.
_OPERATIONS_PER_CYCLE = {(8, 0): 2048, (9, 0): 4096, (10, 0): 2048, (10, 3): 2048}
_REACHED_BYTES, _REACHED_OPERATIONS = 0.91, 0.73  # of the peaks, on an H100
_L2_BYTES_FOR_A_PROCESSOR = 49e3  # in a microsecond


@dataclass(frozen=True)
class Target:
    dialect: Literal["cuda", "sycl"]
    arch: str
    processors: int
    shared_bytes: int  # the most for one block
    device: str = ""  # its name, by which tuning tables are found
    bytes_per_microsecond: float = 3.05e6  # that a copy reaches. A CUDA device gives its own for this and the next
    operations_per_microsecond: float = 780e6  # of its tensor cores, at the clocks that they keep up
    registers: int = 255  # 32-bit words that a thread can have before it spills

    @property
    def emulates_warps(self) -> bool:
        """The schedules' GPU forms, made to run on SYCL's CPU device."""
        return self.arch == "emulated"

    @property
    def is_cpu(self) -> bool:
        return self.arch == "cpu"

    @property
    def most_threads(self) -> int:
        """Of a block."""
        return 1024 if self.dialect == "cuda" else 512

    @property
    def l2_bytes_per_microsecond(self) -> float:
        return _L2_BYTES_FOR_A_PROCESSOR * self.processors

    @property
    def most_held_words(self) -> int:
        """Of a thread's registers, for data that it loads ahead or keeps."""
        return (self.registers + 1) // 4

    @property
    def has_tensor_cores(self) -> bool:
        """That kernels use. With them come cuBLAS, `cp.async` and hints for the L2."""
        return self.dialect == "cuda"

    @property
    def has_warpgroups(self) -> bool:
        """TMA and `wgmma`."""
        return self.arch == "sm_90a"

    @property
    def has_clusters(self) -> bool:
        return self.dialect == "cuda" and int(self.arch.removeprefix("sm_").rstrip("a")) >= 90

    @property
    def starts_early(self) -> bool:
        """Programmatic dependent launch: a kernel may start before the one ahead of it ends."""
        return self.has_clusters

    @property
    def compiles_kernels_apart(self) -> bool:
        """A kernel alone serves many programs, but SYCL's headers take too long for that."""
        return self.dialect == "cuda"


def cuda_target(properties: Any) -> Target:
    """From torch's properties of a device. Rates are rounded, so that cards of one kind get the same kernels."""
    version, processors = (properties.major, properties.minor), properties.multi_processor_count
    peak_bytes = 2 * properties.memory_clock_rate / 1e3 * properties.memory_bus_width / 8
    peak_operations = processors * properties.clock_rate / 1e3 * _OPERATIONS_PER_CYCLE.get(version, 1024)
    return Target(
        "cuda", f"sm_{version[0]}{version[1]}{'a' * (version[0] == 9)}", processors,
        properties.shared_memory_per_block_optin, properties.name,
        float(f"{_REACHED_BYTES * peak_bytes:.3g}"), float(f"{_REACHED_OPERATIONS * peak_operations:.2g}"),
    )  # fmt: skip


def intel_registers(least_sub_group: int) -> int:
    """A sub-group of 32 shares 256 registers, each with a word for every lane of the least sub-group.

    Our counts are of NVIDIA's compiler. Intel's needs about half as many again, with its shuffles for a matrix step.
    """
    return 256 * least_sub_group // 32 * 5 // 8


# For generating source without a device.
TARGETS = {
    target.arch: target
    for target in (
        Target("cuda", "sm_80", 108, 163 * 1024, "", 1.86e6, 230e6),
        Target("cuda", "sm_90a", 132, 227 * 1024, "NVIDIA H100 80GB HBM3"),
        Target("cuda", "sm_100", 148, 227 * 1024, "", 7e6, 430e6),
        Target("cuda", "sm_120", 170, 99 * 1024, "", 1.63e6, 310e6),
        Target("sycl", "xpu", 20, 64 * 1024, registers=intel_registers(16)),
        Target("sycl", "emulated", 4, 64 * 1024),
        Target("sycl", "cpu", 16, 0),
    )
}
