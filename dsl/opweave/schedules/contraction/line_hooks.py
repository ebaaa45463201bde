"""The hooks of operands that lie across their depth, of which warps copy a line for each depth with `cp.async`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from ...analysis.access import padding_of
from ...analysis.contraction import Contraction
from ...codegen.function import Function, bare
from ...codegen.names import Names
from ...codegen.structs import declared, name_of, outermost_loads, struct
from ...codegen.vectors import VectorCode
from ...ir.nodes import TRUE, Node


def line_hooks(
    pattern: Contraction, copied: Mapping[str, Callable[[], VectorCode]], function: Function, common: str, depth: str
) -> Iterator[str]:
    """`copied` starts the code of "left" or "right". `Line` has the loads that say where a depth's lines are."""
    operands, names = {role: getattr(pattern, role) for role in copied}, Names()
    loads = outermost_loads(operands.values(), pattern.tile_vars | {pattern.depth.var})
    fields = {load: names.fresh(name_of(load)) for load in loads if pattern.depth.var in load.free}
    function.know(pattern.depth.var, depth, f"{depth} < tile.depth")
    function.line(f"return {{{', '.join(f'{function.type_of(one)}({bare(function.value(one))})' for one in fields)}}};")
    yield struct("Line", declared(fields, function.type_of))
    yield function.render(f"Line line({common}, int {depth})")
    for role, start in copied.items():
        code = start()
        for load, field in fields.items():
            code.function.know(load, f"line.{field}")
        code.function.line(f"return {source_of(code, operands[role], str(code.lanes.width))};")
        yield code.function.render(
            f"Source<Operand> {role}_source({common}, const Line& line, int {code.lanes.base}, int {depth})"
        )


def source_of(code: VectorCode, operand: Node, count: str) -> str:
    mask, load = padding_of(operand)
    return code.source(load, count if mask is TRUE else f"{code.function.value(code.at_base(mask))} ? {count} : 0")
