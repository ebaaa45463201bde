"""How much of a processor's L1 a launch takes as shared memory. That decides which blocks can share the processor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

from ..codegen.module import Launch
from ..codegen.target import Target
from ..schedules.costs import usable_processors

_RESERVED = 1024  # for each block
_SIZES = [kib * 1024 for kib in (64, 100, 132, 164, 196, 228)]  # that sm_90 offers, without the smallest


@dataclass(frozen=True)
class CarveOut:
    block_bytes: int
    percent: int = 0  # or 0 to let the driver choose


def carve_outs(launches: Sequence[Launch], blocks: Sequence[int], target: Target) -> list[CarveOut]:
    """Kernels share a processor only if they agree on the percentage."""
    chosen = [CarveOut(launch.shared_bytes) for launch in launches]
    for at, launch in enumerate(launches):
        if launch.spreads:
            chosen[at] = _spread(launch, blocks[at], target)
        elif at and launch.overlaps:
            needed = sum((one.shared_bytes + _RESERVED) * one.resident for one in launches[at - 1 : at + 1])
            chosen[at] = replace(chosen[at], percent=min(100, ceil(100 * needed / target.shared_bytes)))
        if at and (launch.overlaps or launches[at - 1].releases_next):
            chosen[at - 1] = replace(chosen[at - 1], percent=chosen[at].percent)
    return chosen


def _spread(launch: Launch, blocks: int, target: Target) -> CarveOut:
    """Each block asks for so much that a processor holds no more than its share of them."""
    share, whole = ceil(blocks / usable_processors(target, launch.cluster)), target.shared_bytes + _RESERVED
    needed = min(share, launch.resident) * (launch.shared_bytes + _RESERVED) + 2 * _RESERVED
    size = next((size for size in _SIZES if needed <= size <= whole), whole)
    return CarveOut(max(launch.shared_bytes, size // (share + 1) - _RESERVED // 2), 100 * size // whole)
