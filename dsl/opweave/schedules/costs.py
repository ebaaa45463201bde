"""What the cost models share."""

import itertools
from collections.abc import Callable
from math import ceil, log2

from ..codegen.target import Target
from .choices import Config

OVERLAP = 4  # the power of the norm that `slowest` takes


def slowest(*microseconds: float) -> float:
    """Of things that go on at once, though never quite without hindering each other."""
    return float(sum(time**OVERLAP for time in microseconds) ** (1 / OVERLAP))


def by_distance(usual: Config, accepts: Callable[[Config], bool]) -> list[tuple[float, Config]]:
    """For a schedule without a model of time: the closer to its usual config, the better."""

    def distance(config: Config) -> float:
        return 1 + 0.05 * sum(abs(log2(a / b)) for a, b in zip(vars(config).values(), vars(usual).values()))

    configs = filter(accepts, itertools.starmap(type(usual), itertools.product(*usual.SPACE.values())))
    return sorted(((distance(config), config) for config in configs), key=lambda pair: pair[0])


def power_of_two(least: float) -> int:
    return 1 << max(0, ceil(least) - 1).bit_length()


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    by_registers = 65536 // (threads * min(255, ceil(registers / 8) * 8))
    return max(1, min(by_registers, (target.shared_bytes + 1024) // (shared_bytes + 1024), 2048 // threads, 16))


def usable_processors(target: Target, cluster: int) -> int:
    """A cluster lies within one group of 14 to 18 processors, so large ones leave some of each unused."""
    return max(cluster, int(target.processors * {4: 0.91, 8: 0.85}.get(cluster, 1)) // cluster * cluster)
