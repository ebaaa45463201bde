"""A kernel without teams: each thread takes one point of a nest."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from ...analysis.bounds import Facts
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource
from ...ir.nodes import find
from ...ir.program import Tensor
from .config import LoopsConfig
from .maps import can_repeat, loaded_words, repeated
from .nest_hooks import write_point
from .nests import Nest, can_shift, widened
from .plan import SKELETON, LoopsPlan, describe_nest, iterations, run_hooks, usual_width, widest

_THREADS, _REGISTERS = 256, 64
_THREADS_FOR_A_PROCESSOR = 512  # with fewer, narrower vectors shorten each thread's wait for its instructions
_USUAL_REPEAT, _WORTH_A_REPEAT = 4, 0.6  # rows, and the share of their loads that is left
_MOST_REPEATED_STORES, _MOST_LOADED_WORDS = 16, 52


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
        threads, wanted = (
            iterations(self.site, nest.parallel) // nest.width,
            target.processors * _THREADS_FOR_A_PROCESSOR,
        )
        width, has_loop = nest.width, bool(find("reduce", nest.store.value))
        while width > 2 and threads * nest.width < wanted * width and not (nest.across or nest.is_shifted or has_loop):
            width //= 2
        config = LoopsConfig(_THREADS, 1, width)
        if threads >= 4 * wanted * _USUAL_REPEAT and self._takes(longer := replace(config, repeat=_USUAL_REPEAT)):
            is_worth_it = loaded_words(repeated(nest, _USUAL_REPEAT)) < _WORTH_A_REPEAT * _USUAL_REPEAT * loaded_words(
                nest
            )
            return (
                longer if is_worth_it and loaded_words(repeated(nest, _USUAL_REPEAT)) <= _MOST_LOADED_WORDS else config
            )
        return config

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
