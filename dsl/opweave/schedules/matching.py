"""Finds each stage's normal form, and the size whose bucket its plan depends on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..analysis.chain import Chain, chain_form
from ..analysis.contraction import Contraction, NoMatch, normal_form
from ..analysis.gather import Gather, gather_form, is_sparse, reads_a_sort
from ..analysis.scatter import Scatter, scatter_form
from ..ir import nodes
from ..ir.nodes import ZERO, Node, find
from ..ir.program import Sorting, Stage, Store, sizes_in
from . import gather

FOR_CONTRACTIONS = ("tiled", "stream")
Match = Contraction | Chain | Gather | Scatter | dict[str, str]  # or why each schedule but `loops` refuses the stage


def owns_output(stages: Sequence[Stage], number: int) -> bool:
    """Whether the elements that a stage does not store may hold anything."""
    tensor = stages[number].tensor
    return tensor.role in ("out", "temp") and all(one.tensor is not tensor for one in stages[:number])


def match(stages: Sequence[Stage], number: int) -> Match:
    if not isinstance(store := stages[number], Store):
        return {}
    finders: list[tuple[Sequence[str], Callable[[], Match]]] = [
        (FOR_CONTRACTIONS, lambda: normal_form(store)),
        (["chain"], lambda: chain_form(store, owns_output(stages, number))),
        (["scatter"], lambda: scatter_form(store, stages[number - 1] if number else None, f"_of_{number}")),
        (["gather"], lambda: _sparse_gather(store)),
    ]
    # These may be contractions or chains too, but few of their terms count: a bucket's, or those with a match.
    tested = find("reduce", *(choice.args[0] for choice in find("where", store.value)))
    if reads_a_sort(store) or any(total.kind == "int" for total in tested):
        finders.insert(0, finders.pop())
    refusals: dict[str, str] = {}
    for names, finder in finders:
        try:
            return finder()
        except NoMatch as reason:
            refusals |= dict.fromkeys(names, str(reason))
    return refusals


def _sparse_gather(store: Store) -> Gather:
    if not (is_sparse(form := gather_form(store)) or reads_a_sort(store)):
        raise NoMatch("no index tensor chooses the rows that it sums")
    return form


def row_count(stage: Stage, forms: Sequence[Match]) -> Node:
    """`forms` starts with the stage's own. Plain stores count the rows of a chain that they lead to, or else their
    first loop that run-time sizes decide."""
    if isinstance(own := forms[0], Contraction):
        return own.row.extent
    if isinstance(own, Gather):
        return gather.row_count(own)
    if isinstance(sorting := own.sorting if isinstance(own, Scatter) else stage, Sorting):
        return sorting.loops[-1].extent
    if isinstance(following := next((form for form in forms if not isinstance(form, dict)), None), Chain):
        return following.row_count
    extents = [loop.extent for loop in stage.loops] if isinstance(stage, Store) else []
    return next((size for size in extents if sizes_in(size) and nodes.is_fixed(size)), ZERO)
