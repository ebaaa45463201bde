"""Hooks that count points and rows and give rows' keys, which every schedule shares."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..analysis.bounds import Facts
from ..ir.nodes import Node, find
from ..ir.program import Loop, Tensor
from .arguments import Arguments
from .function import Function, bare


@dataclass(frozen=True)
class RowGroups:
    """A buffer in the layout of `ir/groups.py`."""

    tensor: Tensor
    capacity: Node
    slots: Node


def simple_hook(arguments: Arguments, declaration: str, value: Node) -> str:
    function = Function(arguments, Facts())
    derived = arguments.derived.get(value)
    function.line(f"return {arguments.field(derived) if derived else bare(function.value(value))};")
    return function.render(f"{declaration}(const Args& args)")


def row_hooks(arguments: Arguments, rows: Loop, key: Node | None, groups: RowGroups | None) -> list[str]:
    hooks = [simple_hook(arguments, "int rows", rows.extent)]
    if key:
        function = Function(arguments, Facts().within(rows))
        function.know(rows.var, name := function.names.fresh(rows.var.payload.name or "row"), live="live")
        for segment in find("segment", key):
            if isinstance(segment.payload, Tensor) and not segment.payload.is_offsets and segment.args == (rows.var,):
                found = function.names.fresh("segment")
                function.line(
                    f"const int {found} = segment_of_warp({function.segment_arguments(segment.payload, name)});"
                )
                function.know(segment, found)
        function.line(f"return {bare(function.value(key))};")
        hooks += [
            "// All lanes of a warp call this together.",
            function.render(f"int key(const Args& args, int {name}, bool live)"),
        ]
    if groups:
        function = Function(arguments, Facts())
        function.line(f"return {function.groups(groups.tensor, groups.capacity, groups.slots)};")
        hooks.append(function.render("Groups groups(const Args& args)"))
    return hooks


def unflatten(function: Function, loops: Sequence[Loop], flat: str) -> None:
    """Define the loops' variables from one index that counts through them all, the last fastest."""
    for at, loop in enumerate(loops):
        # One extent at a time, so that the loops share their slow divisions by run-time sizes.
        extents = [function.value(later.extent) for later in reversed(loops[at:])]
        # An empty box has no points, but a compiler refuses a constant division by zero.
        *steps, extent = ("1" if text == "0" else text for text in extents)
        quotient = " / ".join([flat, *(step for step in steps if step != "1")])
        function.define(loop.var, quotient + (f" % {extent}" if at else ""))
