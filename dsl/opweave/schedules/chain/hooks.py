"""The `struct Op` of a chain: locate a tile and a row, load the three operands, score, and finish."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from ...analysis.access import run_along
from ...analysis.bounds import Facts
from ...analysis.boxes import Box
from ...analysis.chain import Chain
from ...analysis.polynomial import Polynomial
from ...analysis.prologue import first_written_key
from ...analysis.specialize import VECTOR_BYTES
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.names import Names, c_type
from ...codegen.row_hooks import simple_hook, unflatten
from ...codegen.structs import corner_of, declared, name_of, outermost_loads, struct
from ...codegen.vectors import VectorCode, lanes_of, write_element
from ...ir.dtypes import FP8, I8, U8, DType
from ...ir.nodes import ONE, ZERO, Node, add, find, make
from ...ir.program import Loop, Tensor
from ..loops.nest_hooks import write_point
from ..loops.nests import Nest

_COMMON = "const Args& args, const Tile& tile"


@dataclass(frozen=True)
class ChainShape:
    """What a skeleton asks of its hooks."""

    dtype: DType
    width: int
    counts: Mapping[str, Node]  # see `Sharing`
    scratch: Mapping[str, Tensor]
    codes: Mapping[str, Node]  # see `ChainForm.staged_codes`
    boxes: Mapping[str, Box] = field(default_factory=dict)  # of the operands that come through tensor maps
    prefetches_left: bool = False
    prologue: Sequence[Nest] = ()
    threads: int = 1


def operands_of(pattern: Chain) -> dict[str, tuple[Node, Loop]]:
    """Each one, and the loop that its vectors run along."""
    return {
        "left": (pattern.left, pattern.depth),
        "right": (pattern.right, pattern.depth),
        "value": (pattern.value, pattern.column),
        **({"second": (pattern.second, pattern.column)} if pattern.second else {}),
    }


def key_loads(pattern: Chain) -> list[Node]:
    """What all rows of a tile load for a key."""
    own = {pattern.key, *(loop.var for loop in pattern.rounds)}
    loads = outermost_loads([pattern.score, pattern.value_scale or ZERO], pattern.tile_vars | own)
    return [node for node in loads if node.free & own]


def is_copyable(operand: Node, loop: Loop, pattern: Chain) -> bool:
    """Whether it is a tensor's own 16-bit elements, in aligned lines."""
    is_own = operand.op == "load" and operand.payload.dtype == pattern.dtype and pattern.dtype.size == 2
    return is_own and _is_line(operand, loop, pattern)


@lru_cache(64)
def stored_codes(pattern: Chain) -> Mapping[str, Node]:
    """Those of the keys and the values that can wait in shared memory as their stored bytes, with their loads."""
    found = {name: _codes_of(*operands_of(pattern)[name], pattern) for name in ("right", "value")}
    return {name: load for name, load in found.items() if load}


def _codes_of(operand: Node, loop: Loop, pattern: Chain) -> Node | None:
    """Its load, if it is just a tensor's one-byte codes in such lines, and a 16-bit dtype holds those."""
    load = operand.args[0] if operand.op == "cast" and operand.payload == pattern.dtype else operand
    load = load.args[0] if load.op == "float" else load
    is_code = (
        load.op == "load"
        and load.payload.element in (*FP8, I8, U8)
        and not load.payload.refinement
        and pattern.dtype.size == 2
    )
    return load if is_code and _is_line(load, loop, pattern) else None


def _is_line(load: Node, loop: Loop, pattern: Chain) -> bool:
    """Whether the loop reads consecutive elements from an aligned one, all inside the tensor if that one is."""
    run, width = run_along(load, loop.var), VECTOR_BYTES // load.payload.element.size
    if not (run and run.contiguous and run.alignment(load.payload, loop.var, width) == width):
        return False
    is_straight = Polynomial.of(run.position).slope(loop.var) == 1 and sum(loop.var in at.free for at in load.args) == 1
    inside = make("le", ZERO, run.position), make("lt", run.position, run.room)
    return is_straight and all(map(pattern.facts.proves, inside))


def chain_hooks(pattern: Chain, arguments: Arguments, shape: ChainShape, *, has_operands: bool = True) -> str:
    hooks = _Hooks(pattern, arguments, shape)
    sections = [hooks.head(), hooks.segments(), hooks.tile(), hooks.row()]
    if has_operands:
        sections += [*map(hooks.operand, operands_of(pattern)), hooks.prologue(), hooks.key()]
    if pattern.factor or has_operands:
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
        later += [*self.lane_guards, *filter(None, [pattern.sink, pattern.value_scale, pattern.second])]
        tile_loads = outermost_loads([*later, *self.row_guards, pattern.first, pattern.last], tile_vars)
        row_loads = [node for node in outermost_loads(later, row_vars) if not node.free <= tile_vars]
        names = Names()
        self.tile_fields = {
            node: names.fresh(name_of(node)) for node in (*(one.var for one in pattern.tile_loops), *tile_loads)
        }
        self.row_fields = {
            node: names.fresh(name_of(node)) for node in (*(one.var for one in pattern.rows), *row_loads)
        }
        self.key_fields = {node: names.fresh(name_of(node)) for node in key_loads(pattern)}

    def head(self) -> Iterator[str]:
        pattern, shape, arguments = self.pattern, self.shape, self.arguments
        flags = {
            "SOFTMAX": pattern.is_softmax,
            "ONLY_SCALES": bool(pattern.factor),
            "TOP_MAY_LAG": pattern.top_may_lag,
            "SCALES_VALUES": bool(pattern.value_scale),
            "HAS_SINK": bool(pattern.sink),
            "SUMS_SCORES": not (pattern.is_softmax or pattern.has_values),
            "HAS_SECOND": bool(pattern.second),
            "HAS_ROUNDS": bool(pattern.rounds),
            "HAS_PROLOGUE": bool(shape.prologue),
            "SEGMENTED": bool(pattern.segments),
            "MAY_POUR": "pourers" in shape.counts,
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
        counts = {"batches": pattern.batch_count, "rows": pattern.row_count, **shape.counts}
        yield from (simple_hook(arguments, f"int {name}", count) for name, count in counts.items())
        for name, tensor in shape.scratch.items():
            address = arguments.field(tensor)
            yield f"OW_FN static {c_type(tensor.element)}* {name}(const Args& args) {{ return {address}; }}"

    def _copied(self, name: str) -> Node | None:
        """The load that an asynchronous copy can stand for."""
        operand, loop = operands_of(self.pattern)[name]
        is_plain = self.shape.dtype == self.pattern.dtype and is_copyable(operand, loop, self.pattern)
        return operand if is_plain else self.shape.codes.get(name)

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
        count, has_rounds = self.pattern.round_count, bool(self.pattern.rounds)
        values = [function.holds(self.tile_guards), *_values(function, self.tile_fields)]
        values += [f"u32({bare(function.value(make('max', count, ONE)))})", "0"] * has_rounds
        function.line(f"return {{{', '.join(values)}}};")
        members = ["bool live", *declared(self.tile_fields, function.type_of), *["u32 rounds, round"] * has_rounds]
        yield struct("Tile", members)
        yield function.render("Tile tile(const Args& args, int batch, int segment)")
        if has_rounds:
            known = count.payload if count.op == "const" else "tile.rounds"
            yield f"OW_FN static u32 rounds(const Tile& tile) {{ return {known}; }}"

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
        for node, name in self.tile_fields.items():
            function.know(node, f"tile.{name}")
        for node, name in self.row_fields.items() if has_row else ():
            function.know(node, f"row.{name}", "row.live" if node.op == "var" else None)
        if has_key:
            function.know(self.pattern.key, "key", "live")
            unflatten(function, self.pattern.rounds, "int(tile.round)")
        return function

    def _vector_code(self, function: Function, loop: Loop) -> VectorCode:
        return lanes_of(function, loop, self.shape.width, "place")

    def operand(self, name: str) -> Iterator[str]:
        """It is zero past its end, and for a row or a key that is not live."""
        (operand, loop), dtype, is_left = operands_of(self.pattern)[name], self.shape.dtype, name in ("left", "second")
        parameters = f"{_COMMON}, {'const Row& row' if is_left else 'int key, bool live'}"
        function = self._function(has_row=is_left, has_key=not is_left)
        if box := self.shape.boxes.get(name):
            yield self._corner(function, name, box)
        elif load := self._copied(name):
            address = lanes_of(function, loop, self.shape.width, "0").address(load)
            function.line(f"return {'row.' * is_left}live ? {address} : nullptr;")
            yield function.render(f"const {c_type(load.payload.element)}* {name}_line({parameters})")
        if name not in self.shape.boxes and (is_left or not self._copied(name)):
            code = self._vector_code(self._function(has_row=is_left, has_key=not is_left), loop)
            packs = code.fetch_all(operand)
            is_plain = operand in packs and operand.payload.dtype == dtype and code.count(operand) == self.shape.width
            value = packs[operand] if is_plain else code.computed(operand, dtype, packs)
            is_guarded = operand.op == "load" and operand in packs and code.lanes.whole
            is_guarded &= bool(operand.free & {self.pattern.key, *self.row_fields})
            count = f"{'row.' * is_left}live ? {loop.extent.payload} - place : 0"
            code.function.line(f"return {value if is_guarded else f'keep({value}, {count})'};")
            yield code.function.render(f"Pack<Operand, WIDTH> {name}({parameters}, int place)")
        if name == "left" and self.shape.prefetches_left and not self._copied(name):
            code = self._vector_code(function, loop)
            for load in code.runs(operand):
                function.line(f"prefetch_address({code.address(load)});")
            yield function.render(f"void prefetch_left({parameters}, int place)")

    def _corner(self, function: Function, name: str, box: Box) -> str:
        for loop in self.pattern.depth, self.pattern.column:
            function.know(loop.var, "place")
        if box.page:  # a box may start past the last key that there can be, and its page must not be looked up
            low, high = (function.value(end) for end in self.pattern.facts.ranges[self.pattern.key])
            function.line(f"const bool live = {low} <= key && key <= {high};")
        function.line(f"return {corner_of(function, box)};")
        return function.render(f"Corner<{len(box.axes)}> {name}_corner({_COMMON}, int key, int place)")

    def key(self) -> Iterator[str]:
        function = self._function(has_key=True)
        function.line(f"return {{{', '.join(_values(function, self.key_fields))}}};")
        yield "// What all rows load for a key. One lane loads it, and passes it on."
        yield struct("Key", declared(self.key_fields, function.type_of))
        yield function.render(f"Key key({_COMMON}, int key, bool live)")
        passed = ", ".join(f"shuffle(own.{name}, lane)" for name in self.key_fields.values())
        yield f"OW_FN static Key key_of_lane(const Key& own, int lane) {{ return {{{passed}}}; }}"
        if scale := self.pattern.value_scale:
            signature = f"float value_scale({_COMMON}, const Key& loaded, int key, bool live)"
            yield _returning(self._with_loaded_key(has_row=False), scale, signature)

    def _with_loaded_key(self, *, has_row: bool) -> Function:
        function = self._function(has_row=has_row, has_key=True)
        for node, name in self.key_fields.items():
            function.know(node, f"loaded.{name}")
        return function

    def score(self) -> Iterator[str]:
        pattern = self.pattern
        if pattern.factor:
            yield _returning(self._function(), pattern.factor, f"float factor({_COMMON})")
        else:
            function = self._with_loaded_key(has_row=True)
            function.know(pattern.dot, "dot")
            function.know(pattern.second_dot, "second_dot")
            for power in find("exp", pattern.score) if pattern.rounds_weights and not pattern.is_softmax else ():
                if pattern.dot in power.free or pattern.second_dot in power.free:
                    _define_quickly(function, power, pattern.score)
            dots = "float dot" + ", float second_dot" * bool(pattern.second)
            signature = f"float score({_COMMON}, const Row& row, const Key& loaded, int key, bool live, {dots})"
            yield _returning(function, pattern.score, signature)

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


def _define_quickly(function: Function, power: Node, score: Node) -> None:
    """An exp() as a softmax's own weights have it. One inside a reduction stays as it is."""
    if power.free <= score.free:
        name = function.names.fresh("exp")
        function.line(f"const float {name} = power_of_two({function.value(power.args[0])} * LOG2_E);")
        function.know(power, name)


def _values(function: Function, fields: Mapping[Node, str]) -> list[str]:
    return [f"{function.type_of(node)}({bare(function.value(node))})" for node in fields]


def _returning(function: Function, value: Node, signature: str) -> str:
    function.line(f"return {bare(function.value(value))};")
    return function.render(signature)
