"""A `loops` kernel's stores with their config: the usual one for the sizes to expect, or one that was asked for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ...analysis.access import describe_access, interleaved_along, repeat_along
from ...analysis.teams import row_size
from ...codegen.arguments import Arguments
from ...codegen.function import Function
from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.row_hooks import simple_hook
from ...codegen.structs import struct
from ...codegen.target import Target
from ...ir.nodes import ONE, Node, ceil_div, const, find, make, mul
from ...ir.program import Loop, Store, Tensor, sizes_in
from ...ir.text import text
from ..choices import Config
from ..costs import by_distance
from ..expected import usual_count
from ..schedule import Site
from .config import LoopsConfig
from .nests import Nest

SKELETON = Skeleton("Loops", ("common/loops.h",))
WITH_ARRAYS = Skeleton("LoopsWithArrays", SKELETON.headers)
PLAIN_EXTENT = 4096
_NEGLIGIBLE = 64  # an access with so many times fewer elements than another
_START_MICROSECONDS, _TERMS_PER_MICROSECOND = 2.0, 3e6


@dataclass(frozen=True)
class LoopsPlan(ABC):
    site: Site
    stores: Sequence[Store]  # with the loops that they share
    given: LoopsConfig | None

    @property
    @abstractmethod
    def usual(self) -> LoopsConfig: ...

    @property
    @abstractmethod
    def nests(self) -> Sequence[Nest]:
        """One for each store."""

    @property
    @abstractmethod
    def private(self) -> tuple[Tensor, ...]:
        """The temps that never reach memory."""

    @abstractmethod
    def details(self) -> list[str]: ...

    @abstractmethod
    def render(self, name: str, arguments: Arguments) -> KernelSource: ...

    @abstractmethod
    def _takes(self, config: LoopsConfig) -> bool: ...

    @property
    def all_stores(self) -> Sequence[Store]:
        """With any that keep loops of their own."""
        return self.stores

    @property
    def config(self) -> LoopsConfig:
        return self.given or self.usual

    def accepts(self, config: Config) -> bool:
        if not (isinstance(config, LoopsConfig) and config.is_in_space):
            return False
        return config.threads <= self.site.target.most_threads and self._takes(config)

    def rankings(self) -> list[list[tuple[float, Config]]]:
        return [by_distance(self.usual, self.accepts)]

    @property
    def microseconds(self) -> float:
        return microseconds(self.site, self.all_stores, self.private)

    def _source(
        self, name: str, hooks: Sequence[str], points: Node, skeleton: Skeleton, registers: int
    ) -> KernelSource:
        return team_source(name, self.config, self.site.target, self.all_stores, hooks, points, skeleton, registers)


def team_source(
    name: str,
    config: LoopsConfig,
    target: Target,
    stores: Sequence[Store],
    hooks: Sequence[str],
    points: Node,
    skeleton: Skeleton,
    registers: int,
    array_bytes: int = 0,
) -> KernelSource:
    """Of any kernel whose teams each take a point."""
    most_blocks = const(target.processors * (16 if target.is_cpu else 512))
    blocks = make("max", make("min", ceil_div(points, config.threads // config.team), most_blocks), ONE)
    launch = Launch(
        mul(blocks, const(config.cluster)),
        config.threads,
        shared_bytes=16 * config.cluster * max(1, config.team // 32) + 32 + array_bytes,
        cluster=config.cluster,
        resident=max(1, min(32, 65536 // registers // config.threads)),
        uses_warps=config.team > 1,
    )
    constants = {"THREADS": config.threads, "TEAM": config.team, "CLUSTER": config.cluster}
    citations = list(dict.fromkeys(store.line.text for store in stores))
    return KernelSource(name, skeleton, constants, "\n".join(hooks), launch, citations)


def run_hooks(arguments: Arguments, points: Node, function: Function, arrays: Sequence[str] = ()) -> list[str]:
    """`arrays` declare what a block keeps in shared memory, for `WITH_ARRAYS`."""
    run = function.render(f"void run(const Args& args, i64 point, Team& team{', Arrays& arrays' * bool(arrays)})")
    declared = [struct("Arrays", arrays)] * bool(arrays)
    return [*declared, simple_hook(arguments, "i64 points", points), "template <class Team>", run]


def iterations(site: Site, loops: Sequence[Loop], around: Sequence[Loop] = ()) -> int:
    """To expect. The run-time sizes of the site's own loops make its bucket of points between them."""
    own, used = (sizes_in(*(loop.extent for loop in some)) for some in (site.store.loops, loops))
    values = {symbol: symbol.usual or PLAIN_EXTENT for symbol in sizes_in(*(one.extent for one in (*around, *loops)))}
    if site.length and (row := row_size(site.store)):
        own, values[row] = [symbol for symbol in own if symbol is not row], site.length
    values |= dict.fromkeys(own, 1) | dict.fromkeys(own[:1], site.points if set(own) <= set(used) else site.rows)
    return usual_count(loops, around, values, PLAIN_EXTENT)


def microseconds(site: Site, stores: Sequence[Store], private: Sequence[Tensor]) -> float:
    """Memory's time for each tensor once, or the plain cores' for the terms of the reductions."""
    moved: dict[tuple[Tensor, bool], int] = {}
    terms = 0
    for store in stores:

        def count(variables: frozenset[Node], store: Store = store) -> int:
            return iterations(site, [loop for loop in store.all_loops if loop.var in variables], store.all_loops)

        for load, is_stored in (*((load, False) for load in store.loads), (store.target, True)):
            whole = count(load.free) // prod(one.count for at in load.free if (one := repeat_along(load, at)))
            key = load.payload, is_stored
            moved[key] = max(moved.get(key, 0), whole * load.payload.element.size * (load.payload not in private))
        terms += sum(count(total.free | {total.args[0]}) for total in find("reduce", *store.inputs))
    return _START_MICROSECONDS + max(
        sum(moved.values()) / site.target.bytes_per_microsecond, terms / _TERMS_PER_MICROSECOND
    )


def describe_nest(nest: Nest) -> list[str]:
    roots = [root for store in nest.stores for root in (store.value, store.target)]
    lines = [line for loop in nest.parallel[-1:] for line in describe_loads(roots, loop.var, nest.width)]
    lines += [f"a thread turns a square of vectors along {text(loop.var)}" for loop in filter(None, [nest.across])]
    lines += [f"{text(loop.var)} runs in order in one thread, since its iterations may collide" for loop in nest.serial]
    lines += ["its vectors start where those of the stored rows are aligned"] * nest.is_shifted
    return lines + ["iterations that collide update their element atomically"] * nest.is_atomic


def describe_loads(roots: Sequence[Node], lane: Node, width: int) -> list[str]:
    return [describe_access(load, lane, width) for load in find("load", *roots) if lane in load.free]


def widest(stores: Sequence[Store]) -> int:
    """The lanes that fill 16 bytes of the smallest float or stored element."""
    sizes = (
        load.payload.element.size
        for store in stores
        for load in (store.target, *(load for load in find("load", store.value) if load.kind == "float"))
    )
    return int(16 // min(sizes))


def usual_width(stores: Sequence[Store]) -> int:
    """The lanes that fill 16 bytes of the largest element among the large accesses that vary along the most loops."""
    counts = {
        load: usual_count(
            [loop for loop in store.all_loops if loop.var in load.free], store.all_loops, {}, PLAIN_EXTENT
        )
        for store in stores
        for load in (store.target, *store.loads)
        if not load.payload.refinement
    }
    least = max(counts.values(), default=0) // _NEGLIGIBLE
    loads = [load for load, count in counts.items() if count >= least]
    most = max((len(load.free) for load in loads), default=0)
    sizes = [load.payload.element.size * _step(load) for load in loads if len(load.free) == most] or [8]
    return int(min(max(16 // max(sizes), 4 // min(sizes), 1), widest(stores)))


def _step(load: Node) -> int:
    """Elements from one lane to the next: a vector of x[2 * n] fetches their neighbours too."""
    return max((woven.step for lane in load.free if (woven := interleaved_along(load, lane))), default=1)
