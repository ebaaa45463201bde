"""Lets a gradient pass straight through a quantization: `cast(i8, rint(x / scale)) * scale` has the slope of x.

By its parts, the rounding would pass nothing, and the scale would pass noise to a row's largest element.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from ..ir.dtypes import choices
from ..ir.nodes import Node, rewriter, substitute
from ..ir.program import Body, Store, Tensor, tensors_read, written_by
from .saving import needed_for, read_by


def without_quantization(body: Body, at: int, wanted: Collection[Tensor]) -> Callable[[Node], Node]:
    """A rewrite for the stage at this place. It leaves a scale that is learned, since that has a slope of its own."""

    def sources(node: Node) -> set[Tensor]:
        read = set(tensors_read(node))
        return (read | read_by(needed_for(read, body.stages[:at]))).intersection(wanted)

    def rule(node: Node, args: tuple[Node, ...]) -> Node | None:
        for code, scale in (args, args[::-1]) if (node.op, node.kind) == ("mul", "float") else ():
            quotient, is_integer = _quotient(code, body, at)
            if quotient and quotient.args[1] is scale:
                if sources(scale) <= sources(quotient.args[0]):
                    return quotient.args[0]
                if is_integer and sources(quotient.args[0]):
                    raise body.stages[at].line.error(
                        "no gradient can be derived for both a value that is rounded to integers and its scale. "
                        "Detach the scale, or give the op a backward of its own"
                    )
        return None

    return rewriter(rule)


def _quotient(code: Node, body: Body, at: int) -> tuple[Node | None, bool]:
    """The division that a code of a narrow type is rounded from, and whether that type is an integer."""
    narrow = []
    while code.op in ("float", "cast", "rint", "load"):
        dtype = code.payload.dtype if code.op == "load" else code.payload if code.op == "cast" else None
        narrow += [dtype] if dtype and all(one.is_narrow for one in choices(dtype)) else []
        if code.op != "load":
            code = code.args[0]
        elif narrow and (stored := _as_stored(code, body, at)):
            code = stored
        else:
            break
    return (code, narrow[0].kind == "int") if narrow and code.op == "div" else (None, False)


def _as_stored(load: Node, body: Body, at: int) -> Node | None:
    """The value that an earlier stage has stored there, if nothing of it changes from then on."""
    places = [place for place, stage in enumerate(body.stages) if load.payload in stage.written]
    if len(places) != 1 or places[0] >= at or not isinstance(store := body.stages[places[0]], Store):
        return None
    is_plain = len(store.indices) == len(store.loops) and set(store.indices) == {loop.var for loop in store.loops}
    if not is_plain or load.payload.role == "inout" or written_by(body.stages[places[0] :]) & read_by([store]):
        return None
    return substitute(store.value, dict(zip(store.indices, load.args)))
