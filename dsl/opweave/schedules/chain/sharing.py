"""How a chain's blocks share its work: in waves by the sizes alone, or poured by the keys that the data give."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import ceil, gcd

from ...ir.nodes import ONE, ZERO, Node, add, all_of, ceil_div, const, find, make, mul
from .problem import EXPECTED_KEYS, ChainProblem

_MOST_PARTS, _MOST_GANG, _TALLEST_STACK = 64, 8, 4
_SHORT = 2048  # keys. Uneven lengths below this cost less than the look at them and the merge
_TURN_KEYS = 128  # that take as long as a turn's start and end
_BAND_BYTES = 32 * 2**20  # of keys and values, which stay in the L2 while their row tiles go by
_ENTRY_WORDS = 8  # see `ChainLots`


@dataclass(frozen=True)
class Tiling:
    rows: int
    keys: int  # of a slab
    blocks: int  # that fill the device
    fewest_keys: int  # that are worth a part
    start_step: int = 1  # a tile's first slab starts at a multiple of this


def _at_least_one(count: Node) -> Node:
    return make("max", count, ONE)


def only_if_above(least: Node, count: Node, value: Node) -> Node:
    return make("where", make("lt", least, count), value, ZERO)


@dataclass(frozen=True)
class Sharing:
    """Sizes alone decide all of this, so a captured graph stays valid for other lengths."""

    problem: ChainProblem
    tiling: Tiling

    def runs(self, height: Node) -> Node:
        """Of so many rows, that blocks count through at a batch point. Each segment may have a short or empty one."""
        pattern = self.problem.pattern
        if pattern.segments:
            return add(make("floordiv", pattern.row_count, height), pattern.segments.loop.extent)
        return make("floordiv", add(pattern.row_count, height, const(-1)), height)

    @property
    def band(self) -> Node:
        """The batch points whose tiles take turns."""
        pattern = self.problem.pattern
        batch_bytes = _at_least_one(mul(pattern.most_keys or const(EXPECTED_KEYS), const(self.problem.key_bytes)))
        return _at_least_one(make("min", make("floordiv", const(_BAND_BYTES), batch_bytes), pattern.batch_count))

    @cached_property
    def parts(self) -> Node:
        """Into which waves split every tile's keys, to fill the device."""
        pattern, tiling = self.problem.pattern, self.tiling
        if self.problem.is_invariant or self.always_pours:
            return ONE
        most = const(_MOST_PARTS)
        most = make("min", ceil_div(pattern.most_keys, tiling.fewest_keys), most) if pattern.most_keys else most
        in_use = ceil_div(pattern.row_count, tiling.rows)
        in_use = make("max", in_use, pattern.segments.loop.extent) if pattern.segments else in_use
        filling = make("floordiv", const(tiling.blocks), _at_least_one(mul(pattern.batch_count, in_use)))
        return make("where", make("lt", ZERO, self.pourers), ONE, _at_least_one(make("min", filling, most)))

    @property
    def wave_items(self) -> Node:
        return mul(self.problem.pattern.batch_count, _at_least_one(self.runs(const(self.tiling.rows))), self.parts)

    @property
    def _can_pour(self) -> bool:
        return not (self.problem.target.is_cpu or self.problem.is_invariant)

    @property
    def always_pours(self) -> bool:
        return self._can_pour and bool(self.problem.pattern.segments)

    @cached_property
    def pourers(self) -> Node:
        """The tickets that are members of pieces, or 0 where tiles go in waves."""
        pattern, blocks = self.problem.pattern, const(self.tiling.blocks)
        members = mul(self.stack, const(self.gang))
        count = mul(_at_least_one(make("floordiv", blocks, members)), members)
        if self.always_pours:
            return count
        of_data = frozenset().union(*(load.free for load in find("load", pattern.first, pattern.last)))
        lengths = [loop.extent for loop in pattern.batch if loop.var in of_data]
        if not (self._can_pour and lengths) or self.problem.rows > _TALLEST_STACK * self.tiling.rows:
            return ZERO
        is_long = [make("lt", const(_SHORT), pattern.most_keys)] if pattern.most_keys else []
        has_rows = make("lt", ZERO, pattern.row_count)
        pours = all_of([make("lt", ONE, mul(*lengths)), has_rows, make("lt", members, blocks), *is_long])
        return make("where", pours, count, ZERO)

    @property
    def stack(self) -> Node:
        """The row tiles of a lot."""
        pattern = self.problem.pattern
        rows = pattern.rows_of_a_position if pattern.segments else pattern.row_count
        return _at_least_one(ceil_div(rows, self.tiling.rows))

    @property
    def stacks(self) -> Node:
        return self.runs(mul(self.stack, const(self.tiling.rows)))

    @property
    def gang(self) -> int:
        """The batch points of a lot."""
        pattern, blocks = self.problem.pattern, self.tiling.blocks
        fastest = pattern.batch[-1] if pattern.batch else None
        if not fastest or fastest.extent.op != "const" or fastest.var in pattern.first.free | pattern.last.free:
            return 1
        return gcd(fastest.extent.payload, _MOST_GANG, blocks)

    def blocks(self, most: Node) -> Node:
        """Fewer than `most` start if the sizes leave no work for them."""
        if self.always_pours:
            return const(self.tiling.blocks)
        in_waves = _at_least_one(make("min", self.wave_items, most))
        return make("where", make("lt", ZERO, self.pourers), self.pourers, in_waves)

    @property
    def records(self) -> Node:
        """Each holds one part of a row."""
        pattern = self.problem.pattern
        in_waves = only_if_above(ONE, self.parts, mul(pattern.batch_count, pattern.row_count, self.parts))
        return add(in_waves, mul(const(2), self.pourers, make("min", pattern.row_count, const(self.tiling.rows))))

    @property
    def ledger_words(self) -> Node:
        gangs = make("floordiv", self.problem.pattern.batch_count, const(self.gang))
        entries = mul(const(_ENTRY_WORDS), add(mul(const(2), self.pourers), ONE))
        return add(only_if_above(ZERO, self.pourers, entries), mul(gangs, self.stacks) if self.always_pours else ZERO)

    @property
    def counts(self) -> Mapping[str, Node]:
        """That the host works out for the kernels."""
        pouring = {"pourers": self.pourers, "stack": self.stack} if self.pourers is not ZERO else {}
        return {"parts": self.parts, "band": self.band, **pouring}

    @property
    def constants(self) -> Mapping[str, int]:
        tiling = self.tiling
        step = tiling.keys if self.problem.is_invariant else tiling.start_step
        of_tiles = {"ROWS": tiling.rows, "KEYS": tiling.keys, "START_STEP": step}
        if self.pourers is ZERO:
            return of_tiles
        in_slabs = {"TURN_WEIGHT": _TURN_KEYS, "FEWEST_SLABS": tiling.fewest_keys}
        return of_tiles | {"GANG": self.gang} | {name: ceil(keys / tiling.keys) for name, keys in in_slabs.items()}
