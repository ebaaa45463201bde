"""A chain as its forms see it."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil, prod

from ...analysis.chain import Chain
from ..expected import PLAIN_BATCH, expected
from ..forms import Problem

EXPECTED_KEYS = 2048


@dataclass(frozen=True)
class ChainProblem(Problem):
    pattern: Chain

    @property
    def depth(self) -> int:
        return int(self.pattern.depth.extent.payload)

    @property
    def columns(self) -> int:
        return int(self.pattern.column.extent.payload)

    @property
    def second_depth(self) -> int:
        return self.columns if self.pattern.second else 0

    @property
    def products_length(self) -> int:
        """The multiplications for one row and one key."""
        return self.depth + self.second_depth + self.columns

    @property
    def key_bytes(self) -> int:
        return (self.depth + self.columns) * self.pattern.dtype.size

    def expected_slabs(self, rows: int, keys: int) -> float:
        """On one processor, for tiles of so many rows and slabs of so many keys."""
        batches = prod(expected(loop.extent, PLAIN_BATCH) for loop in self.pattern.tile_loops)
        rounds = prod(expected(loop.extent, PLAIN_BATCH) for loop in self.pattern.rounds)
        return ceil(self.rows / rows) * batches * rounds * EXPECTED_KEYS / keys / self.target.processors
