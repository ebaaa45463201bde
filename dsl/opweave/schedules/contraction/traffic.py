"""How a batch's rows fall on a pool's keys. A plan is made before that is known, so it must serve both extremes."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, pairwise
from math import ceil
from random import Random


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
    @lru_cache(256)
    def drawn(rows: int, keys: int) -> Traffic:
        """Each row takes any key, so groups differ in size by chance."""
        return Traffic(tuple(Counter(Random(0).choices(range(keys), k=rows)).values()), is_full=True)

    @staticmethod
    @lru_cache(256)
    def zipf(rows: int, keys: int) -> Traffic:
        """Key n takes a share in proportion to 1 / n."""
        shares = list(accumulate(1 / (key + 1) for key in range(keys)))
        ends = [0, *(int(share / shares[-1] * rows + 0.5) for share in shares)]
        return Traffic(tuple(end - start for start, end in pairwise(ends) if end > start), is_full=True)

    def split(self, keys: int) -> Traffic:
        """Each group's rows fall on so many further keys."""
        return Traffic(tuple(part for count in self.counts for part in Traffic.drawn(count, keys).counts), self.is_full)

    def tiles(self, height: int) -> int:
        return _tiles(self.counts, height)


def extremes(rows: int, slots: int, *, is_routed: bool) -> dict[Traffic, float]:
    """With each one's share of an estimate. A busy pool counts more, since it has more time to lose."""
    if is_routed:
        even, skewed = Traffic.drawn(rows, slots), Traffic.zipf(rows, slots)
        return {even: 0.75, skewed: 0.25} if even != skewed else {even: 1}
    return {Traffic.even(rows, 1, is_full=False): 0.25, Traffic.even(rows, slots): 0.75}


@cache
def _tiles(counts: tuple[int, ...], height: int) -> int:
    return sum(ceil(count / height) for count in counts)
