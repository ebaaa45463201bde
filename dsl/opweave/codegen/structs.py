"""The small structs in which a tile or a row keeps what it has loaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from ..analysis.boxes import Box, StagedBox
from ..ir.nodes import Node
from .function import Function, bare


def declared(fields: Mapping[Node, str], type_of: Callable[[Node], str]) -> list[str]:
    return [f"{type_of(node)} {field}" for node, field in fields.items()]


def struct(name: str, members: Iterable[str]) -> str:
    return f"struct {name} {{ {''.join(f'{member}; ' for member in members)}}};"


def name_of(node: Node) -> str:
    if node.op == "valid":
        return f"{node.args[0].payload.name}_ok"
    return getattr(node.payload, "name", node.op) or "i"


def outermost_loads(roots: Iterable[Node], variables: frozenset[Node]) -> list[Node]:
    found: dict[Node, None] = {}
    seen: set[Node] = set()

    def visit(node: Node) -> None:
        if node.op in ("load", "valid", "segment") and node.free <= variables:
            found[node] = None
        elif node not in seen:
            seen.add(node)
            for arg in node.args:
                visit(arg)

    for root in roots:
        visit(root)
    return list(found)


def corner_of(function: Function, box: Box | StagedBox) -> str:
    return "{" + ", ".join(f"int({bare(function.value(box.load.args[axis]))})" for axis in box.axes) + "}"
