"""Solves size expressions, such as S * R = 48, for their symbols."""

from collections.abc import Collection, Mapping, Sequence

import torch

from ..ir.nodes import Node, Symbol, evaluate, size
from ..ir.program import sizes_in
from .polynomial import Polynomial


def linear_form(expression: Node, known: Collection[Symbol]) -> tuple[Symbol, Node, Node] | None:
    """(x, a, b) if the expression is a * x + b, with x its one unknown."""
    unknown = [symbol for symbol in sizes_in(expression) if symbol not in known]
    if len(unknown) != 1:
        return None
    factor, rest = (part.node() for part in Polynomial.of(expression).split(size(unknown[0])))
    return None if unknown[0] in sizes_in(factor, rest) else (unknown[0], factor, rest)


def solvable(expressions: Sequence[Node]) -> set[Symbol]:
    """The symbols that follow from these expressions' values."""
    known: set[Symbol] = set()
    while form := next(filter(None, (linear_form(expression, known) for expression in expressions)), None):
        known.add(form[0])
    return known


def solve(expression: Node, value: int, known: Mapping[Symbol, int]) -> tuple[Symbol, int] | None:
    """The nearest value for the expression's one unknown; the caller checks that it fits."""
    if expression.op == "size":
        return None if expression.payload in known else (expression.payload, value)
    if form := linear_form(expression, known):
        symbol, factor, rest = form
        step = evaluate(factor, known)
        return symbol, torch.sym_max(0, (value - evaluate(rest, known)) // step) if step else 0
    return None
