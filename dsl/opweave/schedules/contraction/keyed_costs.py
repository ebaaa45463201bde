"""What the estimate of `tiled` on warpgroups counts where rows are grouped by a key."""

from __future__ import annotations

from functools import lru_cache
from math import ceil

from ...analysis.boxes import PANEL
from ...ir.dtypes import FP8
from ...ir.groups import HALVED_HEIGHT, TILE_HEIGHTS
from ..costs import usable_processors
from .estimates import Counts
from .traffic import Traffic
from .warpgroup_block import Block
from .warpgroup_costs import CODE_LINES, DECODED_ELEMENTS, INTAKE_BYTES, SHARED_BYTES

_USUAL_SIDE_KEYS = 8  # among the rows of a main key


def keyed_counts(block: Block) -> Counts:
    problem, config, target = block.problem, block.config, block.problem.target
    row_tiles = problem.row_tiles(config.rows * config.stack)
    blocks = row_tiles * ceil(problem.columns / block.columns) * problem.batches * config.cluster
    turns = ceil(blocks / usable_processors(target, config.cluster))
    at_once, slabs = min(turns, block.resident), ceil(problem.depth / config.depth / config.split)
    waves, own_slabs = ceil(turns / at_once), turns * slabs
    used, rows = (
        _mean_height(problem.own_traffic, block.used_rows, config.stack),
        problem.rows / row_tiles / config.stack,
    )
    line, sums = problem.pattern.dtype.size * config.depth, used * config.columns / 1024
    left, right = line * rows, config.columns * problem.right_element_bytes * config.depth
    products = own_slabs * line * 1024 * sums * target.processors / target.operations_per_microsecond
    is_lone, decodes, promotes = config.warpgroups * at_once == 1, bool(block.staged), problem.pattern.dtype in FP8
    decoded = decodes * own_slabs * config.depth * config.columns / DECODED_ELEMENTS
    memory, has_bytes = (
        (problem.right_bytes + problem.output_bytes) / target.bytes_per_microsecond,
        problem.right_element_bytes >= 1,
    )
    side_slabs = _side_slabs(block, rows, row_tiles * config.stack / problem.groups)
    limits = {
        "tensor_cores": products,
        "memory": memory,
        "l2": blocks * slabs * (right / config.stack + left) / target.l2_bytes_per_microsecond,
        "intake": own_slabs * (right + left) / INTAKE_BYTES,
        "shared_memory": own_slabs * config.columns // PANEL * line * (used + PANEL * (not decodes)) / SHARED_BYTES,
        "latency": waves * (slabs + side_slabs) / (config.stages - 1),
        "promotion": promotes * waves * slabs * config.panels * config.depth / 128,
        "decoding": decoded * (not has_bytes and not is_lone),
        "lone_decoding": decoded * (not has_bytes and is_lone),
        "byte_decoding": decoded * has_bytes * (1.5 if is_lone else 1),
        "code_lines": decodes * own_slabs * (config.columns + 32) / CODE_LINES,
    }
    extras = {
        "start": 1,
        "narrow_start": block.burst > 0,
        "wave": waves,
        "streaming": memory,
        "read_again": memory * (row_tiles / problem.groups - 1),
        "whole_processor": block.resident == 1 and waves == 1,  # the next kernel cannot start beside it
        "slab": waves * slabs,
        "products": products,
        "short_ring": products / (config.stages - 1),
        "decoded": decoded,
        "decoded_products": decodes * products,
        "scaled_rows": products * bool(problem.scales and problem.scales.row_scale and not block.takes_rows_first),
        "thousand_sums": waves * sums * (config.split == 1 and not block.stages_output),
        "thousand_staged": waves * sums * block.stages_output,
        "thousand_merged": turns * sums * (config.split > 1),
        "cluster_merge": waves * (config.split > 1),
        "side_turn": turns * side_slabs * config.columns / 128,
        "side_gap": memory * side_slabs / slabs / (config.stages - 1),
        "side_bytes": blocks / config.split * side_slabs * 128 * config.columns / target.bytes_per_microsecond,
        "crowded": bool(side_slabs and not block.leaves_room(at_once)),
        "last_wave": memory / waves,
        "shared_processor": memory * (at_once > 1),
        "few_stages": memory / (config.stages - 1),
        "wide": memory * (config.panels == 2),
        "deep_decoded": decoded * (config.depth == 256),
        "lone_decoded": decoded * (at_once == 1),
        "turn": turns,
        "stacked": memory * (config.stack > 1),
    }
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
