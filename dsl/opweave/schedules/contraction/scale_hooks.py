"""The hooks that give the scales of a block's partial sum."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ...analysis.blocks import BlockScales
from ...analysis.contraction import Contraction
from ...analysis.safety import in_range
from ...codegen.function import Function, bare
from ...ir.nodes import Node, ceil_div
from ...ir.program import Loop

_COLUMNS_OF_A_WARP = 16


def scale_hooks(
    scales: BlockScales | None, pattern: Contraction, new_function: Callable[..., Function], column: str, common: str
) -> Iterator[str]:
    flags = {
        "ROW_SCALES": scales and scales.row_scale,
        "COPIES_SCALES": scales and scales.copies_row_scales,
        "COLUMN_SCALES": scales and scales.column_scales[0],
        "WARPS_SHARE_SCALES": scales and scales.columns % _COLUMNS_OF_A_WARP == 0,
    }
    yield f"static constexpr bool {', '.join(f'{name} = {str(bool(flag)).lower()}' for name, flag in flags.items())};"
    if scales and scales.row_scale:
        yield scale_hook("row", scales.row_scale, scales, pattern, new_function, column, common)
    if scales and scales.column_scales[0]:
        yield scale_hook("column", scales.column_scales[0], scales, pattern, new_function, column, common)


def scale_hook(
    role: str, value: Node, scales: BlockScales, pattern: Contraction, new_function: Callable[..., Function],
    column: str, common: str,
) -> str:  # fmt: skip
    """A block past the depth has codes of zero, and gets a scale that keeps them so."""
    function, blocks = new_function(has_row=role == "row"), ceil_div(pattern.depth.extent, scales.length)
    function.facts, block = function.facts.within(Loop(scales.block, blocks)), function.names.fresh("block")
    is_inside = f"{block} * {scales.length} < tile.depth"
    function.know(scales.block, block, is_inside)
    if role == "column":
        function.know(pattern.column.var, column, f"{column} < {function.count(pattern.column_ceiling)}")
    if is_copied := role == "row" and scales.copies_row_scales:
        is_live = function.holds(in_range(value.payload, value.args), f"row.live && {is_inside}")
        function.line("return {{{} + ({}), {}}};".format(*function.element(value), is_live))
    else:
        function.line(f"return {is_inside} ? {bare(function.value(value))} : 0.f;")
    own, result = "const Row& row" if role == "row" else f"int {column}", "Source<float>" if is_copied else "float"
    return function.render(f"{result} {role}_scale({common}, {own}, int {block})")
