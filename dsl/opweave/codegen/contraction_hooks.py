"""The `struct Op` of a contraction: locate a tile and a row, fetch raw bits, decode them, and finish."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from textwrap import indent

from ..analysis.access import run_along
from ..analysis.boxes import Box, StagedBox
from ..analysis.contraction import Contraction
from ..analysis.exactness import as_integer, reads_codes
from ..analysis.polynomial import Polynomial
from ..ir import nodes
from ..ir.dtypes import F32
from ..ir.nodes import ZERO, Node, make, mul
from ..ir.program import Tensor
from .arguments import Arguments
from .decoding import decoded
from .function import Function, bare
from .names import Names, c_type
from .row_hooks import RowGroups, row_hooks, simple_hook, unflatten
from .staged_hooks import corner_of, staged_names, staged_reads, staged_struct, write_copies
from .structs import declared, name_of, outermost_loads, struct
from .vectors import Lanes, VectorCode

_COMMON = "const Args& args, const Tile& tile"


@dataclass(frozen=True)
class Widths:
    """The lanes that a skeleton asks each hook for."""

    left: int
    right: int
    store: int
    right_along_depth: bool
    copies: bool = False  # the skeleton copies plain operands asynchronously
    prefetches: bool = False  # it asks the L2 for the right operand ahead of time
    # It asks for no operand past a depth, or outside columns, that these divide.
    depth_step: int = 0
    column_step: int = 0


@dataclass(frozen=True)
class SideHooks:
    """What the hooks of a side sum need besides its form."""

    widths: Widths
    groups: RowGroups | None


def is_copyable(operand: Node, lane: Node, form: Contraction) -> bool:
    """Whether an operand is a tensor's own elements, in aligned runs of 16 bytes."""
    run = run_along(operand, lane) if operand.op == "load" and operand.payload.dtype == form.dtype else None
    width = 16 // form.dtype.size
    return bool(run and run.contiguous and run.alignment(operand.payload, lane, width) == width)


def contraction_hooks(
    form: Contraction,
    arguments: Arguments,
    widths: Widths,
    parts: Node,
    groups: RowGroups | None,
    side: SideHooks | None = None,
    boxed: Mapping[str, Box] | None = None,
    staged: Sequence[StagedBox] = (),
) -> str:
    """`boxed` has those of "left", "right" and "out" that the skeleton moves through tensor maps.

    `staged` has the tensors that it moves so for a right operand that is decoded afterwards.
    """
    hooks = _Hooks(form, arguments, widths)
    lines = [
        *hooks.head(groups),
        f"static constexpr bool HAS_SIDE = {str(bool(form.side)).lower()};",
        simple_hook(arguments, "int batches", mul(*(loop.extent for loop in form.batch))),
        simple_hook(arguments, "int columns", form.column_ceiling),
        simple_hook(arguments, "int parts", parts),
        *hooks.operands(boxed or {}, staged),
    ]
    lines += ["struct Staged;"] * (boxed is not None and not staged)
    if form.side and side:
        inner = _Hooks(form.side, arguments, side.widths)
        members = [f"using Sum = {c_type(form.side.sum_dtype)};", *inner.head(side.groups), *inner.operands({})]
        lines += ["", "struct Side {", indent("\n".join(members), "  "), "};"]
    return "\n".join([*lines, "", *hooks.epilogue((boxed or {}).get("out"))])


@lru_cache(64)
def most_row_bytes(form: Contraction) -> int:
    """A bound on the size of `struct Row`."""
    return 8 * len(_Hooks(form, Arguments((), (), ()), Widths(1, 1, 1, True)).row_fields)


class _Hooks:
    def __init__(self, form: Contraction, arguments: Arguments, widths: Widths) -> None:
        self.form, self.arguments, self.widths = form, arguments, widths
        guards, tile_vars = form.store.guards, form.tile_vars
        row_vars = tile_vars | {form.row.var}
        self.tile_guards = [guard for guard in guards if guard.free <= tile_vars]
        self.row_guards = [guard for guard in guards if guard.free <= row_vars and not guard.free <= tile_vars]
        self.lane_guards = [guard for guard in guards if not guard.free <= row_vars]
        # What a tile or a row has loaded once, later hooks read from its struct.
        later = [form.left, form.right, form.store.value, *form.store.indices, *self.lane_guards]
        row_loads = [node for node in outermost_loads(later, row_vars) if form.row.var in node.free]
        names = Names()
        tile_values = [
            *sorted(tile_vars, key=lambda node: node.serial),
            *outermost_loads([*later, *self.row_guards], tile_vars),
        ]
        self.tile_fields = {node: names.fresh(name_of(node)) for node in tile_values}
        self.row_fields = {node: names.fresh(name_of(node)) for node in (form.row.var, *row_loads)}
        self.column, self.depth = (names.fresh(loop.var.payload.name or "i") for loop in (form.column, form.depth))

    def head(self, groups: RowGroups | None) -> Iterable[str]:
        form, widths = self.form, self.widths
        flags = {
            "RIGHT_ALONG_DEPTH": widths.right_along_depth,
            "SEGMENTED": bool(form.segments),
            "KEYED": bool(form.key),
            "STORES_UNKEYED": bool(form.key and form.key.stores_unkeyed),
        }
        if widths.copies:
            flags |= {
                f"{side.upper()}_COPIES": is_copyable(operand, lane, form) for side, operand, lane, _ in self._sides
            }
        yield f"using Operand = {c_type(form.dtype)};"
        yield f"using Total = {c_type(form.total)};"
        sizes = {"LEFT_WIDTH": widths.left, "STORE_WIDTH": widths.store, "EXACT_DEPTH": form.exact_depth}
        yield f"static constexpr int {', '.join(f'{name} = {size}' for name, size in sizes.items())};"
        yield from (f"static constexpr bool {name} = {str(flag).lower()};" for name, flag in flags.items())
        yield from row_hooks(self.arguments, form.row, form.key.checked if form.key and not groups else None, groups)

    @property
    def _sides(self) -> list[tuple[str, Node, Node, int]]:
        """Each operand's name, expression, lane variable and width."""
        form, widths = self.form, self.widths
        right_lane = form.depth.var if widths.right_along_depth else form.column.var
        return [("left", form.left, form.depth.var, widths.left), ("right", form.right, right_lane, widths.right)]

    def operands(self, boxed: Mapping[str, Box], staged: Sequence[StagedBox] = ()) -> Iterable[str]:
        yield from ("", *self._tile(), "", *self._row())
        for side, operand, lane, width in self._sides:
            yield ""
            if side in boxed:
                yield self._corner(side, boxed[side])
            else:
                yield from self._operand(side, operand, lane, width, staged if side == "right" else ())

    def _copies(self, names: Mapping[StagedBox, str]) -> list[str]:
        function = self._function(has_row=False)
        function.know(self.form.column.var, self.column)
        function.know(self.form.depth.var, self.depth)
        write_copies(function, names)
        parameters = (
            f"int {self.column}, int {self.depth}, const TensorMaps& maps, Staged& staged, Signal& signal, i64 policy"
        )
        prefetches = " ".join(f"prefetch_map(maps.codes[{number}]);" for number in range(len(names)))
        return [
            *staged_struct(names),
            f"OW_FN static void prefetch_maps(const TensorMaps& maps) {{ {prefetches} }}",
            function.render(f"void copy_right({_COMMON}, {parameters})"),
        ]

    def _corner(self, side: str, box: Box) -> str:
        form, function = self.form, self._function(has_row=False)
        names = {form.row.var: "first_row", form.column.var: self.column, form.depth.var: self.depth}
        names = {variable: name for variable, name in names.items() if variable in box.load.free}
        for variable, name in names.items():
            function.know(variable, name)
        function.line(f"return {corner_of(function, box)};")
        parameters = "".join(f", int {name}" for name in names.values())
        return function.render(f"Corner<{len(box.axes)}> {side}_corner({_COMMON}{parameters})")

    def _tile(self) -> list[str]:
        form, function = self.form, Function(self.arguments, self.form.facts)
        if form.key:
            function.know(form.key.var, "key")
        unflatten(function, form.batch, "batch")
        first, last = self._columns(function)
        depth = make("where", form.needed, form.depth.extent, ZERO)
        values = [first, last, f"int({function.count(depth)})", function.holds(self.tile_guards)]
        values += [f"{function.type_of(node)}({bare(function.value(node))})" for node in self.tile_fields]
        function.line(f"return {{{', '.join(values)}}};")
        return [
            "// Columns [first, last) are those of the segment at or after `column`.",
            struct("Tile", ["int first, last, depth", "bool live", *declared(self.tile_fields, function.type_of)]),
            function.render("Tile tile(const Args& args, int key, int batch, int column)"),
        ]

    def _columns(self, function: Function) -> tuple[str, str]:
        segments, extent = self.form.segments, self.form.column.extent
        if segments is None:
            return "0", f"int({function.count(extent)})"
        if isinstance(segments.source, Tensor):
            function.line(f"const Segment found = {function.segment_call('segment_from', segments.source, 'column')};")
            function.line("if (found.index < 0) return {};")
            function.know(segments.var, "found.index")
            first, last = "found.first", "found.last"
        else:
            edges, column = (0, *accumulate(segments.source)), nodes.var()
            function.know(column, "column")
            function.know(segments.var, function.value(make("segment", column, payload=segments.source)))
            first, last = (
                bare(function.value(make("lookup", segments.var, payload=table))) for table in (edges[:-1], edges[1:])
            )
        return first, f"minimum<int>({last}, {function.count(extent)})"

    def _function(self, *, has_row: bool) -> Function:
        """Skeletons call the later hooks only for live tiles."""
        function = Function(self.arguments, self.form.facts.given(self.tile_guards))
        for name in (self.column, self.depth):
            function.names.fresh(name)
        for node, field in self.tile_fields.items():
            function.know(node, f"tile.{field}")
        for node, field in self.row_fields.items() if has_row else ():
            function.know(node, f"row.{field}", "row.live" if node.op == "var" else None)
        return function

    def _row(self) -> list[str]:
        function = self._function(has_row=False)
        function.know(self.form.row.var, "index", "live")
        values = [function.holds(self.row_guards, "live")]

        def type_of(node: Node) -> str:
            """A call has checked that its rows fit an int, and `most_row_bytes` counts on it."""
            return "int" if node is self.form.row.var else function.type_of(node)

        values += [f"{type_of(node)}({bare(function.value(node))})" for node in self.row_fields]
        function.line(f"return {{{', '.join(values)}}};")
        return [
            struct("Row", ["bool live", *declared(self.row_fields, type_of)]),
            function.render(f"Row row({_COMMON}, int index, bool live)"),
        ]

    @property
    def _stays_in_depth(self) -> bool:
        step = self.widths.depth_step
        return bool(step) and self.form.is_decoded and _is_multiple(self.form.depth.extent, step)

    def _lanes(self, variable: Node, width: int, is_operand: bool) -> Lanes:
        form = self.form
        if variable is form.depth.var:
            whole = _is_multiple(form.depth.extent, width)
            return Lanes(variable, width, self.depth, "tile.depth", whole=whole, always_live=self._stays_in_depth)
        step, first = self.widths.column_step, "tile.first" if form.segments else "0"
        stays = is_operand and bool(step) and form.is_decoded and self._divides_columns(step)
        return Lanes(variable, width, self.column, "tile.last", first, self._divides_columns(width), stays)

    def _divides_columns(self, step: int) -> bool:
        source = self.form.segments.source if self.form.segments else ()
        is_whole = isinstance(source, tuple) and not any(width % step for width in source)
        return is_whole and _is_multiple(self.form.column.extent, step)

    def _vector_code(self, lane: Node, width: int, *, has_row: bool) -> VectorCode:
        function = self._function(has_row=has_row)
        for variable in () if has_row else {self.form.column.var, self.form.depth.var} - {lane}:
            scalar = self._lanes(variable, 1, is_operand=True)
            function.know(variable, scalar.base, scalar.any_live)
        return VectorCode(function, self._lanes(lane, width, is_operand=not has_row))

    def _fetch(
        self,
        name: str,
        parameters: str,
        code: VectorCode,
        roots: Sequence[Node],
        reads: Mapping[Node, str] | None = None,
    ) -> tuple[dict[Node, str], list[str]]:
        """`reads` are the loads that come from shared memory."""
        names, is_operand = Names(), name != "out"
        is_read_once = name == "right" and self.widths.right_along_depth and reads_codes(self.form.right)
        fields = {load: names.fresh(load.payload.name) for load in code.runs(*roots, with_uniform=is_operand)}
        fetched = [
            (reads or {}).get(load)
            or code.fetch(load, is_operand=is_operand, is_repeated=bool(reads), is_read_once=is_read_once)
            for load in fields
        ]
        code.function.line(f"return {{{', '.join(fetched)}}};")
        members = struct(f"{name.title()}Raw", declared(fields, code.raw_type))
        packs = {load: code.unpacked(load, f"raw.{field}") for load, field in fields.items()}
        verb, extra = ("read", ", const Staged& staged, int line, int place") if reads else ("fetch", "")
        return packs, [members, code.function.render(f"{name.title()}Raw {verb}_{name}({parameters}{extra})")]

    def _operand(self, side: str, operand: Node, lane: Node, width: int, staged: Sequence[StagedBox]) -> list[str]:
        def start() -> VectorCode:
            return self._vector_code(lane, width, has_row=side == "left")

        parameters = f"{_COMMON}, {'const Row& row' if side == 'left' else f'int {self.column}'}, int {self.depth}"
        code, names, dtype = start(), staged_names(staged), self.form.dtype
        packs, hooks = self._fetch(side, parameters, code, [operand], staged_reads(code, names))
        hooks = [*self._copies(names), *hooks] if staged else hooks
        code, along_depth = start(), lane is self.form.depth.var
        inside_depth = f"tile.depth - {self.depth}" if along_depth else f"{self.depth} < tile.depth ? {width} : 0"
        is_plain = operand in packs and operand.payload.dtype == dtype and code.count(operand) == width
        if is_plain:
            value = packs[operand]
        elif reads_codes(operand) and not dtype.is_narrow:
            value = decoded(code, operand, dtype, packs)
        else:
            value = code.computed((dtype.kind == "int" and as_integer(operand)) or operand, dtype, packs)
        # Past the depth both operands must be zero, or a NaN in the padding would reach the sum.
        is_zero_already = self._stays_in_depth or (is_plain and (code.lanes.whole or not along_depth) and not staged)
        code.function.line(f"return {value if is_zero_already else f'keep({value}, {inside_depth})'};")
        hooks.append(
            code.function.render(f"Pack<Operand, {width}> decode_{side}({parameters}, const {side.title()}Raw& raw)")
        )
        if self.widths.prefetches and side == "right":
            code = start()
            largest = max(
                code.runs(operand), key=lambda load: load.payload.element.size * code.count(load), default=None
            )
            code.function.line(f"return {code.address(largest) if largest else 'static_cast<Operand*>(nullptr)'};")
            hooks.append(code.function.render(f"auto right_address({parameters})"))
        if self.widths.copies and is_copyable(operand, lane, self.form):
            code = start()
            code.function.line(f"return {code.source(operand, inside_depth if along_depth else str(width))};")
            hooks.append(code.function.render(f"Source<Operand> {side}_source({parameters})"))
        return hooks

    def epilogue(self, box: Box | None) -> list[str]:
        form, width = self.form, self.widths.store
        parameters = f"{_COMMON}, const Row& row, int {self.column}"
        fetcher, code = (self._vector_code(form.column.var, width, has_row=True) for _ in range(2))
        packs, hooks = self._fetch("out", parameters, fetcher, [form.store.value, *self.lane_guards * (not box)])
        hooks.insert(0, f"using Out = {c_type(form.store.tensor.element)};")
        sums = {form.result: "sum"} | ({form.side.result: "side"} if form.side else {})
        names = ["sum", "side"] if box else sums.values()
        parameters += (
            "".join(f", const Pack<{'Total' if name == 'sum' else 'float'}, {width}>& {name}" for name in names)
            + ", const OutRaw& raw"
        )
        if box:
            code.function.line(f"return {code.computed(form.store.value, F32, packs | sums)};")
            return [*hooks, code.function.render(f"Pack<float, {width}> value({parameters})"), self._corner("out", box)]
        code.function.line("if (!row.live) return;")
        code.store(form.store, self.lane_guards, packs | sums)
        return [*hooks, code.function.render(f"void finish({parameters})")]


def _is_multiple(extent: Node, width: int) -> bool:
    return Polynomial.of(extent).divisor({}) % width == 0
