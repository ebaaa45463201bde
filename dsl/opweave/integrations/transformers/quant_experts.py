"""Stacked experts on `QuantWeight`s."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from ...errors import ArgumentError
from .experts import activation_of, experts_forward, has_stacks, is_whole, stack_names
from .quant_module import QuantModule


class QuantExperts(QuantModule):
    """It has the attributes of transformers' experts, and always runs in `moe.experts`."""

    def __init__(self, experts: Any, names: Collection[str], rounding: Mapping[str, Any]) -> None:
        """Those stacks are rounded, and the rest is taken over as it is."""
        super().__init__(getattr(experts, next(iter(names))).dtype, is_transposed=experts.is_transposed)
        self.has_gate, self.has_bias = "gate_up_proj" in stack_names(experts), experts.has_bias
        self._opweave_activation = activation_of(experts, "skip them")
        self._roundings |= getattr(experts, "_roundings", {})
        for name in {**experts._parameters, **self._roundings}:
            if name in names:
                self._round(name, getattr(experts, name).detach(), rounding)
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
