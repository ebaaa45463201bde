"""A chain's region: the stores ahead that its blocks run first, and those of its statistics."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import cast

from ...analysis.bounds import Facts
from ...analysis.chain import Chain, as_chain, describe, with_statistics
from ...analysis.nests import owns_output
from ...analysis.prologue import can_run_first
from ...codegen.arguments import Arguments
from ...codegen.module import KernelSource
from ...ir.dtypes import F32, I32
from ...ir.nodes import ONE, ZERO, Node, Symbol, find
from ...ir.program import Layout, Stage, Store, Tensor, sizes_in, tensors_read
from ..kernel import Kernel
from ..loops.nests import nest_of
from ..schedule import Region, Schedule, Site, store_at
from ..selection import Selection
from .cpu import ChainCpu
from .form import ChainForm, ChainPlacement
from .problem import ChainProblem
from .warpgroups import ChainWarpgroups
from .warps import ChainWarps
from .wide import ChainWide

_MOST_PROLOGUE_ROWS, _MOST_PROLOGUE_ELEMENTS = 32, 65536  # every block of a batch point repeats its prologue


class Chains(Schedule[Chain]):
    names = ("chain",)
    forms = (ChainWarpgroups(), ChainWide(), ChainWarps(), ChainCpu())

    def match(self, stages: Sequence[Stage], at: int) -> Chain:
        store = store_at(stages, at)
        return as_chain(store, owns_output(stages, at))

    def row_count(self, pattern: Chain) -> Node:
        return pattern.rows_sharing_keys

    def region(self, pattern: Chain, site: Site) -> Region:
        others = dict.fromkeys(("tiled", "stream"), "it is a chain of two contractions")
        pattern, stores = _with_neighbours(pattern, site)
        problem = ChainProblem(pattern, target=site.target, rows=site.rows)
        selection, refusals = self._select(problem, site, others)
        prologue = site.ahead[len(site.ahead) - _prologue_length(site.ahead, selection) :]
        return Region.of([*prologue, *stores], *_kernels(prologue, stores, selection, refusals))


def _with_neighbours(pattern: Chain, site: Site) -> tuple[Chain, list[Store]]:
    """The longest run of chains from here that have the same scores, and of which at most one has values."""
    found, chains = (pattern, [site.store]), [pattern]
    for count, other in enumerate(site.patterns[site.at + 1 :][: len(site.behind)], 1):
        stores = [site.store, *site.behind[:count]]
        written = {store.tensor for store in stores}
        read = tensors_read(*(node for store in stores for node in store.inputs))
        if not isinstance(other, Chain) or len(written) < len(stores) or written.intersection(read):
            break
        chains.append(other)
        main, *rest = sorted(chains, key=lambda chain: not chain.has_values)
        joined = reduce(lambda one, more: one and with_statistics(one, more), rest, cast(Chain | None, main))
        if joined is None:
            break
        found = joined, stores
    return found


def _prologue_length(stores: Sequence[Store], selection: Selection[ChainProblem]) -> int:
    """How many of the last stores should run in the chain's own blocks."""
    problem, form = selection.problem, selection.form
    assert isinstance(form, ChainForm)
    if not form.runs_prologue or problem.rows > _MOST_PROLOGUE_ROWS:
        return 0
    fitting = (
        count
        for count in range(len(stores), 0, -1)
        if all(_is_short(store, problem.pattern, problem.rows) for store in stores[-count:])
        and can_run_first(stores[-count:], problem.pattern)
    )
    return next(fitting, 0)


def _is_short(store: Store, pattern: Chain, rows: int) -> bool:
    """A run-time size must be one that the count of rows limits."""
    own = [
        Facts().within(*store.loops).ceiling(loop.extent) for loop in store.loops if loop.var not in pattern.tile_vars
    ]
    if find("reduce", *store.inputs) or not all(
        one and {*sizes_in(one)} <= {*sizes_in(pattern.row_count)} for one in own
    ):
        return False
    return prod(size.payload if size and size.op == "const" else rows for size in own) <= _MOST_PROLOGUE_ELEMENTS


def _kernels(
    ahead: Sequence[Store], own: Sequence[Store], selection: Selection[ChainProblem], refusals: Mapping[str, str]
) -> list[Kernel]:
    problem, form, config = selection.problem, selection.form, selection.config
    assert isinstance(form, ChainForm)
    stores, number, sharing = (*ahead, *own), own[0].number, form.sharing(problem, config)
    lengths = {"partials": (F32, form.partial_floats(problem, config))}
    lengths |= {"ledger": (I32, sharing.ledger_words)} if sharing.pourers is not ZERO else {}
    scratch = {
        name: Tensor(f"{name}{number}", dtype, (length,), "temp", layout=Layout(0, 4))
        for name, (dtype, length) in lengths.items()
    }
    prologue = [nest_of(store, problem.pattern.tile_vars, _width(store, problem)) for store in ahead]

    def placed(render: Callable[..., KernelSource]) -> Callable[[str, Arguments], KernelSource]:
        return lambda name, arguments: render(problem, config, ChainPlacement(name, arguments, scratch, prologue))

    def small(is_needed: bool, render: Callable[..., KernelSource], what: str) -> list[Kernel]:
        return [Kernel("chain", stores, placed(render), details=[what])] * is_needed

    details = [describe(problem.pattern), *form.describe_accesses(problem)]
    details += ["its blocks run the stores ahead of it first"] * bool(prologue)
    derived = {Symbol(name): count for name, count in sharing.counts.items()}
    main = Kernel(
        "chain", stores, placed(form.render), selection.microseconds, number, selection, details, refusals,
        scratch=tuple(scratch.values()), derived=derived, reach=problem.pattern.reach,
    )  # fmt: skip
    return [
        *small(sharing.always_pours, form.render_weights, "counts each tile's keys, for an even share of the work"),
        main,
        *small(sharing.parts is not ONE, form.render_merge, "merges the keys' parts, if the sizes leave few tiles"),
        *small(sharing.pourers is not ZERO, form.render_join, "merges the tiles that an even share has cut, if any"),
    ]


def _width(store: Store, problem: ChainProblem) -> int:
    return 16 if problem.target.is_cpu else 16 // max(2, store.tensor.element.size)
