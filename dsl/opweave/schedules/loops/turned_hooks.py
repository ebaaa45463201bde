"""A point of a store whose loads run along another loop than its own elements do, as in a transpose.

A thread loads a square of vectors along that loop, and stores it turned. A warp's squares lie side by side, so that
both its loads and its stores fill whole sectors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...analysis.access import turned_loads
from ...codegen.function import Function, bare
from ...codegen.names import c_type
from ...codegen.row_hooks import unflatten
from ...codegen.vectors import lanes_of
from ...ir import nodes
from ...ir.nodes import Node, add, ceil_div, const, mul, substitute
from ...ir.program import Loop, Store

_ALONG_LOADS, _ALONG_STORES = 8, 4  # squares of a warp


def square_loops(parallel: Sequence[Loop], across: Loop, width: int) -> list[Loop]:
    """What a thread's number counts through: the other loops, the warps' tiles, and the squares of a tile."""
    *others, last = (loop for loop in parallel if loop != across)
    tiles = [(across, _ALONG_LOADS), (last, _ALONG_STORES)]
    return [
        *others,
        *(Loop(nodes.var("tile"), ceil_div(loop.extent, width * count)) for loop, count in tiles),
        *(Loop(nodes.var("square"), const(count)) for _, count in tiles[::-1]),
    ]


def write_square(
    function: Function, store: Store, parallel: Sequence[Loop], across: Loop, width: int, flat: str
) -> None:
    loops, last = square_loops(parallel, across, width), parallel[-1]
    function.facts = function.facts.within(*loops)
    unflatten(function, loops, flat)
    first = {
        loop: _first(function, loop, mul(add(mul(tile.var, square.extent), square.var), const(width)))
        for loop, tile, square in ((across, loops[-4], loops[-1]), (last, loops[-3], loops[-2]))
    }

    def each(loop: Loop) -> str:
        position = f"({first[loop]} + j)"
        function.know(loop.var, position, live := f"{position} < {function.value(loop.extent)}")
        return live

    squares = {load: function.names.fresh(load.payload.name) for load in turned_loads(store, last.var, across.var)}
    stand_ins = {load: nodes.var(kind=load.kind) for load in squares}
    header = f"for (int j = 0; j < {width}; ++j)"
    with function.guarded(store.guards):
        for load, name in squares.items():
            function.line(f"Pack<{c_type(load.payload.element)}, {width}> {name}[{width}];")
        with function.block(header, pragma="unroll", fence=True):
            each(last)
            code = lanes_of(function, across, width, first[across])
            for load, name in squares.items():
                function.line(f"{name}[j] = {code.unpacked(load, code.fetch(load))};")
        with function.block(header, pragma="unroll", fence=True):
            function.line(f"if (!({each(across)})) continue;")
            code, turned = (
                lanes_of(function, last, width, first[last]),
                replace(store, value=substitute(store.value, stand_ins)),
            )
            packs = {stand_ins[load]: _column(function, load, name, width) for load, name in squares.items()}
            code.store(turned, (), code.fetch_all(turned.value) | packs)


def _first(function: Function, loop: Loop, position: Node) -> str:
    name = function.names.fresh(loop.var.payload.name or "i")
    function.line(f"const {function.type_of(loop.var)} {name} = {bare(function.value(position))};")
    return name


def _column(function: Function, load: Node, square: str, width: int) -> str:
    name, is_float = function.names.fresh("turned"), load.kind == "float"
    function.line(f"Pack<{'float' if is_float else c_type(load.payload.element)}, {width}> {name}{{}};")
    with function.block(f"for (int i = 0; i < {width}; ++i)", pragma="unroll"):
        function.line(f"{name}.set(i, {'widen' * is_float}({square}[i][j]));")
    return name
