"""Several loops become the rows, the columns or the depth of one product."""

from __future__ import annotations

from contextlib import suppress

from ..analysis.axes import can_merge, flattened, merged, rejoined
from ..analysis.conflicts import colliding_loops
from ..analysis.contraction import Contraction, NoMatch, normal_form
from ..analysis.exactness import reads_codes
from ..analysis.nests import in_storage_order
from ..analysis.polynomial import Polynomial
from ..ir.nodes import Node, find, make, rewriter, substitute
from ..ir.program import Body, Loop, Store
from .editing import each_store
from .merged_tensors import merged_indices

_FULL_TILE = 64


def merge_loops(body: Body) -> Body:
    return each_store(body, lambda store, _: found[0] if (found := as_one_product(store)) else store)


def as_one_product(store: Store) -> tuple[Store, Contraction] | None:
    """The store with its loops merged, if that is a contraction."""
    if not find("reduce", store.value) or colliding_loops(store):
        return None
    form = _form_of(store)
    if form is None:
        store = _with_one_depth(store)
        store = _merging(store, _loops_of_keys(store))
        form = _form_of(store)
    for side in ("right", "left"):
        wider = _merging(store, _beside(form, side)) if form else store
        if form and wider is not store and (found := _form_of(wider)) and _gains(form, found, side):
            store, form = wider, found
    return (store, form) if form else None


def _form_of(store: Store) -> Contraction | None:
    with suppress(NoMatch):
        return normal_form(store)
    return None


def _merging(store: Store, variables: set[Node]) -> Store:
    loops = [loop for loop in in_storage_order(store) if loop.var in variables]
    return merged(store, loops) if len(loops) > 1 and all(map(can_merge, loops)) else store


def _beside(form: Contraction, side: str) -> set[Node]:
    """The rows, with the batch axes that the right operand does not use; or the columns, likewise."""
    products = [form, *filter(None, [form.side])]
    own = form.row if side == "right" else form.column
    if side == "left" and any(product.segments or product.key for product in products):
        return set()
    used = {variable for one in products for node in (getattr(one, side), one.depth.extent) for variable in node.free}
    return {own.var, *(loop.var for loop in form.batch if loop.var not in used and can_merge(loop))}


def _gains(before: Contraction, after: Contraction, side: str) -> bool:
    """Unless tiles were far from full, sharing one operand saves less than it costs to lose TMA for the other."""
    own = (before.row if side == "right" else before.column).extent
    if own.op == "const" and own.payload < _FULL_TILE:
        return True
    return _is_plain(after, side) or not _is_plain(before, side)


def _is_plain(form: Contraction, side: str) -> bool:
    """Whether the operand that the merged loops run along is read as boxes, once its axes are merged too."""
    operand, loop = (form.left, form.row) if side == "right" else (form.right, form.column)
    loads = [load for load in find("load", operand) if form.depth.var in load.free]
    steps_evenly = all(Polynomial.of(at).slope(loop.var) is not None for load in loads for at in merged_indices(load))
    return steps_evenly and (operand.op == "load" or reads_codes(operand))


def _loops_of_keys(store: Store) -> set[Node]:
    """Those that choose an operand through an index tensor, as t and j do in w[ids[t, j], n, k]."""
    own = {loop.var for loop in store.loops}
    indices = (load for load in find("load", *find("reduce", store.value)) if load.payload.refinement)
    return {variable for index in indices if index.free <= own for variable in index.free}


def _with_one_depth(store: Store) -> Store:
    """A sum over grid(H, D) is traced as a sum of sums."""

    def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
        loops, term = [], node
        while (term.op, term.payload) == ("reduce", "sum") and can_merge(loop := Loop(*term.args[:2])):
            loops.append(loop)
            term = term.args[2]
        if len(loops) < 2:
            return None
        depth, parts = flattened(loops)
        return make("reduce", depth.var, depth.extent, rejoined(substitute(term, parts)), payload="sum")

    return store.map(rewriter(rule))
