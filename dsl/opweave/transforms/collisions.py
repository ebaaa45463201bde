"""Runs a store at an index from the data, such as `cache[slot[t]] = x[t]`, in parallel.

Each row first counts the others that have its index. Of plain stores, only the last to each element then runs. Of
updates, the rows that are alone run at once, and the others in order afterwards.
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.axes import can_merge, flattened
from ..analysis.bounds import Facts
from ..analysis.conflicts import accumulated, addend, colliding_loops, determined
from ..analysis.safety import store_validity
from ..ir import nodes
from ..ir.dtypes import I32, I64
from ..ir.nodes import ONE, ZERO, Node, add, const, make, mul, substitute
from ..ir.program import Body, Loop, Store, tensors_read
from .editing import Editor, each_store, over

_NO_KEY = const(-1)
_FEWEST_COLUMNS = 16  # comparing keys costs a row about as much as a narrower store would


def separate_collisions(body: Body) -> Body:
    return each_store(body, _separated)


def _separated(store: Store, editor: Editor) -> Store:
    rows = colliding_loops(store)
    if not rows or addend(store) or not _has_keys(store, rows):
        return store
    row, parts = flattened(rows) if len(rows) > 1 else (rows[0], {})
    others = [loop for loop in store.loops if loop not in rows]
    store = replace(store, loops=(row, *others)).map(lambda node: substitute(node, parts))
    keys = _keys(store, row, editor)
    other = nodes.var("other")

    def matches(at: Node) -> Node:
        return make("int", make("eq", substitute(keys, {row.var: at}), keys))

    if accumulated(store) is None:
        later = make("sub", make("sub", row.extent, ONE), row.var)
        count = make("reduce", other, later, matches(add(row.var, ONE, other)), payload="sum")
        return _where(replace(store, is_apart=True), make("eq", count, ZERO))
    count = make("reduce", other, row.extent, matches(other), payload="sum")
    count = editor.stored(store, "twins", [row], make("where", make("le", ZERO, keys), count, ZERO), I32)
    most = editor.stored(store, "most_twins", [], make("reduce", row.var, row.extent, count, payload="max"))
    editor.add(_where(replace(store, is_apart=True), make("eq", count, ONE)))
    in_order = replace(store, loops=(Loop(row.var, make("where", make("lt", ONE, most), row.extent, ZERO)), *others))
    return _where(in_order, make("lt", ONE, count))


def _has_keys(store: Store, rows: tuple[Loop, ...]) -> bool:
    """Whether the rows alone decide which of them meet, and whether each stores at all."""
    own = {loop.var for loop in rows}
    others = [loop for loop in store.loops if loop not in rows]
    chosen = [index for index in store.indices if index.free & own]
    rest = [index for index in store.indices if not index.free & own]
    deciding = [*chosen, *(guard for guard in store.guards if guard.free & own and not _reads_target(guard, store))]
    columns = mul(*(loop.extent for loop in others))
    return (
        not nodes.is_data_free(*chosen)
        and all(map(can_merge, store.loops))
        and all(node.free <= own for node in deciding)
        and store.tensor not in tensors_read(*store.indices, *(() if accumulated(store) else store.guards))
        and {loop.var for loop in others} <= determined(rest, Facts().within(*others))
        and not (columns.op == "const" and columns.payload < _FEWEST_COLUMNS)
        and set(store_validity(store, Facts())) <= set(store_validity(_only_index(store, own), Facts()))
    )


def _reads_target(guard: Node, store: Store) -> bool:
    return store.tensor in tensors_read(guard)


def _only_index(store: Store, own: set[Node]) -> Store:
    guards = tuple(guard for guard in store.guards if guard.free <= own and not _reads_target(guard, store))
    return replace(store, guards=guards, value=ZERO)


def _keys(store: Store, row: Loop, editor: Editor) -> Node:
    """The load of each row's place along the axes that it chooses, or of -1 if it stores nothing."""
    key = ZERO
    inside: list[Node] = []
    for index, size in zip(store.indices, store.tensor.shape):
        if row.var in index.free:
            key, inside = add(mul(key, size), index), [*inside, make("le", ZERO, index), make("lt", index, size)]
    keys = editor.stored(store, "keys", [row], _NO_KEY, I64)  # which a row with a bad index keeps
    editor.add(over(store, [row], key, keys.payload, [*_only_index(store, {row.var}).guards, *inside]))
    return keys


def _where(store: Store, test: Node) -> Store:
    return replace(store, guards=(*store.guards, test))
