"""Accesses to every second or fourth element, as rotary's pairs are. Whole vectors move, and are sorted out."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from ..analysis.access import Interleaved, interleaved_along
from ..analysis.polynomial import Polynomial
from ..analysis.safety import in_range
from ..ir.nodes import ZERO, Node, const, find, make
from .function import bare
from .names import c_type
from .vectors import VectorCode


def fetch_interleaved(code: VectorCode, *roots: Node) -> dict[Node, str]:
    """A pack for each such load."""
    function, lane, width = code.function, code.lanes.var, code.lanes.width
    pieces: dict[tuple[Node, int], str] = {}
    packs = {}
    for load in find("load", *map(code.settled, roots)):
        woven = interleaved_along(load, lane)
        if not woven or code.lanes.is_shifted or not all(map(function.knows, load.free - {lane})):
            continue
        kind, key = f"Pack<{c_type(load.payload.element)}, {width}>", (woven.first, woven.step)
        if key not in pieces:
            pieces[key], loaded = function.names.fresh(f"{load.payload.name}_pieces"), _loaded(code, woven)
            function.line(f"const {kind} {pieces[key]}[] = {{{', '.join(loaded)}}};")
        packs[load] = function.names.fresh(f"{load.payload.name}_bits")
        function.line(f"const {kind} {packs[load]} = every<{woven.offset}>({pieces[key]});")
    return packs


def _loaded(code: VectorCode, woven: Interleaved) -> list[str]:
    function, width, first = code.function, code.lanes.width, code.at_base(woven.first)
    position, room = first.args[woven.axis], first.payload.shape[woven.axis]
    others = [test for at, test in enumerate(in_range(first.payload, first.args)) if at // 2 != woven.axis]
    live, most = function.holds(others, *function.liveness(first)), const(woven.step * width)
    start = ZERO if function.facts.proves(make("le", ZERO, position)) else make("neg", position)
    low, high = (
        bare(function.value(make("max", ZERO, make("min", end, most)))) for end in (start, make("sub", room, position))
    )
    scale = f" * {woven.step}" * woven.spans_rows
    shape, address = f"{width}, {_alignment(code, woven)}", "{} + ({})".format(*function.element(first))
    return [
        f"load_part<{shape}>({address} + {at}, {low}{scale} - {at}, ({live} ? {high}{scale} : 0) - {at})"
        for at in range(0, woven.step * width, width)
    ]


def store_interleaved(code: VectorCode, woven: Interleaved, packs: Sequence[str]) -> None:
    """`packs` has one for each offset."""
    function, lanes, name = code.function, code.lanes, code.function.names.fresh("parts")
    function.line(
        f"const Pack<{c_type(woven.first.payload.element)}, {lanes.width}> {name}[] = {{{', '.join(packs)}}};"
    )
    address = "{} + ({})".format(*function.element(code.at_base(woven.first)))
    count = f"int(minimum<i64>({lanes.last} - {lanes.base}, {lanes.width})) * {woven.step}"
    for piece in range(woven.step):
        at = piece * lanes.width
        function.line(
            f"store_part<{_alignment(code, woven)}>({address} + {at}, woven<{piece}>({name}), 0, {count} - {at});"
        )


def _alignment(code: VectorCode, woven: Interleaved) -> int:
    layout, width = woven.first.payload.layout, code.lanes.width
    return gcd(
        width, layout.alignment, Polynomial.of(woven.first.args[layout.unit_axis]).divisor({code.lanes.var: width})
    )
