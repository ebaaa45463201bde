"""A kernel with teams: a few lanes, a warp, a block or a cluster takes a point and shares its reductions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil

from ...analysis.access import is_contiguous
from ...analysis.bounds import Facts
from ...analysis.conflicts import colliding_loops
from ...analysis.nests import boxed, in_storage_order
from ...analysis.teams import takes_groups
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource, Skeleton
from ...codegen.row_hooks import unflatten
from ...ir.nodes import Node, find, mul
from ...ir.program import Loop, Store, Tensor
from ..expected import expected
from .config import LoopsConfig
from .nests import Nest, can_shift, scalar_nest
from .plan import (
    PLAIN_EXTENT,
    SKELETON,
    LoopsPlan,
    describe_loads,
    describe_nest,
    iterations,
    run_hooks,
    usual_width,
    widest,
)
from .residence import MOST_TURNS, Residence
from .steps import Looping, Reducing, Step, Storing, steps_of
from .team_hooks import TeamWriter

_WORTH_SHARING = 16  # terms in a reduction
_CPU_WIDTH = 16
_SMALLEST_TEAM, _USUAL_BLOCK, _LARGE_BLOCK, _LARGEST_CLUSTER = 8, 256, 512, 8
_WORTH_A_CLUSTER = 4096  # vectors
_CACHED_BYTES = 20 * 2**20
_USUAL_WORDS, _FEW_WORDS = 16, 24  # of a thread's registers, for rows
_THREADS_FOR_A_PROCESSOR = 512


@lru_cache(1024)
def worth_sharing(store: Store) -> list[Node]:
    """Long reductions, unless neighbouring threads would read neighbouring elements by each doing its own."""
    apart = {loop.var for loop in store.loops if loop not in colliding_loops(store)}
    facts = Facts().within(*store.loops)
    return [
        total
        for total in find("reduce", *store.inputs)
        if total.free <= apart
        and expected(facts.ceiling(total.args[1]), PLAIN_EXTENT) >= _WORTH_SHARING
        and (total.free != apart or not apart or is_contiguous(total))
    ]


def outer_variables(stores: Sequence[Store]) -> Iterator[frozenset[Node] | None]:
    """For the stores up to each, the loops outside the team: those of the shared reduction computed least often."""
    least: Node | None = None
    variables: frozenset[Node] = frozenset()
    colliding: set[Node] = set()
    for store in stores:
        colliding.update(loop.var for loop in colliding_loops(store))
        for reduction in worth_sharing(store):
            if least is None or len(reduction.free) < len(least.free):
                least, variables = reduction, reduction.free
                for loop in reversed(store.loops):
                    variables |= loop.extent.free if loop.var in variables else frozenset()
        yield None if least is None or variables & colliding else variables


@dataclass(frozen=True)
class TeamPlan(LoopsPlan):
    variables: frozenset[Node]  # of the loops outside the team

    @cached_property
    def outer(self) -> list[Loop]:
        first = self.stores[0]
        return boxed([loop for loop in in_storage_order(first) if loop.var in self.variables], first)[0]

    @cached_property
    def nests(self) -> list[Nest]:
        return [scalar_nest(store, self.variables, has_atomics=not self.site.target.is_cpu) for store in self.stores]

    def shares(self, store: Store, reduction: Node) -> bool:
        return reduction.free <= self.variables or (not self.site.target.is_cpu and takes_groups(store, self.variables))

    def _steps(self, width: int) -> list[Step]:
        return steps_of(self.nests, self.variables, width, sweeps_stores=not self.site.target.is_cpu)

    @cached_property
    def _plain_steps(self) -> list[Step]:
        return self._steps(1)

    @cached_property
    def _group_lengths(self) -> set[int]:
        return {group.length for step in self._plain_steps for group in step.groups}

    @cached_property
    def usual(self) -> LoopsConfig:
        target = self.site.target
        if target.is_cpu:
            return LoopsConfig(1, 1, _CPU_WIDTH)
        width = max([usual_width(self.stores), *(length // 32 for length in self._group_lengths)])
        # A team's size decides the order of its sums.
        points = 2**31 if self.site.overrides.batch_invariant and self.outer else iterations(self.site, self.outer)
        vectors, members = self._vectors(width), self._members(width)
        wanted = target.processors * _THREADS_FOR_A_PROCESSOR
        most = _LARGE_BLOCK * _LARGEST_CLUSTER if target.has_clusters and vectors >= _WORTH_A_CLUSTER else _USUAL_BLOCK
        while members < min(vectors, most) and points * members < wanted:
            members *= 2
        members = max([members, *(length // width for length in self._group_lengths)])
        team = min(members, _LARGE_BLOCK, target.most_threads)
        # Blocks start at a limited rate, so small teams fill large ones, if there are enough of them.
        shared = 32 if target.emulates_warps else _USUAL_BLOCK // (1 if points * members >= wanted else 2)
        return LoopsConfig(shared if team <= 32 else team, team, width, members // team if target.has_clusters else 1)

    def _vectors(self, width: int) -> int:
        """Of the longest step."""
        counts = [1]
        for step in self._plain_steps:
            loops = step.nest.parallel if isinstance(step, Looping) else [step.position] if step.position else []
            lanes = 1 if isinstance(step, Looping) or (isinstance(step, Reducing) and step.has_inner_loop) else width
            counts.append(ceil(iterations(self.site, loops, self.outer) / lanes))
        return max(counts)

    def _members(self, width: int) -> int:
        """Where points are many: the fewest that keep the rows in a few registers each, or else in the L2."""
        vectors, runs = self._vectors(width), [load for step in self._plain_steps for load in step.runs]
        own = {load: width * load.payload.element.size / 4 for load in runs if load.free >= self.variables}
        turns = max(1, min(MOST_TURNS, int(_USUAL_WORDS / max(1, sum(own.values())))))
        members = max(_SMALLEST_TEAM, 1 << (ceil(vectors / turns) - 1).bit_length())
        if members <= _LARGE_BLOCK:
            return members
        passes = sum(bool(own.keys() & step.runs) for step in self._plain_steps if isinstance(step, Storing))
        if not passes or vectors <= _LARGE_BLOCK * MOST_TURNS:
            return _LARGE_BLOCK
        # A longer row is read again from the L2, so only so many may be under way at once.
        at_once = max(1, _CACHED_BYTES // int(4 * vectors * sum(own.values())))
        needed = self.site.target.processors * _THREADS_FOR_A_PROCESSOR // at_once
        return min(max(_LARGE_BLOCK, 1 << (needed - 1).bit_length()), _LARGE_BLOCK * _LARGEST_CLUSTER)

    @cached_property
    def residence(self) -> Residence:
        config, steps = self.config, self._steps(self.config.width)
        most_words = 0 if self.site.target.is_cpu else self.site.target.most_held_words
        most_words = min(most_words, _FEW_WORDS) if config.threads > _LARGE_BLOCK else most_words
        return Residence(steps, config.members, config.width, self._shifted(steps), most_words).with_online_sums()

    def _shifted(self, steps: Sequence[Step]) -> Node | None:
        """A shift follows a row's address and changes the order of its sums, which `batch_invariant()` rules out."""
        for step in steps if not self.site.overrides.batch_invariant else ():
            if (
                isinstance(step, Storing)
                and step.position
                and step.store.target.free <= {*self.variables, step.position.var}
            ):
                alike = [one for one in steps if one.position == step.position]
                roots = [root for one in alike for root in one.roots]
                is_plain = not any(one.groups for one in alike) and not find("load", *step.store.indices)
                if is_plain and can_shift(step.store.target, step.position, self.config.width, *roots):
                    return step.store.target
        return None

    @cached_property
    def private(self) -> tuple[Tensor, ...]:
        originals = self.site.stages[self.site.at : self.site.at + len(self.stores)]
        temps = [
            one for one in dict.fromkeys(store.tensor for store in self.stores) if self.site.is_private(one, originals)
        ]
        unread = self.residence.unread() if temps else set()
        return tuple(
            one
            for one in temps
            if one in unread and not (self.residence.shifted and self.residence.shifted.payload is one)
        )

    def _takes(self, config: LoopsConfig) -> bool:
        target = self.site.target
        if target.is_cpu:
            return config == LoopsConfig(1, 1, config.width)
        is_shaped = config.threads == config.team >= 32 or (config.team <= 32 <= config.threads and config.cluster == 1)
        return (
            is_shaped
            and config.team > 1
            and config.repeat == 1
            and (config.cluster == 1 or target.has_clusters)
            and config.width <= max(widest(self.stores), self.usual.width)
            and all(length // config.width <= min(32, config.team) for length in self._group_lengths)
        )

    def details(self) -> list[str]:
        residence, lines = self.residence, []
        for step in residence.steps:
            stored = [step.store.target] if isinstance(step, Storing) else []
            lines += describe_loads([*step.roots, *stored], step.position.var, residence.width) if step.position else []
            lines += describe_nest(step.nest) if isinstance(step, Looping) else []
            lines += [f"neighbouring threads share each {group.how} of {group.length}" for group in step.groups]
            lines += ["one pass gives the maximum and the sum"] * bool(isinstance(step, Reducing) and step.total)
        if held := dict.fromkeys(load.payload.name for load, _ in residence.held()):
            lines.append(f"registers hold the rows of {', '.join(held)}")
        return lines

    def render(self, name: str, arguments: Arguments) -> KernelSource:
        config, residence = self.config, self.residence
        function, points = Function(arguments, Facts().within(*self.outer)), mul(*(loop.extent for loop in self.outer))
        unflatten(function, self.outer, "point")
        TeamWriter(function, residence, self.private, config.team < config.threads).write()
        registers = 64 if sum(residence.held().values()) <= _FEW_WORDS else 128
        return self._source(name, run_hooks(arguments, points, function), points, self._skeleton, registers)

    @property
    def _skeleton(self) -> Skeleton:
        is_online = any(isinstance(step, Reducing) and step.total for step in self.residence.steps)
        return SKELETON.including(
            *["{}/softmax.h", "common/online_sum.h"] * is_online, *["cuda/cluster_team.h"] * (self.config.cluster > 1)
        )
