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
_INTAKE_BYTES, _SHARED_BYTES, _DECODED_ELEMENTS, _CODE_LINES = 105e3, 220e3, 50e3, 400
_ACROSS = 1.35  # codes that lie along the columns reach the registers one at a time, and hold the products up
_MOST_ADDED_KEYS, _LOADS_IN_A_MICROSECOND = 4, 4


class MainLoop:
    """One SM's share of the tiles, which each load `rows` and multiply `height`."""

    def __init__(self, block: Block, rows: float, height: float, memory: float) -> None:
        problem, config, target = block.problem, block.config, block.problem.target
        self._block, self._height, self.memory = block, height, memory
        tiles = problem.row_tiles(config.rows * config.stack) * ceil(problem.columns / block.columns / config.share)
        self.blocks = tiles * problem.batches * config.cluster
        self.turns = ceil(self.blocks / usable_processors(target, config.cluster))
        self.at_once, self.slabs = min(self.turns, block.resident), ceil(problem.depth / config.depth / config.split)
        self.waves, self.sums = ceil(self.turns / self.at_once), height * config.columns / 1024
        self.line, own_slabs = problem.pattern.dtype.size * config.depth, self.turns * self.slabs
        self.left, self.right = self.line * rows, config.columns * problem.right_element_bytes * config.depth
        self.products = own_slabs * self.line * 1024 * self.sums * target.processors / target.operations_per_microsecond
        self.decoded = bool(block.staged) * own_slabs * config.depth * config.columns / _DECODED_ELEMENTS
        self.is_lone = config.warpgroups * self.at_once == 1  # with no other warpgroup to fill its pauses
        self.promotes = problem.pattern.dtype in FP8

    def limits(self, latency: float) -> dict[str, float]:
        problem, config, decodes = self._block.problem, self._block.config, bool(self._block.staged)
        own_slabs, has_bytes = self.turns * self.slabs, problem.right_element_bytes >= 1
        from_l2 = self.blocks * self.slabs * (self.right / config.stack + self.left / config.share)
        lines = own_slabs * config.columns // PANEL * (self._height + PANEL * (not decodes))
        return {
            "tensor_cores": self.products * (_ACROSS if decodes and not problem.right_along_depth else 1),
            "memory": self.memory,
            "l2": from_l2 / problem.target.l2_bytes_per_microsecond,
            "intake": own_slabs * (self.right + self.left) / _INTAKE_BYTES,
            "shared_memory": lines * self.line / _SHARED_BYTES,
            "latency": self.waves * latency,
            # Each waits for its products.
            "promotion": self.promotes * self.waves * self.slabs * config.panels * config.depth / 128,
            "decoding": self.decoded * (not has_bytes and not self.is_lone),
            "lone_decoding": self.decoded * (not has_bytes and self.is_lone),
            "byte_decoding": self.decoded * has_bytes * (1.5 if self.is_lone else 1),
            "code_lines": decodes * own_slabs * (config.columns + 32) / _CODE_LINES,
        }

    @property
    def extras(self) -> dict[str, float]:
        block, config, scales = self._block, self._block.config, self._block.problem.scales
        return {
            "start": 1,
            "narrow_start": block.burst > 0,
            "wave": self.waves,
            "streaming": self.memory,
            "products": self.products,
            "short_ring": self.products / (config.stages - 1),
            "decoded": self.decoded,
            "scaled_rows": self.products * bool(scales and scales.row_scale and not block.takes_rows_first),
            "thousand_sums": self.waves * self.sums * (config.split == 1 and not block.stages_output),
            "thousand_staged": self.waves * self.sums * block.stages_output,
            "thousand_merged": self.turns * self.sums * (config.split > 1),
            "cluster_merge": self.waves * (config.split > 1),
        }


def warpgroup_counts(block: Block) -> Counts:
    problem, config, target, ahead = block.problem, block.config, block.problem.target, block.problem.kernel_ahead
    memory = sum(one.right_bytes for one in (problem, problem.side, ahead) if one) / target.bytes_per_microsecond
    loop = MainLoop(block, min(config.rows, problem.rows), config.rows, memory)
    turns, waves, slabs, sums, products = loop.turns, loop.waves, loop.slabs, loop.sums, loop.products
    is_async = is_copied(problem) or copies_left_async(problem)
    limits = loop.limits(slabs * (1 / (config.stages - 1) if is_async else config.depth / PANEL))
    extras = loop.extras | {
        "first_slab": (loop.right + loop.left) / _INTAKE_BYTES,
        "short_slab": waves * slabs * (loop.line <= 128),
        "lone_slab": waves * slabs * loop.is_lone,
        "decoded_products": bool(block.staged) * products * (1 + loop.is_lone),
        "promoted_products": loop.promotes * products * (1 + loop.is_lone),
        "promoted_panel": loop.promotes * products * (config.panels == 1),
        "shared_bytes": products * (config.share > 1 and problem.pattern.dtype.size == 1),
        "cluster": config.cluster > 1,
        "large_cluster": problem.floor * (config.cluster > 2),
    }
    steps: dict[str, float] = {}  # the helpers', beside the main loop
    if side := block.side:
        work, keys, depth = side.work(config.rows), keys_in_a_run(side.problem, config.rows), side.problem.used_depth
        extras["helper"] = config.side_warps
        if depth <= block.added_depth and keys <= _MOST_ADDED_KEYS:
            extras["added_side"] = waves * keys * sums * (3 + depth / 16) / 4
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
        is_blocked = not block.leaves_room(loop.at_once)
        extras["blocked"] = is_blocked * min(1, loop.blocks / target.processors) ** 2 * ahead.rough_microseconds
    return Counts(config.FORM, limits, steps, extras)
