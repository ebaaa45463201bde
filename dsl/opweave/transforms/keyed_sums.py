"""`dw[ids[t], n, k] += dy[t, n] * x[t, k]` becomes a product for each key, whose depth is that key's rows."""

from __future__ import annotations

from dataclasses import replace

from ..analysis.axes import can_merge, flattened
from ..analysis.bounds import Facts
from ..analysis.conflicts import addend, can_sum, colliding_loops
from ..analysis.nests import boxed
from ..codegen.target import Target
from ..ir import nodes
from ..ir.nodes import Node, all_of, flatten, make, substitute
from ..ir.program import Body, Loop, Store
from .editing import Editor, each_store
from .merged_loops import as_one_product

_FEWEST_ELEMENTS = 256  # for each key. With fewer, a scatter is as fast, and a table may have far more keys than rows


def sum_by_key(body: Body, target: Target) -> Body:
    return body if target.is_cpu else each_store(body, _summed)


def _summed(store: Store, _: Editor) -> Store:
    moving = {loop.var for loop in colliding_loops(store)} if can_sum(store) else set()
    keys = {index: axis for axis, index in enumerate(store.indices) if index.free & moving}
    items = [loop for loop in store.loops if loop.var in moving]
    if not keys or any(key.is_data_free or key.free - moving for key in keys) or not all(map(can_merge, items)):
        return store
    groups = {key: Loop(nodes.var("group"), store.tensor.shape[axis]) for key, axis in keys.items()}
    grouped = store.map(lambda node: substitute(node, {key: loop.var for key, loop in groups.items()}))
    loops = [*groups.values(), *(loop for loop in grouped.loops if loop.var not in moving)]
    tests = [test for guard in grouped.guards for test in flatten(guard, "and")]
    of_items = [test for test in tests if test.free & moving]
    if any(root.free & moving for root in (*(loop.extent for loop in loops), *grouped.indices)):
        return store
    box, inside = boxed(loops, grouped := replace(grouped, loops=tuple(loops)))
    item, digits = flattened(items) if len(items) > 1 else (items[0], dict[Node, Node]())
    is_member = all_of([*(make("eq", key, loop.var) for key, loop in groups.items()), *of_items])
    term = substitute(make("where", is_member, addend(grouped) or store.value, nodes.const(0.0)), digits)
    guards = (test for test in (*tests, *inside) if test not in of_items and not Facts().within(*box).proves(test))
    total = make("reduce", item.var, item.extent, term, payload="sum") if term.kind == "float" else store.value
    summed = replace(grouped, loops=tuple(box), guards=tuple(guards), value=nodes.add(grouped.target, total))
    found = as_one_product(summed) if term.kind == "float" else None
    if not (found and found[1].depth_key and found[1].dtype.size == 2):
        return store
    sizes = found[1].row.extent, found[1].column_ceiling
    is_small = all(size.op == "const" for size in sizes) and sizes[0].payload * sizes[1].payload < _FEWEST_ELEMENTS
    return store if is_small else summed
