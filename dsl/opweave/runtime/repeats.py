"""Calls that come again with only another first tensor and plan, as a model's layers do at each token.

Telling a call's other arguments apart is half of its host time, so here the caller vouches for them with a key.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..analysis.specialize import VECTOR_BYTES
from .call import Repeat
from .op import Op, current_overrides
from .signature import ArgumentKinds
from .sorted_rows import SortedRows

_MOST = 16
_is_grad_enabled, _dispatch_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack


class Repeats(dict[Hashable, Repeat | None]):
    """They hold addresses and no tensors."""

    @staticmethod
    def key(first: Tensor, others: Hashable) -> Hashable:
        """None where a call needs all of its checks."""
        if type(first) is not Tensor or _is_grad_enabled() or _dispatch_modes() or not first.is_contiguous():
            return None
        return first.shape, first.dtype, first.device, first.data_ptr() % VECTOR_BYTES, current_overrides(), others

    def learn(self, key: Hashable, op: Op, arguments: Sequence[Any], shape: Sequence[int]) -> None:
        """From a call that has passed. Its first argument is a view of all of the key's tensor."""
        if len(self) >= _MOST:
            self.clear()
        tensors, _ = ArgumentKinds(tuple(map(type, arguments)), op._is_scalar).spread(arguments)
        buffer = next(value._buffer for value in arguments if isinstance(value, SortedRows))
        plan_at = next(at for at, tensor in enumerate(tensors) if tensor is buffer)
        call = op._prepared(arguments)
        self[key] = call.repeater([tensor.data_ptr() for tensor in tensors], plan_at, shape) if call else None
