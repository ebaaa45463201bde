"""How a kernel's warps take a side sum. It follows from the kernel's own config."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from ...codegen.module import Constants
from .hooks import Widths
from .problem import MatrixProblem, is_certain, raw_words

MOST_SHUFFLED_ROWS = 512  # more are taken to come in runs of one key, as in prefill


class SideWork(NamedTuple):
    chunks: int  # of the busiest warp, as are the next two
    rounds: int
    loads: int
    kib: float  # of the block's right operand


@dataclass(frozen=True)
class SideShape:
    """A warp's chunk, as in `StreamConfig`."""

    problem: MatrixProblem
    columns: int  # of the block
    warps: int
    run: int
    unroll: int
    blocks: int
    groups: int
    prefetched_kib: int = 128  # of the right operand, by a block, ahead of its use
    swizzled: bool = False

    @staticmethod
    def of(main: MatrixProblem, columns: int, warps: int, most_words: int) -> SideShape | None:
        """The widest chunk whose loads fit `most_words` registers, and that leaves no warp idle."""
        if not (problem := main.side):
            return None
        run = 8 if problem.depth > 16 and problem.pattern.dtype.size == 2 else 4
        blocks = min(4, columns // 8)
        step_words = max(1.0, raw_words(problem.pattern.right, problem.right_lane, run * blocks))
        unroll = max(1, min(ceil(problem.depth / (4 * run)), 2 if run == 8 else 4, int(most_words // step_words)))
        groups = 1
        while (
            problem.depth <= 4 * run * unroll  # over several rounds the sums would take as many registers again
            and 2 * groups * unroll * step_words <= most_words
            and columns % (16 * blocks * groups) == 0
            and columns // (16 * blocks * groups) * max(problem.most_groups, problem.rows // 16) >= warps
            and groups < 4
        ):
            groups *= 2
        return SideShape(problem, columns, warps, run, unroll, blocks, groups)

    @property
    def chunk(self) -> int:
        return 8 * self.blocks * self.groups

    @property
    def round(self) -> int:
        return 4 * self.run * self.unroll

    @property
    def registers(self) -> int:
        pattern = self.problem.pattern
        right = raw_words(pattern.right, self.problem.right_lane, self.unroll * self.run * self.blocks * self.groups)
        left = raw_words(pattern.left, pattern.depth.var, 2 * self.unroll * self.run)
        turned = 0 if self.problem.right_along_depth else self.blocks * self.run // 2
        return int(right + left) + turned + 4 * self.blocks + 16

    def shared_bytes(self, rows: int) -> int:
        return rows * self.columns * self.problem.pattern.sum_dtype.size

    def work(self, rows: int, owners: int = 1) -> SideWork:
        """In a tile of so many rows, which so many blocks finish."""
        problem = self.problem
        chunks, depth = _groups_in_a_tile(problem, rows) / owners * self.columns / self.chunk, problem.used_depth
        own, pieces = ceil(chunks / self.warps), self.blocks if problem.right_along_depth else self.run
        loads = own * ceil(depth / 4 / self.run) * self.groups * pieces
        return SideWork(own, own * ceil(depth / self.round), loads, chunks * self.chunk * depth / 512)

    @property
    def widths(self) -> Widths:
        along_depth = self.problem.right_along_depth
        return Widths(self.run, self.run if along_depth else self.blocks, 2 * self.blocks, along_depth, prefetches=True)

    def constants(self, order: str) -> Constants:
        pattern = self.problem.pattern
        turn_bytes = (
            self.warps * self.chunk * min(self.problem.depth, max(64, self.problem.usual_depth)) * pattern.dtype.size
        )
        prefetches = self.problem.target.has_tensor_cores and self.prefetched_kib > 0
        return {
            "ORDER": order,
            "UNROLL": self.unroll,
            "BLOCKS": self.blocks,
            "GROUPS": self.groups,
            "HALVES": 2,
            "SWAPS": False,
            "SKIPS_STEPS": not is_certain(pattern.depth.extent),
            "ONE_ROUND": bool(pattern.depth_ceiling and pattern.depth_ceiling.op == "const")
            and self.problem.depth <= self.round,
            "AHEAD": max(1, self.prefetched_kib * 1024 // (2 * turn_bytes)) * prefetches,
            "SWIZZLED": self.swizzled,
        }


def keys_in_a_run(problem: MatrixProblem, rows: int) -> float:
    """That a tile meets, where each key's rows are neighbours."""
    return 1 + (problem.groups > 1) * min(rows, problem.rows) * problem.groups / problem.rows / 2


@lru_cache(256)
def _groups_in_a_tile(problem: MatrixProblem, rows: int) -> float:
    """A group is up to 16 rows with one key."""
    rows, counts = min(rows, problem.rows), problem.own_traffic.counts
    share = rows / problem.rows
    if problem.rows > MOST_SHUFFLED_ROWS:
        return ceil(rows / 16) + keys_in_a_run(problem, rows) - 1
    if rows <= 16:
        return sum(1 - (1 - share) ** count for count in counts)
    return sum(ceil(ceil(count / 16) * share) for count in counts)
