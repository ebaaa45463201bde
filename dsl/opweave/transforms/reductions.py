"""Stores a reduction in a temp where it would be worked out again and again, or could not run as a matrix product.

y[t, n] = sum(x[t, k] * w[n, k]) * rsqrt(sum(x[t, k] ** 2))    the second sum, which leaves a plain product
y[t, n] = silu(sum(x * gate)) * sum(x * up)                    one of the two products
dw[n] = sum(dy[t, n] * rsqrt(sum(x[t, k] ** 2)) for t)         the inner sum, which does not depend on n
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod

from ..analysis.access import is_across, is_contiguous
from ..analysis.bounds import Facts
from ..analysis.chain import Chain, as_chain
from ..analysis.conflicts import colliding_loops
from ..analysis.contraction import Contraction
from ..analysis.gather import as_gather, is_sparse, reads_a_sort
from ..analysis.nests import in_storage_order
from ..analysis.pattern import NoMatch
from ..analysis.safety import store_validity
from ..analysis.teams import takes_groups
from ..codegen.target import Target
from ..ir import nodes
from ..ir.dtypes import F32
from ..ir.nodes import Node, find, make, substitute
from ..ir.program import Body, Layout, Loop, Store, Tensor, sizes_in, tensors_read, written_by
from .editing import Editor, box_of, each_store, over, widest
from .merged_loops import as_one_product, has_twins, with_long_rows

_SHORTEST, _SHORTEST_FOR_MANY = 16, 9  # terms. A shorter reduction is cheaper to repeat than a kernel is to start
_FEWEST_REPEATS, _FEWEST_TEAMS = 4, 32
_SHORTEST_ROW = 64  # of a temp, for whole lines of the cache
_LONGEST_SIDE = 256  # a second sum up to this depth runs inside the first one's kernel
_MOST_ELEMENTS, _MOST_IN_A_ROW = 2**28, 2**18  # of a temp; and for each value of its run-time sizes
_UNKNOWN = 2**12  # iterations


@dataclass(frozen=True)
class _Candidate:
    """A reduction that a stage ahead of its store could work out."""

    total: Node
    loops: tuple[Loop, ...]  # those that it depends on
    guards: tuple[Node, ...]
    repeats: int  # for the store's other loops
    is_inner: bool  # it varies along another reduction
    product: Contraction | None
    is_chain: bool
    witnesses: tuple[Node, ...]  # checked loads that its user must go on making, to skip the points that it skips

    @property
    def identity(self) -> tuple[Node, ...]:
        """The same for every spelling of the variables."""
        bound = [one.args[0] for one in find("reduce", self.total)]
        names = {
            variable: nodes.numbered_var(at) for at, variable in enumerate([*(loop.var for loop in self.loops), *bound])
        }
        roots = self.total, *(loop.extent for loop in self.loops), *self.guards
        return tuple(substitute(root, names) for root in roots)


def store_reductions(body: Body, target: Target) -> Body:
    products = [{one.identity for one in _shareable(store)} for store in body.stores if not store.ordered_loops]
    users = Counter(identity for own in products for identity in own)
    kept: dict[tuple[Node, ...], tuple[Tensor, int]] = {}  # each one's temp, and the stages up to its store

    def is_kept(one: _Candidate, editor: Editor) -> bool:
        if one.identity not in kept:
            return False
        written_since = written_by(editor.stages[kept[one.identity][1] :])
        return not written_since.intersection(tensors_read(*one.identity))

    def rewrite(store: Store, editor: Editor) -> Store:
        while candidates := list(_candidates(store)):
            shared = (one for one in candidates if is_kept(one, editor) or users[one.identity] > 1)
            shared = (one for one in shared if not (one.is_inner and _chain_in(store)))
            chosen = next(shared, None) or _worth_storing(store, candidates, target)
            if chosen is None:
                break
            if not is_kept(chosen, editor):
                users.pop(identity := chosen.identity, None)
                temp = editor.temp(f"{chosen.total.payload}s", widest(chosen.total), _shape(chosen.loops))
                editor.add(rewrite(over(store, chosen.loops, chosen.total, temp, chosen.guards), editor))
                kept[identity] = temp, len(editor.stages)
            store = _reading(store, chosen, kept[chosen.identity][0])
        return store

    return each_store(body, rewrite)


def _shareable(store: Store) -> list[_Candidate]:
    """A chain's scores are cheaper to work out again than to store."""
    return [one for one in _candidates(store) if is_large(one.product) and not (one.is_inner and _chain_in(store))]


def has_schedule(store: Store) -> bool:
    """Other than `loops`."""
    return bool(as_one_product(store) or _chain_in(store)) or _is_gather(store)


def _chain_in(store: Store) -> Chain | None:
    with suppress(NoMatch):
        return as_chain(store, owns_output=True)
    return None


def _is_full_chain(chain: Chain | None) -> bool:
    """Whether it has rows, is more than a softmax's statistic, and has too many scores to store."""
    return bool(
        chain and (chain.has_values or not chain.is_softmax) and chain.rows and _length(chain.most_keys) >= _UNKNOWN
    )


def _is_gather(store: Store) -> bool:
    with suppress(NoMatch):
        return is_sparse(as_gather(store)) or reads_a_sort(store)
    return False


def _worth_storing(store: Store, candidates: list[_Candidate], target: Target) -> _Candidate | None:
    outer = [one for one in candidates if not one.is_inner and not one.repeats > 1]
    if found := as_one_product(store):
        return None if has_twins(found[0], target) else _second_product(found[1], outer)
    if chain := _chain_in(store):
        return _repeated_for_each_key(chain, candidates)
    if chains := [one for one in candidates if one.is_chain and one.total is not store.value]:
        return chains[-1]
    # The inner half of a sum over grid(H, D) will be gone once its loops are merged.
    halves = {one.total.args[2] for one in candidates}.difference(find("reduce", with_long_rows(store).value))
    candidates = [one for one in candidates if one.total not in halves or one.repeats == 1]
    products = [one for one in candidates if is_large(one.product) and one.total is not store.value]
    repeated = [one for one in candidates if one.repeats >= _FEWEST_REPEATS]
    if _is_gather(store):
        return next(iter(products), None)
    # With the statistics out of the way, what is left may be a product that needs no temp of its own.
    rest = store
    for one in reversed(repeated):
        rest = _reading(rest, one, Tensor("", widest(one.total), tuple(_shape(one.loops)), "temp"))
    if repeated and has_schedule(rest):
        return repeated[0]
    if products:
        return products[0]
    if columns := [one for one in repeated if is_across(one.total)]:  # a team's loads would each take a sector
        return columns[0]
    # A team of `loops` shares the reductions of one set of loops. The finest leaves it the most points.
    shared = [one for one in candidates if not one.is_inner and (one.repeats > 1 or is_contiguous(one.total))]
    finest = max((one.loops for one in shared), key=len, default=None)
    coarsest = min((one.loops for one in shared), key=len, default=())
    is_enough = _count(coarsest) >= _FEWEST_TEAMS and not target.is_cpu
    if is_enough and takes_groups(store, frozenset(loop.var for loop in coarsest)):
        return None

    def is_alone(one: _Candidate) -> bool:
        return _count(one.loops) < _FEWEST_TEAMS and one.repeats >= _UNKNOWN

    unshared = (one for one in repeated if one.loops != finest or colliding_loops(store) or is_alone(one))
    # With few results, the loop of an outer reduction is the only one that could fill the device.
    inner = (one for one in candidates if one.is_inner and _count(store.loops) < _FEWEST_TEAMS <= _count(one.loops))
    return next(unshared, None) or next(inner, None)


def _count(loops: Sequence[Loop]) -> int:
    return prod(map(_length, box_of(loops)))


def _repeated_for_each_key(pattern: Chain, candidates: list[_Candidate]) -> _Candidate | None:
    """A chain works out a softmax's own maximum and total as it goes, and any other statistic with every score."""
    statistics = (one for one in candidates if one.repeats > 1 and not one.is_inner)
    return next(
        (one for one in statistics if not pattern.is_softmax or one.total in find("reduce", pattern.score)), None
    )


def _second_product(pattern: Contraction, candidates: list[_Candidate]) -> _Candidate | None:
    if not pattern.side or len(candidates) < 2:
        return None
    if pattern.twin:
        return candidates[0]
    short, long = sorted(_length(one.depth_ceiling) for one in (pattern, pattern.side))
    return candidates[0] if short > _LONGEST_SIDE and 2 * short >= long else None


def is_large(product: Contraction | None) -> bool:
    """Whether tensor cores would take it, and it is more than a side sum."""
    return bool(product and product.dtype != F32 and _length(product.column_ceiling) >= _SHORTEST and not product.side)


def _reading(store: Store, one: _Candidate, temp: Tensor) -> Store:
    load = make("load", *(loop.var for loop in one.loops), payload=temp)
    return replace(store, value=substitute(store.value, {one.total: _witnessed(load, one.witnesses)}))


def _witnessed(value: Node, loads: Sequence[Node]) -> Node:
    """The same value, by way of tests that all legal values of the loads pass."""
    tests = nodes.all_of(make("le", nodes.const(-1), load) for load in loads)
    return make("where", tests, value, nodes.neutral("sum", value.kind))


def _shape(loops: tuple[Loop, ...]) -> list[Node]:
    return [size for size in box_of(loops) if size]


def _length(size: Node | None) -> int:
    return int(size.payload) if size and size.op == "const" else _UNKNOWN


def _candidates(store: Store) -> Iterator[_Candidate]:
    """The inner ones first."""
    totals = find("reduce", store.value)
    own = {loop.var for loop in store.loops}
    if len(own) < 2 and all(total.free == own for total in totals):  # then none is repeated, and none is a product
        return
    inner_loops = {total.args[0]: Loop(*total.args[:2]) for total in reversed(totals)}
    if len({Loop(*total.args[:2]) for total in totals}) > len(inner_loops):  # one variable has two extents
        return
    for total in totals:
        every = [*store.loops, *inner_loops.values()]
        needed = set(total.free)
        for loop in reversed(every):
            needed |= loop.extent.free if loop.var in needed else set()
        loops = tuple(loop for loop in every if loop.var in needed)
        guards = tuple(guard for guard in store.guards if guard.free <= needed)
        repeats = prod(_length(size) for size, loop in zip(box_of(store.loops), store.loops) if loop not in loops)
        shortest = _SHORTEST_FOR_MANY if repeats >= _UNKNOWN else _SHORTEST
        if _length(Facts().within(*every).ceiling(total.args[1])) < shortest and not find("reduce", total.args[2]):
            continue
        if not _fits(loops, store) or store.tensor in tensors_read(total, *guards, *(loop.extent for loop in loops)):
            continue
        if all(nodes.is_fixed(loop.extent) for loop in loops):
            loops = _as_axes(loops, store, inner_loops.values())
        shape = tuple(_shape(loops))
        alone = over(
            store, loops, total, Tensor("", widest(total), shape, "temp", layout=Layout(len(shape) - 1)), guards
        )
        if (witnesses := _witnesses(alone, store)) is not None:
            product = as_one_product(alone)
            is_inner = not set(loops) <= set(store.loops)
            is_chain = not product and _is_full_chain(_chain_in(alone))
            yield _Candidate(total, loops, guards, repeats, is_inner, product and product[1], is_chain, witnesses)


def _as_axes(loops: Sequence[Loop], store: Store, inner: Iterable[Loop]) -> tuple[Loop, ...]:
    """The store's own loops, then the inner ones. A short inner loop would break up the rows, so it is not last."""
    own, others = ([loop for loop in each if loop in loops] for each in (in_storage_order(store), inner))
    is_short = others and _length(others[-1].extent) < _SHORTEST_ROW
    if (
        is_short
        and own[-1:] == in_storage_order(store)[-1:]
        and len(own) > 1
        and _length(own[-1].extent) >= _SHORTEST_ROW
    ):
        return (*own[:-1], *others, own[-1])
    return (*own, *others)


def _fits(loops: tuple[Loop, ...], store: Store) -> bool:
    """Scratch may grow with the store's own run-time sizes, or with one other. With both it would be quadratic."""
    shape = _shape(loops)
    growing = [loop for loop, size in zip(loops, shape) if sizes_in(size)]
    fixed = prod(size.payload for size in shape if size.op == "const")
    is_quadratic = len(growing) > 1 and not set(growing) <= set(store.loops)
    most = _MOST_IN_A_ROW if growing and not set(loops) <= set(store.loops) else _MOST_ELEMENTS
    return len(shape) == len(loops) and not is_quadratic and fixed <= most


def _witnesses(alone: Store, store: Store) -> tuple[Node, ...] | None:
    """A stage skips a point that meets a bad value. The store must then skip it too, and not use the temp there."""
    conditions = store_validity(alone, Facts())
    if not conditions:
        return ()
    rest = replace(store, value=substitute(store.value, {alone.value: alone.target}))
    own = store_validity(rest, Facts())
    others = [condition for condition in conditions if condition not in own]
    return tuple(one.args[0] for one in others) if all(one.op == "valid" for one in others) else None
