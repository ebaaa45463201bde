"""Which dtypes hold every value of an expression, so that a kernel may use them without adding a rounding."""

from __future__ import annotations

from functools import cache, lru_cache

import torch

from ..ir.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, DType
from ..ir.nodes import Node, const, make, walk
from .bounds import Facts

WHOLE_NUMBERS = {BF16: 2**8, F16: 2**11, F32: 2**24}  # up to which each has them all
_SMALLER = {
    F32: (BF16, F16, E4M3, E5M2, E8M0, E2M1),
    BF16: (E4M3, E5M2, E8M0, E2M1),
    F16: (E4M3, E5M2, E2M1),
}
_EXACT_PRODUCT = {E2M1, E4M3}  # 6 significant bits, from 2^-10 to 2688


def stored_dtype(node: Node) -> DType | None:
    """Of a value that was just read or rounded."""
    if node.op not in ("load", "field", "cast"):
        return None
    dtype: DType = node.payload if node.op == "cast" else node.payload.dtype
    return dtype


def reads_codes(root: Node) -> bool:
    """Whether an expression decodes a narrow type."""
    return any(node.op == "field" or (node.op == "load" and node.payload.element.is_narrow) for node in walk(root))


@lru_cache(4096)
def as_integer(node: Node) -> Node | None:
    """The integer expression that a float one equals, but for roundings."""
    if node.kind != "float":
        return node
    if node.op == "float":
        return node.args[0]
    if node.op == "const":
        return const(int(node.payload)) if node.payload.is_integer() and abs(node.payload) < 2**24 else None
    if node.op in ("add", "sub", "mul", "neg", "where"):
        args = list(map(as_integer, node.args))
        whole = make(node.op, *filter(None, args)) if all(args) else None
        return None if whole and whole.op == "const" and abs(whole.payload) >= 2**24 else whole
    return None


def magnitude(node: Node, facts: Facts) -> int | None:
    """The most that a whole number can be from zero."""
    ends = (whole := as_integer(node)) and facts.interval(whole)
    return max(map(abs, ends)) if ends else None


def holds(dtype: DType, root: Node, facts: Facts) -> bool:
    @cache
    def has(node: Node) -> bool:
        if whole := as_integer(node):
            most = WHOLE_NUMBERS.get(dtype, 0)
            (low, high), ends = dtype.ends if dtype.kind == "int" else (-most, most), facts.interval(whole)
            return bool(ends and low <= ends[0] and ends[1] <= high)
        if node.op == "const":
            return dtype in WHOLE_NUMBERS and torch.tensor(node.payload).to(dtype.torch).item() == node.payload
        if node.op in ("neg", "abs", "where", "min", "max"):
            return all(map(has, node.args[node.op == "where" :]))
        if node.op == "mul" and dtype in WHOLE_NUMBERS and set(map(stored_dtype, node.args)) == _EXACT_PRODUCT:
            return True
        return dtype == F32 or stored_dtype(node) in (dtype, *_SMALLER.get(dtype, ()))

    return has(root)
