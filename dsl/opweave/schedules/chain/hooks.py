"""The `struct Op` of a chain: locate a tile and a row, load the three operands, score, and finish."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ...analysis.access import run_along
from ...analysis.bounds import Facts
from ...analysis.boxes import Box
from ...analysis.chain import Chain
from ...analysis.prologue import first_written_key
from ...analysis.specialize import VECTOR_BYTES
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.names import Names, c_type
from ...codegen.row_hooks import simple_hook, unflatten
from ...codegen.structs import corner_of, declared, name_of, outermost_loads, struct
from ...codegen.vectors import VectorCode, lanes_of, write_element
from ...ir.dtypes import FP8, DType
from ...ir.nodes import ONE, Node, add, make
from ...ir.program import Loop, Tensor
from ..loops.nest_hooks import write_point
from ..loops.nests import Nest

_COMMON = "const Args& args, const Tile& tile"


@dataclass(frozen=True)
class ChainShape:
    """What a skeleton asks of its hooks."""

    dtype: DType
    width: int
    filling_parts: Node  # into which a tile's keys are split, unless they are long
    parts: Node
    band: Node  # batch points whose tiles take turns
    partials: Tensor
    boxes: Mapping[str, Box]  # of the operands that come through tensor maps
    codes: Mapping[str, Node]  # see `ChainForm.staged_codes`
    prologue: Sequence[Nest] = ()
    threads: int = 1


def operands_of(pattern: Chain) -> dict[str, tuple[Node, Loop]]:
    """Each one, and the loop that its vectors run along."""
    return {
        "left": (pattern.left, pattern.depth),
        "right": (pattern.right, pattern.depth),
        "value": (pattern.value, pattern.column),
    }


def is_copyable(operand: Node, loop: Loop, dtype: DType) -> bool:
    """Whether it is a tensor's own 16-bit elements, in aligned runs of 16 bytes."""
    is_own = operand.op == "load" and operand.payload.dtype == dtype and dtype.size == 2
    return is_own and _has_aligned_runs(operand, loop)


def codes_of(operand: Node, loop: Loop, dtype: DType) -> Node | None:
    """Its load, if it is just a tensor's one-byte floats in such runs, and a 16-bit dtype holds those."""
    load = operand.args[0] if operand.op == "cast" and operand.payload == dtype else operand
    is_code = load.op == "load" and load.payload.element in FP8 and dtype.size == 2
    return load if is_code and _has_aligned_runs(load, loop) else None


def _has_aligned_runs(load: Node, loop: Loop) -> bool:
    run, width = run_along(load, loop.var), VECTOR_BYTES // load.payload.element.size
    return bool(run and run.contiguous and run.alignment(load.payload, loop.var, width) == width)


def chain_hooks(pattern: Chain, arguments: Arguments, shape: ChainShape, *, only_merges: bool = False) -> str:
    hooks = _Hooks(pattern, arguments, shape)
    sections = [hooks.head(), hooks.segments(), hooks.tile(), hooks.row()]
    if not only_merges:
        sections += [*map(hooks.operand, operands_of(pattern)), hooks.prologue()]
    if pattern.factor or not only_merges:
        sections.append(hooks.score())
    return "\n\n".join(filter(None, map("\n".join, [*sections, hooks.epilogue()])))


class _Hooks:
    def __init__(self, pattern: Chain, arguments: Arguments, shape: ChainShape) -> None:
        self.pattern, self.arguments, self.shape = pattern, arguments, shape
        guards, tile_vars = pattern.store.guards, pattern.tile_vars
        row_vars = tile_vars | {loop.var for loop in pattern.rows}
        self.tile_guards = [guard for guard in guards if guard.free <= tile_vars]
        self.row_guards = [guard for guard in guards if guard.free <= row_vars and not guard.free <= tile_vars]
        self.lane_guards = [guard for guard in guards if not guard.free <= row_vars]
        later = [pattern.left, pattern.right, pattern.value, pattern.score, pattern.store.value, *pattern.store.indices]
        later += [*self.lane_guards, *filter(None, [pattern.sink])]
        tile_loads = outermost_loads([*later, *self.row_guards, pattern.first, pattern.last], tile_vars)
        row_loads = [node for node in outermost_loads(later, row_vars) if not node.free <= tile_vars]
        names = Names()
        self.tile_fields = {
            node: names.fresh(name_of(node)) for node in (*(one.var for one in pattern.tile_loops), *tile_loads)
        }
        self.row_fields = {
            node: names.fresh(name_of(node)) for node in (*(one.var for one in pattern.rows), *row_loads)
        }

    def head(self) -> Iterator[str]:
        pattern, shape, arguments = self.pattern, self.shape, self.arguments
        flags = {
            "SOFTMAX": pattern.is_softmax,
            "ONLY_SCALES": bool(pattern.factor),
            "HAS_SINK": bool(pattern.sink),
            "HAS_PROLOGUE": bool(shape.prologue),
            "SEGMENTED": bool(pattern.segments),
            "MAY_LEAVE_GAPS": pattern.may_leave_gaps,
            **{f"{name.upper()}_COPIES": bool(self._copied(name)) for name in operands_of(pattern)},
        }
        depth, columns = pattern.depth.extent.payload, pattern.column.extent.payload
        yield f"using Operand = {c_type(shape.dtype)};"
        for name in ("right", "value"):
            stored = c_type(shape.codes[name].payload.element) if name in shape.codes else "Operand"
            yield f"using Stored{name.title()} = {stored};"
        yield f"static constexpr int DEPTH = {depth}, COLUMNS = {columns}, WIDTH = {shape.width};"
        yield from (f"static constexpr bool {name} = {str(flag).lower()};" for name, flag in flags.items())
        counts = {"batches": pattern.batch_count, "rows": pattern.row_count, "band": shape.band}
        counts |= {"parts": shape.parts, "filling_parts": shape.filling_parts}
        yield from (simple_hook(arguments, f"int {name}", count) for name, count in counts.items())
        yield f"OW_FN static float* partials(const Args& args) {{ return {arguments.field(shape.partials)}; }}"

    def _copied(self, name: str) -> Node | None:
        """The load that an asynchronous copy can stand for."""
        operand, loop = operands_of(self.pattern)[name]
        return operand if is_copyable(operand, loop, self.shape.dtype) else self.shape.codes.get(name)

    def segments(self) -> Iterator[str]:
        if not (segments := self.pattern.segments):
            return
        yield simple_hook(self.arguments, "int segments", segments.loop.extent)
        yield simple_hook(self.arguments, "int rows_of_a_position", self.pattern.rows_of_a_position)
        function = Function(self.arguments, Facts())
        function.line(f"return {function.segment_call('first_segment_where', segments.tensor, 'test')};")
        yield "template <class Test>"
        yield function.render("Segment segment(const Args& args, Test test)")

    def tile(self) -> Iterator[str]:
        function = Function(self.arguments, self.pattern.facts)
        unflatten(function, self.pattern.batch, "batch")
        if self.pattern.segments:
            function.know(self.pattern.segments.loop.var, "segment")
        function.line(
            f"return {{{', '.join([function.holds(self.tile_guards), *_values(function, self.tile_fields)])}}};"
        )
        yield struct("Tile", ["bool live", *declared(self.tile_fields, function.type_of)])
        yield function.render("Tile tile(const Args& args, int batch, int segment)")

    def row(self) -> Iterator[str]:
        pattern, function = self.pattern, self._function(is_live=False)
        unflatten(function, pattern.rows, "index")
        for loop in pattern.rows:
            function.know(loop.var, function.value(loop.var), "inside")
        function.line(f"const bool live = {function.holds(self.row_guards, 'inside')};")
        low, high = pattern.facts.ranges[pattern.key]
        bounds = [self._between(function, bound, low, add(high, ONE)) for bound in (pattern.first, pattern.last)]
        values = ["live", *(f"live ? {bound} : 0" for bound in bounds), *_values(function, self.row_fields)]
        function.line(f"return {{{', '.join(values)}}};")
        yield "// Its keys are [first, last)."
        yield struct("Row", ["bool live", "int first, last", *declared(self.row_fields, function.type_of)])
        yield function.render(f"Row row({_COMMON}, int index, bool inside)")

    @staticmethod
    def _between(function: Function, value: Node, low: Node, high: Node) -> str:
        value = value if function.facts.proves(make("le", value, high)) else make("min", value, high)
        value = value if function.facts.proves(make("le", low, value)) else make("max", value, low)
        return f"int({bare(function.value(value))})"

    def _function(self, *, has_row: bool = False, has_key: bool = False, is_live: bool = True) -> Function:
        """A dead tile has no live rows and no keys, so only `row` has to bear one."""
        function = Function(self.arguments, self.pattern.facts.given(self.tile_guards * is_live))
        for node, field in self.tile_fields.items():
            function.know(node, f"tile.{field}")
        for node, field in self.row_fields.items() if has_row else ():
            function.know(node, f"row.{field}", "row.live" if node.op == "var" else None)
        if has_key:
            function.know(self.pattern.key, "key", "live")
        return function

    def _vector_code(self, function: Function, loop: Loop) -> VectorCode:
        return lanes_of(function, loop, self.shape.width, "place")

    def operand(self, name: str) -> Iterator[str]:
        """It is zero past its end, and for a row or a key that is not live."""
        (operand, loop), dtype, is_left = operands_of(self.pattern)[name], self.shape.dtype, name == "left"
        if box := self.shape.boxes.get(name):
            function = self._function(has_key=True)
            function.know(loop.var, "place")
            if box.page:  # a box may start past the last key that there can be, and its page must not be looked up
                low, high = (function.value(end) for end in self.pattern.facts.ranges[self.pattern.key])
                function.line(f"const bool live = {low} <= key && key <= {high};")
            function.line(f"return {corner_of(function, box)};")
            yield function.render(f"Corner<{len(box.axes)}> {name}_corner({_COMMON}, int key, int place)")
            return
        code = self._vector_code(self._function(has_row=is_left, has_key=not is_left), loop)
        parameters = f"{_COMMON}, {'const Row& row' if is_left else 'int key, bool live'}, int place"
        count = f"{'row.' * is_left}live ? {loop.extent.payload} - place : 0"
        packs = code.fetch_all(operand)
        is_plain = operand in packs and operand.payload.dtype == dtype and code.count(operand) == self.shape.width
        value = packs[operand] if is_plain else code.computed(operand, dtype, packs)
        is_guarded = operand.op == "load" and operand in packs and code.lanes.whole
        is_guarded &= bool(operand.free & {self.pattern.key, *self.row_fields})
        code.function.line(f"return {value if is_guarded else f'keep({value}, {count})'};")
        yield code.function.render(f"Pack<Operand, WIDTH> {name}({parameters})")
        if load := self._copied(name):
            function, element = self._function(has_row=is_left, has_key=not is_left), load.payload.element
            code = lanes_of(function, loop, max(self.shape.width, VECTOR_BYTES // element.size), "place")
            function.line(f"return {code.source(load, count)};")
            yield function.render(f"Source<{c_type(element)}> {name}_source({parameters})")

    def score(self) -> Iterator[str]:
        pattern = self.pattern
        if pattern.factor:
            yield _returning(self._function(), pattern.factor, f"float factor({_COMMON})")
        else:
            function = self._function(has_row=True, has_key=True)
            function.know(pattern.dot, "dot")
            yield _returning(
                function, pattern.score, f"float score({_COMMON}, const Row& row, int key, bool live, float dot)"
            )

    def prologue(self) -> Iterator[str]:
        """Each store starts at a warp of its own, so that their loads are in flight together."""
        pattern, nests, threads = self.pattern, self.shape.prologue, self.shape.threads
        if not nests:
            return
        function = Function(self.arguments, Facts().within(*pattern.batch))
        unflatten(function, pattern.batch, "batch")
        function.line("int start = thread_index();")
        for nest in nests:
            with function.block("", fence=True):
                function.line(f"const int points = {bare(function.value(nest.points))};")
                with function.block(f"for (int at = start; at < points; at += {threads})", pragma="unroll 1"):
                    write_point(function, nest, "at")
                function.line(f"start = (start + {threads} - (points + 31) / 32 * 32 % {threads}) % {threads};")
        yield function.render("void prologue(const Args& args, int batch)")
        function, (low, high) = self._function(), pattern.facts.ranges[pattern.key]
        fresh = first_written_key([nest.store for nest in nests], pattern)
        function.line(f"return {self._between(function, fresh, low, add(high, ONE))};")
        yield function.render(f"int first_written_key({_COMMON})")

    def epilogue(self) -> Iterator[str]:
        pattern = self.pattern
        if pattern.sink:
            yield _returning(self._function(has_row=True), pattern.sink, f"float sink({_COMMON}, const Row& row)")
        code = self._vector_code(self._function(has_row=True), pattern.column)
        function, of_rows = code.function, [replace(pattern.store, guards=())] * (not pattern.has_values)
        function.know(pattern.top, "statistics.top")
        function.know(pattern.total, "statistics.total")
        if pattern.has_values:
            code.store(pattern.store, self.lane_guards, code.fetch_all(pattern.store.value) | {pattern.result: "sum"})
        for store in (*of_rows, *pattern.statistics):
            with function.block("if (place == 0)", fence=True):
                write_element(function, store, [guard for guard in store.guards if guard not in pattern.store.guards])
        parameters = "const Row& row, int place, const Pack<float, WIDTH>& sum, Statistics statistics"
        yield function.render(f"void finish({_COMMON}, {parameters})")


def _values(function: Function, fields: Mapping[Node, str]) -> list[str]:
    return [f"{function.type_of(node)}({bare(function.value(node))})" for node in fields]


def _returning(function: Function, value: Node, signature: str) -> str:
    function.line(f"return {bare(function.value(value))};")
    return function.render(signature)
