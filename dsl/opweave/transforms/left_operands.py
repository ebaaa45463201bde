"""Computes a chain's left operand inside the chain, which reads each of its rows once for all keys.

turned[t, k] = x[t, k] * c[t, k] + ...;  out[t, n] = ... sum(turned[t, k] * keys[j, k] for k in span(K)) ...
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ..analysis.access import run_along
from ..analysis.chain import Chain, as_chain
from ..analysis.nests import covers, owns_output
from ..analysis.pattern import NoMatch
from ..analysis.specialize import simplified
from ..codegen.target import Target
from ..ir.nodes import Node, all_of, const, find, make, rewriter, substitute
from ..ir.program import Body, Stage, Store, tensors_read, touched, written_by


def inline_left_operands(body: Body, target: Target) -> Body:
    for producer in () if target.is_cpu else body.stages:
        if not (isinstance(producer, Store) and producer in body.stages and _is_elementwise_temp(producer)):
            continue
        first, *users = (stage for stage in body.stages if producer.tensor in touched(stage))
        if first is not producer or not users:
            continue
        between = body.stages[body.stages.index(producer) : body.stages.index(users[-1]) + 1]
        if written_by(between).intersection(tensors_read(*producer.inputs)):
            continue
        if inlined := _all_inlined(producer, users, body.stages):
            stages = [inlined.get(stage, stage) for stage in body.stages if stage is not producer]
            tensors = tuple(tensor for tensor in body.tensors if tensor is not producer.tensor)
            body = replace(body, tensors=tensors, stages=tuple(stages))
    return body


def _is_elementwise_temp(store: Store) -> bool:
    is_plain = store.tensor.role == "temp" and store.value.kind == "float" and not find("reduce", *store.inputs)
    return is_plain and len(store.loops) == len(store.indices) and covers(replace(store, guards=()))


def _all_inlined(producer: Store, users: Sequence[Stage], stages: Sequence[Stage]) -> dict[Stage, Stage]:
    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != "load" or node.payload is not producer.tensor:
            return None
        value = make("where", all_of(producer.guards), producer.value, const(0.0))
        return make("cast", substitute(value, dict(zip(producer.indices, args))), payload=producer.tensor.element)

    found: dict[Stage, Stage] = {}
    for user in users:
        owns = owns_output(stages, stages.index(user))
        if not (isinstance(user, Store) and (before := _chain(user, owns)) and _is_left_alone(producer, before)):
            return {}
        found[user] = inlined = simplified(replace(user, value=rewriter(rule)(user.value)))
        if not ((after := _chain(inlined, owns)) and _roles(after) == _roles(before) and _loads_vectors(after)):
            return {}
    return found


def _chain(store: Store, owns_output: bool) -> Chain | None:
    with suppress(NoMatch):
        return as_chain(store, owns_output)
    return None


def _is_left_alone(producer: Store, chain: Chain) -> bool:
    """Whether the temp is the whole left operand and nothing else, and no two tiles share an element of it."""
    others = (
        chain.right,
        chain.value,
        chain.score,
        chain.first,
        chain.last,
        *filter(None, [chain.sink, chain.value_scale, chain.second]),
    )
    is_left = chain.left.op == "load" and chain.left.payload is producer.tensor
    every = {loop.var for loop in (*chain.batch, *chain.rows)}
    is_elsewhere = producer.tensor in {*tensors_read(*others, *chain.store.inputs), chain.store.tensor}
    return is_left and every <= chain.left.free and not is_elsewhere


def _roles(chain: Chain) -> tuple[object, ...]:
    return chain.dtype, len(chain.batch), len(chain.rows), bool(chain.segments), bool(chain.factor), bool(chain.second)


def _loads_vectors(chain: Chain) -> bool:
    runs = [run_along(load, chain.depth.var) for load in find("load", chain.left) if chain.depth.var in load.free]
    return all(run and run.contiguous for run in runs)
