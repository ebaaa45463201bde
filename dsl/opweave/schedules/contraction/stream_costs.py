"""A config of `stream`, and what its estimate counts."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from types import MappingProxyType

from ..choices import Config
from ..costs import usable_processors
from .estimates import Counts
from .problem import USUAL_REACH, MatrixProblem, reads_codes
from .side import SideShape

_KIB_PER_MICROSECOND, _WARPS_THAT_HIDE_LATENCY = 50, 32  # of one SM


@dataclass(frozen=True)
class StreamConfig(Config):
    run: int  # consecutive depths that a lane loads
    unroll: int  # steps of 4 runs whose loads are in flight together
    blocks: int  # of 8 columns, in a group
    groups: int  # in a warp
    column_warps: int
    depth_warps: int
    split: int  # blocks of a cluster that share the depth
    crowd: int = 32  # the most blocks to start for each processor
    rows: int = 16
    reach: int = USUAL_REACH  # more evens out long and short extents, and starts blocks that find no work
    rolls: bool = False  # a step's registers take the next round's loads as soon as it has used them

    FORM = "stream"
    OPTIONAL = MappingProxyType({"rolls": False})
    SPACE = MappingProxyType({
        "run": (4, 8, 16, 32), "unroll": (1, 2, 4, 8), "blocks": (1, 2, 4), "groups": (1, 2),
        "column_warps": (1, 2, 4, 8), "depth_warps": (1, 2, 4, 8, 16), "split": (1, 2, 4, 8),
        "crowd": (1, 2, 4, 8, 16, 32), "rows": (8, 16), "reach": (32, 64, 128, 256), "rolls": (False, True),
    })  # fmt: skip

    @property
    def threads(self) -> int:
        return 32 * self.column_warps * self.depth_warps

    @property
    def columns(self) -> int:
        return 8 * self.blocks * self.groups * self.column_warps

    @property
    def depth(self) -> int:
        """What a cluster takes in one round."""
        return 4 * self.run * self.unroll * self.depth_warps * self.split


def stream_counts(
    problem: MatrixProblem, config: StreamConfig, resident: int, side: SideShape | None, merges: bool
) -> Counts:
    processors, depth, warps = usable_processors(problem.target, config.split), problem.used_depth, config.threads // 32
    tiles = problem.blocks(config.rows, config.columns, config.reach)
    blocks = tiles.busy * config.split / processors  # for each SM
    at_once, turns = min(config.crowd, resident), ceil(blocks) * tiles.passes
    # Where blocks wait for room, the last wave is seldom full.
    waves = (
        ceil(blocks / at_once) if config.crowd <= resident else (max(1, blocks / at_once) + ceil(blocks / at_once)) / 2
    )
    waves, rounds = waves * tiles.passes, ceil(depth / config.depth)
    warp_steps = min(rounds * config.unroll, ceil(depth / 4 / config.run))
    loads = config.groups * (config.blocks if problem.right_along_depth else config.run)
    loads += config.rows // 8 * ceil(config.run / 8)
    own_depth, decodes = turns * depth / config.split / 1024, problem.decodes_right
    right, rows = own_depth * config.columns, min(config.rows, problem.rows / problem.row_tiles(config.rows))
    decoded_left = reads_codes(problem.pattern.left) * (1 if problem.pattern.byte_dtype else 2)
    limits = {
        "floor": problem.floor,
        "intake": right * problem.right_element_bytes / _KIB_PER_MICROSECOND,
        "decoding": decodes * right * (1.3 if config.rows == 16 else 1) / _KIB_PER_MICROSECOND,
        "left_decoding": decoded_left * own_depth * config.rows * config.column_warps / _KIB_PER_MICROSECOND,
    }
    steps = {
        "wave": waves,
        "round": waves * rounds * (not config.rolls),
        "rolled_round": waves * rounds * config.rolls,
        "later_plain_round": waves * (rounds - 1) * (not decodes),
        "load_of_a_warp": waves * warp_steps * loads,
        "load_instruction": turns * warps * warp_steps * loads,
        "exposed_left": waves * warp_steps * (config.run > 8 and not config.rolls),
        "right_kib": right * problem.right_element_bytes,
        "left_kib": 2 * own_depth * rows * config.column_warps,
        "thousand_decoded": decodes * right,
        "decoded_by_a_warp": decodes * waves * warp_steps * config.run * config.blocks * config.groups / 32,
        "decoded_padding": decodes * right * (rounds * config.depth / depth - 1),
        "merge": waves * merges,
        "merged_warp": waves * config.depth_warps * (config.depth_warps > 1),
        "merged_vector": waves
        * merges
        * config.rows
        * config.columns
        * (config.depth_warps + config.split - 1)
        / config.threads
        / 16,
        "cluster_merge": waves * (config.split > 1),
        "later_cluster": (waves - 1) * (config.split - 1),
        "thousand_stores": turns * rows * config.columns / config.split / config.blocks / 1024,
        "block": min(turns, config.crowd) + tiles.idle * config.split / processors,
    }
    running_warps = min(ceil(blocks), at_once) * warps
    extras = {
        "start": 1,
        "started_warp": running_warps,
        "streaming": problem.floor,
        "last_wave": problem.floor / waves,
        "too_few_warps": problem.floor * max(0, 1 - running_warps / _WARPS_THAT_HIDE_LATENCY),
        "exposed_decoding": decodes * right * max(0, 1 - running_warps / _WARPS_THAT_HIDE_LATENCY),
        "waves_of_large_blocks": problem.floor * (config.threads == 512 and waves > tiles.passes),
    }
    if side:
        work = side.work(config.rows, config.split)
        extras |= {
            "side_chunk": waves * work.chunks,
            "side_round": waves * work.rounds,
            "side_load": waves * work.loads,
            "side_kib": turns * work.kib,
        }
    if ahead := problem.kernel_ahead:
        limits["ahead"], extras["ahead_bytes"] = ahead.rough_microseconds, ahead.floor
    counts = Counts(config.FORM, limits, steps, extras)
    if problem.is_routed:  # its bytes count even beside the kernel behind, which memory limits too
        return counts.scaled(problem.exposure).adding(
            routed_bytes=problem.floor * (not problem.behind),
            routed_beside=problem.floor * bool(problem.behind),
            routed_left=steps["left_kib"],
            routed_decoded=steps["thousand_decoded"],
        )
    if not problem.behind:
        return counts
    # The kernel behind starts only once all of this one's blocks have.
    is_queued = config.crowd > resident and blocks + tiles.idle * config.split / processors > resident
    return counts.scaled(problem.exposure).adding(
        late_start=is_queued * problem.rough_microseconds, awaited_round=waves * rounds
    )
