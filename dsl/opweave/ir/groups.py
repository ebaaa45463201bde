"""The int32 buffer that holds rows sorted by a key. `templates/common/groups.h` reads the same layout.

tiles    for each height: (key, first place in `order`, rows, the number of tiles) per tile
keys     each row's key
order    the rows that have a key, sorted by it, stably
starts   each key's first place in `order`, and then the end of the last
"""

from .nodes import Node, add, const, make, mul

TILE_HEIGHTS = (16, 32, 64, 128, 144, 256, 288)  # even traffic leaves half of the groups a little over a power of two
HALVED_HEIGHT = 256  # from here two blocks share a tile, so tiles grow by twice the lowest height
NO_KEY = -1  # the row asked for no group
BAD_KEY = -2  # the row's key was out of range, so its work is skipped


def most_tiles(rows: Node, slots: Node, height: int) -> Node:
    """Each group has less than one tile to spare."""
    return make("min", rows, add(slots, make("floordiv", rows, const(height))))


def keys_offset(capacity: Node, slots: Node) -> Node:
    tiles = add(*(most_tiles(capacity, slots, height) for height in TILE_HEIGHTS))
    return mul(tiles, const(4))


def buffer_words(capacity: Node, slots: Node) -> Node:
    return add(keys_offset(capacity, slots), mul(capacity, const(2)), slots, const(1))
