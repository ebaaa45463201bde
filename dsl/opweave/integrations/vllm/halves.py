"""The shrink and the expand as calls of their own, with the signatures of vLLM's wrapper."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops import lora as specs
from ..serving.batch import Batch
from ..serving.handles import owner_of
from ..serving.opaque import opaque


class Halves:
    """Stands for the wrapper in a layer of ours, whose rank-major B the host's kernels cannot read.

    The fully sharded layers call it, and so do models that reach into a layer for some of its slices.
    """

    def __init__(self, wrapper: Any, batch: Batch) -> None:
        self._wrapper, self._handle = wrapper, batch.handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_wrapper"), name)

    def add_shrink(self, y: Tensor, x: Tensor, lora_a_stacked: Sequence[Tensor], scale: float, **_: Any) -> None:
        _shrink(y, x, list(lora_a_stacked), scale, self._handle)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **_: Any,
    ) -> None:
        _expand(y, x, list(lora_b_stacked), offset_start, add_inputs, self._handle)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Sequence[Tensor],
        lora_b_stacked: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **keywords: Any,
    ) -> None:
        h = x.new_empty(len(output_slices), x.shape[0], lora_b_stacked[0].shape[-1], dtype=torch.float32)
        self.add_shrink(h, x, lora_a_stacked, scale)
        self.add_expand(y, h, lora_b_stacked, output_slices, **keywords)


@opaque("shrink", mutates=("h",))
def _shrink(h: Tensor, x: Tensor, a: list[Tensor], scale: float, handle: Tensor) -> None:
    batch: Batch = owner_of(handle)
    if not batch.is_base_only:
        with batch.mode():
            for part, weights in zip(h, a):
                specs.bgmv_shrink(x.flatten(0, -2), weights, part, batch.rows, scale)


@opaque("expand", mutates=("y",))
def _expand(y: Tensor, h: Tensor, b: list[Tensor], start: int, adds: bool, handle: Tensor) -> None:
    batch: Batch = owner_of(handle)
    if not batch.is_base_only:
        with batch.mode():
            # A gathered buffer may have any strides, and each would be a variant.
            for part, weights in zip(h.contiguous(), b):
                size = weights.shape[-2]
                specs.bgmv_expand_slice(part, weights, y.view(-1, y.shape[-1]), batch.rows, start, size, adds)
                start += size
