"""A standing is a score and its position in one 64-bit integer, so that `argmax` and `top_k` only compare integers.

The high half orders the scores, with NaN above all and -0 equal to 0. The low half is the position's complement, so
the lower of two positions with one score stands higher, and no two standings of a row are equal.
"""

from .nodes import LOWEST, ONE, ZERO, Node, const, make

ABSENT = const(LOWEST)  # below every standing
LAST = const(LOWEST + 2**32 - 1)  # less a position: below every score's


def position_of(standing: Node, count: Node) -> Node:
    """Among `count` positions, or -1 where there are none. The clamps show its range to the prover."""
    return make("min", make("max", make("place", standing), ZERO), make("sub", make("max", count, ZERO), ONE))
