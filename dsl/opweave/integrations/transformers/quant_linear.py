"""A linear layer on a `QuantWeight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ... import quant


class QuantLinear(nn.Module):
    def __init__(
        self, weight: quant.QuantWeight, bias: nn.Parameter | None, dtype: torch.dtype, was_conv: bool
    ) -> None:
        super().__init__()
        self.weight, self.bias, self.dtype, self._was_conv = weight, bias, dtype, was_conv
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        return quant.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return repr(self.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and their like."""
        like = fn(torch.empty(0, dtype=self.dtype, device=self.weight.device))
        self.weight, self.dtype = self.weight.to(like.device), like.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A saved model is the dense one, with the values as they were rounded."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        dense = self.weight.dequantize(self.dtype)
        destination[f"{prefix}weight"] = dense.T.contiguous() if self._was_conv else dense
