"""What the cost models share."""

from math import ceil

from ..codegen.target import Target

OVERLAP = 4  # the power of the norm that `slowest` takes


def slowest(*microseconds: float) -> float:
    """Of things that go on at once, though never quite without hindering each other."""
    return float(sum(time**OVERLAP for time in microseconds) ** (1 / OVERLAP))


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    by_registers = 65536 // (threads * min(255, ceil(registers / 8) * 8))
    return max(1, min(by_registers, (target.shared_bytes + 1024) // (shared_bytes + 1024), 2048 // threads, 16))


def usable_processors(target: Target, cluster: int) -> int:
    """A cluster lies within one group of 14 to 18 processors, so large ones leave some of each unused."""
    return max(cluster, int(target.processors * {4: 0.91, 8: 0.85}.get(cluster, 1)) // cluster * cluster)
