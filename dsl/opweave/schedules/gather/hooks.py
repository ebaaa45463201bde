"""The `struct Op` of a gather: locate a point, count a list, work out an item, load its row, and finish."""

from __future__ import annotations

from collections.abc import Iterator

from ...analysis.access import is_contiguous
from ...analysis.gather import Gather
from ...analysis.polynomial import Polynomial
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.names import Names
from ...codegen.row_hooks import simple_hook, unflatten
from ...codegen.structs import declared, name_of, outermost_loads, struct
from ...codegen.sweeps import write_reduction_alone
from ...codegen.vectors import Lanes, VectorCode
from ...ir import nodes
from ...ir.dtypes import F32
from ...ir.nodes import ONE, TRUE, ZERO, Node, find, make, substitute, walk

_COMMON = "const Args& args, const Point& point"


def gather_hooks(pattern: Gather, arguments: Arguments, width: int, chunks: Node) -> str:
    """A point's columns go in so many `chunks`, and in vectors of `width`."""
    hooks = _Hooks(pattern, arguments, width)
    head = [
        f"static constexpr int WIDTH = {width};",
        f"static constexpr bool ONE_LIST = {str(pattern.lists.extent is ONE).lower()};",
        simple_hook(arguments, "int points", pattern.point_count),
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
    def __init__(self, pattern: Gather, arguments: Arguments, width: int) -> None:
        self.pattern, self.arguments, self.width = pattern, arguments, width
        variables, own = [loop.var for loop in pattern.points], (pattern.lists.var, pattern.items.var)
        self.guards = [guard for guard in pattern.store.guards if pattern.column.var not in guard.free]
        self.lane_guards = [guard for guard in pattern.store.guards if pattern.column.var in guard.free]
        later = (
            pattern.items.extent,
            pattern.live,
            pattern.weight,
            pattern.value,
            pattern.store.value,
            *pattern.store.indices,
        )
        names = Names()
        self.point_fields = {
            node: names.fresh(name_of(node)) for node in (*variables, *outermost_loads(later, frozenset(variables)))
        }
        carried = _of_one_item(pattern.value, pattern.column.var, frozenset(own))
        self.item_fields = {node: names.fresh(name_of(node)) for node in carried}

    def _function(self) -> Function:
        function = Function(self.arguments, self.pattern.facts.given(self.guards))
        for node, field in self.point_fields.items():
            function.know(node, f"point.{field}")
        return function

    def point(self) -> Iterator[str]:
        pattern, function = self.pattern, Function(self.arguments, self.pattern.facts)
        unflatten(function, pattern.points, "index")
        values = [function.holds(self.guards), f"int({function.count(pattern.lists.extent)})"]
        values += [f"{function.type_of(node)}({bare(function.value(node))})" for node in self.point_fields]
        function.line(f"return {{{', '.join(values)}}};")
        yield struct("Point", ["bool live", "int lists", *declared(self.point_fields, function.type_of)])
        yield function.render("Point point(const Args& args, int index)")
        function = self._function()
        function.know(pattern.lists.var, "list")
        function.line(f"return {function.count(make('max', pattern.items.extent, ZERO))};")
        yield function.render(f"int length({_COMMON}, int list)")

    def item(self) -> Iterator[str]:
        pattern, function = self.pattern, self._function()
        function.know(pattern.lists.var, "list")
        function.know(pattern.items.var, "at")
        if find("reduce", pattern.live, pattern.weight):
            function.line("const Alone team;")
        if pattern.live is not TRUE:
            function.line(f"if (!({bare(self._with_wide_sums(function, pattern.live))})) return {{}};")
        values = ["true", f"float({bare(self._with_wide_sums(function, pattern.weight))})"]
        values += [f"{function.type_of(node)}({bare(function.value(node))})" for node in self.item_fields]
        function.line(f"return {{{', '.join(values)}}};")
        yield struct("Item", ["bool live", "float weight", *declared(self.item_fields, function.type_of)])
        yield function.render(f"Item item({_COMMON}, int list, int at)")
        weight = bare(function.value(pattern.weight)) if pattern.weight.op == "const" else "shuffle(own.weight, lane)"
        moved = ", ".join([weight, *(f"shuffle(own.{field}, lane)" for field in self.item_fields.values())])
        yield f"OW_FN static Item item_of(const Item& own, int lane, bool live) {{ return {{live, {moved}}}; }}"

    def _with_wide_sums(self, function: Function, root: Node) -> str:
        for reduction in find("reduce", root):
            is_ready = all(map(function.knows, reduction.free)) and not function.knows(reduction)
            if is_ready and is_contiguous(reduction):
                write_reduction_alone(function, reduction, self.width)
        return function.value(root)

    def _vector_code(self, function: Function, last: str) -> VectorCode:
        is_whole = Polynomial.of(self.pattern.column.extent).divisor({}) % self.width == 0
        return VectorCode(function, Lanes(self.pattern.column.var, self.width, "place", last, whole=is_whole))

    def value(self) -> Iterator[str]:
        """It is zero for an item that is not live."""
        pattern, function = self.pattern, self._function()
        variables = {node: nodes.var(kind=node.kind) for node in self.item_fields}
        for node, field in self.item_fields.items():
            function.know(variables[node], f"item.{field}")
        operand = substitute(pattern.value, variables)
        function.line(f"const int last = item.live ? {function.value(pattern.column.extent)} : 0;")
        code = self._vector_code(function, "last")
        value = code.computed(operand, F32, packs := code.fetch_all(operand))
        function.line(f"return {value if operand in packs else f'keep({value}, last - place)'};")
        yield function.render(f"Pack<float, WIDTH> value({_COMMON}, const Item& item, int place)")

    def finish(self) -> Iterator[str]:
        pattern, function = self.pattern, self._function()
        code = self._vector_code(function, function.value(pattern.column.extent))
        code.store(pattern.store, self.lane_guards, code.fetch_all(pattern.store.value) | {pattern.result: "sum"})
        yield function.render(f"void finish({_COMMON}, int place, const Pack<float, WIDTH>& sum)")
