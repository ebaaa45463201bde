"""What the schedules for contractions share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from ...analysis.access import describe_access, loads_along
from ...analysis.boxes import Box, StagedBox
from ...analysis.pattern import NoMatch
from ...codegen.arguments import Arguments
from ...codegen.module import MATRIX_HEADERS, Constants, KernelSource, Launch, Skeleton
from ...codegen.row_hooks import RowGroups
from ...ir import groups as layout
from ...ir.nodes import ONE, add, ceil_div, const, make, mul
from ..forms import C, Form
from .estimates import Counts
from .hooks import SideHooks, Widths, contraction_hooks
from .problem import USUAL_REACH, MatrixProblem
from .side import SideShape

RowOrder = Literal["NATURAL", "WINDOW", "PLANNED"]
Wait = Literal["AT_START", "AT_ROWS", "AT_LEFT", "AT_SIDE"]  # see overlap.py
TILE_HEADERS = ("common/groups.h", "common/tiles.h")
_SIDE_HEADERS = (*MATRIX_HEADERS, "common/fragments.h", "common/side.h")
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
    items: RowGroups | None = None  # of the depth, sorted by its key


class MatrixForm(Form[MatrixProblem, C]):
    takes_twins = reduces_columns = False

    def match(self, problem: MatrixProblem, *, forced: bool) -> None:
        if problem.pattern.twin and not self.takes_twins:
            raise NoMatch("it would run the second product as a side sum")
        if problem.pattern.group_length and not self.reduces_columns:
            raise NoMatch("it would have to store the product")

    def microseconds(self, problem: MatrixProblem, config: C) -> float:
        return prod(self.counts(one, config).microseconds ** share for one, share in problem.extremes.items())

    def counts(self, problem: MatrixProblem, config: C) -> Counts:
        """Under one traffic. A form whose estimate is not fitted has none."""
        raise NotImplementedError

    @abstractmethod
    def widths(self, problem: MatrixProblem, config: C) -> Widths: ...

    @abstractmethod
    def render(self, problem: MatrixProblem, config: C, place: Placement) -> KernelSource: ...

    def waits(self, problem: MatrixProblem) -> tuple[Wait, ...]:
        """Where it can wait for the kernel ahead besides its start, the best first."""
        return ("AT_SIDE",)

    def height(self, config: C) -> int:
        """Of the tiles that it takes from a sort."""
        return int(vars(config)["rows"] * vars(config).get("stack", 1))

    def groups_rows_itself(self, problem: MatrixProblem, config: C) -> bool:
        """Whether it can do without a sort, by looking at 16 consecutive rows at a time."""
        return False

    def reads_side_groups(self, problem: MatrixProblem, config: C) -> bool:
        """Whether its tiles are so tall that a side sum's groups should come sorted."""
        return False

    def describe_accesses(self, problem: MatrixProblem, config: C) -> list[str]:
        pattern, widths = problem.pattern, self.widths(problem, config)
        accesses = [
            (pattern.left, (pattern.row if widths.left_along_rows else pattern.depth).var, widths.left),
            (pattern.right, problem.right_lane, widths.right),
            (pattern.store.target, pattern.column.var, widths.store),
        ]
        return [
            describe_access(load, lane, width)
            for operand, lane, width in accesses
            for load in loads_along(operand, lane)
        ]

    def _source(
        self,
        skeleton: Skeleton,
        problem: MatrixProblem,
        config: C,
        place: Placement,
        launch: Launch,
        rows: int,
        columns: int,
        side: SideShape | None,
        boxed: Mapping[str, Box] | None = None,
        stack: int = 1,
        staged: Sequence[Sequence[StagedBox]] = (),
        reach: int = USUAL_REACH,
        **constants: int | bool,
    ) -> KernelSource:
        """`launch.blocks` is the most blocks to start; fewer start if the sizes leave no work for them."""
        pattern, parts = problem.pattern, problem.parts(columns, reach)
        tiles = ceil_div(pattern.row.extent, rows * stack)
        if place.order == "WINDOW":
            tiles = pattern.row.extent
        elif place.groups and pattern.key:
            tiles = add(
                layout.most_tiles(pattern.row.extent, pattern.key.slots, rows * stack),
                *[tiles] * pattern.key.stores_unkeyed,
            )
        items = mul(tiles, mul(parts, *(loop.extent for loop in pattern.batch)))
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
            **({"HEIGHT": layout.TILE_HEIGHTS.index(rows * stack)} if place.groups else {}),
            **constants,
        }
        widths, side_hooks = self.widths(problem, config), None
        if side and problem.target.is_cpu:
            side_hooks = SideHooks(replace(widths, right_along_depth=side.problem.right_along_depth), None)
        elif side:
            side_hooks = SideHooks(side.widths, place.side_groups)
            order = "RowOrder::PLANNED" if place.side_groups else "RowOrder::WINDOW"
            shared["Side"], skeleton = side.constants(order), skeleton.including(*_SIDE_HEADERS)
        return KernelSource(
            place.name,
            skeleton.including(*["cuda/neighbours.h"] * bool(pattern.group_length)),
            shared,
            contraction_hooks(
                pattern,
                place.arguments,
                widths,
                parts,
                place.groups or place.items,
                side_hooks,
                boxed,
                staged,
                problem.scales,
                problem.ring_sides,
            ),
            replace(
                launch,
                blocks=mul(clusters, const(launch.cluster)),
                tiles=items,
                overlaps=place.wait == "AT_SIDE",
                spreads=place.wait == "AT_ROWS",
            ),
            [pattern.store.line.text],
        )


def merging(name: str, split: int, *headers: str) -> Skeleton:
    """A skeleton on matrix steps, which ends in `Merge`."""
    return Skeleton(
        name, (*["cuda/cluster.h"] * (split > 1), *MATRIX_HEADERS, *TILE_HEADERS, "common/merge.h", *headers)
    )


def merge_bytes(rows: int, columns: int, depth_warps: int, split: int, side: SideShape | None) -> tuple[int, int]:
    """The shared memory of `Merge`'s partial sums and of its inbox."""
    partials = 4 * depth_warps * rows * (columns + 8) + (side.shared_bytes(rows) if side else 16)
    return partials, 4 * columns * (rows if split > 1 else 1) + 16
