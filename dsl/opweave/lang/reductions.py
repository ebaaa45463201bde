"""Reductions over a generator's loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..ir import nodes
from ..ir.nodes import Node, make, neutral, substitute
from ..ir.program import Loop
from ..ir.softmax import LEAST_TOP
from .control import where
from .functions import exp, log, maximum
from .trace import current, mistake
from .values import Number, Value, apply, convert, derive, lift


@dataclass(frozen=True)
class _Term:
    """What a generator gave, inside the loops and conditions that it had open."""

    value: Value
    loops: tuple[Loop, ...]
    guards: tuple[Node, ...]
    held: tuple[Value, ...]

    def reduced(self, how: str) -> Value:
        node = convert(self.value._node, "int")
        for guard in reversed(self.guards):
            node = make("where", guard, node, neutral(how, node.kind))
        for loop in reversed(self.loops):
            node = make("reduce", loop.var, loop.extent, node, payload=how)
        return derive(node, self.value, *self.held)

    def mapped(self, function: Callable[[Value], Value]) -> _Term:
        """With variables of its own, since the function may hold a reduction over these."""
        own = {loop.var: nodes.var(loop.var.payload.name) for loop in self.loops}
        loops = tuple(Loop(own[loop.var], substitute(loop.extent, own)) for loop in self.loops)
        value = function(derive(substitute(self.value._node, own), self.value))
        return _Term(value, loops, tuple(substitute(guard, own) for guard in self.guards), self.held)


def _terms(generator: Iterable[Number]) -> list[_Term]:
    trace, found = current(), []
    loops, guards, held = len(trace.loops), len(trace.guards), len(trace.held)
    for value in map(lift, generator):
        trace.check_scope(value._node)
        if any(loop.is_ordered for loop in trace.loops[loops:]):
            raise mistake("a reduction has no order, so it takes span() and not steps()")
        found.append(_Term(value, tuple(trace.loops[loops:]), tuple(trace.guards[guards:]), tuple(trace.held[held:])))
    return found


def _reduce(how: str, terms: Iterable[_Term]) -> Value:
    parts = [term.reduced(how) for term in terms] or [Value(neutral(how, "int"))]
    while len(parts) > 1:  # pairwise, so that an unrolled sum stays shallow
        pairs = [apply("add" if how == "sum" else how, a, b) for a, b in zip(parts[::2], parts[1::2])]
        parts = pairs + parts[2 * len(pairs) :]
    return parts[0]


def sum(terms: Iterable[Number]) -> Value:
    """`sum(x[t, k] for k in span(K))`, accumulated in f32 or in 64-bit integers."""
    return _reduce("sum", _terms(terms))


def amax(terms: Iterable[Number]) -> Value:
    """The largest term; -inf for none, and NaN if any is NaN."""
    return _reduce("max", _terms(terms))


def amin(terms: Iterable[Number]) -> Value:
    """The smallest term; inf for none, and NaN if any is NaN."""
    return _reduce("min", _terms(terms))


def logsumexp(terms: Iterable[Number]) -> Value:
    """The log of the sum of their exponentials, without overflow; -inf for none."""
    scores = [one.mapped(lambda value: derive(convert(value._node, "float"), value)) for one in _terms(terms)]
    top = _reduce("max", scores) if scores else lift(-math.inf)
    shift = maximum(top, Value(LEAST_TOP))
    total = _reduce("sum", [one.mapped(lambda value: exp(value - shift)) for one in scores])
    return where(top == math.inf, top, shift + log(total))


def library(product: Value) -> Value:
    """`y[t, n] += library(sum(x[t, k] * w[n, k] for k in span(K)))` lets cuBLAS take a product of whole matrices."""
    if lift(product)._node.op != "reduce":
        raise mistake("library() takes a sum() over a span()")
    if any(loop.is_ordered for loop in current().loops):
        raise mistake("library() takes a whole product, so it cannot be inside steps()")
    current().library_sums.add(product._node)
    return product
