"""The conditions under which a store has met no bad value. A kernel skips the store where one fails.

Memory safety does not rest on these: generated code guards every load that it cannot prove in range.
"""

from functools import cache

from ..ir.groups import BAD_KEY
from ..ir.nodes import ONE, TRUE, ZERO, Node, all_of, const, find, make, substitute
from ..ir.program import Body, Loop, Store, Tensor
from .bounds import Facts
from .polynomial import Polynomial
from .reach import Steps, loads_reached

_LONGEST_RUN = 2**62  # of an index along a loop, so that it cannot wrap and come back in range


def in_range(tensor: Tensor, indices: tuple[Node, ...]) -> list[Node]:
    return [end for at, size in zip(indices, tensor.shape) for end in (make("le", ZERO, at), make("lt", at, size))]


def validity(root: Node, facts: Facts) -> list[Node]:
    """Conditions that all hold if computing `root` meets no bad value. Those that `facts` prove are left out."""

    @cache
    def facts_after(steps: Steps) -> Facts:
        if not steps:
            return facts
        before, last = facts_after(steps[:-1]), steps[-1]
        return before.within(last) if isinstance(last, Loop) else before.given([last])

    needed: dict[Node, list[set[Node | Loop]]] = {}
    found = []
    for load, steps in loads_reached(root):
        for condition in _load_validity(load, facts_after(steps)):
            if any(earlier <= set(steps) for earlier in needed.setdefault(condition, [])):
                continue
            needed[condition].append(set(steps))
            wholes = [condition]
            for at, step in reversed(list(enumerate(steps))):
                if isinstance(step, Loop):
                    wholes = [end for one in wholes for end in _for_all(step, one, facts_after(steps[: at + 1]))]
                else:
                    wholes = [make("or", make("not", step), one) for one in wholes]
            found += wholes
    return [condition for condition in dict.fromkeys(found) if condition is not TRUE]


def _load_validity(load: Node, facts: Facts) -> list[Node]:
    trusted = facts.given(make("le", ZERO, index) for index in find("load", *load.args) if _never_none(index))
    ends = [end for end in in_range(load.payload, load.args) if not trusted.proves(end)]
    # An index such as j % N is in range unless its axis is empty, which one test shows for all iterations.
    sizes = [make("lt", ZERO, size) for size in load.payload.shape if size.op != "const"]
    ends = [next((size for size in sizes if end.free and trusted.given([size]).proves(end)), end) for end in ends]
    return ends + [make("valid", load)] * bool(load.payload.refinement and not load.payload.refinement.is_sorts)


def store_validity(store: Store, facts: Facts) -> list[Node]:
    known = facts.within(*store.loops).given(store.guards)
    found = [condition for node in store.inputs for condition in validity(node, known)]
    # What the stored element held before need not keep the promise of its type.
    found += [one for one in validity(store.target, known) if one is not make("valid", store.target)]

    def is_implied(condition: Node) -> bool:
        return condition.op == "or" and (condition.args[1] in found or is_implied(condition.args[1]))

    return [condition for condition in dict.fromkeys(found) if not is_implied(condition)]


def checked_key(key: Node, rows: Loop) -> Node:
    """A row's key, or BAD_KEY if computing it meets a bad value."""
    return make("where", all_of(validity(key, Facts().within(rows))), key, const(BAD_KEY))


def has_unproved_access(body: Body) -> bool:
    """Whether values that fit their tensors' types could still lead outside a tensor."""
    facts = Facts().given(requirement.condition for requirement in body.requirements)
    conditions = (condition for store in body.stores for condition in store_validity(store, facts))
    return not (all(map(_is_type_check, conditions)) and all(_keeps_promise(store, facts) for store in body.stores))


def _keeps_promise(store: Store, facts: Facts) -> bool:
    """Of the type of the tensor that it stores to."""
    promise, value = store.tensor.refinement, store.value
    if promise is None or promise.is_sorts:
        return True
    low, high = const(promise.lowest), make("sub", promise.limit, const(int(promise.kind == "index")))
    inside = make("and", make("le", low, value), make("le", value, high))
    return promise.kind in ("index", "extent") and facts.within(*store.loops).given(store.guards).proves(inside)


def _is_type_check(condition: Node) -> bool:
    if condition.op == "or":
        return _is_type_check(condition.args[1])
    if condition.op == "le" and (count := condition.args[0]).op == "reduce" and count.args[2].op == "int":
        failure = count.args[2].args[0]  # as `_for_all` counts them
        return failure.op == "not" and _is_type_check(failure.args[0])
    return condition.op == "valid"


def _never_none(load: Node) -> bool:
    refinement = load.payload.refinement
    return bool(refinement and refinement.kind == "index" and not refinement.has_none)


def _for_all(loop: Loop, condition: Node, facts: Facts) -> list[Node]:
    if condition.op == "or" and loop.var not in condition.args[0].free:
        return [make("or", condition.args[0], one) for one in _for_all(loop, condition.args[1], facts)]
    conditions = [condition]
    if loop.var in condition.free:
        failures = make("reduce", loop.var, loop.extent, make("int", make("not", condition)), payload="sum")
        conditions = _at_the_ends(loop, condition, facts) or [make("le", failures, ZERO)]
    return [make("or", make("le", loop.extent, ZERO), one) for one in conditions]


def _at_the_ends(loop: Loop, condition: Node, facts: Facts) -> list[Node]:
    """A bound on something linear in the loop's variable holds throughout if it holds at the worse end.

    If that may wrap on the way, the other end shows it.
    """
    if condition.op not in ("lt", "le"):
        return []
    slope = (Polynomial.of(condition.args[1]) - Polynomial.of(condition.args[0])).slope(loop.var)
    may_wrap = any(map(facts.limits.may_wrap, condition.args))
    if slope is None or (may_wrap and abs(slope) * facts.limits.of(loop.var)[1] > _LONGEST_RUN):
        return []
    ends = [ZERO, make("sub", loop.extent, ONE)][:: 1 if slope > 0 else -1]
    return [substitute(condition, {loop.var: end}) for end in ends[: 1 + may_wrap]]
