"""The conditions under which a store has met no bad value. A kernel skips the store where one fails.

Memory safety does not rest on these: generated code guards every load that it cannot prove in range.
"""

from ..ir.groups import BAD_KEY
from ..ir.nodes import ONE, TRUE, ZERO, Node, all_of, const, find, make, substitute
from ..ir.program import Body, Loop, Store, Tensor
from .bounds import Facts
from .polynomial import Polynomial


def in_range(tensor: Tensor, indices: tuple[Node, ...]) -> list[Node]:
    return [end for at, size in zip(indices, tensor.shape) for end in (make("le", ZERO, at), make("lt", at, size))]


def validity(root: Node, facts: Facts) -> list[Node]:
    """Conditions that all hold if computing `root` meets no bad value. Those that `facts` prove are left out."""
    done: dict[Node, list[Node]] = {}

    def visit(node: Node) -> list[Node]:
        if node not in done:
            done[node] = list(dict.fromkeys(conditions(node)))
        return done[node]

    def under(test: Node, node: Node) -> list[Node]:
        needed = [condition for condition in validity(node, facts.given([test])) if condition not in visit(test)]
        return [make("or", make("not", test), condition) for condition in needed]

    def conditions(node: Node) -> list[Node]:
        if node.op == "where":
            test, chosen, otherwise = node.args
            return visit(test) + under(test, chosen) + under(make("not", test), otherwise)
        if node.op == "and" and node.kind == "bool":
            return visit(node.args[0]) + under(*node.args)
        if node.op == "reduce":
            loop = Loop(*node.args[:2])
            return visit(loop.extent) + [_for_all(loop, each) for each in validity(node.args[2], facts.within(loop))]
        found = [condition for arg in node.args for condition in visit(arg)]
        if node.op == "load":
            trusted = facts.given(make("le", ZERO, load) for load in find("load", *node.args) if _never_none(load))
            found += [end for end in in_range(node.payload, node.args) if not trusted.proves(end)]
            found += [make("valid", node)] * bool(node.payload.refinement and node.payload.role != "temp")
        return found

    return [condition for condition in visit(root) if condition is not TRUE]


def store_validity(store: Store, facts: Facts) -> list[Node]:
    known = facts.within(*store.loops).given(store.guards)
    found = [condition for node in (*store.inputs, store.target) for condition in validity(node, known)]

    def is_implied(condition: Node) -> bool:
        return condition.op == "or" and (condition.args[1] in found or is_implied(condition.args[1]))

    return [condition for condition in dict.fromkeys(found) if not is_implied(condition)]


def checked_key(key: Node, rows: Loop) -> Node:
    """A row's key, or BAD_KEY if computing it meets a bad value."""
    return make("where", all_of(validity(key, Facts().within(rows))), key, const(BAD_KEY))


def has_unproved_access(body: Body) -> bool:
    """Whether values that fit their tensors' types could still lead outside a tensor."""
    facts = Facts().given(requirement.condition for requirement in body.requirements)
    return not all(_is_type_check(condition) for store in body.stores for condition in store_validity(store, facts))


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


def _for_all(loop: Loop, condition: Node) -> Node:
    if loop.var in condition.free:
        condition = _at_worst_end(loop, condition) or make(
            "le", make("reduce", loop.var, loop.extent, make("int", make("not", condition)), payload="sum"), ZERO
        )
    return make("or", make("le", loop.extent, ZERO), condition)


def _at_worst_end(loop: Loop, condition: Node) -> Node | None:
    """A bound on something linear in the loop's variable holds throughout if it holds at one end."""
    if condition.op not in ("lt", "le"):
        return None
    slope = (Polynomial.of(condition.args[1]) - Polynomial.of(condition.args[0])).slope(loop.var)
    if slope is None:
        return None
    return substitute(condition, {loop.var: ZERO if slope > 0 else make("sub", loop.extent, ONE)})
