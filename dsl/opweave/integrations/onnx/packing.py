"""Whether a GroupQueryAttention's query, key and value are one tensor, cut in the packed order."""

from __future__ import annotations

from itertools import pairwise

import onnx_ir as ir

from .models import CONTRIB, constant, input_at, label

_ROLES = ("query", "key", "value")
_FAR = 2**31 - 1  # exporters write this or more for "to the end"


class NotPacked(Exception):
    """Why not."""


def is_cut(value: ir.Value | None) -> bool:
    producer = value.producer() if value else None
    return producer is not None and producer.domain == "" and producer.op_type in ("Slice", "Split")


def packed_source(attention: ir.Node) -> ir.Value:
    """The node's inputs have three axes, so the source has too, whether or not the model says so."""
    pieces, cuts = [], []
    for at, role in enumerate(_ROLES):
        if not ((piece := input_at(attention, at)) and is_cut(piece) and (cut := piece.producer())):
            raise NotPacked(f"its {role} does not come straight from a Slice or a Split")
        pieces.append(piece)
        cuts.append(cut)
    source, *others = sources = [cut.inputs[0] for cut in cuts]
    if source is None or any(other is not source for other in others):
        names = ", ".join(dict.fromkeys(str(one and one.name) for one in sources))
        raise NotPacked(f"its query, key and value are cut from different tensors: {names}")
    heads, groups = (_count(attention, name) for name in ("num_heads", "kv_num_heads"))
    width = _width(source)
    if list(cuts[0].outputs) == pieces and cuts[0].op_type == "Split" and input_at(cuts[0], 1) is None:
        _check_axis(cuts[0], cuts[0].attributes.get_int("axis", 0))
        if "split" not in cuts[0].attributes and heads == groups:
            return source
    ranges = [_range(cut, piece, width) for cut, piece in zip(cuts, pieces)]
    width = sum(_split_sizes(cuts[2], width)) if cuts[2].op_type == "Split" else width
    size = (ranges[0][1] - ranges[0][0]) // heads
    edges = [0, *(count * size for count in (heads, heads + groups, heads + 2 * groups))]
    is_open = width is None and ranges[2][1] > edges[3]  # then the node's own checks say where the source ends
    found = [*ranges[:2], (ranges[2][0], edges[3]) if is_open else ranges[2]]
    if size < 1 or found != list(pairwise(edges)):
        cut_at = ", ".join(f"{role} {start}:{end}" for role, (start, end) in zip(_ROLES, ranges))
        raise NotPacked(f"the cuts are {cut_at}, not {heads}, {groups} and {groups} heads of one size in that order")
    if width is None and not is_open:
        raise NotPacked(f"the model does not give the width of {source.name}, which may go on past the value")
    if width not in (None, edges[3]):
        raise NotPacked(f"{source.name} is {width} wide, and the value ends at {edges[3]}")
    return source


def _count(node: ir.Node, name: str) -> int:
    attribute = node.attributes.get(name)
    if attribute is None or attribute.is_ref() or attribute.type != ir.AttributeType.INT or attribute.as_int() < 1:
        raise NotPacked(f"its {name} is not a fixed number above 0")
    return attribute.as_int()


def _size(value: ir.Value | None, axis: int) -> int | None:
    size = value.shape[axis] if value and value.shape and -len(value.shape) <= axis < len(value.shape) else None
    return size if isinstance(size, int) else None


def _width(value: ir.Value | None) -> int | None:
    """Shape inference stops at the first contrib op, so many models record no shapes. Their projections tell."""
    producer = value.producer() if value else None
    if _size(value, -1) is not None or producer is None:
        return _size(value, -1)
    kind = producer.domain, producer.op_type
    if kind == (CONTRIB, "MatMulNBits") and (columns := producer.attributes.get("N")) and not columns.is_ref():
        return columns.as_int()
    if kind == ("", "MatMul"):
        return _size(producer.inputs[1], -1) if _size(producer.inputs[1], -2) else None
    if kind == ("", "Add"):
        return next((width for width in map(_width, producer.inputs[::-1]) if width and width > 1), None)
    return None


def _integers(cut: ir.Node, at: int, name: str) -> list[int] | None:
    """An input, or the attribute that it was in older opsets. None if it is left out."""
    if (attribute := cut.attributes.get(name)) and not attribute.is_ref():
        return list(attribute.as_ints())
    if (value := input_at(cut, at)) is None and attribute is None:
        return None
    if value is None or (tensor := constant(value)) is None:
        raise NotPacked(f"the {name} of {label(cut)} are not constant")
    try:
        return [int(number) for number in tensor.numpy().flat]
    except (OSError, ValueError) as error:
        raise NotPacked(f"the {name} of {label(cut)} are in external data that cannot be read: {error}") from None


def _check_axis(cut: ir.Node, axis: int | None) -> None:
    if axis not in (2, -1):
        raise NotPacked(f"{label(cut)} cuts axis {axis}, not the last")


def _split_sizes(split: ir.Node, width: int | None) -> list[int]:
    _check_axis(split, split.attributes.get_int("axis", 0))
    if sizes := _integers(split, 1, "split"):
        return sizes
    if width is None or width % len(split.outputs):
        raise NotPacked(f"{label(split)} makes equal parts, of a width that is unknown or does not divide")
    return [width // len(split.outputs)] * len(split.outputs)


def _range(cut: ir.Node, piece: ir.Value, width: int | None) -> tuple[int, int]:
    """Along the last axis. Without the width, an end may lie past it."""
    if cut.op_type == "Split":
        sizes, at = _split_sizes(cut, width), list(cut.outputs).index(piece)
        return sum(sizes[:at]), sum(sizes[: at + 1])
    starts, ends, axes, steps = (_integers(cut, *at) or [] for at in enumerate(("starts", "ends", "axes", "steps"), 1))
    if set(steps) - {1}:
        raise NotPacked(f"{label(cut)} has the steps {steps}")
    first, last = 0, _FAR
    for axis, start, end in zip(axes or range(len(starts)), starts, ends):
        if axis in (2, -1) or start != 0 or end < (_size(cut.inputs[0], axis) or _FAR):
            _check_axis(cut, axis)
            first, last = start, end
    if width is not None:
        return slice(first, last).indices(width)[:2]
    if min(first, last) < 0:
        raise NotPacked(f"{label(cut)} counts from the end of a width that the model does not give")
    return first, last
