"""x[m // S, m % S] becomes x[m] of a tensor with one axis for the two, where its strides allow.

Vector loads and TMA need such a plain index.
"""

from __future__ import annotations

from dataclasses import replace

from ..analysis.bounds import Facts
from ..analysis.polynomial import Polynomial
from ..analysis.safety import in_range
from ..codegen.target import Target
from ..ir.nodes import Node, add, all_of, make, mul, rewriter
from ..ir.program import Body, Store, Tensor, touched


def merge_tensor_axes(body: Body, target: Target) -> Body:
    for at in range(len(body.tensors)):
        for axis in reversed(body.tensors[at].layout.nested):
            if _is_worth_merging(body, body.tensors[at], axis):
                body = _merged(body, body.tensors[at], axis)
    return body


def merged_indices(load: Node) -> list[Node]:
    """What this pass would make of a load's indices."""
    indices, shape = list(load.args), list(load.payload.shape)
    for axis in reversed(load.payload.layout.nested):
        if whole := _joined(*indices[axis : axis + 2], size=shape[axis + 1]):
            indices[axis : axis + 2], shape[axis : axis + 2] = [whole], [mul(*shape[axis : axis + 2])]
    return indices


def _whole(load: Node, axis: int) -> Node | None:
    return _joined(*load.args[axis : axis + 2], size=load.payload.shape[axis + 1])


def _joined(high: Node, low: Node, *, size: Node) -> Node | None:
    """The number that two neighbouring indices are the digits of."""
    if low.op != "mod" or low.args[1] is not size:
        return None
    quotient = make("floordiv", *low.args)
    if high.op == "mod" and high.args[0] is quotient:
        return make("mod", low.args[0], mul(high.args[1], size))
    if high is quotient:
        return low.args[0]
    step, offset = Polynomial.of(high).split(quotient)
    # As in x[g * C + c, s]. A larger offset could wrap, and a run-time size would hide the rows' alignment.
    is_small = all(len(monomial) <= 1 and abs(factor) < 2**16 for monomial, factor in offset.terms.items())
    is_plain = step.constant == 1 and size.op == "const" and is_small and all(atom.op == "var" for atom in offset.atoms)
    return add(mul(offset.node(), size), low.args[0]) if is_plain else None


def _is_worth_merging(body: Body, tensor: Tensor, axis: int) -> bool:
    """Any other access must be in range, since an index that left its own axis would land in the next row."""
    others = [stage for stage in body.stages if not isinstance(stage, Store) or stage.by_library]
    if tensor.parts or any(tensor in touched(one) for one in others):
        return False
    uses = [(store, load) for store in body.stores for load in (store.target, *store.loads) if load.payload is tensor]
    return any(_whole(load, axis) for _, load in uses) and all(
        _whole(load, axis) or Facts().within(*store.all_loops).proves(all_of(in_range(tensor, load.args)))
        for store, load in uses
    )


def _merged(body: Body, old: Tensor, axis: int) -> Body:
    layout, unit = old.layout, old.layout.unit_axis
    new = replace(
        old,
        shape=(*old.shape[:axis], mul(*old.shape[axis : axis + 2]), *old.shape[axis + 2 :]),
        layout=replace(
            layout,
            unit_axis=unit if unit is None or unit <= axis else unit - 1,
            nested=tuple(one - (one > axis) for one in layout.nested if one != axis),
        ),
        merged_from=(old, axis),
    )

    def indices(load: Node) -> tuple[Node, ...]:
        whole = _whole(load, axis) or add(mul(load.args[axis], old.shape[axis + 1]), load.args[axis + 1])
        return *load.args[:axis], whole, *load.args[axis + 2 :]

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op == "load" and node.payload is old:
            return make("load", *indices(make("load", *args, payload=old)), payload=new)
        return None

    stages = [stage.map(rewriter(rule)) for stage in body.stages]
    stages = [
        replace(one, tensor=new, indices=indices(one.target)) if isinstance(one, Store) and one.tensor is old else one
        for one in stages
    ]
    tensors, outputs = (tuple(new if one is old else one for one in own) for own in (body.tensors, body.outputs))
    return replace(body, tensors=tensors, stages=tuple(stages), outputs=outputs)
