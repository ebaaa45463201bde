"""A helper that is called twice traces to two reductions, which differ only in their variables. They become one."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ..codegen.target import Target
from ..ir.nodes import Node, anonymous, find, substitute
from ..ir.program import Body, Store
from .editing import Editor, each_store


def share_reductions(body: Body, target: Target) -> Body:
    return each_store(body, _shared)


def _shared(store: Store, _: Editor) -> Store:
    totals, own = find("reduce", *store.inputs), {loop.var for loop in store.loops}
    binders = Counter(total.args[0] for total in totals)
    first: dict[Node, Node] = {}
    # One whose variable another binds too could end up inside that one.
    movable = (total for total in totals if total.free <= own and binders[total.args[0]] == 1)
    same = {total: first.setdefault(anonymous(total), total) for total in movable} if len(totals) > 1 else {}
    return replace(store, value=substitute(store.value, same)) if len(first) < len(same) else store
