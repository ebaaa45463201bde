"""What the estimate of `tiled` on warpgroups counts where rows are grouped by a key."""

from __future__ import annotations

from functools import lru_cache
from math import ceil

from ...analysis.boxes import PANEL
from ...ir.groups import HALVED_HEIGHT, TILE_HEIGHTS
from .estimates import Counts
from .traffic import Traffic
from .warpgroup_block import Block
from .warpgroup_costs import MainLoop

_USUAL_SIDE_KEYS = 8  # among the rows of a main key


def keyed_counts(block: Block) -> Counts:
    problem, config, rate = block.problem, block.config, block.problem.target.bytes_per_microsecond
    row_tiles = problem.row_tiles(config.rows * config.stack)
    rows, memory = problem.rows / row_tiles / config.stack, (problem.right_bytes + problem.output_bytes) / rate
    loop = MainLoop(block, rows, _mean_height(problem.own_traffic, block.used_rows, config.stack), memory)
    side_slabs, under_way = _side_slabs(block, rows, row_tiles * config.stack / problem.groups), config.stages - 1
    extras = loop.extras | {
        "turn": loop.turns,
        "slab": loop.waves * loop.slabs,
        "last_wave": memory / loop.waves,
        "read_again": memory * (row_tiles / problem.groups - 1),
        "whole_processor": block.resident == 1 and loop.waves == 1,  # the next kernel cannot start beside it
        "shared_processor": memory * (loop.at_once > 1),
        "few_stages": memory / under_way,
        "wide": memory * (config.panels == 2),
        "stacked": memory * (config.stack > 1),
        "decoded_products": bool(block.staged) * loop.products,
        "deep_decoded": loop.decoded * (config.depth == 256),
        "lone_decoded": loop.decoded * (loop.at_once == 1),
        "side_turn": loop.turns * side_slabs * config.columns / 128,
        "side_gap": memory * side_slabs / loop.slabs / under_way,
        "side_bytes": loop.blocks / config.split * side_slabs * 128 * config.columns / rate,
        "crowded": bool(side_slabs and not block.leaves_room(loop.at_once)),  # for the side sum's left operand's kernel
    }
    limits = loop.limits((loop.slabs + side_slabs) / under_way) | {"memory": problem.moved_bytes / rate}
    return Counts(config.FORM, limits, extras=extras)


def _side_slabs(block: Block, rows: float, tiles_of_a_group: float) -> float:
    """Many rows come in runs of one key, so a group's tiles share its keys out."""
    if not (side := block.problem.ring_side):
        return 0
    keys = min(rows, 1 + (_USUAL_SIDE_KEYS - 1) / tiles_of_a_group)
    return max(1, keys * block.ring_side_depth / PANEL) * ceil(side.used_depth / block.ring_side_depth)


@lru_cache(256)
def _mean_height(traffic: Traffic, heights: range, stack: int) -> float:
    """Of the products of its tiles, which share their group's rows evenly."""
    unit, total = TILE_HEIGHTS[0] << (heights[-1] * stack >= HALVED_HEIGHT), 0
    for count in traffic.counts:
        tiles = ceil(count / heights[-1] / stack)
        each, longer = divmod(ceil(count / unit), tiles)
        for units, alike in ((each, tiles - longer), (each + 1, longer)):
            total += alike * next((rows for rows in heights if rows * stack >= unit * units), 0)
    return total / traffic.tiles(heights[-1] * stack)
