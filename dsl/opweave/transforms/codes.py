"""Adds the stages with which a product of narrow types reaches the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..analysis.blocks import block_scales
from ..analysis.bounds import Facts
from ..analysis.chain import has_nested_reductions
from ..analysis.contraction import as_contraction
from ..analysis.exactness import as_integer, holds, magnitude, reads_codes
from ..analysis.factors import factors, hoist_factors
from ..analysis.pattern import NoMatch
from ..analysis.safety import validity
from ..codegen.target import Target
from ..ir import nodes
from ..ir.dtypes import F32, I8, I32, I64
from ..ir.nodes import ONE, ZERO, Node, add, const, find, make, mul, rewriter, substitute
from ..ir.program import Body, Loop, Store, tensors_read
from .editing import Editor, each_store

_MOST_CODE = 255
_MOST_WHOLE_OFFSET = 2.0**15  # of a float offset; more could overflow the correction


def multiply_codes(body: Body, target: Target) -> Body:
    def rewrite(store: Store, editor: Editor) -> Store:
        if not reads_codes(store.value) or has_nested_reductions(store):
            return store
        return _decode_left_first(_expand_offsets(store.map(rewriter(hoist_factors)), editor), editor, target)

    return each_store(body, rewrite)


@dataclass(frozen=True)
class _Shifted:
    """code - whole - fraction, where only the code varies along the sum."""

    code: Node
    whole: Node = ZERO
    fraction: Node | None = None


def _expand_offsets(store: Store, editor: Editor) -> Store:
    """sum((x - a) * (w - b)) becomes the product of the codes, corrected in 64 bits by the sums of x and of w."""
    for total in find("reduce", store.value):
        depth, sides = Loop(*total.args[:2]), [_shifted(part, total.args[0]) for part in factors(total.args[2])]
        if total.payload != "sum" or len(sides) != 2 or not (sides[0] and sides[1]) or depth.extent.op != "const":
            continue
        left, right = sides[0], sides[1]
        has_offset = any(side.whole is not ZERO for side in (left, right))
        if (
            has_offset
            and depth.extent is not ZERO
            and all(_stands_alone(side.code, store, depth) for side in (left, right))
        ):
            expanded = _expanded(editor, store, depth, left, right, total.kind)
            store = replace(store, value=substitute(store.value, {total: expanded}))
    return store


def _expanded(editor: Editor, store: Store, depth: Loop, x: _Shifted, w: _Shifted, kind: str) -> Node:
    count = depth.extent
    x_sum = _summed(editor, store, depth, x.code) if w.whole is not ZERO else ZERO
    w_sum = _summed(editor, store, depth, w.code) if x.whole is not ZERO else ZERO
    x_sum, centred_w_sum = make("sub", x_sum, mul(count, x.whole)), make("sub", w_sum, mul(count, w.whole))
    product = make("reduce", depth.var, count, mul(x.code, w.code), payload="sum")
    exact = make("sub", make("sub", product, mul(x.whole, w_sum)), mul(w.whole, x_sum))
    if kind == "int":
        return exact
    # No fraction is more than any code's distance from its offset, so these terms cannot cancel badly.
    terms = [make("float", exact)]
    for side, other_sum in ((x, centred_w_sum), (w, x_sum)):
        terms += [make("neg", mul(side.fraction, make("float", other_sum)))] if side.fraction else []
    terms += [mul(make("float", count), x.fraction, w.fraction)] if x.fraction and w.fraction else []
    return add(*terms)


def _summed(editor: Editor, store: Store, depth: Loop, code: Node) -> Node:
    loops = [loop for loop in store.loops if loop.var in code.free]
    dtype = I32 if _MOST_CODE * depth.extent.payload < 2**31 else I64
    name = f"{next(tensors_read(code)).name}_sums"
    if not loops or any(loop.extent.op != "const" for loop in loops):
        return editor.stored(store, name, loops, make("reduce", depth.var, depth.extent, code, payload="sum"), dtype)
    # As a product with one row of ones, the sums of a weight's columns get a matrix schedule.
    row = Loop(nodes.var("one"), ONE)
    total = make(
        "reduce", depth.var, depth.extent, mul(make("int", make("le", row.var, depth.var)), code), payload="sum"
    )
    return substitute(editor.stored(store, name, [row, *loops], total, dtype), {row.var: ZERO})


def _decode_left_first(store: Store, editor: Editor, target: Target) -> Store:
    """Every block of columns would decode the left operand again, and no copy engine could move it."""
    try:
        pattern = as_contraction(store)
    except NoMatch:
        return store
    is_plain = not (pattern.key or pattern.segments or pattern.side or pattern.byte_dtype or pattern.total != F32)
    if not (is_plain and pattern.dtype.size == 2 and reads_codes(pattern.left)):
        return store
    if (
        not nodes.is_data_free(pattern.depth.extent)
        or pattern.depth.extent.free
        or not _stands_alone(pattern.left, store, pattern.depth)
    ):
        return store
    loops = [*(loop for loop in store.loops if loop.var in pattern.left.free), pattern.depth]
    left = editor.stored(store, "decoded", loops, pattern.left, pattern.dtype)
    if target.has_warpgroups and block_scales(pattern):  # the unread stage keeps the numbers that tuning tables have
        return store
    (total,) = find("reduce", store.value)
    new = make("reduce", pattern.depth.var, pattern.depth.extent, mul(left, pattern.right), payload="sum")
    return replace(store, value=substitute(store.value, {total: new}))


def _shifted(factor: Node, depth: Node) -> _Shifted | None:
    whole = as_integer(factor)
    if whole and holds(I8, whole, Facts()):
        return _Shifted(whole)
    node, offset = whole or factor, None
    if node.op == "sub" and depth not in node.args[1].free:
        node, offset = node.args
    elif node.op == "add" and not all(depth in arg.free for arg in node.args):
        other, node = sorted(node.args, key=lambda arg: depth in arg.free)
        offset = make("neg", other)
    code = as_integer(node)
    if not code or depth not in code.free or (magnitude(code, Facts()) or _MOST_CODE + 1) > _MOST_CODE:
        return None
    if offset is None or offset.kind == "int":
        return _Shifted(code, offset or ZERO)
    limited = make("max", make("min", make("rint", offset), const(_MOST_WHOLE_OFFSET)), const(-_MOST_WHOLE_OFFSET))
    nearest = make("cast", limited, payload=I32)
    return _Shifted(code, nearest, make("sub", offset, make("float", nearest)))


def _stands_alone(value: Node, store: Store, depth: Loop) -> bool:
    """Whether a stage ahead can compute it everywhere, with none of the store's conditions."""
    loops = [loop for loop in store.loops if loop.var in value.free]
    return (
        value.free <= {depth.var, *(loop.var for loop in loops)}
        and all(nodes.is_fixed(loop.extent) for loop in loops)
        and not validity(value, Facts().within(*loops, depth))
        and store.tensor not in tensors_read(value)
    )
