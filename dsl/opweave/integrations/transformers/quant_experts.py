"""Stacked experts on `QuantWeight`s."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ...errors import ArgumentError
from ...quant import QuantWeight
from .experts import activation_of, experts_forward, has_stacks, is_whole, stack_names
from .quant_module import QuantModule


class QuantExperts(QuantModule):
    """It has the attributes of transformers' experts, and always runs in `moe.experts`."""

    def __init__(
        self, experts: Any, stacks: Mapping[str, QuantWeight | Tensor], rounding: Mapping[str, Any] | None = None
    ) -> None:
        """It takes those stacks, rounded if they are dense, and the rest as it is."""
        super().__init__(getattr(experts, next(iter(stacks))).dtype, is_transposed=experts.is_transposed)
        self.has_gate, self.has_bias = "gate_up_proj" in stack_names(experts), experts.has_bias
        self._opweave_activation = activation_of(experts, "skip them")
        self._roundings |= getattr(experts, "_roundings", {})
        for name in {**experts._parameters, **self._roundings, **stacks}:
            if name in stacks:
                self._take(name, stacks[name], rounding)
            else:
                setattr(self, name, getattr(experts, name))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)


def dense_stacks(module: Any) -> list[str]:
    """The names of those that `QuantExperts` can take."""
    if not (has_stacks(module) and is_whole(module)):
        return []
    names = [name for name in stack_names(module) if name in module._parameters]
    if any(getattr(module, name).itemsize == 1 for name in names):  # another library has quantized them
        return []
    try:
        activation_of(module, "")
    except ArgumentError:
        return []
    return names
