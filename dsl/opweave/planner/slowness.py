"""Finds what makes a plan slow, so that a call can say so. A small call is never slow, so this needs its sizes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, prod

from ..analysis.chain import Chain
from ..analysis.contraction import Contraction
from ..analysis.exactness import holds
from ..ir.dtypes import BF16, F16, F32
from ..ir.nodes import Node, Symbol, evaluate, find, flatten
from ..ir.program import Line, Loop, Store
from ..ir.text import text
from ..schedules.expected import usual_count
from ..schedules.kernel import Kernel
from ..schedules.loops.plan import LoopsPlan
from ..schedules.loops.team_plan import TeamPlan
from ..schedules.selection import Selection
from ..schedules.steps.block_plan import BlockPlan
from ..schedules.steps.machine_plan import MachinePlan
from ..schedules.top_k.plan import TopKPlan
from .program import Program

_MANY_TERMS, _MANY_PRODUCTS = 2**27, 2**31  # each about 100 us of a large GPU's plain cores, or more
_FEWEST_REPEATS, _FEWEST_ROWS, _SHORTEST = 4, 16, 16
_LONG_RUN = 2**10  # iterations of one thread, each of which waits for memory
_MANY_STEPS = 2**13  # of one thread, whose loads start early
_MANY_ITEMS = 2**17  # that one block ranks
_THREADS_A_PROCESSOR = 64
_USUAL_EXTENT = 1024  # at most, where the data decide


@dataclass(frozen=True)
class Slowness:
    line: Line
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}\n{self.line}"


def slowness_of(program: Program, sizes: Mapping[Symbol, int]) -> list[Slowness]:
    survey = _Survey(program, sizes)
    return list(dict.fromkeys(found for kernel in program.kernels for found in survey.of(kernel)))


def report_of(program: Program, found: Sequence[Slowness]) -> str:
    return "\n".join(f"{program.name} is slow: {one}" for one in found)


@dataclass(frozen=True)
class _Survey:
    program: Program
    sizes: Mapping[Symbol, int]

    def of(self, kernel: Kernel) -> Iterator[Slowness]:
        has_tensor_cores = self.program.target.has_tensor_cores
        if isinstance(plan := kernel.options, LoopsPlan):
            outer = plan.outer if isinstance(plan, TeamPlan) else None
            for store, nest in zip(plan.stores, plan.nests):
                totals = find("reduce", *store.inputs) if isinstance(plan, TeamPlan) else []
                shared = tuple(one for one in totals if isinstance(plan, TeamPlan) and plan.shares(store, one))
                found = self._repeated(store, shared)
                found = found or (self._unmatched_product(store, kernel) if has_tensor_cores else None)
                threads = self._count(store, *(nest.parallel if outer is None else outer)) * plan.config.members
                yield from filter(
                    None, [found or self._few_threads(store, nest.serial, shared, threads * plan.config.repeat)]
                )
        elif isinstance(plan, MachinePlan | BlockPlan):
            yield from filter(None, [self._few_points(plan)])
        elif isinstance(plan, TopKPlan):
            yield from filter(None, [self._many_passes(plan)])
        elif isinstance(plan, Selection) and isinstance(pattern := plan.problem.pattern, Contraction | Chain):
            found = self._repeated_in_score(pattern) if isinstance(pattern, Chain) else None
            could_gain = has_tensor_cores and kernel.schedule != "tiled"  # which scales the partial sums of codes
            yield from filter(None, [found or (self._in_f32(pattern) if could_gain else None)])

    def _count(self, store: Store, *loops: Loop) -> int:
        def length(loop: Loop) -> int:
            most = usual_count([loop], store.all_loops, self.sizes, _USUAL_EXTENT)
            return most if loop.extent.is_data_free else min(most, _USUAL_EXTENT)

        return prod(map(length, loops))

    def _terms(self, store: Store, total: Node) -> int:
        """If it were worked out at every point of the store."""
        inner = [loop for loop in store.all_loops[len(store.loops) :] if loop.var in total.free]
        return self._count(store, *store.loops, *inner, Loop(*total.args[:2]))

    def _repeated(self, store: Store, shared: tuple[Node, ...]) -> Slowness | None:
        once = find("reduce", *shared)
        for total in find("reduce", store.value):
            unused = [loop for loop in store.loops if loop.var not in total.free]
            is_long = self._count(store, Loop(*total.args[:2])) >= _SHORTEST
            is_wasteful = self._count(store, *unused) >= _FEWEST_REPEATS and self._terms(store, total) >= _MANY_TERMS
            if is_long and is_wasteful and total not in once:
                return _again(store.line, total, " and ".join(text(loop.var) for loop in unused))
        return None

    def _repeated_in_score(self, pattern: Chain) -> Slowness | None:
        scores = self._count(pattern.store, *pattern.batch, *pattern.rows) * self._keys(pattern)
        for total in find("reduce", pattern.score):
            if (
                pattern.key not in total.free
                and scores * self._count(pattern.store, Loop(*total.args[:2])) >= _MANY_TERMS
            ):
                found = _again(pattern.store.line, total, "key")
                return Slowness(found.line, found.cause, f"If it belongs to a softmax, use softmax(). {found.remedy}")
        return None

    def _keys(self, pattern: Chain) -> int:
        return evaluate(pattern.most_keys, self.sizes) if pattern.most_keys else _USUAL_EXTENT

    def _unmatched_product(self, store: Store, kernel: Kernel) -> Slowness | None:
        for total in find("reduce", store.value):
            factors = [one for one in flatten(total.args[2], "mul") if total.args[0] in one.free and _is_short(one)]
            has_two_sides = len({one.free for one in factors if len(one.free) > 1}) > 1
            if total.payload == "sum" and has_two_sides and self._terms(store, total) >= _MANY_PRODUCTS:
                is_inner = not total.free <= {loop.var for loop in store.loops}
                reason = kernel.refusals.get("chain" if is_inner else "tiled", "no schedule takes it")
                cause = f"the product {_brief(total)} runs without tensor cores, since {reason}"
                return Slowness(
                    store.line, cause, "Store its operands or its result in a temp() if nothing else mends that"
                )
        return None

    def _in_f32(self, pattern: Contraction | Chain) -> Slowness | None:
        if isinstance(pattern, Chain):
            operands, rows = [pattern.left, pattern.right, pattern.value], self._count(pattern.store, *pattern.rows)
            each = self._keys(pattern) * self._count(pattern.store, *pattern.batch, pattern.depth)
        else:
            operands, rows = [pattern.left, pattern.right], self._count(pattern.store, pattern.row)
            each = self._count(pattern.store, *pattern.batch, pattern.column, pattern.depth)
        if (
            pattern.dtype != F32
            or not all(map(_is_short, operands))
            or rows < _FEWEST_ROWS
            or rows * each < _MANY_PRODUCTS
        ):
            return None
        held = [[holds(dtype, one, pattern.facts) for dtype in (F16, BF16)] for one in operands]
        wide = [_brief(one) for one, dtypes in zip(operands, held) if not any(dtypes)]
        if not wide and not any(map(all, zip(*held))):
            return Slowness(
                pattern.store.line, "a product of f16 and bf16 runs in f32", "cast() both to one of the two"
            )
        what = " and ".join(wide) or "the weight of each key"
        cause = f"a product runs without tensor cores, since {what} needs more than 16 bits"
        return Slowness(pattern.store.line, cause, "Round that with cast(), to the dtype of the other operands")

    def _few_threads(
        self, store: Store, serial: Sequence[Loop], shared: Sequence[Node], threads: int
    ) -> Slowness | None:
        own = [self._terms(store, one) for one in find("reduce", store.value) if one not in shared]
        used = [[loop for loop in store.loops if loop.var in one.free] + [Loop(*one.args[:2])] for one in shared]
        work = max([self._count(store, *store.loops), *own, *(self._count(store, *loops) for loops in used)])
        is_in_doubt = any(not loop.extent.is_data_free for loop in serial)
        if is_in_doubt or not self._are_few(threads, work // _LONG_RUN):
            return None
        if serial:
            names = " and ".join(text(loop.var) for loop in serial)
            cause = f"the iterations of {names} may meet at one element, so {threads} threads run them in order"
            return Slowness(store.line, cause, "Give each iteration an element of its own, or sum() over them")
        cause = f"{threads} threads do all the work of this store"
        return Slowness(store.line, cause, "Reduce in parts into a temp(), and then over those")

    def _are_few(self, threads: int, long_runs: int) -> bool:
        target = self.program.target
        is_gpu = not (target.is_cpu or target.emulates_warps)
        return is_gpu and max(threads, 1) <= min(long_runs, target.processors * _THREADS_A_PROCESSOR - 1)

    def _few_points(self, plan: MachinePlan | BlockPlan) -> Slowness | None:
        threads, stores = (
            self._count(plan.store, *plan.points) * plan.config.team * plan.config.parts,
            plan.recurrence.stores,
        )
        terms = [self._terms(store, total) for store in stores for total in find("reduce", store.value)]
        work = max([*terms, *(self._count(store, *store.loops) for store in stores)])
        is_scan = isinstance(plan, MachinePlan) and plan.is_scan
        if is_scan or not self._are_few(threads, work // _MANY_STEPS):
            return None
        ordered = dict.fromkeys(text(loop.var) for store in stores for loop in store.ordered_loops)
        cause = f"{threads} threads take every {' and '.join(ordered)} in order"
        remedy = (
            "Only an update such as h = a * h + x can run as a scan. Where an index keeps iterations apart, say so "
            "with unique=True. Where one step is large, call the op once for each"
        )
        return Slowness(plan.store.line, cause, remedy)

    def _many_passes(self, plan: TopKPlan) -> Slowness | None:
        passes = ceil(evaluate(plan.ranking.tensor.shape[-1], self.sizes) / plan.ranks_of_a_pass)
        if (
            passes < _FEWEST_REPEATS
            or passes * self._count(plan.store, plan.along) < _MANY_ITEMS
            or self.program.target.is_cpu
        ):
            return None
        cause = f"top_k() reads each row {passes} times, for {plan.ranks_of_a_pass} ranks each"
        return Slowness(plan.store.line, cause, "Take a smaller k, or tell a run-time one's size with Size(usual=...)")


def _again(line: Line, total: Node, each: str) -> Slowness:
    return Slowness(line, f"{_brief(total)} is worked out again for each {each}", "Store it in a temp() first")


def _is_short(operand: Node) -> bool:
    """Whether it mostly comes from elements of 16 bits or fewer, as those of packed words are."""
    return bool(find("field", operand)) or any(load.payload.element.size <= 2 for load in find("load", operand))


def _brief(node: Node) -> str:
    return textwrap.shorten(text(node), 90, placeholder=" ...")
