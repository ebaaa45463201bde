"""A table that packed codes index, as in `levels[codes[n, k]]`.

Each thread of a warp loads one entry, and a shuffle takes the place of each element's load.
"""

from __future__ import annotations

from collections.abc import Set

from ...codegen.function import Function
from ...ir.nodes import ZERO, Node, const, find, make, substitute, var

_PLACE = var("place_in_warp")


def own_entry(load: Node) -> Node | None:
    """What a look-up gives for the code in the lowest bits of the thread's place in its warp."""
    if load.op != "load" or load.kind != "float" or load.payload.element.is_narrow:
        return None
    codes = find("field", load)
    if len(codes) != 1 or codes[0].kind != "int" or codes[0].payload.dtype.bits > 4:
        return None
    low, high = codes[0].payload.dtype.ends
    from_low = make("mod", make("sub", _PLACE, const(low)), const(high + 1 - low))
    return substitute(load, {codes[0]: make("add", from_low, const(low))})


def own_entries(operand: Node, shared: Set[Node]) -> list[Node]:
    """Of the tables that a warp's threads have in common, since only codes and `shared` variables index them."""
    entries = filter(None, map(own_entry, find("load", operand)))
    return [entry for entry in entries if entry.free - {_PLACE} <= shared]


def know_place(function: Function) -> None:
    function.facts = function.facts.ranging(_PLACE, ZERO, const(31))
    function.know(_PLACE, "lane_index()")
