"""Attention under a mask or a bias of any pattern, for the integrations. B, S and H of either may be 1."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops import plain_attention as specs

_WORTH_A_WAIT = 256  # queries


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, *, mask: Tensor | None, bias: Tensor | None, **others: Any
) -> Tensor:
    """`mask` [B, H, S, keys] is true where a key counts. Rows skip the keys before their first and after their last."""
    bounds = None
    if mask is not None:
        bounds, holes = specs.mask_bounds(mask)
        # Padding and windows leave no holes, and a kernel that need not read the mask is faster.
        if query.shape[1] >= _WORTH_A_WAIT and _may_wait(mask) and not holes.any():
            mask = None
    out: Tensor = specs.dense_attention(query, key, value, bounds=bounds, mask=mask, bias=bias, **others)[0]
    return out


def _may_wait(tensor: Tensor) -> bool:
    return not (torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()))
