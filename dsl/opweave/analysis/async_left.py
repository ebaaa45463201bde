"""Operands that warps can copy with `cp.async`, and a left one whose rows are gathered, or padded as in a convolution.

A few warps have only a few instructions for each copy, so its address is a row's start plus a shared offset.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ..ir.nodes import Node, make
from .access import padding_of, run_along, varies_within_a_vector
from .contraction import Contraction
from .polynomial import Polynomial


def is_copyable(operand: Node, lane: Node, pattern: Contraction) -> bool:
    """Whether an operand is a tensor's own elements or padding, in aligned runs of 16 bytes."""
    mask, load = padding_of(operand)
    run = run_along(load, lane) if load.op == "load" and load.payload.dtype == pattern.dtype else None
    width = 16 // pattern.dtype.size
    is_aligned = run and run.contiguous and run.alignment(load.payload, lane, width) == width
    return bool(is_aligned and not varies_within_a_vector(mask, lane))


@dataclass(frozen=True)
class AsyncLeft:
    mask: Node
    load: Node
    start: Node  # the same load, with the parts of its indices that do not vary along the depth
    offset: Node  # and with the rest


@lru_cache(64)
def async_left(pattern: Contraction) -> AsyncLeft | None:
    """The operand must be copyable."""
    (mask, load), depth = padding_of(pattern.left), pattern.depth
    run, width = run_along(load, depth.var), 16 // pattern.dtype.size
    if (
        load.payload.parts
        or not (run and run.is_whole(depth.var, width))
        or Polynomial.of(depth.extent).divisor({}) % width
    ):
        return None
    offsets = [
        Polynomial(
            {atoms: factor for atoms, factor in index.terms.items() if any(depth.var in one.free for one in atoms)}
        )
        for index in map(Polynomial.of, load.args)
    ]
    starts = [(Polynomial.of(index) - offset).node() for index, offset in zip(load.args, offsets)]
    start, offset = (make("load", *at, payload=load.payload) for at in (starts, [one.node() for one in offsets]))
    return None if pattern.row.var in offset.free else AsyncLeft(mask, load, start, offset)


def is_gathered(pattern: Contraction) -> bool:
    """Whether `cp.async` can bring the left operand's rows."""
    return is_copyable(pattern.left, pattern.depth.var, pattern) and bool(async_left(pattern))
