"""What `steps` and `top_k` share: points that each run along one long loop, which may be cut into parts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Generic

from ..analysis.bounds import Facts
from ..analysis.nests import boxed
from ..ir.nodes import ZERO, Node, add, ceil_div, const, is_fixed, make, mul, var
from ..ir.program import Loop, Store
from .choices import Config, Misfit
from .costs import by_distance
from .expected import PLAIN_LENGTH, usual_of
from .forms import C
from .schedule import Site

_INVARIANT_LENGTH, _MANY_POINTS = 4096, 2**31


def run_time_count(points: Sequence[Loop], store: Store) -> Node:
    """The part of the number of points that only a call knows."""
    return mul(*(loop.extent for loop in boxed(list(points), store)[0] if loop.extent.op != "const"))


def ceiling_along(loop: Loop, store: Store) -> Node:
    """Or 0, if it has none."""
    return loop.extent if is_fixed(loop.extent) else Facts().within(*store.loops).ceiling_of_extent(loop.extent) or ZERO


def in_parts(loop: Loop, part: Loop, unit: int) -> tuple[Loop, Node]:
    """The loop over one part, whose length is a multiple of `unit`, and the value of the whole loop's variable."""
    whole = make("max", loop.extent, ZERO)
    length = mul(ceil_div(whole, part.extent.payload * unit), const(unit))
    first, own = mul(part.var, length), var(loop.var.payload.name)
    return Loop(own, make("min", length, make("sub", loop.extent, first))), add(first, own)


@dataclass(frozen=True)
class AlongPlan(ABC, Generic[C]):
    """A usual config for the sizes to expect, or the one that was asked for."""

    site: Site
    points: Sequence[Loop]
    along: Loop
    store: Store  # that has all those loops

    @property
    @abstractmethod
    def usual(self) -> C: ...

    @abstractmethod
    def _takes(self, config: C) -> bool: ...

    @property
    def config(self) -> C:
        given = self.site.config
        if given and not (isinstance(given, type(self.usual)) and self.accepts(given)):
            raise Misfit(f"{given.FORM} with {given} does not fit")
        return given if isinstance(given, type(self.usual)) else self.usual

    def accepts(self, config: Config) -> bool:
        return isinstance(config, type(self.usual)) and config.is_in_space and self._takes(config)

    def rankings(self) -> list[list[tuple[float, Config]]]:
        return [by_distance(self.usual, self.accepts)]

    @property
    def point_count(self) -> int:
        """To expect. Under `batch_invariant()` neither this nor the length may follow the other rows."""
        box = [loop.extent for loop in boxed(list(self.points), self.store)[0]]
        if self.site.overrides.batch_invariant and box:
            return _MANY_POINTS
        fixed = [size.payload for size in box if size.op == "const"]
        return max(1, int(prod(fixed))) * (self.site.points if len(fixed) < len(box) else 1)

    @property
    def length(self) -> int:
        ceiling = ceiling_along(self.along, self.store)
        if ceiling.op == "const" and (ceiling is not ZERO or self.along.extent is ZERO):
            return max(1, usual_of(self.along.extent) or int(ceiling.payload))
        if self.site.overrides.batch_invariant:
            return _INVARIANT_LENGTH
        return usual_of(self.along.extent) or self.site.length or PLAIN_LENGTH
