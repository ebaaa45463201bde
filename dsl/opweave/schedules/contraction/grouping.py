"""The kernels that sort rows by a key, on the device."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from ...analysis.safety import checked_key
from ...codegen.arguments import Arguments
from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.row_hooks import RowGroups, row_hooks
from ...codegen.target import Target
from ...ir.groups import TILE_HEIGHTS
from ...ir.nodes import ONE, ceil_div, const, make
from ...ir.program import Grouping
from ..kernel import Kernel

_ON_A_GPU = Skeleton("GroupRows", ("common/groups.h", "common/group_rows.h"))
_ON_A_CPU = Skeleton("GroupRowsCpu", ("common/groups.h", "sycl/group_rows_cpu.h"))
_WINDOW = 4096
_MOST_BLOCKS = 64  # each reads all keys
_MOST_ALONE, _MOST_IN_ONE_KERNEL = 512, 2048  # rows


@dataclass(frozen=True)
class Sort:
    stage: Grouping
    target: Target
    heights: frozenset[int] = frozenset(TILE_HEIGHTS)  # of the tiles to list
    rows: int = _MOST_IN_ONE_KERNEL  # to expect
    finds: bool = True
    sorts: bool = True

    @property
    def kernels(self) -> list[Kernel]:
        is_one = self.rows <= _MOST_IN_ONE_KERNEL or self.target.is_cpu
        steps = [self] if is_one else [replace(self, sorts=False), replace(self, finds=False)]
        return [Kernel("group", (self.stage,), step, microseconds=3) for step in steps]

    def __call__(self, name: str, arguments: Arguments) -> KernelSource:
        stage, target = self.stage, self.target
        threads = 1 if target.is_cpu else 128 if target.emulates_warps else 512
        key, is_alone = checked_key(stage.key, stage.loop), target.is_cpu or self.rows <= _MOST_ALONE
        hooks = row_hooks(arguments, stage.loop, key, RowGroups(stage.tensor, stage.capacity, stage.slots))
        shared_bytes = 4 * (2 * _WINDOW + threads // 32 * (len(TILE_HEIGHTS) + 1))
        blocks = (
            ONE if is_alone else make("max", make("min", ceil_div(stage.capacity, threads), const(_MOST_BLOCKS)), ONE)
        )
        constants = {
            "THREADS": threads, "WINDOW": _WINDOW, "BATCH": 1 if is_alone else 4 if self.finds else 16,
            "LISTED": sum(1 << TILE_HEIGHTS.index(height) for height in self.heights),
            "FINDS": self.finds, "SORTS": self.sorts, "IS_ALONE": is_alone,
        }  # fmt: skip
        return KernelSource(
            name,
            _ON_A_CPU if target.is_cpu else _ON_A_GPU,
            constants,
            "\n".join(hooks),
            Launch(blocks, threads, shared_bytes),
            ["Sorts the rows by their key." if self.sorts else "Finds each row's key."],
        )


def listing(kernel: Kernel, groups: RowGroups, heights: Collection[int]) -> Kernel:
    """The kernel, which lists those heights too if it is the sort of these groups."""
    sort = kernel.work
    if isinstance(sort, Sort) and sort.stage.tensor is groups.tensor and sort.sorts:
        return replace(kernel, work=replace(sort, heights=sort.heights | {*heights}))
    return kernel
