"""Which iterations of unordered loops can meet at one element.

Those of a loop inside an ordered one count only within one step. Those of a loop around it count at any two steps.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from math import gcd

from ..ir.dtypes import INDICES
from ..ir.nodes import ONE, ZERO, Node, Symbol, add, evaluate, find, is_data_free, is_fixed, make, rewriter, var, walk
from ..ir.program import Loop, Store, sizes_in, tensors_read
from ..ir.standings import ranked_by
from ..ir.text import text
from .bounds import Facts
from .limits import fits
from .polynomial import Polynomial
from .reach import loads_reached

Indices = tuple[Node, ...]
_SAMPLE_SIZE = 3
_SAMPLE_POINTS = 20_000


def determined(indices: Sequence[Node], facts: Facts) -> set[Node]:
    """The loop variables whose values follow from the values of `indices`."""
    known: set[Node] = set()

    def is_known(node: Node) -> bool:
        return node in known or node.free <= known

    while True:
        before = len(known)
        for index in (*indices, *known):
            known.update(_digits(Polynomial.of(index), facts, is_known))
            known.update(_in_a_segment(index, facts))
        for load in [node for node in known if _is_unique(node, facts)]:
            known.update(load.args)
        for ranked in filter(None, [ranked_by(node) for node in known if node.op == "min"]):
            known.update(ranked.args[-1:] if all(map(is_known, ranked.args[:-1])) else ())
        for remainder in [node for node in known if node.op == "mod"]:
            if make("floordiv", *remainder.args) in known and is_known(remainder.args[1]):
                known.add(remainder.args[0])
        if len(known) == before:
            return {node for node in known if node.op == "var"}


def _is_unique(node: Node, facts: Facts) -> bool:
    promise = node.payload.refinement if node.op == "load" else None
    return bool(promise and promise.is_unique and (not promise.has_none or facts.proves(make("le", ZERO, node))))


def _in_a_segment(index: Node, facts: Facts) -> list[Node]:
    """b, if the index is a step of `steps(starts[b], starts[b + 1])`. Offsets promise that those do not overlap."""
    for start in (load for load in find("load", index) if load.payload.is_offsets):
        stop = Polynomial.of(make("load", add(start.args[0], ONE), payload=start.payload))
        position = Polynomial.of(index)
        offsets = position - Polynomial.of(start), stop - position - 1
        steps = [variable for variable in index.free if variable.payload.is_ordered]
        if steps and all(map(facts.proves_nonnegative, offsets)):
            return [start.args[0], start]
    return []


def _digits(index: Polynomial, facts: Facts, is_known: Callable[[Node], bool]) -> Iterable[Node]:
    """The atoms that can be read off an index as digits off a number, such as s and r off s * R + r."""
    rest = Polynomial({m: c for m, c in index.terms.items() if not all(map(is_known, m))})
    for atom in rest.atoms if fits(facts.limits.of_polynomial(rest)) else ():
        weight, lower = rest.split(atom)
        if is_known(atom) or not all(map(is_known, weight.atoms)):
            continue
        for step in (weight, -weight):
            if facts.proves_nonnegative(lower) and facts.proves_nonnegative(step - lower - 1):
                return [atom, *_digits(lower, facts, is_known)]
    return []


@lru_cache(1024)
def colliding_loops(store: Store) -> tuple[Loop, ...]:
    """The loops in which two iterations may store to one element."""
    if store.is_apart:
        return ()
    facts = Facts().within(*store.loops).given(store.guards)
    found = []
    for steps, loops in _by_steps_around(store.loops):
        apart = determined([*store.indices, *steps], facts)
        found += [loop for loop in loops if loop.var not in apart and not facts.proves(make("le", loop.var, ZERO))]
    return tuple(found)


def _by_steps_around(loops: Sequence[Loop]) -> Iterator[tuple[tuple[Node, ...], list[Loop]]]:
    """Each run of unordered loops, with the variables of the ordered loops that it is in."""
    steps: tuple[Node, ...] = ()
    for is_ordered, run in itertools.groupby(loops, lambda loop: loop.is_ordered):
        if is_ordered:
            steps += tuple(loop.var for loop in run)
        else:
            yield steps, list(run)


def accumulated(store: Store) -> Node | None:
    """What a store adds to its element, if it is a `+=`."""
    if store.value.op in ("add", "sub") and store.value.args[0] is store.target:
        return store.value.args[1] if store.value.op == "add" else make("neg", store.value.args[1])
    if store.value.op == "add" and store.value.args[1] is store.target:
        return store.value.args[0]
    return None


def addend(store: Store) -> Node | None:
    """The term of a `+=` whose iterations may go in any order, because only the running sum reads the element."""
    term = accumulated(store)
    return None if term is None or store.target in walk(*store.inputs[:-1], term) else term


def atomic_update(store: Store) -> tuple[str, Node] | None:
    """A sum or a maximum of integers, and its term. Any order of such updates gives the same bits."""
    if store.tensor.element not in INDICES:
        return None
    if term := addend(store):
        return "sum", term
    is_maximum = store.value.op == "max" and store.value.args[0] is store.target
    return ("max", store.value.args[1]) if is_maximum else None


def can_sum(store: Store) -> bool:
    """Whether a specialized `+=` may become a sum, which would skip the roundings to a narrow float."""
    return bool(addend(store)) and not (store.tensor.element.is_narrow and store.value.kind == "float")


def sum_collisions(store: Store, read_inside: Sequence[Loop] = ()) -> Store:
    """Turn `out[t] += x[t, k]` into a sum over k, so that both spellings get one schedule.

    The loops that the term or a guard reads the element inside of stay, since each iteration sees another value. So
    do ordered loops, and those around them.
    """
    term = accumulated(store)
    if term is None:
        return store
    used = frozenset(loop.var for loop in read_inside).union(*(index.free for index in store.indices))
    kept: list[Loop] = []
    guards = list(store.guards)
    for loop in reversed(store.loops):
        if loop.var in used or any(one.is_ordered for one in (loop, *kept)):
            kept.insert(0, loop)
            used |= loop.extent.free
            continue
        for guard in [guard for guard in guards if loop.var in guard.free][::-1]:
            term = make("where", guard, term, make(term.kind, ZERO))
            guards.remove(guard)
        term = make("reduce", loop.var, loop.extent, term, payload="sum")
    if len(kept) == len(store.loops):
        return store
    return replace(store, loops=tuple(kept), guards=tuple(guards), value=make("add", store.target, term))


def check_store(store: Store) -> None:
    """Raise where the result would depend on the order of an unordered loop."""
    colliding = colliding_loops(store)
    if colliding and accumulated(store) is None and (witness := _find_collision(store)):
        raise store.line.error(
            f"two iterations store to one element of {store.tensor.name}: {witness}. "
            "Use += or sum() to combine them, or steps() for a loop that goes in order"
        )
    for read in _loads_of(store, store):
        is_sum_so_far = read is store.target and (not colliding or accumulated(store) is not None)
        if not is_sum_so_far and _may_cross(store, store.indices, store, read.args):
            raise store.line.error(
                f"{text(read)} is read while other iterations write {store.tensor.name}. {_remedy(store)}"
            )


def _remedy(store: Store) -> str:
    indices = (load.payload for load in find("load", *store.indices))
    if keys := [one.name for one in indices if one.refinement and one.refinement.kind == "index"]:
        return f"If no value of {keys[0]} repeats, say so with unique=True. For a loop that goes in order, use steps()"
    return "For a loop that goes in order, use steps(). To read the old values, store them in a temp() first"


def meet_across_iterations(first: Store, second: Store, loops: Sequence[Loop] | None = None) -> bool:
    """Of the loops that they share, or of these among them."""
    pairs = [(first.indices, read.args) for read in _loads_of(first, second)]
    pairs += [(read.args, second.indices) for read in _loads_of(second, first)]
    pairs += [(first.indices, second.indices)] * (first.tensor is second.tensor)
    return any(_may_cross(first, theirs, second, ours, loops) for theirs, ours in dict.fromkeys(pairs))


def are_apart(one: Node, other: Node, facts: Facts) -> bool:
    """Whether two accesses to a tensor reach different elements, at one point of their loops."""
    return any(_is_never_zero(Polynomial.of(a) - Polynomial.of(b), facts) for a, b in zip(one.args, other.args))


def check_order(first: Store, second: Store) -> None:
    """Each store runs to its end before the next, so they may meet only within one iteration of their loops."""
    if meet_across_iterations(first, second):
        raise second.line.error(
            f"this and line {first.line.number} may touch one element from different iterations of their loop, "
            "which has no order. Give each its own loop, or use steps() if one iteration needs what another stored"
        )


def _loads_of(writer: Store, reader: Store) -> list[Node]:
    return [node for node in reader.loads if node.payload is writer.tensor]


@lru_cache(1024)
def _determined_within(indices: tuple[Node, ...], loops: tuple[Loop, ...], guards: tuple[Node, ...]) -> set[Node]:
    return determined(indices, Facts().within(*loops).given(guards))


def _may_cross(
    first: Store, first_at: Indices, second: Store, second_at: Indices, loops: Sequence[Loop] | None = None
) -> bool:
    """Whether the two accesses may meet from different iterations of the loops that they share."""
    same = tuple(a for a, b in zip(first_at, second_at) if a is b)
    # A guard is tested where it does not hold too, so it says nothing of what a guard or a bound reads.
    tested = {load.args for one in (first, second) for load in find("load", *one.inputs[: -1 - len(one.indices)])}
    guards = tuple(one for one in first.guards if one in second.guards and tested.isdisjoint((first_at, second_at)))
    for steps, shared in _by_steps_around(loops or [loop for loop in first.loops if loop in second.loops]):
        variables = {loop.var for loop in shared}
        if variables <= _determined_within((*same, *steps), first.all_loops, guards):
            continue
        if not never_meet(first, first_at, second, second_at, steps):
            chunks = _common_digits(first, first_at, second, second_at)
            if not variables <= _determined_within((*same, *steps, *chunks), first.all_loops, guards):
                return True
    return False


def _common_digits(first: Store, first_at: Indices, second: Store, second_at: Indices) -> Iterator[Node]:
    """The variables that agree wherever two different indices do, as c does in 64 * c + i and 64 * c + j."""
    sides = _facts_at(first, first_at), _facts_at(second, second_at)
    for pair in zip(first_at, second_at):
        a, b = map(Polynomial.of, pair)
        for digit in (atom for atom in a.atoms if atom.op == "var"):
            (weight, rest), (other_weight, other_rest) = a.split(digit), b.split(digit)
            if (
                weight == other_weight
                and all(map(is_fixed, weight.atoms))
                and all(
                    fits(facts.limits.of_polynomial(whole))
                    and all(map(facts.proves_nonnegative, (low, weight - low - 1)))
                    for whole, low, facts in zip((a, b), (rest, other_rest), sides)
                )
            ):
                yield digit


def _facts_at(store: Store, at: Indices) -> Facts:
    """With the tests of `where` that every read at these indices is under."""
    facts = Facts().within(*store.all_loops)
    if at == store.indices or any(load.args == at for load in find("load", *store.inputs[:-1])):
        return facts
    ways = [steps for load, steps in loads_reached(store.value) if load.args == at] or [()]
    return facts.given([test for test in ways[0] if isinstance(test, Node) and all(test in way for way in ways)])


def never_meet(
    first: Store, first_at: Sequence[Node], second: Store, second_at: Sequence[Node], same: tuple[Node, ...] = ()
) -> bool:
    """From any two iterations in which the variables in `same` agree."""
    facts, of_twins = _beside(first.all_loops, tuple(loop for loop in second.all_loops if loop.var not in same))
    gaps = (Polynomial.of(a) - Polynomial.of(of_twins(b)) for a, b in zip(first_at, second_at))
    # A load of what the spec writes is one node at every step, and need not be one value.
    indices = (
        tensors_read(a, b) if first.ordered_loops or second.ordered_loops else () for a, b in zip(first_at, second_at)
    )
    return any(_is_never_zero(gap, facts) and all(one.role == "in" for one in read) for gap, read in zip(gaps, indices))


@lru_cache(256)
def _beside(first: tuple[Loop, ...], second: tuple[Loop, ...]) -> tuple[Facts, Callable[[Node], Node]]:
    """Facts about two iterations at once, and a rewrite that gives the second one variables of its own."""
    twins = {loop.var: var() for loop in second}
    of_twins = rewriter(lambda node, _: twins.get(node))
    return Facts().within(*first, *(Loop(twins[loop.var], of_twins(loop.extent)) for loop in second)), of_twins


def _is_never_zero(gap: Polynomial, facts: Facts) -> bool:
    """Modulo 2^64, as the difference of two indices is."""
    offset, is_exact = gap.terms.get((), 0), fits(facts.limits.of_polynomial(gap))
    step = gcd((gap - offset).divisor({}), 0 if is_exact else 2**64)
    if step and offset % step:
        return True
    return is_exact and (facts.proves_nonnegative(gap - 1) or facts.proves_nonnegative(-gap - 1))


def _find_collision(store: Store) -> str | None:
    """Try small sizes. An index read from a tensor is left to the data: there the last iteration wins."""
    steps = {loop.var for loop in store.ordered_loops}
    store = store.map(rewriter(lambda node, _: ZERO if node.op == "segment" or node in steps else None))
    store = replace(store, loops=tuple(loop for loop in store.loops if not loop.is_ordered))
    if not is_data_free(*store.indices):
        return None
    facts = Facts().within(*store.loops)
    extents = [loop.extent if is_data_free(loop.extent) else facts.ceiling(loop.extent) or ZERO for loop in store.loops]
    guards = [guard for guard in store.guards if is_data_free(guard)]
    values: dict[Symbol, int] = dict.fromkeys(sizes_in(*extents, *guards, *store.indices), _SAMPLE_SIZE)

    def points(level: int) -> Iterable[str]:
        if level == len(extents):
            yield ", ".join(f"{text(loop.var)}={values[loop.var.payload]}" for loop in store.loops)
            return
        for step in range(min(evaluate(extents[level], values), 8)):
            values[store.loops[level].var.payload] = step
            yield from points(level + 1)

    seen: dict[tuple[int, ...], str] = {}
    for point in itertools.islice(points(0), _SAMPLE_POINTS):
        if all(evaluate(guard, values) for guard in guards):
            first = seen.setdefault(tuple(evaluate(index, values) for index in store.indices), point)
            if first != point:
                return f"({first}) and ({point})"
    return None
