"""The `struct Op` of a gather: locate a point, count a list, work out an item, load its row, and finish."""

from __future__ import annotations

from collections.abc import Iterator

from ..analysis.access import is_contiguous
from ..analysis.gather import Gather
from ..analysis.polynomial import Polynomial
from ..ir import nodes
from ..ir.dtypes import F32
from ..ir.nodes import ONE, TRUE, ZERO, Node, find, make, substitute, walk
from .arguments import Arguments
from .function import Function, bare
from .loop_hooks import write_reduction
from .names import Names
from .row_hooks import simple_hook, unflatten
from .structs import declared, name_of, outermost_loads, struct
from .vectors import Lanes, VectorCode

_COMMON = "const Args& args, const Point& point"


def gather_hooks(form: Gather, arguments: Arguments, width: int, chunks: Node) -> str:
    """A point's columns go in so many `chunks`, and in vectors of `width`."""
    hooks = _Hooks(form, arguments, width)
    head = [
        f"static constexpr int WIDTH = {width};",
        f"static constexpr bool ONE_LIST = {str(form.lists.extent is ONE).lower()};",
        simple_hook(arguments, "int points", form.point_count),
        simple_hook(arguments, "int chunks", chunks),
    ]
    return "\n\n".join(map("\n".join, [head, hooks.point(), hooks.item(), hooks.value(), hooks.finish()]))


def _of_one_item(value: Node, column: Node, own: frozenset[Node]) -> list[Node]:
    """The largest parts of a value that vary with the item and not with the column. They are worked out once."""
    parts = (
        [arg for node in walk(value) if column in node.free for arg in node.args] if column in value.free else [value]
    )
    return [node for node in walk(value) if node in parts and node.free & own and column not in node.free]


class _Hooks:
    def __init__(self, form: Gather, arguments: Arguments, width: int) -> None:
        self.form, self.arguments, self.width = form, arguments, width
        variables, own = [loop.var for loop in form.points], (form.lists.var, form.items.var)
        self.guards = [guard for guard in form.store.guards if form.column.var not in guard.free]
        self.lane_guards = [guard for guard in form.store.guards if form.column.var in guard.free]
        later = form.items.extent, form.live, form.weight, form.value, form.store.value, *form.store.indices
        names = Names()
        self.point_fields = {
            node: names.fresh(name_of(node)) for node in (*variables, *outermost_loads(later, frozenset(variables)))
        }
        carried = _of_one_item(form.value, form.column.var, frozenset(own))
        self.item_fields = {node: names.fresh(name_of(node)) for node in carried}

    def _function(self) -> Function:
        function = Function(self.arguments, self.form.facts.given(self.guards))
        for node, field in self.point_fields.items():
            function.know(node, f"point.{field}")
        return function

    def point(self) -> Iterator[str]:
        form, function = self.form, Function(self.arguments, self.form.facts)
        unflatten(function, form.points, "index")
        values = [function.holds(self.guards), f"int({function.count(form.lists.extent)})"]
        values += [f"{function.type_of(node)}({bare(function.value(node))})" for node in self.point_fields]
        function.line(f"return {{{', '.join(values)}}};")
        yield struct("Point", ["bool live", "int lists", *declared(self.point_fields, function.type_of)])
        yield function.render("Point point(const Args& args, int index)")
        function = self._function()
        function.know(form.lists.var, "list")
        function.line(f"return {function.count(make('max', form.items.extent, ZERO))};")
        yield function.render(f"int length({_COMMON}, int list)")

    def item(self) -> Iterator[str]:
        form, function = self.form, self._function()
        function.know(form.lists.var, "list")
        function.know(form.items.var, "at")
        if find("reduce", form.live, form.weight):
            function.line("const Alone team;")
        if form.live is not TRUE:
            function.line(f"if (!({bare(self._with_wide_sums(function, form.live))})) return {{}};")
        values = ["true", f"float({bare(self._with_wide_sums(function, form.weight))})"]
        values += [f"{function.type_of(node)}({bare(function.value(node))})" for node in self.item_fields]
        function.line(f"return {{{', '.join(values)}}};")
        yield struct("Item", ["bool live", "float weight", *declared(self.item_fields, function.type_of)])
        yield function.render(f"Item item({_COMMON}, int list, int at)")
        weight = bare(function.value(form.weight)) if form.weight.op == "const" else "shuffle(own.weight, lane)"
        moved = ", ".join([weight, *(f"shuffle(own.{field}, lane)" for field in self.item_fields.values())])
        yield f"OW_FN static Item item_of(const Item& own, int lane, bool live) {{ return {{live, {moved}}}; }}"

    def _with_wide_sums(self, function: Function, root: Node) -> str:
        for reduction in find("reduce", root):
            is_ready = all(map(function.knows, reduction.free)) and not function.knows(reduction)
            if is_ready and is_contiguous(reduction):
                write_reduction(function, reduction, 1, self.width)
        return function.value(root)

    def _vector_code(self, function: Function, last: str) -> VectorCode:
        is_whole = Polynomial.of(self.form.column.extent).divisor({}) % self.width == 0
        return VectorCode(function, Lanes(self.form.column.var, self.width, "place", last, whole=is_whole))

    def value(self) -> Iterator[str]:
        """It is zero for an item that is not live."""
        form, function = self.form, self._function()
        variables = {node: nodes.var(kind=node.kind) for node in self.item_fields}
        for node, field in self.item_fields.items():
            function.know(variables[node], f"item.{field}")
        operand = substitute(form.value, variables)
        function.line(f"const int last = item.live ? {function.value(form.column.extent)} : 0;")
        code = self._vector_code(function, "last")
        value = code.computed(operand, F32, packs := code.fetch_all(operand))
        function.line(f"return {value if operand in packs else f'keep({value}, last - place)'};")
        yield function.render(f"Pack<float, WIDTH> value({_COMMON}, const Item& item, int place)")

    def finish(self) -> Iterator[str]:
        form, function = self.form, self._function()
        code = self._vector_code(function, function.value(form.column.extent))
        code.store(form.store, self.lane_guards, code.fetch_all(form.store.value) | {form.result: "sum"})
        yield function.render(f"void finish({_COMMON}, int place, const Pack<float, WIDTH>& sum)")
