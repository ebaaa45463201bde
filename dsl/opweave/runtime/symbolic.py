"""Sizes while torch traces a call. Python's `min` or `if` on a symbolic one would tie the graph to one side of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..ir import nodes
from ..ir.nodes import Node, Symbol


def _is_less(a: Any, b: Any) -> Any:
    return torch.sym_min(torch.sym_max(b - a, 0), 1)


def _differ(a: Any, b: Any) -> Any:
    return _is_less(a, b) + _is_less(b, a)


# A condition is the number 0 or 1.
_OPS: dict[str, Callable[..., Any]] = nodes.INTEGER_OPS | {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "abs": lambda a: torch.sym_max(a, -a),
    "lt": _is_less,
    "le": lambda a, b: 1 - _is_less(b, a),
    "ne": _differ,
    "eq": lambda a, b: 1 - _differ(a, b),
    "not": lambda test: 1 - test,
    "int": lambda test: test,
    "where": lambda test, chosen, otherwise: otherwise + test * (chosen - otherwise),
}


def evaluate(node: Node, sizes: Mapping[Symbol, int]) -> int:
    is_symbolic = any(isinstance(size, torch.SymInt) for size in sizes.values())
    return nodes.evaluate(node, sizes, _OPS if is_symbolic else nodes.INTEGER_OPS)


def is_broken(condition: Node, sizes: Mapping[Symbol, int]) -> bool:
    """A condition on symbolic sizes waits for the real call, which checks it again."""
    value = evaluate(condition, sizes)
    return not isinstance(value, torch.SymInt) and not value
