"""Takes scales off a chain's operands, so that tensor cores get the elements as they are stored."""

from __future__ import annotations

from collections.abc import Set

from ..ir.dtypes import BF16, F16
from ..ir.nodes import Node, mul
from .bounds import Facts
from .exactness import holds, reads_codes
from .factors import factors, is_wide_rounding


def without_scales(operand: Node, variables: Set[Node]) -> tuple[Node, list[Node]]:
    """What varies with all the variables, and the other factors; or the operand and none, if that gains nothing.

    A rounding of scale * code is skipped, as in a contraction.
    """

    def unrounded(factor: Node) -> list[Node]:
        return factors(factor.args[0]) if is_wide_rounding(factor) and reads_codes(factor) else [factor]

    parts = [part for factor in factors(operand) for part in unrounded(factor)]
    staying, scales = ([part for part in parts if (variables <= part.free) == stays] for stays in (True, False))
    if len(staying) == 1 and scales and any(holds(dtype, staying[0], Facts()) for dtype in (F16, BF16)):
        return mul(*staying), scales
    return operand, []
