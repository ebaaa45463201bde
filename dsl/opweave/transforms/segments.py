"""A chain over ragged rows visits only the rows of its segments, so a store for every row becomes two.

d_q[t] = where(segment(t) >= 0, sum(...), 0)    is    the sum under that guard, and then 0 under its opposite
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.chain import has_nested_reductions, is_chain
from ..analysis.conflicts import colliding_loops
from ..codegen.target import Target
from ..ir.nodes import FALSE, TRUE, ZERO, find, make, substitute
from ..ir.program import Body, Store, Tensor, tensors_read
from .editing import Editor, each_store


def split_at_segments(body: Body, target: Target) -> Body:
    return each_store(body, _split)


def _split(store: Store, editor: Editor) -> Store:
    own = {loop.var for loop in store.loops}
    for segment in find("segment", store.value) if has_nested_reductions(store) else ():
        test = make("le", ZERO, segment)
        if not isinstance(segment.payload, Tensor) or segment.args[0] not in own or test in store.guards:
            continue
        inside, outside = (
            replace(store, guards=(*store.guards, guard), value=substitute(store.value, {test: known}))
            for guard, known in ((test, TRUE), (make("not", test), FALSE))
        )
        is_apart = store.tensor not in tensors_read(*store.inputs) and not colliding_loops(store)
        if is_apart and not find("reduce", outside.value) and is_chain(inside):
            editor.add(inside)
            return outside
    return store
