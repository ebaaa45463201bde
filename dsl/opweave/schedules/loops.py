"""`loops`: any stores. A thread takes a point, or a team takes a point and shares its reductions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import log2, prod
from types import MappingProxyType

from ..analysis.access import describe_access, is_contiguous, run_along, turned_loads
from ..analysis.bounds import Facts
from ..analysis.conflicts import colliding_loops
from ..analysis.nests import boxed, in_storage_order
from ..analysis.private import PrivateRun
from ..analysis.safety import store_validity
from ..codegen.arguments import Arguments
from ..codegen.loop_hooks import Nest, loop_hooks
from ..codegen.module import KernelSource, Launch
from ..codegen.private_hooks import private_hooks
from ..codegen.target import Target
from ..ir.nodes import ONE, Node, ceil_div, const, find, make, mul
from ..ir.program import Loop, Store, tensors_read
from ..ir.text import text
from .choices import Config
from .problem import BYTES_PER_MICROSECOND
from .selection import Misfit

_WORTH_SHARING = 32  # terms in a reduction
_UNKNOWN_EXTENT = 4096
_MOST_IN_A_THREAD = 16  # stores
_MOST_FOR_ONE_TEAM, _MANY_POINTS = 2**14, 2**17


@dataclass(frozen=True)
class LoopsConfig(Config):
    threads: int
    team: int
    width: int

    FORM = "loops"
    SPACE = MappingProxyType(
        {"threads": (1, 32, 64, 128, 256, 512), "team": (1, 32, 64, 128, 256, 512), "width": (1, 2, 4, 8, 16)}
    )


@dataclass(frozen=True)
class LoopsPlan:
    target: Target
    outer: tuple[Loop, ...] | None  # None where there is no team
    nests: tuple[Nest, ...]
    config: LoopsConfig
    usual: LoopsConfig

    def accepts(self, config: Config) -> bool:
        if not (isinstance(config, LoopsConfig) and config.is_in_space and config.width <= self.usual.width):
            return False
        if self.usual.team == 1:
            return config.team == 1 and (config.threads == 1) == (self.usual.threads == 1)
        are_warps = config.team == 32 and config.threads >= 32 and not self.target.emulates_warps
        return config.team >= 32 and (config.threads == config.team or are_warps)

    def rankings(self) -> list[list[tuple[float, Config]]]:
        """There is no model of time here: the closer to the usual config, the better."""

        def distance(config: Config) -> float:
            return 1 + 0.05 * sum(abs(log2(a / b)) for a, b in zip(vars(config).values(), vars(self.usual).values()))

        configs = filter(self.accepts, itertools.starmap(LoopsConfig, itertools.product(*LoopsConfig.SPACE.values())))
        return [sorted(((distance(config), config) for config in configs), key=lambda pair: pair[0])]


def sharing_a_kernel(stores: Sequence[Store]) -> int:
    """How many of the first stores sit in the loops of a shared reduction, and so can run as one team, with barriers.

    Tracing has made sure that they meet only within one iteration of the loops that they share.
    """
    count, common, is_tiny = 1, {loop.var for loop in stores[0].loops}, True
    for at, (store, outer) in enumerate(zip(stores, _outer_variables(stores))):
        common &= {loop.var for loop in store.loops}
        is_tiny = is_tiny and _is_tiny(store)
        count = at + 1 if outer is not None and outer <= common and (outer or is_tiny) else count
    return count


def sharing_points(stores: Sequence[Store], target: Target) -> int:
    """How many of the first stores a thread can run one after another, since it has the same iterations in each."""

    def layout(store: Store) -> object:
        if find("reduce", *store.inputs) or colliding_loops(store) or store.loops != stores[0].loops:
            return id(store)
        (nest,) = _usual_plan([store], target).nests
        return nest.parallel, nest.width, nest.across

    first = layout(stores[0])
    return 1 + len(list(itertools.takewhile(lambda store: layout(store) == first, stores[1:_MOST_IN_A_THREAD])))


def _is_tiny(store: Store) -> bool:
    """Whether one team is enough for it, which is all that a kernel without outer loops has."""
    sizes = [loop.extent for loop in store.loops]
    return all(size.op == "const" for size in sizes) and prod(size.payload for size in sizes) <= _MOST_FOR_ONE_TEAM


def plan(stores: Sequence[Store], target: Target, given: Config | None) -> LoopsPlan:
    usual = _usual_plan(stores, target)
    if given is None:
        return usual
    if not (isinstance(given, LoopsConfig) and usual.accepts(given)):
        raise Misfit(f"{given.FORM} with {given} does not fit")
    nests = tuple(replace(nest, width=min(nest.width, given.width)) for nest in usual.nests)
    return replace(usual, nests=nests, config=given)


def _usual_plan(stores: Sequence[Store], target: Target) -> LoopsPlan:
    *_, variables = _outer_variables(stores)
    width = 16 if target.is_cpu else 16 // max(_element_size(store) for store in stores)
    if variables is None:
        # On a CPU the device's own compiler vectorises across work-items.
        widths = [1 if target.is_cpu else 16 // _element_size(store) for store in stores]
        nests = tuple(nest_of(store, frozenset(), own, has_team=False) for store, own in zip(stores, widths))
        config = LoopsConfig(256, 1, nests[0].width)
        return LoopsPlan(target, None, nests, config, config)
    nests = tuple(nest_of(store, variables, width, has_team=True) for store in stores)
    outer, _ = boxed([loop for loop in in_storage_order(stores[0]) if loop.var in variables], stores[0])
    longest = max(_extent(reduction, nest.store) for nest in nests for reduction in nest.shared)
    team = 1 if target.is_cpu else min(512, max(32, 1 << (longest // (2 * width) - 1).bit_length()))
    config = LoopsConfig(128 if team == 32 and not target.emulates_warps else team, team, width)
    return LoopsPlan(target, tuple(outer), nests, config, config)


def microseconds(stores: Sequence[Store], rows: int) -> float:
    """As if each iteration moved four bytes through memory. Loops of an unknown length count as `rows`."""

    def iterations(loops: Sequence[Loop], store: Store) -> int:
        ceilings = [Facts().within(*store.loops).ceiling_of_extent(loop.extent) for loop in loops]
        return prod(size.payload if size and size.op == "const" else rows for size in ceilings)

    total = 0
    for store in stores:
        total += iterations(store.loops, store)
        for reduction in find("reduce", *store.inputs):
            around = [loop for loop in store.loops if loop.var in reduction.free]
            total += iterations([*around, Loop(*reduction.args[:2])], store)
    return 2 + 4 * total / BYTES_PER_MICROSECOND


def render_private(run: PrivateRun, target: Target, name: str, arguments: Arguments) -> KernelSource:
    threads, points = 1 if target.is_cpu else 64, mul(*(loop.extent for loop in run.outer))
    blocks = make("min", ceil_div(points, threads), const(target.processors * (4 if target.is_cpu else 1024)))
    return KernelSource(
        name,
        "Loops",
        {"THREADS": threads, "TEAM": 1},
        private_hooks(arguments, run, 1 if target.is_cpu else 4, may_unroll=target.arch not in ("cpu", "emulated")),
        Launch(blocks, threads, uses_warps=False),
        list(dict.fromkeys(store.line.text for store in run.stores)),
    )


def render(planned: LoopsPlan, name: str, arguments: Arguments) -> KernelSource:
    config, target = planned.config, planned.target
    points = planned.nests[0].points if planned.outer is None else mul(*(loop.extent for loop in planned.outer))
    most_blocks = const(target.processors * (16 if target.is_cpu else 512))
    blocks = make("max", make("min", ceil_div(points, config.threads // config.team), most_blocks), ONE)
    return KernelSource(
        name,
        "Loops",
        {"THREADS": config.threads, "TEAM": config.team},
        loop_hooks(arguments, planned.outer, planned.nests, config.team, config.width),
        Launch(
            blocks,
            config.threads,
            shared_bytes=256,
            resident=max(1, 1024 // config.threads),
            uses_warps=config.team > 1,
        ),
        [nest.store.line.text for nest in planned.nests],
    )


def describe_accesses(planned: LoopsPlan) -> list[str]:
    lines = []
    for nest in planned.nests:
        sweeps = [([reduction.args[2]], reduction.args[0], planned.config.width) for reduction in nest.shared]
        sweeps += [([nest.store.value, nest.store.target], loop.var, nest.width) for loop in nest.parallel[-1:]]
        for roots, lane, width in sweeps:
            loads = [load for load in find("load", *roots) if lane in load.free]
            lines += [describe_access(load, lane, width) for load in loads]
        lines += [f"a thread turns a square of vectors along {text(loop.var)}" for loop in filter(None, [nest.across])]
        lines += [
            f"{text(loop.var)} runs in order in one thread, since its iterations may collide" for loop in nest.serial
        ]
    return list(dict.fromkeys(lines))


def _element_size(store: Store) -> int:
    sizes = [load.payload.element.size for load in find("load", store.value) if load.kind == "float"]
    return min([store.tensor.element.size, *sizes])


def _extent(reduction: Node, store: Store) -> int:
    ceiling = Facts().within(*store.loops).ceiling(reduction.args[1])
    return int(ceiling.payload) if ceiling and ceiling.op == "const" else _UNKNOWN_EXTENT


@lru_cache(1024)
def _worth_sharing(store: Store) -> list[Node]:
    """Long reductions, unless neighbouring threads would read neighbouring elements by each doing its own."""
    apart = {loop.var for loop in store.loops if loop not in colliding_loops(store)}

    def is_better_shared(reduction: Node) -> bool:
        return reduction.free != apart or not apart or is_contiguous(reduction)

    return [
        reduction
        for reduction in find("reduce", *store.inputs)
        if reduction.free <= apart and _extent(reduction, store) >= _WORTH_SHARING and is_better_shared(reduction)
    ]


def _outer_variables(stores: Sequence[Store]) -> Iterator[frozenset[Node] | None]:
    """For the stores up to each, the loops outside the team: those of the shared reduction computed least often."""
    least: Node | None = None
    variables: frozenset[Node] = frozenset()
    colliding: set[Node] = set()
    for store in stores:
        colliding.update(loop.var for loop in colliding_loops(store))
        for reduction in _worth_sharing(store):
            if least is None or len(reduction.free) < len(least.free):
                least, variables = reduction, reduction.free
                for loop in reversed(store.loops):
                    variables |= loop.extent.free if loop.var in variables else frozenset()
        yield None if least is None or variables & colliding else variables


def nest_of(store: Store, outer: frozenset[Node], width: int, *, has_team: bool) -> Nest:
    colliding = colliding_loops(store)
    box, box_guards = boxed([loop for loop in in_storage_order(store) if loop not in colliding], store)
    # One thread runs the others, so a bound that is the same for all threads needs no box.
    uneven = [loop for loop in colliding if loop.extent.free or store.tensor in tensors_read(loop.extent)]
    full, cuts = boxed(uneven, store)
    serial = tuple(dict(zip(uneven, full)).get(loop, loop) for loop in colliding)
    guards = [*box_guards, *cuts, *store.guards, *store_validity(store, Facts())]
    parallel = tuple(loop for loop in box if loop.var not in outer)
    reductions = find("reduce", *guards, *store.indices, store.value)
    shared = tuple(reduction for reduction in reductions if has_team and reduction.free <= outer)
    lane = parallel[-1].var if parallel else None
    run = lane and run_along(store.target, lane)
    nest = Nest(replace(store, guards=tuple(guards)), shared, parallel, serial, 1)
    if not (lane and run and run.contiguous) or serial or any(lane in guard.free for guard in guards):
        return nest
    if own := [reduction for reduction in reductions if lane in reduction.free]:
        return replace(nest, width=width) if _gains_from_lanes(nest, own) and not has_team else nest
    others = [loop for loop in parallel[:-1] if not any(loop.var in node.free for node in (*guards, *reductions))]
    across = next((loop for loop in others if _is_long(loop, width) and turned_loads(store, lane, loop.var)), None)
    return replace(nest, width=width, across=None if has_team else across)


def _is_long(loop: Loop, width: int) -> bool:
    return loop.extent.op != "const" or loop.extent.payload >= 4 * width


def _gains_from_lanes(nest: Nest, reductions: Sequence[Node]) -> bool:
    """Whether a thread should run a vector of reductions at once, which leaves fewer threads with wider loads."""
    lane, sizes = nest.parallel[-1].var, [loop.extent for loop in nest.parallel]
    in_value = find("reduce", nest.store.value)
    if any(one not in in_value or lane in one.args[1].free or find("reduce", *one.args) for one in reductions):
        return False
    streamed = [load for one in reductions for load in find("load", one) if {lane, one.args[0]} <= load.free]
    is_wide = bool(streamed) and all((run := run_along(load, lane)) and run.contiguous for load in streamed)
    return is_wide and prod(size.payload if size.op == "const" else _UNKNOWN_EXTENT for size in sizes) >= _MANY_POINTS
