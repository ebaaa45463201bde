"""The hooks of operands that lie across their depth, of which warps copy a line for each depth with `cp.async`.

A few warps have only a few instructions for each copy, so a hook gives where a line starts and how far it reaches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from ...analysis.access import padding_of
from ...analysis.async_left import is_copyable
from ...analysis.contraction import Contraction
from ...analysis.polynomial import Polynomial
from ...analysis.safety import in_range
from ...codegen.function import Function
from ...ir.nodes import ZERO, Node, find, flatten, make, substitute

_VECTOR = 8


def has_straight_lines(operand: Node, lane: Node, pattern: Contraction) -> bool:
    """Whether each is a run of whole vectors in one tensor, which only that tensor's end cuts short."""
    mask, load = padding_of(operand)
    if not is_copyable(operand, lane, pattern) or load.payload.parts or lane in mask.free:
        return False
    axis, *others = (at for at, index in enumerate(load.args) if lane in index.free)
    index, size = load.args[axis], load.payload.shape[axis]
    is_whole = Polynomial.of(size).divisor({}) % _VECTOR == 0 and pattern.facts.proves(make("le", ZERO, index))
    return not others and Polynomial.of(index).slope(lane) == 1 and is_whole


def line_hooks(
    pattern: Contraction, lanes: Mapping[str, Node], new_function: Callable[[], Function], common: str
) -> Iterator[str]:
    """`lanes` has the variable of "left" or "right". An item is a depth, or the one that a sort has put there."""
    key, function = pattern.depth_key, new_function()
    items = key.items if key else pattern.depth
    sorted_items = [load for load in find("load", pattern.left, pattern.right) if key and load.payload is key.order]
    function.know(pattern.depth.var, "0")
    function.line("return {} + ({});".format(*function.element(sorted_items[0])) if key else "return nullptr;")
    yield f"static constexpr bool SORTED_DEPTH = {str(bool(key)).lower()};"
    yield function.render(f"const int* items({common})")
    for role, lane in lanes.items():
        function = new_function()
        mask, load = padding_of(substitute(getattr(pattern, role), dict.fromkeys(sorted_items, items.var)))
        live = f"u32(item) < u32({function.count(items.extent)})"  # a plan may have been routed for more rows since
        function.know(items.var, "item", live)
        function.know(lane, "first")
        axis = next(at for at, index in enumerate(load.args) if lane in index.free)
        tests = [test for at, test in enumerate(in_range(load.payload, load.args)) if at // 2 != axis]
        is_there = function.holds([*flatten(mask, "and"), *tests], live)
        reach = function.count(make("sub", load.payload.shape[axis], load.args[axis]))
        function.line("return {{{} + ({}), {} ? int({}) : 0}};".format(*function.element(load), is_there, reach))
        yield function.render(f"Source<Operand> {role}_line({common}, int item, int first)")
