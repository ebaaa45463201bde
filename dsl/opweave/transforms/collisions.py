"""Runs a store at an index from the data, such as `cache[slot[t]] = x[t]`, in parallel.

Rows first meet in a table of integers, by atomic updates whose order does not matter. Of plain stores, only the last to
each element then runs. Of updates, the rows that are alone run at once, and the others in order afterwards. Only the
entries that some row uses are written, so the table's size costs no time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..analysis.axes import can_merge, flattened
from ..analysis.bounds import Facts
from ..analysis.conflicts import accumulated, addend, colliding_loops, determined
from ..analysis.safety import store_validity
from ..codegen.target import Target
from ..ir import nodes
from ..ir.dtypes import I32, I64
from ..ir.nodes import ONE, ZERO, Node, add, const, make, substitute
from ..ir.program import Body, Loop, Store, tensors_read
from .editing import Editor, each_store


def separate_collisions(body: Body, target: Target) -> Body:
    return body if target.is_cpu else each_store(body, _separated)


def _separated(store: Store, editor: Editor) -> Store:
    rows = colliding_loops(store)
    if not rows or addend(store) or not _has_keys(store, rows):
        return store
    row, parts = flattened(rows) if len(rows) > 1 else (rows[0], {})
    others = [loop for loop in store.loops if loop not in rows]
    store = replace(store, loops=(row, *others)).map(lambda node: substitute(node, parts))
    if accumulated(store) is None:
        last = _tally(store, editor, "last_rows", const(-1), lambda entry: make("max", entry, row.var))
        return _where(replace(store, is_apart=True), make("eq", last.target, row.var))
    counting = _tally(store, editor, "counts", ZERO, lambda entry: add(entry, ONE))
    count, any_meet = counting.target, editor.stored(store, "any_meet", [], ZERO, I32)
    noting = replace(counting, tensor=any_meet.payload, indices=(), value=ONE, is_apart=True)
    editor.add(_where(noting, make("lt", ONE, count)))
    editor.add(_where(replace(store, is_apart=True), make("eq", count, ONE)))
    length = make("where", make("lt", ZERO, any_meet), row.extent, ZERO)
    return _where(replace(store, loops=(Loop(row.var, length), *others)), make("lt", ONE, count))


def _tally(store: Store, editor: Editor, name: str, start: Node, update: Callable[[Node], Node]) -> Store:
    """Adds the stages that start and update each row's entry, and gives the second."""
    row = store.loops[0]
    axes = [axis for axis, index in enumerate(store.indices) if row.var in index.free]
    dtype = I32 if Facts().fits_int32(row.extent) else I64
    table = editor.temp(name, dtype, [store.tensor.shape[axis] for axis in axes])
    indices = tuple(store.indices[axis] for axis in axes)
    # Rows that meet at an entry all start it with the same value.
    starting = replace(_only_index(store, {row.var}), loops=(row,), tensor=table, indices=indices, value=start)
    editor.add(replace(starting, is_apart=True))
    editor.add(updating := replace(starting, value=update(starting.target)))
    return updating


def _has_keys(store: Store, rows: tuple[Loop, ...]) -> bool:
    """Whether the rows alone decide which of them meet, and whether each stores at all."""
    own = {loop.var for loop in rows}
    others = [loop for loop in store.loops if loop not in rows]
    chosen = [index for index in store.indices if index.free & own]
    rest = [index for index in store.indices if not index.free & own]
    deciding = [*chosen, *(guard for guard in store.guards if guard.free & own and not _reads_target(guard, store))]
    return (
        not nodes.is_data_free(*chosen)
        and all(map(can_merge, store.loops))
        and all(node.free <= own for node in deciding)
        and store.tensor not in tensors_read(*store.indices, *(() if accumulated(store) else store.guards))
        and {loop.var for loop in others} <= determined(rest, Facts().within(*others))
        and set(store_validity(store, Facts())) <= set(store_validity(_only_index(store, own), Facts()))
    )


def _reads_target(guard: Node, store: Store) -> bool:
    return store.tensor in tensors_read(guard)


def _only_index(store: Store, own: set[Node]) -> Store:
    guards = tuple(guard for guard in store.guards if guard.free <= own and not _reads_target(guard, store))
    return replace(store, guards=guards, value=ZERO)


def _where(store: Store, test: Node) -> Store:
    return replace(store, guards=(*store.guards, test))
