"""The `struct Op` of a contraction: locate a tile and a row, fetch raw bits, decode them, and finish."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate
from textwrap import indent

from ...analysis.access import padding_of
from ...analysis.async_left import async_left, is_copyable
from ...analysis.blocks import BlockScales
from ...analysis.boxes import Box, StagedBox
from ...analysis.contraction import Contraction, Follower
from ...analysis.exactness import as_integer, reads_codes
from ...analysis.polynomial import Polynomial
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.names import Names, c_type
from ...codegen.row_hooks import RowGroups, row_hooks, simple_hook, unflatten
from ...codegen.structs import corner_of, declared, name_of, outermost_loads, struct
from ...codegen.sweeps import Totals
from ...codegen.vectors import Lanes, VectorCode, write_element
from ...ir import nodes
from ...ir.dtypes import F32
from ...ir.nodes import ZERO, Node, make
from ...ir.program import Tensor
from .async_left import async_left_hooks
from .codebooks import know_place, own_entries
from .decoding import decoded
from .line_hooks import line_hooks
from .scale_hooks import scale_hook, scale_hooks
from .staged_hooks import is_early, staged_names, staged_reads, staged_struct, write_copies

_COMMON = "const Args& args, const Tile& tile"


@dataclass(frozen=True)
class Widths:
    """The lanes that a skeleton asks each hook for."""

    left: int
    right: int
    store: int
    right_along_depth: bool
    copies: bool = False  # the skeleton copies plain operands asynchronously
    copies_rows: bool = False  # it copies the left one as `AsyncLeft` has it
    left_along_rows: bool = False
    copies_lines: bool = False  # it copies both as `line_hooks` has them
    stages_output: bool = False  # it asks for results, and stores them itself
    prefetches: bool = False  # it asks the L2 for the right operand ahead of time
    decodes_by_warp: bool = False  # all threads of a warp decode the right operand together
    # It asks for no operand past a depth, or outside columns, that these divide.
    depth_step: int = 0
    column_step: int = 0


_RING_SIDE_WIDTHS = Widths(8, 8, 1, right_along_depth=True, copies=True)


@dataclass(frozen=True)
class SideHooks:
    """What the hooks of a side sum need besides its pattern."""

    widths: Widths
    groups: RowGroups | None


def contraction_hooks(
    pattern: Contraction,
    arguments: Arguments,
    widths: Widths,
    parts: Node,
    groups: RowGroups | None,
    side: SideHooks | None = None,
    boxed: Mapping[str, Box] | None = None,
    staged: Sequence[Sequence[StagedBox]] = (),
    scales: BlockScales | None = None,
    ring_sides: Sequence[Contraction] = (),
) -> str:
    """`boxed` has those of "left", "right", "twin" and "out" that the skeleton moves through tensor maps.

    `staged` has the tensors that it moves so for a right operand that is decoded afterwards, and for its twin.
    """
    if key := pattern.depth_key:
        arguments = arguments.with_pointers({key.order: "groups(args).order()", key.starts: "groups(args).starts()"})
    hooks = _Hooks(pattern, arguments, widths)
    lines = [
        *hooks.head(groups),
        f"static constexpr bool HAS_SIDE = {str(bool(pattern.side)).lower()};",
        simple_hook(arguments, "int batches", pattern.batch_count),
        simple_hook(arguments, "int columns", pattern.column_ceiling),
        simple_hook(arguments, "int parts", parts),
        *hooks.operands(boxed or {}, staged[0] if staged else ()),
    ]
    if boxed is not None:
        lines += ["struct Staged;"] * (not staged) + ["struct Twin;"] * (not pattern.twin)
        lines += scale_hooks(scales, pattern, hooks.function, hooks.column, _COMMON)
    ringed = [_side_struct(one, arguments, SideHooks(_RING_SIDE_WIDTHS, None)) for one in ring_sides]
    if pattern.twin:
        members = hooks.twin(pattern.twin.right, (boxed or {}).get("twin"), staged)
        if scales and (scale := scales.column_scales[1]):
            members.append(scale_hook("column", scale, scales, pattern, hooks.function, hooks.column, _COMMON))
        lines.append(_nested("Twin", [*members, *ringed[1:]]))
    lines += [_side_struct(pattern.side, arguments, side)] if pattern.side and side else ringed[:1]
    return "\n".join([*lines, "", *hooks.epilogue((boxed or {}).get("out"))])


def _side_struct(pattern: Contraction, arguments: Arguments, side: SideHooks) -> str:
    hooks = _Hooks(pattern, arguments, side.widths)
    return _nested(
        "Side", [f"using Kept = {c_type(pattern.sum_dtype)};", *hooks.head(side.groups), *hooks.operands({})]
    )


def _nested(name: str, members: Sequence[str]) -> str:
    return "\n".join(["", f"struct {name} {{", indent("\n".join(members), "  "), "};"])


@lru_cache(64)
def most_row_bytes(pattern: Contraction) -> int:
    """A bound on the size of `struct Row`."""
    return 8 * len(_Hooks(pattern, Arguments((), (), ()), Widths(1, 1, 1, True)).row_fields)


class _Hooks:
    def __init__(self, pattern: Contraction, arguments: Arguments, widths: Widths) -> None:
        self.pattern, self.arguments, self.widths = pattern, arguments, widths
        guards, tile_vars = pattern.store.guards, pattern.tile_vars
        row_vars = tile_vars | {pattern.row.var}
        self.tile_guards = [guard for guard in guards if guard.free <= tile_vars]
        self.row_guards = [guard for guard in guards if guard.free <= row_vars and not guard.free <= tile_vars]
        self.lane_guards = [guard for guard in guards if not guard.free <= row_vars]
        # What a tile or a row has loaded once, later hooks read from its struct.
        later = [pattern.left, pattern.right, pattern.store.value, *pattern.store.indices, *self.lane_guards]
        later += [pattern.twin.right] if pattern.twin else []
        row_loads = [node for node in outermost_loads(later, row_vars) if pattern.row.var in node.free]
        names = Names()
        tile_values = [
            *sorted(tile_vars, key=lambda node: node.serial),
            *outermost_loads([*later, *self.row_guards], tile_vars),
        ]
        self.tile_fields = {node: names.fresh(name_of(node)) for node in tile_values}
        self.row_fields = {node: names.fresh(name_of(node)) for node in (pattern.row.var, *row_loads)}
        self.column, self.depth, self.row = (
            names.fresh(loop.var.payload.name or "i") for loop in (pattern.column, pattern.depth, pattern.row)
        )

    def head(self, groups: RowGroups | None) -> Iterable[str]:
        pattern, widths = self.pattern, self.widths
        flags = {
            "RIGHT_ALONG_DEPTH": widths.right_along_depth,
            "LEFT_ALONG_ROWS": widths.left_along_rows,
            "SEGMENTED": bool(pattern.segments),
            "KEYED": bool(pattern.key),
            "STORES_UNKEYED": bool(pattern.key and pattern.key.stores_unkeyed),
        }
        if widths.copies:
            flags |= {
                f"{role.upper()}_COPIES": is_copyable(operand, lane, pattern)
                for role, operand, lane, _ in self._operands
            }
        yield f"using Operand = {c_type(pattern.dtype)};"
        yield f"using Total = {c_type(pattern.total)};"
        sizes = {"LEFT_WIDTH": widths.left, "STORE_WIDTH": widths.store, "EXACT_DEPTH": pattern.exact_depth}
        yield f"static constexpr int {', '.join(f'{name} = {size}' for name, size in sizes.items())};"
        yield from (f"static constexpr bool {name} = {str(flag).lower()};" for name, flag in flags.items())
        yield from row_hooks(
            self.arguments, pattern.row, pattern.key.checked if pattern.key and not groups else None, groups
        )

    @property
    def _operands(self) -> list[tuple[str, Node, Node, int]]:
        """Each operand's name, expression, lane variable and width."""
        pattern, widths = self.pattern, self.widths
        right_lane = pattern.depth.var if widths.right_along_depth else pattern.column.var
        return [
            ("left", pattern.left, (pattern.row if widths.left_along_rows else pattern.depth).var, widths.left),
            ("right", pattern.right, right_lane, widths.right),
        ]

    def operands(self, boxed: Mapping[str, Box], staged: Sequence[StagedBox] = ()) -> Iterable[str]:
        yield from ("", *self._tile(), "", *self._row())
        copied = {}
        for role, operand, lane, width in self._operands:
            if role in boxed:
                yield from ("", self._corner(role, boxed[role]))
            elif self.widths.copies_lines:
                copied[role] = lane
            else:
                yield from ("", *self._operand(role, operand, lane, width, staged if role == "right" else ()))
        if copied:
            yield from (
                "",
                *line_hooks(self.pattern, copied, partial(self.function, has_row=False), _COMMON),
            )

    def twin(self, operand: Node, box: Box | None, staged: Sequence[Sequence[StagedBox]]) -> list[str]:
        if box:
            own_map = "OW_FN static const TensorMap& map(const TensorMaps& maps) { return maps.codes[0]; }"
            return ["struct Staged;", own_map, self._corner("right", box)]
        return self._operand("right", operand, *self._operands[1][2:], staged[1], first_map=len(staged[0]))

    def _copies(self, names: Mapping[StagedBox, str], first_map: int) -> list[str]:
        function = self.function(has_row=False)
        function.know(self.pattern.column.var, self.column)
        function.know(self.pattern.depth.var, self.depth)
        write_copies(function, names, first_map)
        parameters = (
            f"int {self.column}, int {self.depth}, const TensorMaps& maps, Staged& staged, Signal& signal, i64 policy"
        )
        prefetches = " ".join(
            f"prefetch_map(maps.codes[{number}]);" for number in range(first_map, first_map + len(names))
        )
        return [
            *staged_struct(names),
            f"OW_FN static void prefetch_maps(const TensorMaps& maps) {{ {prefetches} }}",
            function.render(f"void copy_right({_COMMON}, {parameters})"),
        ]

    def _corner(self, role: str, box: Box) -> str:
        pattern, function = self.pattern, self.function(has_row=False)
        names = {pattern.row.var: "first_row", pattern.column.var: self.column, pattern.depth.var: self.depth}
        names = {variable: name for variable, name in names.items() if variable in box.load.free}
        for variable, name in names.items():
            function.know(variable, name)
        function.line(f"return {corner_of(function, box)};")
        parameters = "".join(f", int {name}" for name in names.values())
        return function.render(f"Corner<{len(box.axes)}> {role}_corner({_COMMON}{parameters})")

    def _tile(self) -> list[str]:
        pattern, function = self.pattern, Function(self.arguments, self.pattern.facts)
        if pattern.key:
            function.know(pattern.key.var, "key")
        unflatten(function, pattern.batch, "batch")
        first, last = self._columns(function)
        depth = make("where", pattern.needed, pattern.depth.extent, ZERO)
        values = [first, last, f"int({function.count(depth)})", function.holds(self.tile_guards)]
        values += [f"{function.type_of(node)}({bare(function.value(node))})" for node in self.tile_fields]
        function.line(f"return {{{', '.join(values)}}};")
        return [
            "// Columns [first, last) are those of the segment at or after `column`.",
            struct("Tile", ["int first, last, depth", "bool live", *declared(self.tile_fields, function.type_of)]),
            function.render("Tile tile(const Args& args, int key, int batch, int column)"),
        ]

    def _columns(self, function: Function) -> tuple[str, str]:
        segments, extent = self.pattern.segments, self.pattern.column.extent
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

    def function(self, *, has_row: bool) -> Function:
        """Skeletons call the later hooks only for live tiles."""
        function = Function(self.arguments, self.pattern.facts.given(self.tile_guards))
        for name in (self.column, self.depth, *[self.row] * self.widths.left_along_rows):
            function.names.fresh(name)
        for node, field in self.tile_fields.items():
            function.know(node, f"tile.{field}")
        for node, field in self.row_fields.items() if has_row else ():
            function.know(node, f"row.{field}", "row.live" if node.op == "var" else None)
        return function

    def _row(self) -> list[str]:
        function = self.function(has_row=False)
        function.know(self.pattern.row.var, "index", "live")
        values = [function.holds(self.row_guards, "live")]

        def type_of(node: Node) -> str:
            """A call has checked that its rows fit an int, and `most_row_bytes` counts on it."""
            return "int" if node is self.pattern.row.var else function.type_of(node)

        values += [f"{type_of(node)}({bare(function.value(node))})" for node in self.row_fields]
        function.line(f"return {{{', '.join(values)}}};")
        return [
            struct("Row", ["bool live", *declared(self.row_fields, type_of)]),
            function.render(f"Row row({_COMMON}, int index, bool live)"),
        ]

    @property
    def _stays_in_depth(self) -> bool:
        step = self.widths.depth_step
        return bool(step) and self.pattern.is_decoded and _is_multiple(self.pattern.depth.extent, step)

    def _lanes(self, variable: Node, width: int, is_operand: bool) -> Lanes:
        pattern = self.pattern
        if variable is pattern.depth.var:
            whole = _is_multiple(pattern.depth.extent, width)
            return Lanes(variable, width, self.depth, "tile.depth", whole=whole, always_live=self._stays_in_depth)
        if variable is pattern.row.var:
            return Lanes(variable, width, self.row, "rows(args)", whole=_is_multiple(pattern.row.extent, width))
        step, first = self.widths.column_step, "tile.first" if pattern.segments else "0"
        stays = is_operand and bool(step) and pattern.is_decoded and self._divides_columns(step)
        return Lanes(variable, width, self.column, "tile.last", first, self._divides_columns(width), stays)

    def _divides_columns(self, step: int) -> bool:
        source = self.pattern.segments.source if self.pattern.segments else ()
        is_whole = isinstance(source, tuple) and not any(width % step for width in source)
        return is_whole and _is_multiple(self.pattern.column.extent, step)

    def _vector_code(self, lane: Node, width: int, *, has_row: bool) -> VectorCode:
        function = self.function(has_row=has_row)
        know_place(function)
        for variable in () if has_row else {self.pattern.column.var, self.pattern.depth.var} - {lane}:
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
        """`reads` are the loads that come from shared memory, or that were fetched early."""
        names, is_operand = Names(), name != "out"
        is_read_once = name == "right" and self.widths.right_along_depth and reads_codes(self.pattern.right)
        fields = {load: names.fresh(load.payload.name) for load in code.runs(*roots, with_uniform=is_operand)}
        fetched = [
            (reads or {}).get(load)
            or code.fetch(load, is_operand=is_operand, is_repeated=bool(reads), is_read_once=is_read_once)
            for load in fields
        ]
        code.function.line(f"return {{{', '.join(fetched)}}};")
        members = struct(f"{name.title()}Raw", declared(fields, code.raw_type))
        packs = {load: code.unpacked(load, f"raw.{field}") for load, field in fields.items()}
        verb, extra = (
            ("read", ", const Staged& staged, int line, int place, const EarlyRaw& early") if reads else ("fetch", "")
        )
        return packs, [members, code.function.render(f"{name.title()}Raw {verb}_{name}({parameters}{extra})")]

    def _early(
        self, parameters: str, code: VectorCode, roots: Sequence[Node], staged: Container[Node]
    ) -> tuple[dict[Node, str], list[str]]:
        names, depth, slab = Names(), self.pattern.depth.var, self.widths.depth_step
        early = {code.settled(load) for load in nodes.find("load", *roots) if is_early(load, depth, slab)}
        loads = [load for load in code.runs(*roots, with_uniform=True) if load in early and load not in staged]
        fields = {load: names.fresh(load.payload.name) for load in loads}
        code.function.line(f"return {{{', '.join(code.fetch(load, is_repeated=True) for load in fields)}}};")
        hooks = [
            struct("EarlyRaw", declared(fields, code.raw_type)),
            code.function.render(f"EarlyRaw fetch_early({parameters})"),
        ]
        return {load: f"early.{field}" for load, field in fields.items()}, hooks

    def _operand(
        self, role: str, operand: Node, lane: Node, width: int, staged: Sequence[StagedBox], first_map: int = 0
    ) -> list[str]:
        def start() -> VectorCode:
            return self._vector_code(lane, width, has_row=has_row)

        has_row, across = (
            role == "left" and not self.widths.left_along_rows,
            self.row if role == "left" else self.column,
        )
        parameters = f"{_COMMON}, {'const Row& row' if has_row else f'int {across}'}, int {self.depth}"
        if role == "left" and self.widths.copies_rows and (left := async_left(self.pattern)):
            return [*async_left_hooks(left, start, _COMMON, self.depth)]
        code, names, dtype = start(), staged_names(staged), self.pattern.dtype
        reads, hooks, roots = staged_reads(code, names), [], [operand]
        if role == "right" and self.widths.decodes_by_warp:
            roots += own_entries(operand, self.pattern.tile_vars)
        if staged:
            early, fetching = self._early(parameters, start(), roots, reads)
            reads, hooks = reads | early, [*self._copies(names, first_map), *fetching]
        packs, fetching = self._fetch(role, parameters, code, roots, reads)
        hooks += fetching
        code, along_depth = start(), lane is self.pattern.depth.var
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
            code.function.render(f"Pack<Operand, {width}> decode_{role}({parameters}, const {role.title()}Raw& raw)")
        )
        if self.widths.prefetches and role == "right":
            code = start()
            largest = max(
                code.runs(operand), key=lambda load: load.payload.element.size * code.count(load), default=None
            )
            code.function.line(f"return {code.address(largest) if largest else 'static_cast<Operand*>(nullptr)'};")
            hooks.append(code.function.render(f"auto right_address({parameters})"))
        if self.widths.copies and is_copyable(operand, lane, self.pattern):
            code = start()
            (mask, load), count = padding_of(operand), inside_depth if along_depth else str(width)
            count = count if mask is nodes.TRUE else f"{code.function.value(code.at_base(mask))} ? {count} : 0"
            code.function.line(f"return {code.source(load, count)};")
            hooks.append(code.function.render(f"Source<Operand> {role}_source({parameters})"))
        return hooks

    def epilogue(self, box: Box | None) -> list[str]:
        pattern, width, is_staged = self.pattern, self.widths.store, self.widths.stages_output
        parameters = f"{_COMMON}, const Row& row, int {self.column}"
        values = [pattern.store.value] * pattern.is_stored
        values += [one.group.term if one.group else one.store.value for one in pattern.followers]
        fetcher, code = (self._vector_code(pattern.column.var, width, has_row=True) for _ in range(2))
        packs, hooks = self._fetch("out", parameters, fetcher, [*values, *self.lane_guards * (not is_staged)])
        hooks.insert(0, f"using Out = {c_type(pattern.store.tensor.element)};")
        sums = {pattern.result: "sum"} | {second.result: "side" for second in (pattern.side, pattern.twin) if second}
        names = ["sum", "side"] if is_staged else sums.values()
        parameters += (
            "".join(f", const Pack<{'Total' if name == 'sum' else 'float'}, {width}>& {name}" for name in names)
            + ", const OutRaw& raw"
        )
        if is_staged:
            code.function.line(f"return {code.computed(pattern.store.value, F32, packs | sums)};")
            place = self._corner("out", box) if box else self._out_address()
            return [*hooks, code.function.render(f"Pack<float, {width}> value({parameters})"), place]
        code.function.line("if (!row.live) return;")
        if pattern.is_stored:
            code.store(pattern.store, self.lane_guards, packs | sums)
        if pattern.group_length:
            code.function.line("const Neighbours team;")
        for follower in pattern.followers:
            self._follow(code, follower, packs | sums)
        return [*hooks, code.function.render(f"void finish({parameters})")]

    def _out_address(self) -> str:
        function = self.function(has_row=True)
        function.know(self.pattern.column.var, self.column)
        function.line("return {} + ({});".format(*function.element(self.pattern.store.target)))
        return function.render(f"Out* out_address({_COMMON}, const Row& row, int {self.column})")

    def _follow(self, code: VectorCode, follower: Follower, packs: Mapping[Node, str]) -> None:
        function, store, group = code.function, follower.store, follower.group
        if group is None:
            guards, column = [*self.lane_guards, *store.guards], self.pattern.column.var
            with function.guarded(guard for guard in guards if column not in guard.free):
                code.store(store, [guard for guard in guards if column in guard.free], packs)
            return
        totals = Totals.start(function, group.how, group.term, code.lanes.width)
        totals.add(code, group.term, packs)
        totals.shared(function, group.result, group.length // code.lanes.width)
        store, leads = store.map(code.at_base), f"{self.column} % {group.length} == 0"
        write_element(function, store, store.guards, code.lanes.any_live, leads)


def _is_multiple(extent: Node, width: int) -> bool:
    return Polynomial.of(extent).divisor({}) % width == 0
