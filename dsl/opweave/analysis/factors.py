"""Takes out of a sum the factors that do not vary along it."""

from __future__ import annotations

from ..ir.dtypes import F32, DType
from ..ir.nodes import MOST_OPERANDS, TRUE, ZERO, Node, const, make, mul, neutral
from .bounds import Facts
from .exactness import holds


def hoist_factors(node: Node, args: tuple[Node, ...]) -> Node | None:
    """sum(c * f(k)) is c * sum(f(k)), and likewise for a divisor."""
    if node.op != "reduce" or node.payload != "sum":
        return None
    variable, extent, term = args
    mask, divisor, zero = TRUE, None, neutral("sum", node.kind)
    while term.op == "where" and term.args[2] is zero:
        mask, term = make("and", mask, term.args[0]), term.args[1]

    def can_leave(factor: Node) -> bool:
        # Behind a mask, a NaN or a load out of range does no harm; outside the sum it would.
        return variable not in factor.free and (mask is TRUE or factor.op == "const")

    def unrounded(factor: Node) -> list[Node]:
        """A rounding of scale * code can be skipped where its dtype holds the code."""
        if not (is_wide_rounding(factor) and variable in factor.free):
            return [factor]
        parts = factors(factor.args[0])
        staying = [part for part in parts if not can_leave(part)]
        if len(staying) == len(parts) or not holds(factor.payload, mul(*staying), Facts()):
            return [factor]
        return [part.args[0] if is_wide_rounding(part) and can_leave(part) else part for part in parts]

    if term.op == "div" and can_leave(term.args[1]):
        term, divisor = term.args
    every = [part for factor in factors(term) for part in unrounded(factor)]
    inside, outside = ([factor for factor in every if can_leave(factor) == leaves] for leaves in (False, True))
    if not inside:
        return None
    total = make("reduce", variable, extent, make("where", mask, mul(*inside), zero), payload="sum")
    if not (outside or divisor):
        return total
    total = make("div", mul(*outside, total), divisor) if divisor else mul(*outside, total)
    return make("where", make("lt", ZERO, extent), total, zero)


def factors(term: Node) -> list[Node]:
    """Shared parts can make a product huge, so a long one stays in pieces."""
    found: list[Node] = []
    waiting = [term]
    while waiting and len(found) + len(waiting) < MOST_OPERANDS:
        last = waiting.pop()
        if last.op == "neg":
            waiting += last.args[0], const(-1.0 if last.kind == "float" else -1)
        elif last.op == "float" and last.args[0].op == "mul" and holds(F32, last, Facts()):
            found += [make("float", factor) for factor in factors(last.args[0])]
        elif last.op == "mul":
            waiting += last.args[::-1]
        else:
            found.append(last)
    return found + waiting[::-1]


def is_wide_rounding(node: Node) -> bool:
    return node.op == "cast" and node.kind == "float" and isinstance(node.payload, DType) and not node.payload.is_narrow
