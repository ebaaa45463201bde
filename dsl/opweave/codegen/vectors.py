"""Code for several consecutive values of one loop variable: wide loads, a loop over the lanes, a wide store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..analysis.access import Run, is_unaligned, run_along
from ..analysis.safety import in_range
from ..ir import nodes
from ..ir.nodes import ZERO, Node, make, substitute
from ..ir.program import Store
from .function import Function, bare, conjunction
from .names import c_type


@dataclass(frozen=True)
class Lanes:
    """`var` takes `width` values from `base`, a multiple of the width. Those in [first, last) count."""

    var: Node
    width: int
    base: str
    last: str
    first: str = "0"
    whole: bool = False  # first and last are multiples of the width

    @property
    def any_live(self) -> str:
        return conjunction(
            [f"{self.base} + {self.width} > {self.first}"] * (self.first != "0") + [f"{self.base} < {self.last}"]
        )


class VectorCode:
    def __init__(self, function: Function, lanes: Lanes) -> None:
        self.function, self.lanes = function, lanes
        self._base = nodes.var()
        function.facts = function.facts.ranging(self._base, *function.facts.ranges[lanes.var])
        function.know(self._base, lanes.base, lanes.any_live)

    def runs(self, *roots: Node) -> list[Node]:
        """The loads that can be wide. Other loads that vary between lanes are gathers, made lane by lane."""
        found: dict[Node, None] = {}
        seen: set[Node] = set()

        def visit(node: Node) -> None:
            if self.lanes.var not in node.free or node in seen:
                return
            seen.add(node)
            is_ready = all(self.function.knows(variable) for variable in node.free - {self.lanes.var})
            if node.op == "load" and is_ready and run_along(node, self.lanes.var):
                found[node] = None
            else:
                for arg in node.args:
                    visit(arg)

        for root in roots:
            visit(root)
        return list(found)

    def _is_unaligned(self, load: Node) -> bool:
        return is_unaligned(load, self.lanes.var, self.lanes.width)

    def raw_type(self, load: Node) -> str:
        element = c_type(load.payload.element)
        return f"Unaligned<{element}>" if self._is_unaligned(load) else f"Pack<{element}, {self.lanes.width}>"

    def unpacked(self, load: Node, raw: str) -> str:
        """The pack in what `fetch` gave."""
        return f"{raw}.pack()" if self._is_unaligned(load) else raw

    def fetch(self, load: Node, *, is_operand: bool = False) -> str:
        """A wide load. It stays inside the tensor, but may read lanes that do not count."""
        function, width = self.function, self.lanes.width
        is_skewed = self._is_unaligned(load)
        load, run, address, live = self._locate(load)
        alignment = run.alignment(load.payload, self._base, width)
        if run.contiguous and not is_skewed and run.is_whole(self._base, width):
            inside = function.holds([make("le", ZERO, run.position), make("lt", run.position, run.room)], live)
            return f"{'stream_if' if is_operand else 'load_if'}<{width}, {alignment}>({inside}, {address})"
        first, last = self._lanes_inside(run)
        lanes = f"{first}, {live} ? {last} : 0"
        if not run.contiguous:
            return f"load_strided<{width}>({address}, {function.stride(load, run.axis)}, {lanes})"
        if is_skewed:
            return f"load_unaligned({address}, {lanes}, {function.span(load)})"
        at_best = min(width, load.payload.layout.alignment)
        if alignment < at_best and not nodes.is_data_free(run.position):
            return f"load_any<{width}, {at_best}>({address}, {lanes})"
        return f"load_part<{width}, {alignment}>({address}, {lanes})"

    def source(self, load: Node, count: str) -> str:
        """Where an asynchronous copy reads, and how many lanes: `count` at most."""
        load, run, address, live = self._locate(load)
        live = self.function.holds([make("le", ZERO, run.position)], live)
        return f"{{{address}, {live} ? minimum<int>({count}, {self._lanes_inside(run)[1]}) : 0}}"

    def address(self, load: Node) -> str:
        """Of a wide load's first lane, or null if that is outside the tensor."""
        _, run, address, live = self._locate(load)
        inside = self.function.holds([make("le", ZERO, run.position), make("lt", run.position, run.room)], live)
        return f"{inside} ? {address} : nullptr"

    def _lanes_inside(self, run: Run) -> tuple[str, str]:
        function, width = self.function, nodes.const(self.lanes.width)
        ends = [make("neg", run.position), make("sub", run.room, run.position)]
        ends[0] = ZERO if function.facts.proves(make("le", ZERO, run.position)) else ends[0]
        first, last = (
            end if function.type_of(end) == "int" else make("max", ZERO, make("min", end, width)) for end in ends
        )
        return bare(function.value(first)), bare(function.value(last))

    def _locate(self, load: Node) -> tuple[Node, Run, str, str]:
        load = substitute(load, {self.lanes.var: self._base})
        run = run_along(load, self._base)
        assert run
        other_axes = [test for at, test in enumerate(in_range(load.payload, load.args)) if at // 2 != run.axis]
        live = self.function.holds(other_axes, *self.function.liveness(load))
        return load, run, "{} + ({})".format(*self.function.element(load)), live

    def fetch_all(self, *roots: Node) -> dict[Node, str]:
        packs = {}
        for load in self.runs(*roots):
            fetched, raw = self.fetch(load), self.function.names.fresh(f"{load.payload.name}_bits")
            self.function.line(f"const auto {raw} = {fetched};")
            packs[load] = self.unpacked(load, raw)
        return packs

    @contextmanager
    def each(self, packs: Mapping[Node, str]) -> Iterator[str]:
        """Inside, expressions have their values in lane `i`. Gives the test for whether that lane counts."""
        function, lanes = self.function, self.lanes
        widened = dict(packs)
        for node, pack in packs.items():
            if node.op == "load" and node.kind == "float":
                widened[node] = function.names.fresh(node.payload.name)
                function.line(f"const auto {widened[node]} = widen({pack});")
        position = f"({lanes.base} + i)"
        live = conjunction([f"{position} >= {lanes.first}"] * (lanes.first != "0") + [f"{position} < {lanes.last}"])
        with function.block(f"for (int i = 0; i < {lanes.width}; ++i)", pragma="unroll"):
            function.know(lanes.var, position, live)
            for node, pack in widened.items():
                function.know(node, f"{pack}[i]")
            yield live

    def computed(self, value: Node, element: str, packs: Mapping[Node, str]) -> str:
        """A pack of `element` that holds `value` in each lane."""
        function, result = self.function, self.function.names.fresh("value")
        if value.op == "cast" and value.kind == "float" and c_type(value.payload) == element:
            value = value.args[0]
        is_float = value.kind == "float"
        function.line(f"Pack<{'float' if is_float else element}, {self.lanes.width}> {result}{{}};")
        with self.each(packs):
            function.line(f"{result}.set(i, {bare(function.value(value))});")
        return f"narrow<{element}>({result})" if is_float else result

    def store(self, store: Store, guards: Sequence[Node], packs: Mapping[Node, str]) -> None:
        """Store the lanes that count and meet `guards`. The guards must imply that the target is in range."""
        function, lanes = self.function, self.lanes
        if guards or not run_along(store.target, lanes.var):
            with self.each(packs) as live:
                write_element(function, store, guards, live)
            return
        value = self.computed(store.value, c_type(store.tensor.element), packs)
        target, run, address, _ = self._locate(store.target)
        counted = f"{'0' if lanes.first == '0' else f'{lanes.first} - {lanes.base}'}, {lanes.last} - {lanes.base}"
        alignment = run.alignment(store.tensor, self._base, lanes.width)
        if not run.contiguous:
            function.line(f"store_strided({address}, {function.stride(target, run.axis)}, {value}, {counted});")
        elif lanes.whole:
            function.line(f"if ({lanes.any_live}) store<{alignment}>({address}, {value});")
        else:
            function.line(f"store_part<{alignment}>({address}, {value}, {counted});")


def write_element(function: Function, store: Store, guards: Sequence[Node], *live: str) -> None:
    test = function.holds(guards, *live)
    assignment = "{}[{}] = {};".format(*function.element(store.target), function.stored(store.tensor, store.value))
    function.line(assignment if test == "true" else f"if ({test}) {assignment}")
