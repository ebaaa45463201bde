"""The `struct Op` of the `loops` schedule: the spec's loops, shared out among a team of threads."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from itertools import filterfalse

from ..analysis.bounds import Facts
from ..ir import nodes
from ..ir.nodes import Node, ceil_div, find, mul, neutral, substitute
from ..ir.program import Loop, Store, tensors_read
from .arguments import Arguments
from .function import Function, bare
from .row_hooks import simple_hook, unflatten
from .turned_hooks import square_loops, write_square
from .vectors import VectorCode, lanes_of, write_element


@dataclass(frozen=True)
class Nest:
    """One store, as the team at one outer point runs it."""

    store: Store  # its guards include the checks for bad values, and cut the box back to the spec's loops
    shared: tuple[Node, ...]  # reductions that the team computes together, inner ones first
    parallel: tuple[Loop, ...]
    serial: tuple[Loop, ...]  # loops whose iterations may collide, run in order by one thread
    width: int  # lanes along the last parallel loop
    across: Loop | None = None  # another parallel loop, along which its loads run

    @property
    def points(self) -> Node:
        if self.across and self.width > 1:
            return mul(*(loop.extent for loop in square_loops(self.parallel, self.across, self.width)))
        extents = [loop.extent for loop in self.parallel]
        return mul(*extents[:-1], *(ceil_div(extent, self.width) for extent in extents[-1:]))


def loop_hooks(arguments: Arguments, outer: Sequence[Loop] | None, nests: Sequence[Nest], team: int, width: int) -> str:
    """Without `outer`, each thread takes one point, the same in all nests. `width` is that of the reductions."""
    function = Function(arguments, Facts().within(*outer or ()))
    if outer is None:
        points = nests[0].points
        for nest in nests:
            with function.block("", fence=True) if len(nests) > 1 else nullcontext():
                write_point(function, nest, "point")
    else:
        points = mul(*(loop.extent for loop in outer))
        unflatten(function, outer, "point")
        for at, nest in enumerate(nests):
            if at:
                function.line("team.sync();")
            # Outside the nest's own block, a reduction serves the later stores too.
            written, later = {one.store.tensor for one in nests[at:]}, [one.shared for one in nests[at + 1 :]]
            lasting = [
                one for one in nest.shared if written.isdisjoint(tensors_read(one)) and any(one in own for own in later)
            ]
            for reduction in filterfalse(function.knows, lasting):
                write_reduction(function, reduction, team, width)
            with function.block("", fence=True):
                for reduction in filterfalse(function.knows, nest.shared):
                    write_reduction(function, reduction, team, width)
                header = f"for (i64 at = team.member; at < {function.value(nest.points)}; at += {team})"
                with function.block(header):
                    write_point(function, nest, "at")
    run = function.render("void run(const Args& args, i64 point, const Team& team)")
    return "\n".join([simple_hook(arguments, "i64 points", points), "template <class Team>", run])


def write_reduction(function: Function, reduction: Node, team: int, width: int) -> None:
    loop, term, how = Loop(*reduction.args[:2]), reduction.args[2], reduction.payload.title()
    kind = "float" if reduction.kind == "float" else "i64"
    # Each lane and each unrolled step would be a copy of an inner loop, which takes the compilers minutes.
    has_inner_loop = any(loop.var in inner.free for inner in find("reduce", term))
    width = 1 if has_inner_loop else width
    function.facts = function.facts.within(loop)
    lanes, base = function.names.fresh("lanes"), function.names.fresh(loop.var.payload.name or "i")
    function.line(f"Pack<{kind}, {width}> {lanes}{{}};")
    if reduction.payload != "sum":
        start = function.value(neutral(reduction.payload, reduction.kind))
        function.line(f"for (int i = 0; i < {width}; ++i) {lanes}.set(i, {start});")
    counter, extent = function.type_of(loop.extent), function.value(loop.extent)
    header = f"for ({counter} {base} = team.member * {width}; {base} < {extent}; {base} += {team * width})"
    with function.block(header, pragma="unroll 1" if has_inner_loop else "unroll 4"):
        code = lanes_of(function, loop, width, base)
        term = code.settled(term)
        with code.each(code.fetch_all(term)) as live:
            update = f"{lanes}.set(i, {how}::combine<{kind}>({lanes}[i], {bare(function.value(term))}));"
            function.line(update if code.lanes.whole else f"if ({live}) {update}")
    total = function.names.fresh(reduction.payload)
    function.line(f"const {kind} {total} = team.template reduce<{how}>({lanes});")
    function.know(reduction, total)


def write_point(function: Function, nest: Nest, flat: str) -> None:
    store = nest.store
    function.facts = function.facts.within(*nest.parallel)
    if nest.width == 1:
        unflatten(function, nest.parallel, flat)
        with ExitStack() as stack:
            for loop in nest.serial:
                stack.enter_context(function.loop(loop))
                function.rewriting(store.target)
            stack.enter_context(function.guarded(store.guards))
            write_element(function, store, ())
        return
    if nest.across:
        write_square(function, store, nest.parallel, nest.across, nest.width, flat)
        return
    *others, last = nest.parallel
    vector = Loop(nodes.var(f"{last.var.payload.name}_vector"), ceil_div(last.extent, nest.width))
    function.facts = function.facts.ranging(vector.var, *function.facts.ranges[last.var])
    unflatten(function, [*others, vector], flat)
    base = function.names.fresh(last.var.payload.name or "i")
    function.line(f"const {function.type_of(last.var)} {base} = {function.value(vector.var)} * {nest.width};")
    with function.guarded(store.guards):
        code = lanes_of(function, last, nest.width, base)
        totals = {total: nodes.var(kind=total.kind) for total in find("reduce", store.value) if last.var in total.free}
        packs = {stand_in: _write_lanes_reduction(code, total) for total, stand_in in totals.items()}
        store = replace(store, value=substitute(store.value, totals))
        code.store(store, (), code.fetch_all(store.value) | packs)


def _write_lanes_reduction(code: VectorCode, reduction: Node) -> str:
    """One for each lane, in one loop whose loads are wide."""
    function, width, how = code.function, code.lanes.width, reduction.payload.title()
    kind, totals = "float" if reduction.kind == "float" else "i64", function.names.fresh(f"{reduction.payload}s")
    function.line(f"Pack<{kind}, {width}> {totals}{{}};")
    start = function.value(neutral(reduction.payload, reduction.kind))
    function.line(f"for (int i = 0; i < {width}; ++i) {totals}.set(i, {start});")
    with function.loop(Loop(*reduction.args[:2]), pragma="unroll 8"):
        term = code.settled(reduction.args[2])
        with code.each(code.fetch_all(term)):
            function.line(f"{totals}.set(i, {how}::combine<{kind}>({totals}[i], {bare(function.value(term))}));")
    return totals
