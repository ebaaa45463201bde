"""A chain's sum may run over more loops than its keys', as a KV head's gradient runs over its query heads.

Each point of those is a round, in which a tile takes the same range of keys again.
"""

from __future__ import annotations

from ..ir import nodes
from ..ir.nodes import Node, all_of, const, flatten, make
from ..ir.program import Loop
from .axes import can_merge
from .bounds import Facts
from .gather import masks_and_factors
from .pattern import NoMatch

_UNKNOWN = 128  # iterations


def without_rounds(total: Node, facts: Facts) -> tuple[tuple[Loop, ...], Node]:
    """Of a sum of sums: the rounds, and one round's sum over the keys."""
    loops, masks, factors = list[Loop](), list[Node](), [total]
    while len(factors) == 1 and (factors[0].op, factors[0].payload, factors[0].kind) == ("reduce", "sum", "float"):
        loops.append(Loop(*factors[0].args[:2]))
        own, factors = masks_and_factors(factors[0].args[2])
        masks += (test for mask in own for test in flatten(mask, "and"))
    if len(loops) < 2:
        return (), total
    keys = max(reversed(loops), key=_length)
    rounds = tuple(loop for loop in loops if loop is not keys)
    if not all(can_merge(loop) and loop.extent is not nodes.ZERO for loop in rounds):
        raise NoMatch("it sums over several loops whose lengths vary")
    inside = facts.within(*loops)
    term = make("where", all_of(mask for mask in masks if not inside.proves(mask)), nodes.mul(*factors), const(0.0))
    return rounds, make("reduce", keys.var, keys.extent, term, payload="sum")


def _length(loop: Loop) -> tuple[bool, int]:
    return not nodes.is_fixed(loop.extent), loop.extent.payload if loop.extent.op == "const" else _UNKNOWN
