"""What each elementwise operation passes back to its operands: one rule a line."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from ..ir.nodes import Node, add, const, make, mul

NOTHING, _ONE = const(0.0), const(1.0)
# For each operand, the test under which it has a share of the result, if there is one, and that share.
Share = tuple[Node | None, Node] | None
_neg, _div, _sub, _lt = (partial(make, op) for op in ("neg", "div", "sub", "lt"))


def _all(*shares: Node) -> list[Share]:
    return [(None, share) for share in shares]


def _either(test: Node, gradient: Node) -> list[Share]:
    return [(test, gradient), (make("not", test), gradient)]


def _power(g: Node, y: Node, base: Node, exponent: Node) -> list[Share]:
    by_base = mul(g, exponent, make("pow", base, _sub(exponent, _ONE)))
    return [(make("ne", exponent, NOTHING), by_base), (_lt(NOTHING, base), mul(g, y, make("log", base)))]


# A rule takes the result's gradient, the result, and the operands. At a tie of `max` or `min`, the second gets it all.
RULES: dict[str, Callable[..., Sequence[Share]]] = {
    "add": lambda g, y, a, b: _all(g, g),
    "sub": lambda g, y, a, b: _all(g, _neg(g)),
    "neg": lambda g, y, x: _all(_neg(g)),
    "mul": lambda g, y, a, b: _all(mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: _all(_div(g, b), _neg(_div(mul(g, y), b))),
    "pow": _power,
    "abs": lambda g, y, x: [(make("ne", x, NOTHING), make("where", _lt(x, NOTHING), _neg(g), g))],
    "max": lambda g, y, a, b: _either(_lt(b, a), g),
    "min": lambda g, y, a, b: _either(_lt(a, b), g),
    "where": lambda g, y, test, a, b: [None, *_either(test, g)],
    "cast": lambda g, y, x: _all(g),
    "exp": lambda g, y, x: _all(mul(g, y)),
    "exp2": lambda g, y, x: _all(mul(g, y, const(math.log(2)))),
    "expm1": lambda g, y, x: _all(mul(g, make("exp", x))),
    "log": lambda g, y, x: _all(_div(g, x)),
    "log2": lambda g, y, x: _all(_div(mul(g, const(1 / math.log(2))), x)),
    "log1p": lambda g, y, x: _all(_div(g, add(x, _ONE))),
    "sqrt": lambda g, y, x: _all(_div(mul(g, const(0.5)), y)),
    "rsqrt": lambda g, y, x: _all(mul(g, const(-0.5), y, y, y)),
    "tanh": lambda g, y, x: _all(mul(g, _sub(_ONE, mul(y, y)))),
    "erf": lambda g, y, x: _all(mul(g, const(2 / math.sqrt(math.pi)), make("exp", _neg(mul(x, x))))),
    "sin": lambda g, y, x: _all(mul(g, make("cos", x))),
    "cos": lambda g, y, x: _all(_neg(mul(g, make("sin", x)))),
}
FLAT = ("floor", "rint", "float", "field")  # their results are floats, and have no slope
