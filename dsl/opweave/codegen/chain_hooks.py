"""The `struct Op` of a chain: locate a tile and a row, load the three operands, score, and finish."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..analysis.access import run_along
from ..analysis.bounds import Facts
from ..analysis.boxes import Box
from ..analysis.chain import Chain
from ..analysis.prologue import first_written_key
from ..ir.dtypes import DType
from ..ir.nodes import ONE, Node, add, make
from ..ir.program import Loop, Tensor
from .arguments import Arguments
from .function import Function, bare
from .loop_hooks import Nest, write_point
from .names import Names, c_type
from .row_hooks import simple_hook, unflatten
from .staged_hooks import corner_of
from .structs import declared, name_of, outermost_loads, struct
from .vectors import VectorCode, lanes_of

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
    prologue: Sequence[Nest] = ()
    threads: int = 1


def operands_of(form: Chain) -> dict[str, tuple[Node, Loop]]:
    """Each one, and the loop that its vectors run along."""
    return {"left": (form.left, form.depth), "right": (form.right, form.depth), "value": (form.value, form.column)}


def is_copyable(operand: Node, loop: Loop, dtype: DType) -> bool:
    """Whether it is a tensor's own 16-bit elements, in aligned runs of 16 bytes."""
    is_own = operand.op == "load" and operand.payload.dtype == dtype and dtype.size == 2
    run = run_along(operand, loop.var) if is_own else None
    return bool(run and run.contiguous and run.alignment(operand.payload, loop.var, 8) == 8)


def chain_hooks(form: Chain, arguments: Arguments, shape: ChainShape, *, only_merges: bool = False) -> str:
    hooks = _Hooks(form, arguments, shape)
    sections = [hooks.head(), hooks.tile(), hooks.row()]
    if not only_merges:
        sections += [*map(hooks.operand, operands_of(form)), hooks.score(), hooks.prologue()]
    return "\n\n".join(filter(None, map("\n".join, [*sections, hooks.epilogue()])))


class _Hooks:
    def __init__(self, form: Chain, arguments: Arguments, shape: ChainShape) -> None:
        self.form, self.arguments, self.shape = form, arguments, shape
        guards, tile_vars = form.store.guards, form.tile_vars
        row_vars = tile_vars | {loop.var for loop in form.rows}
        self.tile_guards = [guard for guard in guards if guard.free <= tile_vars]
        self.row_guards = [guard for guard in guards if guard.free <= row_vars and not guard.free <= tile_vars]
        self.lane_guards = [guard for guard in guards if not guard.free <= row_vars]
        later = [form.left, form.right, form.value, form.score, form.store.value, *form.store.indices]
        later += [*self.lane_guards, *filter(None, [form.sink])]
        tile_loads = outermost_loads([*later, *self.row_guards, form.first, form.last], tile_vars)
        row_loads = [node for node in outermost_loads(later, row_vars) if not node.free <= tile_vars]
        names = Names()
        self.tile_fields = {
            node: names.fresh(name_of(node)) for node in (*(one.var for one in form.batch), *tile_loads)
        }
        self.row_fields = {node: names.fresh(name_of(node)) for node in (*(one.var for one in form.rows), *row_loads)}

    def head(self) -> Iterator[str]:
        form, shape, arguments = self.form, self.shape, self.arguments
        flags = {
            "SOFTMAX": form.is_softmax,
            "ONLY_SCALES": bool(form.factor),
            "HAS_SINK": bool(form.sink),
            "HAS_PROLOGUE": bool(shape.prologue),
            **{f"{name.upper()}_COPIES": is_copyable(*pair, shape.dtype) for name, pair in operands_of(form).items()},
        }
        depth, columns = form.depth.extent.payload, form.column.extent.payload
        yield f"using Operand = {c_type(shape.dtype)};"
        yield f"static constexpr int DEPTH = {depth}, COLUMNS = {columns}, WIDTH = {shape.width};"
        yield from (f"static constexpr bool {name} = {str(flag).lower()};" for name, flag in flags.items())
        counts = {"batches": form.batch_count, "rows": form.row_count, "band": shape.band}
        counts |= {"parts": shape.parts, "filling_parts": shape.filling_parts}
        yield from (simple_hook(arguments, f"int {name}", count) for name, count in counts.items())
        yield f"OW_FN static float* partials(const Args& args) {{ return {arguments.field(shape.partials)}; }}"

    def tile(self) -> Iterator[str]:
        function = Function(self.arguments, self.form.facts)
        unflatten(function, self.form.batch, "batch")
        function.line(
            f"return {{{', '.join([function.holds(self.tile_guards), *_values(function, self.tile_fields)])}}};"
        )
        yield struct("Tile", ["bool live", *declared(self.tile_fields, function.type_of)])
        yield function.render("Tile tile(const Args& args, int batch)")

    def row(self) -> Iterator[str]:
        form, function = self.form, self._function(is_live=False)
        unflatten(function, form.rows, "index")
        for loop in form.rows:
            function.know(loop.var, function.value(loop.var), "inside")
        function.line(f"const bool live = {function.holds(self.row_guards, 'inside')};")
        low, high = form.facts.ranges[form.key]
        bounds = [self._between(function, bound, low, add(high, ONE)) for bound in (form.first, form.last)]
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
        function = Function(self.arguments, self.form.facts.given(self.tile_guards * is_live))
        for node, field in self.tile_fields.items():
            function.know(node, f"tile.{field}")
        for node, field in self.row_fields.items() if has_row else ():
            function.know(node, f"row.{field}", "row.live" if node.op == "var" else None)
        if has_key:
            function.know(self.form.key, "key", "live")
        return function

    def _vector_code(self, function: Function, loop: Loop) -> VectorCode:
        return lanes_of(function, loop, self.shape.width, "place")

    def operand(self, name: str) -> Iterator[str]:
        """It is zero past its end, and for a row or a key that is not live."""
        (operand, loop), dtype, is_left = operands_of(self.form)[name], self.shape.dtype, name == "left"
        if box := self.shape.boxes.get(name):
            function = self._function(has_key=True)
            function.know(loop.var, "place")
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
        is_guarded &= bool(operand.free & {self.form.key, *self.row_fields})
        code.function.line(f"return {value if is_guarded else f'keep({value}, {count})'};")
        yield code.function.render(f"Pack<Operand, WIDTH> {name}({parameters})")
        if is_copyable(operand, loop, dtype):
            code = self._vector_code(self._function(has_row=is_left, has_key=not is_left), loop)
            code.function.line(f"return {code.source(operand, count)};")
            yield code.function.render(f"Source<Operand> {name}_source({parameters})")

    def score(self) -> Iterator[str]:
        form = self.form
        if form.factor:
            yield _returning(self._function(), form.factor, f"float factor({_COMMON})")
        else:
            function = self._function(has_row=True, has_key=True)
            function.know(form.dot, "dot")
            yield _returning(
                function, form.score, f"float score({_COMMON}, const Row& row, int key, bool live, float dot)"
            )

    def prologue(self) -> Iterator[str]:
        """Each store starts at a warp of its own, so that their loads are in flight together."""
        form, nests, threads = self.form, self.shape.prologue, self.shape.threads
        if not nests:
            return
        function = Function(self.arguments, Facts().within(*form.batch))
        unflatten(function, form.batch, "batch")
        function.line("int start = thread_index();")
        for nest in nests:
            with function.block("", fence=True):
                function.line(f"const int points = {bare(function.value(nest.points))};")
                with function.block(f"for (int at = start; at < points; at += {threads})", pragma="unroll 1"):
                    write_point(function, nest, "at")
                function.line(f"start = (start + {threads} - (points + 31) / 32 * 32 % {threads}) % {threads};")
        yield function.render("void prologue(const Args& args, int batch)")
        function, (low, high) = self._function(), form.facts.ranges[form.key]
        fresh = first_written_key([nest.store for nest in nests], form)
        function.line(f"return {self._between(function, fresh, low, add(high, ONE))};")
        yield function.render(f"int first_written_key({_COMMON})")

    def epilogue(self) -> Iterator[str]:
        form = self.form
        if form.sink:
            yield _returning(self._function(has_row=True), form.sink, f"float sink({_COMMON}, const Row& row)")
        code = self._vector_code(self._function(has_row=True), form.column)
        code.store(form.store, self.lane_guards, code.fetch_all(form.store.value) | {form.result: "sum"})
        yield code.function.render(f"void finish({_COMMON}, const Row& row, int place, const Pack<float, WIDTH>& sum)")


def _values(function: Function, fields: Mapping[Node, str]) -> list[str]:
    return [f"{function.type_of(node)}({bare(function.value(node))})" for node in fields]


def _returning(function: Function, value: Node, signature: str) -> str:
    function.line(f"return {bare(function.value(value))};")
    return function.render(signature)
