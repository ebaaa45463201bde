"""What the schedules for contractions share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Literal

from ..analysis.access import describe_access
from ..analysis.boxes import Box, StagedBox
from ..codegen.arguments import Arguments
from ..codegen.contraction_hooks import SideHooks, Widths, contraction_hooks
from ..codegen.module import Constants, KernelSource, Launch
from ..codegen.names import c_type
from ..codegen.row_hooks import RowGroups
from ..codegen.target import Target
from ..ir import groups as layout
from ..ir.nodes import ONE, add, ceil_div, const, make, mul
from .forms import C, Form
from .problem import USUAL_REACH, Problem, loads_along
from .side import SideShape

RowOrder = Literal["NATURAL", "WINDOW", "PLANNED"]
Wait = Literal["AT_START", "AT_ROWS", "AT_LEFT", "AT_SIDE"]  # see overlap.py
_BAND_ROWS = 2048  # of the left operand, which stay in the L2 while the right one goes by


@dataclass(frozen=True)
class Placement:
    """Where a kernel stands in its program."""

    name: str
    arguments: Arguments
    order: RowOrder
    groups: RowGroups | None
    side_groups: RowGroups | None
    wait: Wait


class MatrixSchedule(Form[Problem, C]):
    problem_type = Problem
    groups_few_rows_itself = False

    @abstractmethod
    def widths(self, problem: Problem, config: C) -> Widths: ...

    @abstractmethod
    def render(self, problem: Problem, config: C, place: Placement) -> KernelSource: ...

    def waits(self, problem: Problem) -> tuple[Wait, ...]:
        """Where it can wait for the kernel ahead besides its start, the best first."""
        return ("AT_SIDE",)

    def reads_side_groups(self, problem: Problem, config: C) -> bool:
        """Whether its tiles are so tall that a side sum's groups should come sorted."""
        return False

    def describe_accesses(self, problem: Problem, config: C) -> list[str]:
        form, widths = problem.form, self.widths(problem, config)
        sides = [
            (form.left, form.depth.var, widths.left),
            (form.right, problem.right_lane, widths.right),
            (form.store.target, form.column.var, widths.store),
        ]
        return [
            describe_access(load, lane, width) for operand, lane, width in sides for load in loads_along(operand, lane)
        ]

    def _source(
        self,
        skeleton: str,
        problem: Problem,
        config: C,
        place: Placement,
        launch: Launch,
        rows: int,
        columns: int,
        side: SideShape | None,
        boxed: Mapping[str, Box] | None = None,
        stack: int = 1,
        staged: Sequence[StagedBox] = (),
        reach: int = USUAL_REACH,
        **constants: int | bool,
    ) -> KernelSource:
        """`launch.blocks` is the most blocks to start; fewer start if the sizes leave no work for them."""
        form, parts = problem.form, problem.parts(columns, reach)
        tiles = ceil_div(form.row.extent, rows * stack)
        if place.order == "WINDOW":
            tiles = form.row.extent
        elif place.groups and form.key:
            tiles = add(layout.most_tiles(form.row.extent, form.key.slots, rows), *[tiles] * form.key.stores_unkeyed)
        items = mul(tiles, mul(parts, *(loop.extent for loop in form.batch)))
        clusters = make("max", make("min", items, make("floordiv", launch.blocks, const(launch.cluster))), ONE)
        shared: dict[str, int | bool | str | Constants] = {
            "ORDER": f"RowOrder::{place.order}",
            "WAIT": f"Wait::{place.wait}",
            "THREADS": launch.threads,
            "ROWS": rows,
            "COLUMNS": columns,
            "SPLIT": launch.cluster,
            "STACK": stack,
            "BAND": _BAND_ROWS // (rows * stack) if place.order == "NATURAL" and problem.rows > rows * stack else 1,
            **({"HEIGHT": layout.TILE_HEIGHTS.index(rows)} if place.groups else {}),
            **constants,
        }
        widths, side_hooks = self.widths(problem, config), None
        if side and problem.target.is_cpu:
            side_hooks = SideHooks(replace(widths, right_along_depth=side.problem.right_along_depth), None)
        elif side:
            side_hooks = SideHooks(side.widths, place.side_groups)
            order = "RowOrder::PLANNED" if place.side_groups else "RowOrder::WINDOW"
            shared["Side"] = side.constants(order)
        return KernelSource(
            place.name,
            skeleton,
            shared,
            contraction_hooks(form, place.arguments, widths, parts, place.groups, side_hooks, boxed, staged),
            replace(
                launch,
                blocks=mul(clusters, const(launch.cluster)),
                tiles=items,
                overlaps=place.wait == "AT_SIDE",
                spreads=place.wait == "AT_ROWS",
            ),
            [form.store.line.text],
            c_type(form.dtype),
        )


def merge_bytes(rows: int, columns: int, depth_warps: int, split: int, side: SideShape | None) -> tuple[int, int]:
    """The shared memory of `Merge`'s partial sums and of its inbox."""
    partials = 4 * depth_warps * rows * (columns + 8) + (side.shared_bytes(rows) if side else 16)
    return partials, 4 * columns * (rows if split > 1 else 1) + 16


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    by_registers = 65536 // (threads * min(255, ceil(registers / 8) * 8))
    return max(1, min(by_registers, (target.shared_bytes + 1024) // (shared_bytes + 1024), 2048 // threads, 16))


def usable_processors(target: Target, cluster: int) -> int:
    """A cluster lies within one group of 14 to 18 processors, so large ones leave some of each unused."""
    return max(cluster, int(target.processors * {4: 0.91, 8: 0.85}.get(cluster, 1)) // cluster * cluster)


def sumprod(weights: Sequence[float], counts: Sequence[float]) -> float:
    return sum(weight * count for weight, count in zip(weights, counts, strict=True))
