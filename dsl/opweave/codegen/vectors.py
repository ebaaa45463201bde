"""Code for several consecutive values of one loop variable: wide loads, a loop over the lanes, a wide store."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from ..analysis.access import STEP, WIDEST_VECTOR, Repeat, Run, group_length, is_unaligned, repeat_along, run_along
from ..analysis.polynomial import Polynomial
from ..analysis.safety import in_range
from ..analysis.specialize import VECTOR_BYTES
from ..ir import nodes
from ..ir.dtypes import DType
from ..ir.nodes import ZERO, Node, find, make, rewriter, substitute
from ..ir.program import Loop, Store, sizes_in
from .function import Function, bare, conjunction
from .names import c_type, narrowed

_BASES: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()  # one for each variable, so that hooks agree on their loads


@dataclass(frozen=True)
class Lanes:
    """`var` takes `width` values from `base`, a multiple of the width. Those in [first, last) count."""

    var: Node
    width: int
    base: str
    last: str
    first: str = "0"
    whole: bool = False  # first and last are multiples of the width
    always_live: bool = False
    is_shifted: bool = False  # `base` is anything above -width, so that an odd row's vectors are aligned in memory

    @property
    def any_live(self) -> str:
        if self.always_live:
            return "true"
        return conjunction(
            [f"{self.base} + {self.width} > {self.first}"] * (self.first != "0") + [f"{self.base} < {self.last}"]
        )


class VectorCode:
    def __init__(self, function: Function, lanes: Lanes) -> None:
        assert WIDEST_VECTOR % lanes.width == 0
        self.function, self.lanes = function, lanes
        self._base = _BASES.setdefault(lanes.var, nodes.var())
        self._remainders: dict[Node, int] = {}
        low, high = function.facts.ranges[lanes.var]
        function.facts = function.facts.ranging(
            self._base, nodes.const(-lanes.width) if lanes.is_shifted else low, high
        )
        function.know(self._base, lanes.base, lanes.any_live)

    def at_base(self, node: Node) -> Node:
        return substitute(node, {self.lanes.var: self._base})

    def settled(self, root: Node) -> Node:
        """With the first lane's value for each quotient that all lanes share, such as the number of a scale's group."""

        def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
            count, width = group_length(node, self.lanes.var), self.lanes.width
            if count and node.op == "mod" and self._repeats_evenly(node, count):
                self._remainders[node] = count
            return self.at_base(node) if count and node.op == "floordiv" and count % width == 0 else None

        return rewriter(rule)(root)

    def _repeats_evenly(self, node: Node, count: int) -> bool:
        lane, width = self.lanes.var, self.lanes.width
        return count % width == 0 or (
            width % count == 0 and Polynomial.of(node.args[0]).divisor({lane: width}) % width == 0
        )

    def _repeat(self, load: Node) -> Repeat | None:
        repeat = repeat_along(load, self.lanes.var)
        return repeat if repeat and self._repeats_evenly(repeat.quotient, repeat.count) else None

    def count(self, load: Node) -> int:
        """The elements that `fetch` gives for all lanes."""
        if self.lanes.var not in load.free:
            return 1
        return self.lanes.width // (repeat.count if (repeat := self._repeat(load)) else 1)

    def runs(self, *roots: Node, with_uniform: bool = False) -> list[Node]:
        """The loads that can be wide. Other loads that vary between lanes are gathers, made lane by lane."""
        found: dict[Node, None] = {}
        seen: set[Node] = set()
        lane, function = self.lanes.var, self.function

        def visit(node: Node) -> None:
            if node in seen or (lane not in node.free and (not with_uniform or function.knows(node))):
                return
            seen.add(node)
            is_ready = node.op == "load" and all(function.knows(variable) for variable in node.free - {lane})
            if is_ready and lane not in node.free:
                is_ready = not node.payload.refinement and all(map(function.knows, find("load", *node.args)))
            if is_ready and (lane not in node.free or run_along(node, lane) or self._repeat(node)):
                found[node] = None
            else:
                for arg in node.args:
                    visit(arg)

        for root in roots:
            visit(self.settled(root))
        return list(found)

    def _is_unaligned(self, load: Node) -> bool:
        return is_unaligned(load, self.lanes.var, self.lanes.width, self.lanes.is_shifted)

    def raw_type(self, load: Node) -> str:
        element = c_type(load.payload.element)
        return f"Unaligned<{element}>" if self._is_unaligned(load) else f"Pack<{element}, {self.count(load)}>"

    def unpacked(self, load: Node, raw: str) -> str:
        """The pack in what `fetch` gave."""
        return f"{raw}.pack()" if self._is_unaligned(load) else raw

    def fetch(
        self, load: Node, *, is_operand: bool = False, is_repeated: bool = False, is_read_once: bool = False
    ) -> str:
        """A wide load. It stays inside the tensor, but may read lanes that do not count.

        Where the same load `is_repeated` for many lanes, it has no branch, so that a compiler makes it once.
        """
        function, width = self.function, self.count(load)
        if self.lanes.var not in load.free:
            inside = function.holds(in_range(load.payload, load.args), *function.liveness(load))
            pointer, offset = function.element(load)
            if is_repeated and all(size.op == "const" and size.payload > 0 for size in load.payload.shape):
                return f"load<1, 1>({pointer} + ({inside} ? {offset} : 0))"
            return f"load_if<1, 1>({inside}, {pointer} + ({offset}))"
        is_skewed, repeat = self._is_unaligned(load), self._repeat(load)
        stepping, step = (repeat.load, STEP) if repeat else (load, self.lanes.var)
        load, run, address, live = self._locate(load)
        steps = run_along(stepping, step)
        assert steps
        alignment = steps.alignment(load.payload, step, width)
        if run.contiguous and not (is_skewed or self.lanes.is_shifted) and steps.is_whole(step, width):
            inside = function.holds([make("le", ZERO, run.position), make("lt", run.position, run.room)], live)
            shape = f"{width}, {alignment}{', true' * is_read_once}"
            return f"{'stream_if' if is_operand else 'load_if'}<{shape}>({inside}, {address})"
        first, last = self._lanes_inside(run)
        lanes = f"{first}, {live} ? {last} : 0"
        if not run.contiguous:
            return f"load_strided<{width}>({address}, {function.stride(load, run.axis)}, {lanes})"
        if is_skewed:
            return f"load_unaligned({address}, {lanes}, {function.span(load)})"
        if self.lanes.is_shifted:
            return f"load_any<{width}, {min(width, VECTOR_BYTES // load.payload.element.size)}>({address}, {lanes})"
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
        repeat = self._repeat(load)
        run = run_along(repeat.load, STEP) if repeat else run_along(load, self.lanes.var)
        assert run
        position = substitute(run.position, {STEP: repeat.quotient} if repeat else {})
        load, run = self.at_base(load), replace(run, position=self.at_base(position))
        other_axes = [test for at, test in enumerate(in_range(load.payload, load.args)) if at // 2 != run.axis]
        live = self.function.holds(other_axes, *self.function.liveness(load))
        return load, run, "{} + ({})".format(*self.function.element(load)), live

    def fetch_all(self, *roots: Node, but: Container[Node] = ()) -> dict[Node, str]:
        packs = {}
        for load in (load for load in self.runs(*roots) if load not in but):
            fetched, raw = self.fetch(load), self.function.names.fresh(f"{load.payload.name}_bits")
            self.function.line(f"const auto {raw} = {fetched};")
            packs[load] = self.unpacked(load, raw)
        return packs

    def know_uniform(self, packs: Mapping[Node, str]) -> None:
        for load, pack in packs.items():
            if load.op == "load" and self.lanes.var not in load.free:
                self.function.know(load, f"widen({pack}[0])" if load.kind == "float" else f"{pack}[0]")

    @contextmanager
    def each(self, packs: Mapping[Node, str]) -> Iterator[str]:
        """Inside, settled expressions have their values in lane `i`. Gives the test for whether that lane counts."""
        function, lanes = self.function, self.lanes
        self.know_uniform(packs)
        values = {}
        for node, pack in packs.items():
            if node.op != "load":
                values[node] = f"{pack}[i]"
            elif lanes.var in node.free:
                if node.kind == "float":
                    wide = f"decoded<float>({pack})" if node.payload.element.is_narrow else f"widen({pack})"
                    function.line(f"const auto {(pack := function.names.fresh(node.payload.name))} = {wide};")
                repeat = lanes.width // self.count(node)
                values[node] = f"{pack}[i]" if repeat == 1 else f"{pack}[i / {repeat}]"
        for node, count in self._remainders.items():
            if not all(map(function.knows, node.free - {lanes.var})):
                continue
            is_same = lanes.width % count == 0
            values[node] = f"(i % {count})" if is_same else f"({function.value(self.at_base(node))} + i)"
        position = f"({lanes.base} + i)"
        has_start = lanes.first != "0" or lanes.is_shifted
        live = conjunction([f"{position} >= {lanes.first}"] * has_start + [f"{position} < {lanes.last}"])
        with function.block(f"for (int i = 0; i < {lanes.width}; ++i)", pragma="unroll"):
            function.know(lanes.var, position, "true" if lanes.always_live else live)
            for node, value in values.items():
                function.know(node, value)
            yield live

    def computed(self, value: Node, dtype: DType, packs: Mapping[Node, str]) -> str:
        """A pack of `dtype` that holds `value` in each lane."""
        function, result, value = self.function, self.function.names.fresh("value"), self.settled(value)
        if value.op == "cast" and value.kind == "float" and value.payload == dtype:
            value = value.args[0]
        is_float = dtype.kind == "float"
        function.line(f"Pack<{'float' if is_float else c_type(dtype)}, {self.lanes.width}> {result}{{}};")
        with self.each(packs):
            function.line(f"{result}.set(i, {bare(function.value(value))});")
        return narrowed(dtype, result) if is_float else result

    def store(self, store: Store, guards: Sequence[Node], packs: Mapping[Node, str]) -> None:
        """Store the lanes that count and meet `guards`. The guards must imply that the target is in range."""
        function, lanes = self.function, self.lanes
        if guards or not run_along(store.target, lanes.var):
            store = replace(store, value=self.settled(store.value))
            with self.each(packs) as live:
                write_element(function, store, guards, live)
            return
        self.put(store, self.computed(store.value, store.tensor.element, packs))

    def put(self, store: Store, value: str) -> None:
        """Store a pack, where the target is a run."""
        function, lanes = self.function, self.lanes
        target, run, address, _ = self._locate(store.target)
        first = f"{lanes.first} - {lanes.base}" if lanes.first != "0" or lanes.is_shifted else "0"
        counted = f"{first}, {lanes.last} - {lanes.base}"
        alignment = run.alignment(store.tensor, self._base, lanes.width)
        at_best = min(lanes.width, VECTOR_BYTES // store.tensor.element.size)
        is_of_any_length = bool(sizes_in(store.tensor.shape[-1]))
        if not run.contiguous:
            function.line(f"store_strided({address}, {function.stride(target, run.axis)}, {value}, {counted});")
        elif lanes.whole:
            function.line(f"if ({lanes.any_live}) store<{alignment}>({address}, {value});")
        elif lanes.is_shifted or (alignment < at_best and store.tensor.role != "inout" and is_of_any_length):
            function.line(f"store_any<{at_best}>({address}, {value}, {counted});")  # the rows' length decides
        else:
            function.line(f"store_part<{alignment}>({address}, {value}, {counted});")


def lanes_of(function: Function, loop: Loop, width: int, base: str, *, is_shifted: bool = False) -> VectorCode:
    whole = Polynomial.of(loop.extent).divisor({}) % width == 0 and not is_shifted
    lanes = Lanes(loop.var, width, base, function.value(loop.extent), whole=whole, is_shifted=is_shifted)
    return VectorCode(function, lanes)


def skew_of(function: Function, target: Node, lane: Node, width: int) -> str:
    """By how many lanes to shift a row's vectors, so that those of `target` are aligned."""
    name, start = function.names.fresh("skew"), function.element(substitute(target, {lane: ZERO}))
    function.line("const int {} = skew<{}>({} + ({}));".format(name, width, *start))
    return name


def write_element(function: Function, store: Store, guards: Sequence[Node], *live: str) -> None:
    test = function.holds(guards, *live)
    assignment = "{}[{}] = {};".format(*function.element(store.target), function.stored(store.tensor, store.value))
    function.line(assignment if test == "true" else f"if ({test}) {assignment}")
