"""What the schedules for contractions share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, prod
from typing import Generic, Literal, TypeVar

from ..analysis.access import describe_access, run_along
from ..analysis.contraction import Contraction
from ..codegen.arguments import Arguments
from ..codegen.contraction_hooks import Widths, contraction_hooks
from ..codegen.module import KernelSource, Launch
from ..codegen.row_hooks import RowGroups
from ..codegen.target import Target
from ..ir import groups as layout
from ..ir import nodes
from ..ir.nodes import ONE, Node, add, ceil_div, const, find, make, mul

Config = TypeVar("Config")
RowOrder = Literal["NATURAL", "WINDOW", "PLANNED"]
_UNKNOWN_SIZE = 1024  # the cost model's guess at a size that it cannot see
_UNCERTAIN_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Problem:
    """A contraction on a target, with the sizes that a cost model should expect."""

    form: Contraction
    target: Target
    rows: int

    @property
    def columns(self) -> int:
        return _guess(self.form.column_ceiling)

    @property
    def depth(self) -> int:
        return _guess(self.form.depth_ceiling)

    def expected_columns(self, if_uncertain: int) -> int:
        """An extent that the data decide is often far below its ceiling."""
        return self.columns if nodes.is_data_free(self.form.column.extent) else min(self.columns, if_uncertain)

    def expected_depth(self, if_uncertain: int) -> int:
        return self.depth if nodes.is_data_free(self.form.depth.extent) else min(self.depth, if_uncertain)

    @property
    def batches(self) -> int:
        return prod(loop.extent.payload if loop.extent.op == "const" else 4 for loop in self.form.batch)

    def row_tiles(self, height: int) -> int:
        """A batch's groups are not known until it runs; expect a few, and more with more rows."""
        groups = min(self.rows, 12 if self.rows <= 32 else 20 if self.rows <= 512 else 8) if self.form.key else 1
        return groups * ceil(self.rows / groups / height)

    @property
    def right_along_depth(self) -> bool:
        """Whether the right operand's loads are better taken along the depth than along the columns."""

        def contiguous(lane: Node) -> int:
            runs = (
                run_along(load, lane) for load in self.loads(self.form.right, self.form.column.var, self.form.depth.var)
            )
            return sum(bool(run and run.contiguous) for run in runs)

        return contiguous(self.form.depth.var) >= contiguous(self.form.column.var)

    @staticmethod
    def loads(operand: Node, *variables: Node) -> list[Node]:
        return [load for load in find("load", operand) if load.free.issuperset(variables)]

    def access_bytes(self, operand: Node, lane: Node) -> int:
        """The width of the narrowest access that fetching an operand needs."""
        widths = [16]
        for load in self.loads(operand, lane):
            run, size = run_along(load, lane), load.payload.element.size
            widths.append(size * (run.alignment(load.payload, lane, 16 // size) if run and run.contiguous else 1))
        return min(widths)

    def parts(self, columns: int) -> Node:
        """How many blocks share the columns. Columns that may not be in use get few, which loop over the rest."""
        parts = make("max", ceil_div(self.form.column_ceiling, columns), ONE)
        is_certain = nodes.is_data_free(self.form.column.extent)
        return parts if is_certain else make("min", parts, const(ceil(_UNCERTAIN_COLUMNS_AT_ONCE / columns)))


def _guess(size: Node | None) -> int:
    return max(size.payload, 1) if size and size.op == "const" else _UNKNOWN_SIZE


@dataclass(frozen=True)
class Placement:
    """Where a kernel stands in its program."""

    name: str
    arguments: Arguments
    order: RowOrder
    groups: RowGroups | None
    early: bool  # the kernel ahead writes nothing that this one touches, but for the left operand's data


class MatrixSchedule(ABC, Generic[Config]):
    name: str
    groups_few_rows_itself = False

    @abstractmethod
    def match(self, problem: Problem, *, forced: bool) -> None:
        """Raise NoMatch with the reason if the schedule does not fit, or, unless forced, does not pay."""

    @abstractmethod
    def candidates(self, problem: Problem) -> list[Config]:
        """Valid configs, the best first."""

    @abstractmethod
    def widths(self, problem: Problem, config: Config) -> Widths: ...

    @abstractmethod
    def render(self, problem: Problem, config: Config, place: Placement) -> KernelSource: ...

    def describe_accesses(self, problem: Problem, config: Config) -> list[str]:
        form, widths = problem.form, self.widths(problem, config)
        sides = [
            (form.left, form.depth.var, widths.left),
            (form.right, form.depth.var if widths.right_along_depth else form.column.var, widths.right),
            (form.store.target, form.column.var, widths.store),
        ]
        return [
            describe_access(load, lane, width)
            for operand, lane, width in sides
            for load in problem.loads(operand, lane)
        ]

    def _source(
        self,
        skeleton: str,
        problem: Problem,
        config: Config,
        place: Placement,
        launch: Launch,
        rows: int,
        columns: int,
        **constants: int | bool,
    ) -> KernelSource:
        """`launch.blocks` is the most blocks to start; fewer start if the sizes leave no work for them."""
        form, parts = problem.form, problem.parts(columns)
        tiles = ceil_div(form.row.extent, rows)
        if place.order == "WINDOW":
            tiles = form.row.extent
        elif place.groups and form.key:
            tiles = add(layout.most_tiles(form.row.extent, form.key.slots, rows), *[tiles] * form.key.stores_unkeyed)
        items = mul(tiles, mul(parts, *(loop.extent for loop in form.batch)))
        clusters = make("max", make("min", items, make("floordiv", launch.blocks, const(launch.cluster))), ONE)
        shared = {
            "THREADS": launch.threads,
            "ROWS": rows,
            "COLUMNS": columns,
            "SPLIT": launch.cluster,
            "HEIGHT": layout.TILE_HEIGHTS.index(rows),
        }
        return KernelSource(
            place.name,
            skeleton,
            {"ORDER": place.order, **shared, **constants},
            contraction_hooks(form, place.arguments, self.widths(problem, config), parts, place.groups),
            replace(launch, blocks=mul(clusters, const(launch.cluster)), tiles=items),
            [form.store.line.text],
        )


def merge_bytes(rows: int, columns: int, depth_warps: int, split: int) -> tuple[int, int]:
    """The shared memory of `Merge`'s partial sums and of its inbox."""
    return 4 * depth_warps * rows * (columns + 8), 4 * columns * (rows if split > 1 else 1) + 16


def resident_blocks(target: Target, threads: int, registers: int, shared_bytes: int) -> int:
    by_registers = 65536 // (threads * min(255, ceil(registers / 8) * 8))
    return max(1, min(by_registers, (target.shared_bytes + 1024) // (shared_bytes + 1024), 2048 // threads, 16))


def sumprod(weights: Sequence[float], counts: Sequence[float]) -> float:
    return sum(weight * count for weight, count in zip(weights, counts, strict=True))
