"""Factors that depend on the depth only through `k // group` can scale a partial sum of the other factors.

    sum(x[t, k] * xs[t, k // 128] * w[n, k] * ws[n // 128, k // 128])

Then FP8 tensor cores multiply the codes, and each block's sum is scaled as it is added.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd

from ..ir import nodes
from ..ir.dtypes import F32, FP8, DType
from ..ir.nodes import Node, const, make, mul, substitute, walk
from .async_left import is_gathered
from .boxes import box_of
from .contraction import Contraction
from .factors import factors, is_wide_rounding

_SHORTEST, _LONGEST = 32, 128  # one step of the tensor cores, and as many as keep their precision


@dataclass(frozen=True)
class BlockScales:
    length: int  # depths in a block
    block: Node  # its number, in the scales
    left: Node  # the codes
    rights: tuple[Node, ...]  # the main product's, and its twin's
    dtype: DType
    row_scale: Node | None
    column_scales: tuple[Node | None, ...]
    columns: int  # neighbours that share a scale

    @property
    def copies_row_scales(self) -> bool:
        """Whether they are a tensor's own f32 elements."""
        scale = self.row_scale
        return bool(scale and scale.op == "load" and scale.payload.dtype == F32 and not scale.payload.parts)


@lru_cache(256)
def block_scales(pattern: Contraction) -> BlockScales | None:
    """If asynchronous copies can bring both operands' codes."""
    depth, (left, *row_scales) = pattern.depth, _parts(pattern.left)
    parts = [_parts(one.right) for one in (pattern, pattern.twin) if one]
    rights, column_scales = [own[0] for own in parts], [scale for own in parts for scale in own[1:]]
    scales = [*row_scales, *column_scales]
    if not scales or len(set(map(len, parts))) > 1 or left.op != "load" or (dtype := left.payload.dtype) not in FP8:
        return None
    if pattern.key:
        has_left = is_gathered(replace(pattern, dtype=dtype, left=left))
    else:
        has_left = bool(box_of(left, dtype, depth.var, pattern.row.var, [depth]))
    if not (has_left and all(box_of(right, dtype, depth.var, pattern.column.var, [depth]) for right in rights)):
        return None
    length, block = gcd(_LONGEST, sharing(depth.var, *scales)), nodes.var("block")
    if length < _SHORTEST:
        return None
    in_blocks = {
        node: make("floordiv", block, const(node.args[1].payload // length)) for node in _quotients(depth.var, *scales)
    }
    row, *columns = (
        substitute(mul(*own), in_blocks) if own else None for own in (row_scales, *(own[1:] for own in parts))
    )
    shared = sharing(pattern.column.var, *column_scales)
    return BlockScales(length, block, left, tuple(rights), dtype, row, tuple(columns), shared)


def _parts(operand: Node) -> list[Node]:
    """Its factors, the codes first. A kernel may skip their roundings."""
    found = [part for one in factors(operand) for part in _unrounded(one)]
    return sorted(found, key=lambda one: not (one.op == "load" and one.payload.dtype in FP8 and _is_fine(one)))


def _unrounded(factor: Node) -> list[Node]:
    return factors(factor.args[0]) if is_wide_rounding(factor) else [factor]


def _is_fine(load: Node) -> bool:
    """Scales may be FP8 too."""
    return not any(node.op == "floordiv" for node in walk(*load.args))


def _quotients(variable: Node, *roots: Node) -> list[Node]:
    quotients = (node for node in walk(*roots) if node.op == "floordiv" and node.args[0] is variable)
    return [node for node in quotients if node.args[1].op == "const" and node.args[1].payload > 0]


def sharing(variable: Node, *roots: Node) -> int:
    """How many consecutive values of the variable give the same results. 0 is all."""
    quotients = _quotients(variable, *roots)
    if any(variable in substitute(root, dict.fromkeys(quotients, nodes.var())).free for root in roots):
        return 1
    return gcd(*(node.args[1].payload for node in quotients))
