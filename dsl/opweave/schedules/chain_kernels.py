"""A chain's two kernels, and which of the stores ahead of it the first one runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from math import prod

from ..analysis.bounds import Facts
from ..analysis.chain import Chain, describe
from ..analysis.prologue import can_run_first
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..ir.dtypes import F32
from ..ir.nodes import ONE, Symbol, find
from ..ir.program import Layout, Store, Tensor, sizes_in
from .chain import ChainPlacement, ChainProblem, ChainSchedule
from .loops import nest_of
from .program import Kernel
from .selection import Selection

_MOST_PROLOGUE_ROWS, _MOST_PROLOGUE_ELEMENTS = 32, 65536  # every block of a batch point repeats its prologue


def prologue_length(stores: Sequence[Store], selection: Selection[ChainProblem]) -> int:
    """How many of the last stores should run in the chain's own blocks."""
    problem, schedule = selection.problem, selection.schedule
    assert isinstance(schedule, ChainSchedule)
    if not schedule.runs_prologue or problem.rows > _MOST_PROLOGUE_ROWS:
        return 0
    fitting = (
        count
        for count in range(len(stores), 0, -1)
        if all(_is_short(store, problem.form, problem.rows) for store in stores[-count:])
        and can_run_first(stores[-count:], problem.form)
    )
    return next(fitting, 0)


def _is_short(store: Store, form: Chain, rows: int) -> bool:
    """A run-time size must be one that the count of rows limits."""
    own = [Facts().within(*store.loops).ceiling(loop.extent) for loop in store.loops if loop.var not in form.tile_vars]
    if find("reduce", *store.inputs) or not all(one and {*sizes_in(one)} <= {*sizes_in(form.row_count)} for one in own):
        return False
    return prod(size.payload if size and size.op == "const" else rows for size in own) <= _MOST_PROLOGUE_ELEMENTS


def chain_kernels(
    stores: Sequence[Store], selection: Selection[ChainProblem], refusals: Mapping[str, str]
) -> list[Kernel]:
    """The last store is the chain, and the others are its prologue."""
    problem, schedule, config = selection.problem, selection.schedule, selection.config
    assert isinstance(schedule, ChainSchedule)
    number = stores[-1].number
    partials = Tensor(
        f"partials{number}", F32, (schedule.partial_floats(problem, config),), "temp", layout=Layout(0, 4)
    )
    prologue = [nest_of(store, problem.form.tile_vars, _width(store, problem), has_team=False) for store in stores[:-1]]

    def render(is_merge: bool, name: str, arguments: Arguments) -> KernelSource:
        place = ChainPlacement(name, arguments, partials, prologue)
        return (schedule.render_merge if is_merge else schedule.render)(problem, config, place)

    details = [describe(problem.form), *schedule.describe_accesses(problem)]
    details += ["its blocks run the stores ahead of it first"] * bool(prologue)
    filling_parts, parts = schedule.parts(problem, config)
    derived = {Symbol("filling_parts"): filling_parts, Symbol("parts"): parts, Symbol("band"): problem.band}
    main = Kernel(
        "chain", tuple(stores), partial(render, False), selection.microseconds, number, selection, details, refusals,
        scratch=(partials,), derived=derived, reach=problem.form.reach,
    )  # fmt: skip
    if parts is ONE:
        return [main]
    return [main, Kernel("chain", tuple(stores), partial(render, True), details=["merges the keys' parts, if any"])]


def _width(store: Store, problem: ChainProblem) -> int:
    return 16 if problem.target.is_cpu else 16 // max(2, store.tensor.element.size)
