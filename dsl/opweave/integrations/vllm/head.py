"""Spares a batch the LoRA of the logits, unless one of its adapters has weights for them.

Few adapters do, but vLLM multiplies their zeros by the whole vocabulary at every step.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import LogitsProcessorWithLoRA

from .routing import Routing


class _Head(LogitsProcessorWithLoRA):  # type: ignore[misc]
    _filled: set[int]

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)
        self._filled.discard(index)

    def set_lora(self, index: int, lora_a: Tensor, lora_b: Tensor) -> None:
        super().set_lora(index, lora_a, lora_b)
        self._filled.add(index)


class _OnlyIfFilled:
    """Stands for the wrapper in that layer."""

    def __init__(self, wrapper: Any, routing: Routing, filled: set[int]) -> None:
        self._wrapper, self._routing, self._filled = wrapper, routing, filled

    def add_lora_logits(self, y: Tensor, *arguments: Any, **keywords: Any) -> Any:
        serves_later_batches = torch.compiler.is_compiling() or (y.is_cuda and torch.cuda.is_current_stream_capturing())
        if serves_later_batches or self._filled & self._routing.sampled_slots:
            return self._wrapper.add_lora_logits(y, *arguments, **keywords)
        return y


def take_over(layer: Any, wrapper: Any) -> None:
    if type(layer) in (LogitsProcessorWithLoRA, _Head):  # a model's subclass may read the weights in its own way
        slots = len(layer.lora_a_stacked)
        layer.__class__, layer._filled = _Head, set(range(slots))  # until an adapter is loaded, anything may be there
        layer.punica_wrapper = _OnlyIfFilled(wrapper, Routing.of(wrapper, slots), layer._filled)
