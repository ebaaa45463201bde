"""The code of one point of a nest: an element or a vector of each of its stores."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack

from ...analysis.conflicts import atomic_update
from ...codegen.function import Function, bare, stand_in
from ...codegen.interleaving import fetch_interleaved, store_interleaved
from ...codegen.names import c_type
from ...codegen.row_hooks import unflatten
from ...codegen.sweeps import Totals
from ...codegen.vectors import VectorCode, lanes_of, skew_of
from ...ir import nodes
from ...ir.nodes import Node, find, substitute
from ...ir.program import Loop, Store
from .nests import Nest, interleaved_stores
from .turned_hooks import write_square


def write_point(function: Function, nest: Nest, flat: str) -> None:
    function.facts = function.facts.within(*nest.parallel)
    if nest.width == 1:
        _write_elements(function, nest, flat)
    elif nest.across:
        write_square(function, nest.store, nest.parallel, nest.across, nest.width, flat)
    else:
        _write_vectors(function, nest, flat)


def _common_guards(nest: Nest) -> list[Node]:
    return [guard for guard in nest.store.guards if all(guard in store.guards for store in nest.stores)]


def _own_guards(store: Store, nest: Nest) -> list[Node]:
    common = _common_guards(nest)
    return [guard for guard in store.guards if guard not in common]


def _write_elements(function: Function, nest: Nest, flat: str) -> None:
    unflatten(function, nest.parallel, flat)
    with ExitStack() as stack:
        for loop in nest.serial:
            stack.enter_context(function.loop(loop))
            function.rewriting(nest.store.target)
        stack.enter_context(function.guarded(_common_guards(nest)))
        # Every load has a line of its own, so all of them come before these.
        updates = [(function.holds(_own_guards(one, nest)), _update(function, one, nest)) for one in nest.stores]
        for test, update in updates:
            function.line(update if test == "true" else f"if ({test}) {update}")


def _update(function: Function, store: Store, nest: Nest) -> str:
    element = "{}[{}]".format(*function.element(store.target))
    if nest.is_atomic and (update := atomic_update(store)):
        return f"atomic_{update[0]}(&{element}, {c_type(store.tensor.element)}({bare(function.value(update[1]))}));"
    return f"{element} = {function.stored(store.tensor, store.value)};"


def _write_vectors(function: Function, nest: Nest, flat: str) -> None:
    *others, last = nest.parallel
    vector = Loop(nodes.var(f"{last.var.payload.name}_vector"), nest.vectors)
    function.facts = function.facts.ranging(vector.var, *function.facts.ranges[last.var])
    unflatten(function, [*others, vector], flat)
    skew = f" - {skew_of(function, nest.store.target, last.var, nest.width)}" if nest.is_shifted else ""
    base = function.names.fresh(last.var.payload.name or "i")
    function.line(f"const {function.type_of(last.var)} {base} = {function.value(vector.var)} * {nest.width}{skew};")
    with function.guarded(_common_guards(nest)):
        code = lanes_of(function, last, nest.width, base, is_shifted=nest.is_shifted)
        own = [total for total in find("reduce", *(store.value for store in nest.stores)) if last.var in total.free]
        results = {total: stand_in(total, total.payload) for total in own}
        values = [substitute(store.value, results) for store in nest.stores]
        packs = {results[total]: name for total, name in _write_lanes_reductions(code, own).items()}
        packs |= code.fetch_all(*values) | fetch_interleaved(code, *values)
        computed = [code.computed(value, store.tensor.element, packs) for store, value in zip(nest.stores, values)]
        pack_of, woven = dict(zip(nest.stores, computed)), interleaved_stores(nest)
        for store, pack in zip(nest.stores, computed):
            if not any(store in group for group in woven.values()):
                with function.guarded(_own_guards(store, nest)):
                    code.put(store, pack)
        for pattern, group in woven.items():
            with function.guarded(_own_guards(group[0], nest)):
                store_interleaved(code, pattern, [pack_of[store] for store in group])


def _write_lanes_reductions(code: VectorCode, reductions: Sequence[Node]) -> dict[Node, str]:
    """A total for each lane. Those of one length share a loop, and its wide loads."""
    names: dict[Node, str] = {}
    for extent in dict.fromkeys(one.args[1] for one in reductions):
        alike = [one for one in reductions if one.args[1] is extent]
        loop = Loop(alike[0].args[0], extent)
        terms = [substitute(one.args[2], {one.args[0]: loop.var}) for one in alike]
        totals = [Totals.start(code.function, one.payload, one.args[2], code.lanes.width) for one in alike]
        with code.function.loop(loop, pragma="unroll 8"):
            packs = code.fetch_all(*terms)
            for total, term in zip(totals, terms):
                total.add(code, term, packs)
        names |= {one: total.name for one, total in zip(alike, totals)}
    return names
