"""A standing is a score and its position in one 64-bit integer, so that `argmax` and `top_k` only compare integers.

The high half orders the scores, with NaN above all and -0 equal to 0. The low half is the position's complement, so
the lower of two positions with one score stands higher, and no two standings of a row are equal.
"""

from .nodes import LOWEST, ONE, ZERO, Node, const, find, make

ABSENT = const(LOWEST)  # below every standing
LAST = const(LOWEST + 2**32 - 1)  # less a position: below every score's


def position_of(standing: Node, count: Node, *, is_ranked: bool = False) -> Node:
    """Among `count` positions, or -1 where there are none. The clamps show its range to the prover."""
    place = make("place", standing, *[count] * is_ranked)
    return make("min", make("max", place, ZERO), make("sub", make("max", count, ZERO), ONE))


def ranked_by(position: Node) -> Node | None:
    """The load of a `top_k` standing that this is the position of. Each rank of a row has another."""
    for place in (node for node in find("place", position) if node.args[1:] and node.args[0].op == "load"):
        if position is position_of(*place.args, is_ranked=True) and not place.args[0].payload.merged_from:
            return place.args[0]
    return None
