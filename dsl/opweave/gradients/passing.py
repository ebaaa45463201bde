"""Passes a store's gradient back through its value, to the loads in it."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import cache

from ..ir.nodes import ZERO, Node, const, make, mul
from ..ir.program import Loop, Tensor
from ..ir.standings import position_of
from .flows import Flow, Shares, arrived, joined, opened, total
from .pairs import Pairs, entering
from .rules import FLAT, RULES
from .softmax import through_logsumexp, through_softmax

_ONE = const(1.0)


def activity(tensors: Container[Tensor]) -> Callable[[Node], bool]:
    """Tells whether a node's value moves with the elements of these tensors."""

    @cache
    def is_active(node: Node) -> bool:
        if node.kind != "float" or node.op in FLAT:
            return False
        return node.payload in tensors if node.op == "load" else any(map(is_active, node.args))

    return is_active


def flows_to_loads(
    root: Node,
    seed: Flow,
    is_active: Callable[[Node], bool],
    at_a_sum: Callable[[Node, Flow], Flow],
    recalled: Callable[[Node], Node],
    pairs: Pairs | None = None,
) -> Iterator[tuple[Node, Flow]]:
    """Each node is visited once, after all its users. `at_a_sum` may put another flow in the place of a sum's.

    `recalled` puts loads in the place of the forward's values that are stored.
    """
    # A flow over pairs keeps its loops until `pairs` sums it, so it joins only those with the same.
    waiting: dict[tuple[Node, tuple[Loop, ...]], list[Flow]] = {(root, ()): [seed]} if is_active(root) else {}
    while waiting:
        node, of_pairs = max(waiting, key=lambda place: (place[0].depth, bool(place[1])))
        flow = joined([one if of_pairs else arrived(one, node) for one in waiting.pop((node, of_pairs))])
        shares = pairs.shares(node, flow) if pairs else []
        if node.op == "load" and not shares:
            yield node, flow
            continue
        if not shares:
            flow = at_a_sum(node, flow) if node.op == "add" or (node.op, node.payload) == ("reduce", "sum") else flow
            shares = _sigmoid(node, flow) or through_softmax(node, flow) or through_logsumexp(node, flow)
        for operand, share in shares or _by_op(node, flow):
            if is_active(operand):
                share = (share if pairs else replace(share, key=None)).map(recalled)
                waiting.setdefault((operand, share.loops if share.key else ()), []).append(share)


def _by_op(node: Node, flow: Flow) -> Shares:
    if node.op != "reduce":
        shares = RULES[node.op](flow.value, node, *node.args)
        return [(arg, flow.passing(share[1], share[0])) for arg, share in zip(node.args, shares) if share]
    loop, term = opened(node)
    if node.payload == "sum":
        return [(term, entering(flow, loop, term))]
    # By position, since a term that is computed again need not equal the maximum to the last bit.
    score = term if node.payload == "max" else make("neg", term)
    best = position_of(total(loop, make("standing", score, loop.var), "max"), loop.extent)
    return [(term, flow.passing(flow.value, make("eq", loop.var, best), loop))]


def _sigmoid(node: Node, flow: Flow) -> Shares:
    """By the rules for its parts, a far negative input would give 0 times infinity."""
    below = node.args[1] if node.op == "div" else ZERO
    powers = [arg for arg in below.args if arg.op == "exp"] if below.op == "add" and _ONE in below.args else []
    if not powers:
        return []
    share = make("div", _ONE, below)
    by_exponent = make("neg", mul(flow.value, node, make("sub", _ONE, share)))
    return [(node.args[0], flow.passing(mul(flow.value, share))), (powers[0].args[0], flow.passing(by_exponent))]
