"""The narrow types, by tables of their values."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from ..ir.dtypes import E2M1, E4M3, E5M2, E8M0, DType, Packing

_MANTISSA_BITS = {E2M1: 1, E4M3: 3, E5M2: 2}
_SPECIAL = {E2M1: [], E4M3: [math.nan], E5M2: [math.inf, math.nan, math.nan, math.nan]}  # the last positive codes


@cache
def _values(dtype: DType) -> tuple[float, ...]:
    """By code."""
    if dtype == E8M0:
        return (*(2.0 ** (code - 127) for code in range(255)), math.nan)
    steps, positive = 2 ** _MANTISSA_BITS[dtype], 2 ** (dtype.bits - 1)
    bias = positive // steps // 2 - 1
    finite = [
        ((code >= steps) + code % steps / steps) * 2.0 ** (max(code // steps, 1) - bias)
        for code in range(positive - len(_SPECIAL[dtype]))
    ]
    return tuple(sign * value for sign in (1, -1) for value in (*finite, *_SPECIAL[dtype]))


def decoded(codes: Tensor, dtype: DType, into: torch.dtype = torch.float64) -> Tensor:
    return torch.tensor(_values(dtype), dtype=torch.float64, device=codes.device).to(into)[codes]


def encoded(values: Tensor, dtype: DType) -> Tensor:
    """To the nearest, ties to even, and never past the largest. E8M0 takes the magnitude's exponent."""
    finite = [value for value in _values(dtype)[: 256 if dtype == E8M0 else 2 ** (dtype.bits - 1)] if value < math.inf]
    steps, sizes = values.new_tensor(finite), values.abs().contiguous()
    if dtype == E8M0:
        return torch.where(values.isfinite(), (torch.bucketize(sizes, steps, right=True) - 1).clamp(min=0), 255)
    middles = (steps[1:] + steps[:-1]) / 2
    below, above = (torch.bucketize(sizes, middles, right=side) for side in (False, True))
    code = torch.where(below % 2 == 0, below, above) + values.signbit() * 2 ** (dtype.bits - 1)
    return torch.where(values.isnan(), 0 if dtype == E2M1 else 0x7F, code)


def field(words: Tensor, index: Tensor, packing: Packing) -> Tensor:
    dtype = packing.dtype
    code = words >> dtype.bits * index.new_tensor(packing.order)[index] & 2**dtype.bits - 1
    if dtype.kind == "float":
        return decoded(code, dtype)
    return torch.remainder(code - dtype.ends[0], 2**dtype.bits) + dtype.ends[0]
