"""Finds what makes a plan slow, so that a call can say so. A small call is never slow, so this needs its sizes."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ..analysis.bounds import Facts
from ..analysis.chain import Chain
from ..analysis.contraction import Contraction
from ..analysis.exactness import holds
from ..codegen.loop_hooks import Nest
from ..ir.dtypes import BF16, F16, F32
from ..ir.nodes import Node, Symbol, evaluate, find, flatten
from ..ir.program import Line, Loop, Store
from ..ir.text import text
from .loops import LoopsPlan
from .program import Kernel, Program
from .selection import Selection

_MANY_TERMS, _MANY_PRODUCTS = 2**27, 2**31  # each about 100 us of a large GPU's plain cores, or more
_FEWEST_REPEATS, _FEWEST_ROWS, _SHORTEST = 4, 16, 16
_LONG_RUN = 2**10  # iterations of one thread, each of which waits for memory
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
        has_tensor_cores = self.program.target.dialect == "cuda"
        if isinstance(plan := kernel.options, LoopsPlan):
            for store, nest in zip((one for one in kernel.stages if isinstance(one, Store)), plan.nests):
                found = self._repeated(store, nest.shared)
                found = found or (self._unmatched_product(store, kernel) if has_tensor_cores else None)
                threads = self._count(store, *(plan.outer or nest.parallel)) * plan.config.team
                yield from filter(None, [found or self._few_threads(store, nest, threads)])
        elif isinstance(plan, Selection) and isinstance(form := plan.problem.form, Contraction | Chain):
            found = self._repeated_in_score(form) if isinstance(form, Chain) else None
            yield from filter(None, [found or (self._in_f32(form) if has_tensor_cores else None)])

    def _count(self, store: Store, *loops: Loop) -> int:
        facts = Facts().within(*store.all_loops)

        def length(loop: Loop) -> int:
            ceiling = facts.ceiling(loop.extent)
            most = max(0, evaluate(ceiling, self.sizes)) if ceiling else _USUAL_EXTENT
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

    def _repeated_in_score(self, form: Chain) -> Slowness | None:
        scores = self._count(form.store, *form.batch, *form.rows) * self._keys(form)
        for total in find("reduce", form.score):
            if form.key not in total.free and scores * self._count(form.store, Loop(*total.args[:2])) >= _MANY_TERMS:
                found = _again(form.store.line, total, "key")
                return Slowness(found.line, found.cause, f"If it belongs to a softmax, use softmax(). {found.remedy}")
        return None

    def _keys(self, form: Chain) -> int:
        return evaluate(form.most_keys, self.sizes) if form.most_keys else _USUAL_EXTENT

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

    def _in_f32(self, form: Contraction | Chain) -> Slowness | None:
        if isinstance(form, Chain):
            operands, rows = [form.left, form.right, form.value], self._count(form.store, *form.rows)
            each = self._keys(form) * self._count(form.store, *form.batch, form.depth)
        else:
            operands, rows = [form.left, form.right], self._count(form.store, form.row)
            each = self._count(form.store, *form.batch, form.column, form.depth)
        if (
            form.dtype != F32
            or not all(map(_is_short, operands))
            or rows < _FEWEST_ROWS
            or rows * each < _MANY_PRODUCTS
        ):
            return None
        held = [[holds(dtype, one, form.facts) for dtype in (F16, BF16)] for one in operands]
        wide = [_brief(one) for one, dtypes in zip(operands, held) if not any(dtypes)]
        if not wide and not any(map(all, zip(*held))):
            return Slowness(form.store.line, "a product of f16 and bf16 runs in f32", "cast() both to one of the two")
        what = " and ".join(wide) or "the weight of each key"
        cause = f"a product runs without tensor cores, since {what} needs more than 16 bits"
        return Slowness(form.store.line, cause, "Round that with cast(), to the dtype of the other operands")

    def _few_threads(self, store: Store, nest: Nest, threads: int) -> Slowness | None:
        target, serial = self.program.target, nest.serial
        own = [self._terms(store, one) for one in find("reduce", store.value) if one not in nest.shared]
        used = [[loop for loop in store.loops if loop.var in one.free] + [Loop(*one.args[:2])] for one in nest.shared]
        work = max([self._count(store, *store.loops), *own, *(self._count(store, *loops) for loops in used)])
        is_in_doubt = any(not loop.extent.is_data_free for loop in serial)
        enough = target.processors * _THREADS_A_PROCESSOR
        if (
            target.is_cpu
            or target.emulates_warps
            or is_in_doubt
            or threads >= enough
            or work < _LONG_RUN * max(threads, 1)
        ):
            return None
        if serial:
            names = " and ".join(text(loop.var) for loop in serial)
            cause = f"the iterations of {names} may meet at one element, so {threads} threads run them in order"
            return Slowness(store.line, cause, "Give each iteration an element of its own, or sum() over them")
        cause = f"{threads} threads do all the work of this store"
        return Slowness(store.line, cause, "Reduce in parts into a temp(), and then over those")


def _again(line: Line, total: Node, each: str) -> Slowness:
    return Slowness(line, f"{_brief(total)} is worked out again for each {each}", "Store it in a temp() first")


def _is_short(operand: Node) -> bool:
    """Whether it mostly comes from elements of 16 bits or fewer, as those of packed words are."""
    return bool(find("field", operand)) or any(load.payload.element.size <= 2 for load in find("load", operand))


def _brief(node: Node) -> str:
    return textwrap.shorten(text(node), 90, placeholder=" ...")
