"""How a batch's rows fall on a pool's keys. A plan is made before that is known, so it must serve both extremes."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from math import ceil


@dataclass(frozen=True)
class Traffic:
    counts: tuple[int, ...]  # the rows of each key in use
    is_full: bool  # extents from the data are at their ceilings, and not at their hints

    @staticmethod
    @lru_cache(256)
    def even(rows: int, keys: int, *, is_full: bool = True) -> Traffic:
        keys = max(1, min(rows, keys))
        return Traffic(tuple(rows // keys + (key < rows % keys) for key in range(keys)), is_full)

    @staticmethod
    def zipf(rows: int, keys: int) -> Traffic:
        """Key n takes a share in proportion to 1 / n."""
        ends = list(accumulate(1 / (key + 1) for key in range(keys)))
        counts = Counter(bisect_left(ends, (row + 0.5) / rows * ends[-1]) for row in range(rows))
        return Traffic(tuple(counts.values()), is_full=True)

    def tiles(self, height: int) -> int:
        return _tiles(self.counts, height)


def extremes(rows: int, slots: int) -> dict[Traffic, float]:
    """With each one's share of an estimate. A busy pool counts more, since it has more time to lose."""
    return {Traffic.even(rows, 1, is_full=False): 0.25, Traffic.even(rows, slots): 0.75}


@cache
def _tiles(counts: tuple[int, ...], height: int) -> int:
    return sum(ceil(count / height) for count in counts)
