"""A long reduction with few results, such as a column sum, runs in parts that fill the device, and then over those."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from math import prod

from ..analysis.access import is_across, is_contiguous, run_along
from ..analysis.axes import flattened
from ..analysis.bounds import Facts
from ..analysis.column_sums import LONGEST_ROW, SHORTEST_ROW, Parts
from ..analysis.conflicts import colliding_loops
from ..analysis.nests import in_storage_order
from ..analysis.safety import validity
from ..codegen.target import Target
from ..ir import nodes
from ..ir.nodes import Node, add, ceil_div, const, find, make, mul, substitute
from ..ir.program import Body, Loop, Stage, Store, Tensor, tensors_read, touched, written_by
from .editing import Editor, each_store
from .merged_loops import with_one_depth
from .reductions import has_schedule

_THREADS, _BLOCKS = 2**18, 2**8  # that fill a large GPU
_FEWEST_PARTS, _MOST_PARTS = 8, 256
_SHORTEST_PART = 16  # terms, for each thread that shares it
_TEAM, _SHORTEST_IN_A_BATCH = 256, 512


def split_long_reductions(body: Body, target: Target) -> Body:
    return body if target.is_cpu else each_store(body, partial(_split, set()))


def _split(parts: set[Tensor], store: Store, editor: Editor) -> Store:
    if not all(nodes.is_fixed(loop.extent) for loop in store.loops) or colliding_loops(store):
        return store
    store = _beside_a_team(store, editor, parts)
    flat = with_one_depth(store)
    for total in find("reduce", flat.value) if flat.value is not store.value and not has_schedule(store) else ():
        loops = [loop for loop in in_storage_order(flat) if loop.var in total.free]
        store = flat if is_across(total) and _parts(total, loops) and _stands_alone(total, loops, flat) else store
    for total in find("reduce", store.value):
        loops = [loop for loop in in_storage_order(store) if loop.var in total.free]
        if (count := _parts(total, loops)) and _stands_alone(total, loops, store) and not has_schedule(store):
            store = replace(
                store, value=substitute(store.value, {total: _in_parts(total, loops, count, store, editor)})
            )
            _ahead_of_merges(editor.stages, parts)
    return store


def _beside_a_team(store: Store, editor: Editor, parts: set[Tensor]) -> Store:
    """If a stage just ahead reduces the rows whose columns it sums, the parts are those that its teams can carry."""
    flat = with_one_depth(store)
    totals, others = find("reduce", flat.value), [one for one in editor.stages if not parts & touched(one)]
    if len(totals) != 1 or len(store.loops) != 1 or not others or not isinstance(team := others[-1], Store):
        return store
    (total,), (column,), (row, rows, term) = totals, store.loops, totals[0].args
    is_sum = (total.payload, total.kind) == ("sum", "float") and _stands_alone(total, [column], flat)
    if not (is_sum and is_across(total) and _reduces_rows(team, rows, column.extent)):
        return store
    at, read = editor.stages.index(team) + 1, set(tensors_read(total))
    if read.isdisjoint(tensors_read(team.value)) or read & written_by(editor.stages[at - 1 :]):
        return store
    each, turn = Parts(rows, column.extent.payload), nodes.var("turn")
    part = Loop(nodes.var("part"), each.count)
    share = make("reduce", turn, each.turns(part.var), substitute(term, {row: each.row(part.var, turn)}), payload="sum")
    load = editor.stored(store, "column_sums", [part, column], share)
    editor.stages.insert(at, editor.stages.pop())
    parts.add(load.payload)
    return replace(
        flat, value=substitute(flat.value, {total: make("reduce", part.var, part.extent, load, payload="sum")})
    )


def _reduces_rows(store: Store, rows: Node, length: Node) -> bool:
    if length.op != "const" or not SHORTEST_ROW <= length.payload <= LONGEST_ROW or has_schedule(store):
        return False
    for total in find("reduce", store.value):
        loops = [loop for loop in in_storage_order(store) if loop.var in total.free]
        if loops and total.args[1] is length and is_contiguous(total) and flattened(loops)[0].extent is rows:
            return True
    return False


def _parts(total: Node, loops: list[Loop]) -> int:
    """A block shares a contiguous reduction, and a single thread takes any other."""
    extent, points = total.args[1], max(1, prod(loop.extent.payload for loop in loops if loop.extent.op == "const"))
    if any(loop.extent.op != "const" for loop in loops):  # the batch may be small, and must not decide the order
        is_long = extent.op != "const" or extent.payload >= _SHORTEST_IN_A_BATCH
        return _FEWEST_PARTS if is_long and is_across(total) and points * _FEWEST_PARTS <= _THREADS else 0
    wanted, team = (_BLOCKS, _TEAM) if is_contiguous(total) else (_THREADS, 1)
    most = extent.payload // (_SHORTEST_PART * team) if extent.op == "const" else _MOST_PARTS
    count = min(wanted // points, most, _MOST_PARTS)
    return count if count >= _FEWEST_PARTS else 0


def _stands_alone(total: Node, loops: list[Loop], store: Store) -> bool:
    return (
        nodes.is_fixed(total.args[1])
        and total.free == {loop.var for loop in loops}
        and not find("reduce", total.args[2])
        and not validity(total, Facts().within(*store.loops))
    )


def _in_parts(total: Node, loops: list[Loop], count: int, store: Store, editor: Editor) -> Node:
    variable, extent, term = total.args
    part, step = Loop(nodes.var("part"), const(count)), nodes.var(variable.payload.name)
    length = mul(ceil_div(make("max", extent, nodes.ZERO), count * _SHORTEST_PART), const(_SHORTEST_PART))
    first = mul(part.var, length)
    own = make("min", length, make("sub", extent, first))
    share = make("reduce", step, own, substitute(term, {variable: add(first, step)}), payload=total.payload)
    load = editor.stored(
        store, f"partial_{total.payload}", [part, *sorted(loops, key=partial(_is_read_along, total))], share
    )
    return make("reduce", part.var, part.extent, load, payload=total.payload)


def _is_read_along(total: Node, loop: Loop) -> bool:
    loads = [load for load in find("load", total) if {loop.var, total.args[0]} <= load.free]
    return bool(loads) and all((run := run_along(load, loop.var)) and run.contiguous for load in loads)


def _ahead_of_merges(stages: list[Stage], parts: set[Tensor]) -> None:
    """The last stage moves ahead of those that merge earlier parts, so that one kernel can take all the parts."""
    at, read = len(stages) - 1, set(tensors_read(*stages[-1].inputs))
    while at and read.isdisjoint(stages[at - 1].written) and parts.intersection(tensors_read(*stages[at - 1].inputs)):
        at -= 1
    parts.update(stages[-1].written)
    stages.insert(at, stages.pop())
