"""Several loops become the rows, the columns or the depth of one product, or the length of one reduction."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from ..analysis.access import run_along
from ..analysis.axes import can_merge, flattened, merged, rejoined
from ..analysis.bounds import Facts
from ..analysis.chain import has_nested_reductions
from ..analysis.conflicts import colliding_loops
from ..analysis.contraction import LONGEST_MASKED, Contraction, as_contraction
from ..analysis.exactness import reads_codes
from ..analysis.nests import in_storage_order
from ..analysis.pattern import NoMatch
from ..analysis.polynomial import Polynomial
from ..analysis.twins import paired
from ..codegen.target import Target
from ..ir.nodes import ONE, ZERO, Node, find, is_fixed, make, neutral, rewriter, substitute
from ..ir.program import Body, Loop, Store, Tensor, tensors_read
from .editing import Editor, each_store
from .merged_tensors import merge_tensor_axes, merged_indices

_FULL_TILE = 64


def merge_loops(body: Body, target: Target) -> Body:
    joined: dict[Tensor, list[list[int]]] = {}  # the axes that one loop now counts through, from a product on

    def rewrite(store: Store, _: Editor) -> Store:
        result = found[0] if (found := as_one_product(store)) else _like_its_product(with_long_rows(store), joined)
        new, indices = [loop.var for loop in result.loops if loop not in store.loops], list(enumerate(result.indices))
        if found or new:
            joined[store.tensor] = [[axis for axis, index in indices if index.free == {variable}] for variable in new]
        return result

    return each_store(body, rewrite)


def _like_its_product(store: Store, joined: Mapping[Tensor, list[list[int]]]) -> Store:
    """In the product's epilogue it would otherwise divide each row's number to find its own elements.

    The stores that follow it can share a kernel only if they share their loops.
    """
    if not (found := [load for load in store.loads if load.payload in joined]):
        return store
    for variables in [{found[0].args[axis] for axis in axes} for axes in joined[found[0].payload]]:
        is_whole = all(variables <= load.free for load in store.loads if variables & load.free)
        if not colliding_loops(store) and (is_whole or not has_nested_reductions(store)):  # a chain's keys vary with b
            store = _merging(store, variables)
    return store


def with_long_rows(store: Store) -> Store:
    """A team shares a reduction over grid(H, D) only as one loop, whose vectors must be consecutive elements."""
    before = find("reduce", store.value)
    merged = with_one_depth(store) if has_nested_reductions(store) else store
    new = [total for total in find("reduce", merged.value) if total not in before]
    loads = [(load, total.args[0]) for total in new for load in find("load", total) if total.args[0] in load.free]
    is_plain = all(Polynomial.of(merged_indices(load)[-1]).slope(at) == 1 or run_along(load, at) for load, at in loads)
    return merged if is_plain and not any(one.payload.refinement for one in find("load", *new)) else store


def as_one_product(store: Store) -> tuple[Store, Contraction] | None:
    """The store with its loops merged, if that is a contraction."""
    if not find("reduce", store.value) or colliding_loops(store):
        return None
    pattern = _pattern_of(store)
    if pattern is None:
        store = with_one_depth(store.map(rewriter(partial(_boxed_sum, Facts().within(*store.all_loops)))))
        store = _merging(store, _loops_of_keys(store))
        pattern = _pattern_of(store)
    for role in ("right", "left"):
        wider = _merging(store, _beside(pattern, role)) if pattern else store
        if pattern and wider is not store and (found := _pattern_of(wider)) and _gains(pattern, found, role):
            store, pattern = wider, found
    return (store, pattern) if pattern else None


def _boxed_sum(facts: Facts, node: Node, args: tuple[Node, ...]) -> Node | None:
    """A sum of short sums whose lengths the data give can be one depth, if those are masked at their longest."""
    inner = args[2] if (node.op, node.payload) == ("reduce", "sum") else None
    if not inner or (inner.op, inner.payload) != ("reduce", "sum") or is_fixed(inner.args[1]):
        return None
    if args[1] is ONE:
        return substitute(inner, {args[0]: ZERO})
    (variable, extent, term), most = inner.args, facts.ceiling_of_extent(inner.args[1])
    if not (most and most.op == "const" and 0 < most.payload <= LONGEST_MASKED):
        return None
    masked = make("where", make("lt", variable, extent), term, neutral("sum", term.kind))
    return make("reduce", *args[:2], make("reduce", variable, most, masked, payload="sum"), payload="sum")


def final_pattern(store: Store, target: Target) -> Contraction | None:
    """Of a store whose loops are merged, once its tensors' axes are too."""
    tensors = tuple(dict.fromkeys(tensors_read(store.target, *store.inputs)))
    return _pattern_of(*merge_tensor_axes(Body(tensors, (), (store,), ()), target).stores)


def has_twins(store: Store, target: Target) -> bool:
    return target.has_warpgroups and (pattern := final_pattern(store, target)) is not None and bool(paired(pattern))


def _pattern_of(store: Store) -> Contraction | None:
    with suppress(NoMatch):
        return as_contraction(store)
    return None


def _merging(store: Store, variables: set[Node]) -> Store:
    loops = [loop for loop in in_storage_order(store) if loop.var in variables]
    return merged(store, loops) if len(loops) > 1 and all(map(can_merge, loops)) else store


def _beside(pattern: Contraction, role: str) -> set[Node]:
    """The rows, with the batch axes that the right operand does not use; or the columns, likewise."""
    products = [pattern, *filter(None, [pattern.side])]
    own = pattern.row if role == "right" else pattern.column
    if role == "left" and any(product.segments or product.key for product in products):
        return set()
    used = {variable for one in products for node in (getattr(one, role), one.depth.extent) for variable in node.free}
    return {own.var, *(loop.var for loop in pattern.batch if loop.var not in used and can_merge(loop))}


def _gains(before: Contraction, after: Contraction, role: str) -> bool:
    """Unless tiles were far from full, sharing one operand saves less than it costs to lose TMA for the other."""
    own = (before.row if role == "right" else before.column).extent
    if own.op == "const" and own.payload < _FULL_TILE:
        return True
    return _is_plain(after, role) or not _is_plain(before, role)


def _is_plain(pattern: Contraction, role: str) -> bool:
    """Whether the operand that the merged loops run along is read as boxes, once its axes are merged too."""
    operand, loop = (pattern.left, pattern.row) if role == "right" else (pattern.right, pattern.column)
    loads = [load for load in find("load", operand) if pattern.depth.var in load.free]
    steps_evenly = all(Polynomial.of(at).slope(loop.var) is not None for load in loads for at in merged_indices(load))
    return steps_evenly and (operand.op == "load" or reads_codes(operand))


def _loops_of_keys(store: Store) -> set[Node]:
    """Those that choose an operand through an index tensor, as t and j do in w[ids[t, j], n, k]."""
    own = {loop.var for loop in store.loops}
    indices = (
        load for load in find("load", *find("reduce", store.value)) if load.kind == "int" and _is_an_index(load, store)
    )
    return {variable for index in indices if index.free <= own for variable in index.free}


def _is_an_index(load: Node, store: Store) -> bool:
    return bool(load.payload.refinement) or any(load in find("load", *one.args) for one in store.loads)


def with_one_depth(store: Store) -> Store:
    """A sum over grid(H, D) is traced as a sum of sums."""

    def rule(node: Node, _: tuple[Node, ...]) -> Node | None:
        loops, term = [], node
        while (term.op, term.payload) == ("reduce", node.payload) and can_merge(loop := Loop(*term.args[:2])):
            loops.append(loop)
            term = term.args[2]
        if len(loops) < 2:
            return None
        depth, parts = flattened(loops)
        return make("reduce", depth.var, depth.extent, rejoined(substitute(rewrite(term), parts)), payload=node.payload)

    rewrite = rewriter(rule)
    return store.map(rewrite)
