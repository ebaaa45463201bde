"""A team's pass along a loop. Each member takes a vector in each turn, and a round's loads are in flight together."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from ..analysis.polynomial import Polynomial
from ..ir.dtypes import F32
from ..ir.nodes import Node, find, neutral
from ..ir.program import Loop
from .function import Function, bare
from .interleaving import fetch_interleaved
from .names import c_type
from .vectors import VectorCode, lanes_of


@dataclass
class Sweep:
    function: Function
    loop: Loop
    team: int
    width: int
    turns: int = 1  # of a round
    is_one_round: bool = False
    skew: str = ""  # see `skew_of`
    _first: str = "0"

    def __post_init__(self) -> None:
        self.function.facts = self.function.facts.within(self.loop)

    @property
    def _counter(self) -> str:
        """A run-time size leaves an int room for only a short step past its end."""
        is_roomy = self.loop.extent.op == "const" and abs(self.loop.extent.payload) < 2**30
        is_short = self.turns * self.team * self.width <= 2**15
        return self.function.type_of(self.loop.extent) if is_roomy or is_short else "i64"

    def rounds(self) -> AbstractContextManager[None]:
        if self.is_one_round:
            return nullcontext()
        self._first = first = self.function.names.fresh("first")
        start, extent = f"-{self.skew}" if self.skew else "0", self.function.value(self.loop.extent)
        step = self.turns * self.team * self.width
        header = f"for ({self._counter} {first} = {start}; {first} < {extent}; {first} += {step})"
        return self.function.block(header, pragma="unroll 4" if self.turns == 1 and self.width > 1 else "unroll 1")

    @contextmanager
    def each_turn(self) -> Iterator[VectorCode]:
        function = self.function
        base = function.names.fresh(self.loop.var.payload.name or "i")
        start = f" + {self._first}" if not self.is_one_round else f" - {self.skew}" * bool(self.skew)
        function.value(self.loop.extent)
        with function.block(f"for (int turn = 0; turn < {self.turns}; ++turn)", pragma="unroll"):
            function.line(f"const {self._counter} {base} = (turn * {self.team} + team.member) * {self.width}{start};")
            yield lanes_of(function, self.loop, self.width, base, is_shifted=bool(self.skew))

    def declare(self, load: Node) -> str:
        """An array for a round's vectors, and how a turn names its own."""
        name = self.function.names.fresh(f"{load.payload.name}_bits")
        self.function.line(f"Pack<{c_type(load.payload.element)}, {self.width}> {name}[{self.turns}];")
        return f"{name}[turn]"

    def fetch(self, loads: Sequence[Node]) -> dict[Node, str]:
        """Each must be a run along the loop."""
        arrays = {load: self.declare(load) for load in loads}
        if loads:
            with self.each_turn() as code:
                for load, own in arrays.items():
                    settled = code.settled(load)
                    self.function.line(f"{own} = {code.unpacked(settled, code.fetch(settled))};")
        return arrays


def packs_of(code: VectorCode, arrays: Mapping[Node, str], *roots: Node) -> dict[Node, str]:
    """For the loads of `roots`: from the arrays, or fetched now."""
    needed = set(find("load", *roots))
    packs = {code.settled(load): own for load, own in arrays.items() if load in needed}
    return packs | code.fetch_all(*roots, but=packs) | fetch_interleaved(code, *roots)


@dataclass(frozen=True)
class Totals:
    """A reduction so far, for each lane of a vector, or in fewer lanes that take them in turns."""

    name: str
    how: str
    kind: str
    width: int

    @staticmethod
    def start(function: Function, how: str, term: Node, width: int) -> Totals:
        totals = Totals(function.names.fresh("lanes"), how.title(), "float" if term.kind == "float" else "i64", width)
        function.line(f"Pack<{totals.kind}, {width}> {totals.name}{{}};")
        if how != "sum":
            start = function.value(neutral(how, term.kind))
            function.line(f"for (int i = 0; i < {width}; ++i) {totals.name}.set(i, {start});")
        return totals

    def add(self, code: VectorCode, term: Node, packs: Mapping[Node, str]) -> None:
        function, name, term = code.function, self.name, code.settled(term)
        is_whole = code.lanes.whole
        if is_whole and term.op == "standing" and term.args[0].kind == "float" and _counts_lanes(term.args[1], code):
            scores, first = code.computed(term.args[0], F32, packs), function.value(code.at_base(term.args[1]))
            best = f"Max::combine<i64>({name}[0], best_of({scores}, {bare(first)}))"
            function.line(f"if ({code.lanes.any_live}) {name}.set(0, {best});")
            return
        with function.block(f"if ({code.lanes.any_live})") if is_whole else nullcontext(), code.each(packs) as live:
            at = "i" if self.width >= code.lanes.width else f"i % {self.width}"
            update = f"{name}.set({at}, {self.how}::combine<{self.kind}>({name}[{at}], {bare(function.value(term))}));"
            function.line(update if is_whole else f"if ({live}) {update}")

    def shared(self, function: Function, result: Node, members: int = 0) -> None:
        """Among the team, or among each so many neighbouring members."""
        total, among = function.names.fresh(self.how.lower()), f", {members}" * bool(members)
        function.line(f"const {self.kind} {total} = team.template reduce<{self.how}{among}>({self.name});")
        function.know(result, total)


def _counts_lanes(position: Node, code: VectorCode) -> bool:
    is_known = all(map(code.function.knows, position.free - {code.lanes.var}))
    return is_known and Polynomial.of(position).slope(code.lanes.var) == 1


def write_reduction_alone(function: Function, reduction: Node, width: int) -> None:
    """In one thread, which `team` must stand for."""
    variable, extent, term = reduction.args
    sweep = Sweep(function, Loop(variable, extent), 1, 1 if has_inner_loop(variable, term) else width)
    totals = Totals.start(function, reduction.payload, term, sweep.width)
    with sweep.rounds(), sweep.each_turn() as code:
        totals.add(code, term, code.fetch_all(term))
    totals.shared(function, reduction)


def has_inner_loop(variable: Node, term: Node) -> bool:
    """Then each lane and each turn would be a copy of that loop, which takes the compilers minutes."""
    return any(variable in inner.free for inner in find("reduce", term))
