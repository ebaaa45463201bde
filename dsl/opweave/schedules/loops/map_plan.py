"""A kernel without teams: each thread takes one point of a nest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ...analysis.bounds import Facts
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource
from ...ir.program import Tensor
from ..choices import bucket_of
from .config import LoopsConfig
from .maps import can_repeat, loaded_words, repeated
from .nest_hooks import write_point
from .nests import Nest, can_shift, widened
from .plan import SKELETON, LoopsPlan, describe_nest, iterations, run_hooks, usual_width, widest

_THREADS, _REGISTERS = 256, 64
# With fewer threads than this, narrower vectors and smaller blocks spread the work further.
_THREADS_FOR_A_PROCESSOR, _NARROW_WIDTH = 512, 4
_REPEATS, _CACHED_LOADS = (8, 4), 4
_MOST_REPEATED_STORES, _MOST_LOADED_WORDS = 16, 64


@dataclass(frozen=True)
class MapPlan(LoopsPlan):
    joined: Nest  # without lanes
    dropped: tuple[Tensor, ...]

    @cached_property
    def usual(self) -> LoopsConfig:
        target = self.site.target
        if target.is_cpu:  # the device's own compiler vectorises across work-items
            return LoopsConfig(_THREADS, 1, 1)
        nest = self._nest(usual_width(self.joined.stores))
        threads = iterations(self.site, nest.parallel) // nest.width
        wanted = target.processors * _THREADS_FOR_A_PROCESSOR
        if len(nest.parallel) == 1 and bucket_of(self.site.points)[1] is None:  # a flat tensor may be far longer
            threads = max(threads, wanted)
        width = nest.width
        if threads < wanted and not (nest.across or nest.is_shifted):
            width = min(width, _NARROW_WIDTH)
        fitting = (count for count in _REPEATS if threads >= wanted * 2 * count and self._gains_from(count, nest))
        repeat = next(fitting, 1)
        return LoopsConfig(_THREADS // (2 if repeat > 1 or threads < wanted else 1), 1, width, repeat=repeat)

    def _gains_from(self, repeat: int, nest: Nest) -> bool:
        """Whether it loads so much more than it stores that the caches set its time, and rows share most of that."""
        if not self._takes(LoopsConfig(_THREADS, 1, nest.width, repeat=repeat)):
            return False
        alone, together = loaded_words(nest), loaded_words(repeated(nest, repeat))
        stored = sum(store.tensor.element.size for store in nest.stores) * nest.width / 4
        return alone > _CACHED_LOADS * stored and together <= min(_MOST_LOADED_WORDS, repeat * alone / 2)

    def _nest(self, width: int) -> Nest:
        nest = widened(self.joined, width)
        roots = [root for store in nest.stores for root in (store.value, store.target)]
        if nest.width > 1 and not nest.across and can_shift(nest.store.target, nest.parallel[-1], width, *roots):
            return replace(nest, is_shifted=not self.site.target.is_cpu)
        return nest

    @cached_property
    def nest(self) -> Nest:
        nest = self._nest(self.config.width)
        return repeated(nest, self.config.repeat) if self.config.repeat > 1 else nest

    @property
    def nests(self) -> list[Nest]:
        return [self.nest] * len(self.stores)

    @property
    def private(self) -> tuple[Tensor, ...]:
        return self.dropped

    @cached_property
    def _widest(self) -> Nest:
        return self._nest(1 if self.site.target.is_cpu else widest(self.joined.stores))

    def _takes(self, config: LoopsConfig) -> bool:
        if config.members > 1 or config.threads == 1 or config.width > self._widest.width:
            return False
        is_short = config.repeat * len(self.joined.stores) <= _MOST_REPEATED_STORES
        return config.repeat == 1 or (is_short and can_repeat(self._nest(config.width)))

    def details(self) -> list[str]:
        return describe_nest(self.nest)

    def render(self, name: str, arguments: Arguments) -> KernelSource:
        function, points = Function(arguments, Facts()), self.nest.points
        write_point(function, self.nest, "point")
        registers = _REGISTERS * (2 if self.config.repeat > 1 else 1)
        return self._source(name, run_hooks(arguments, points, function), points, SKELETON, registers)
