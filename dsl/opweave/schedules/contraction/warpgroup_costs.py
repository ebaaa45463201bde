"""What the estimate of `tiled` on warpgroups counts."""

from __future__ import annotations

from math import ceil

from ...analysis.boxes import PANEL
from ...ir.dtypes import FP8
from ..costs import usable_processors
from .estimates import Counts
from .side import keys_in_a_run
from .warpgroup_block import Block, copies_left_async, is_copied

# One SM's in a microsecond, which the weights correct.
INTAKE_BYTES, SHARED_BYTES, DECODED_ELEMENTS, CODE_LINES = 105e3, 220e3, 50e3, 400
_MOST_ADDED_KEYS, _LOADS_IN_A_MICROSECOND = 4, 4


def warpgroup_counts(block: Block) -> Counts:
    problem, config, target, ahead = block.problem, block.config, block.problem.target, block.problem.kernel_ahead
    tiles = problem.row_tiles(config.rows * config.stack) * ceil(problem.columns / block.columns / config.share)
    blocks = tiles * problem.batches * config.cluster
    turns = ceil(blocks / usable_processors(target, config.cluster))
    at_once, slabs = min(turns, block.resident), ceil(problem.depth / config.depth / config.split)
    waves, own_slabs, sums = ceil(turns / at_once), turns * slabs, config.rows * config.columns / 1024
    line = problem.pattern.dtype.size * config.depth
    left, right = line * min(config.rows, problem.rows), config.columns * problem.right_element_bytes * config.depth
    products = own_slabs * line * 1024 * sums * target.processors / target.operations_per_microsecond
    # A lone warpgroup has no other to fill its pauses.
    is_lone, decodes, promotes = config.warpgroups * at_once == 1, bool(block.staged), problem.pattern.dtype in FP8
    decoded = decodes * own_slabs * config.depth * config.columns / DECODED_ELEMENTS
    has_bytes, is_async = problem.right_element_bytes >= 1, is_copied(problem) or copies_left_async(problem)
    memory = sum(one.right_bytes for one in (problem, problem.side, ahead) if one) / target.bytes_per_microsecond
    limits = {
        "tensor_cores": products,
        "memory": memory,
        "l2": blocks * slabs * (right / config.stack + left / config.share) / target.l2_bytes_per_microsecond,
        "intake": own_slabs * (right + left) / INTAKE_BYTES,
        "shared_memory": own_slabs
        * config.columns
        // PANEL
        * line
        * (config.rows + PANEL * (not decodes))
        / SHARED_BYTES,
        "latency": waves * slabs * (1 / (config.stages - 1) if is_async else config.depth / PANEL),
        "promotion": promotes * waves * slabs * config.panels * config.depth / 128,  # each waits for its products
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
        "first_slab": (right + left) / INTAKE_BYTES,
        "short_slab": waves * slabs * (line <= 128),
        "lone_slab": waves * slabs * is_lone,
        "products": products,
        "short_ring": products / (config.stages - 1),
        "decoded": decoded,
        "decoded_products": decodes * products * (1 + is_lone),
        "promoted_products": promotes * products * (1 + is_lone),
        "promoted_panel": promotes * products * (config.panels == 1),
        "scaled_rows": products * bool(problem.scales and problem.scales.row_scale and not block.takes_rows_first),
        "shared_bytes": products * (config.share > 1 and problem.pattern.dtype.size == 1),
        "thousand_sums": waves * sums * (config.split == 1 and not block.output_box),
        "thousand_staged": waves * sums * bool(block.output_box),
        "thousand_merged": turns * sums * (config.split > 1),
        "cluster": config.cluster > 1,
        "cluster_merge": waves * (config.split > 1),
        "large_cluster": problem.floor * (config.cluster > 2),
    }
    steps: dict[str, float] = {}  # the helpers', beside the main loop
    if side := block.side:
        work, keys, depth = side.work(config.rows), keys_in_a_run(side.problem, config.rows), side.problem.used_depth
        extras["helper"] = config.side_warps
        if depth <= block.added_depth and keys <= _MOST_ADDED_KEYS:
            extras["added_side"] = waves * keys * sums * depth / 16
        else:
            steps = {"side_round": waves * work.rounds, "side_load": waves * work.loads, "side_kib": turns * work.kib}
            extras |= {
                # A long main loop hides more of them.
                "exposed_side_load": (loads := waves * work.loads)
                * loads
                / (loads + _LOADS_IN_A_MICROSECOND * max(products, memory)),
                "side_step": turns * work.kib * products / max(products, memory),  # which stalls the warpgroups
                "side_again": side.problem.right_bytes / target.bytes_per_microsecond * (problem.rows > config.rows),
            }
    if ahead:
        steps |= {"ahead_start": 1, "ahead": ahead.floor}
        is_blocked = not block.leaves_room(at_once)
        extras["blocked"] = is_blocked * min(1, blocks / target.processors) ** 2 * ahead.rough_microseconds
    return Counts(config.FORM, limits, steps, extras)
