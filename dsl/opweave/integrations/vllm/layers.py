"""Takes over vLLM's LoRA layers as each is given its wrapper."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor
from vllm.lora import layers
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers import linear

from ..serving.projection import Pool, Projection, can_fuse, make_rank_major
from ..serving.variants import Layer, Sharded, Whole
from . import experts
from .halves import Halves
from .routing import Routing

_WHOLE = (
    layers.ColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearWithLoRA,
    layers.MergedColumnParallelLinearVariableSliceWithLoRA,
    layers.QKVParallelLinearWithLoRA,
    layers.MergedQKVParallelLinearWithLoRA,
    layers.RowParallelLinearWithLoRA,
    layers.ReplicatedLinearWithLoRA,
)
_SHARDED = (
    layers.ColumnParallelLinearWithShardedLoRA,
    layers.MergedColumnParallelLinearWithShardedLoRA,
    layers.QKVParallelLinearWithShardedLoRA,
    layers.MergedQKVParallelLinearWithShardedLoRA,
    layers.RowParallelLinearWithShardedLoRA,
)
# A model's subclass with another forward may do more than the product.
_PLAIN_FORWARDS = (
    linear.ColumnParallelLinear.forward,
    linear.RowParallelLinear.forward,
    linear.ReplicatedLinear.forward,
)
Weights = Tensor | list[Tensor | None]


class _OnOurKernels(BaseLinearLayerWithLoRA):  # type: ignore[misc]
    _projection: Projection

    def apply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._projection.linear(x, bias) if self._projection.is_fused else super().apply(x, bias)

    def _apply_lora_to_output(self, x: Tensor, output: Tensor) -> Tensor:
        self._projection.add(output, x)
        return output

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)
        self._projection.pool.ranks[index] = 0

    def set_lora(self, index: int, lora_a: Weights, lora_b: Weights) -> None:
        super().set_lora(index, lora_a, lora_b)
        parts = [lora_b] * self.n_slices if isinstance(lora_b, Tensor) else lora_b
        if len(parts) != self.n_slices:
            _, parts = self.expand_packed_lora(lora_a, lora_b)
        for at, part in enumerate(parts):
            if part is not None:  # unlike a copy from the host's memory, this does not wait
                self._projection.pool.ranks[index, at].fill_(part.shape[1])


_OURS = {stock: type(stock.__name__, (_OnOurKernels, stock), {"__module__": __name__}) for stock in _WHOLE}


@cache
def hook_layers() -> None:
    set_mapping = BaseLinearLayerWithLoRA.set_mapping

    @wraps(set_mapping)
    def adopting(layer: Any, punica_wrapper: Any) -> None:
        set_mapping(layer, punica_wrapper)
        # Other subclasses belong to one model, and read the weights in ways of their own.
        if type(layer) in (*_WHOLE, *_SHARDED, *_OURS.values()):
            _adopt(layer, punica_wrapper)

    set_experts_mapping = layers.FusedMoEWithLoRA.set_mapping

    @wraps(set_experts_mapping)
    def adopting_experts(layer: Any, punica_wrapper: Any) -> None:
        set_experts_mapping(layer, punica_wrapper)
        routing = Routing.of(punica_wrapper, slots=len(layer.w2_lora_a_stacked[0]))
        routing.uncompiled.append(experts.take_over(layer, routing.batch))

    BaseLinearLayerWithLoRA.set_mapping, layers.FusedMoEWithLoRA.set_mapping = adopting, adopting_experts


def _adopt(layer: Any, wrapper: Any) -> None:
    routing = Routing.of(wrapper, slots=len(layer.lora_a_stacked[0]))
    for b in layer.lora_b_stacked:
        make_rank_major(b)
    layer.punica_wrapper = Halves(wrapper, routing.batch)
    layer._enable_aux_cuda_stream = False  # our kernels overlap by themselves
    routing.uncompiled.append(_sharded(layer) if type(layer) in _SHARDED else _take_over(layer, routing))


def _take_over(layer: Any, routing: Routing) -> Layer:
    base, a, b, slices = layer.base_layer, layer.lora_a_stacked, layer.lora_b_stacked, tuple(layer.output_slices)
    slots, _, rank, width = a[0].shape
    is_fused = type(base).forward in _PLAIN_FORWARDS and can_fuse(
        base, linear.UnquantizedLinearMethod, routing.batch, b[0], (sum(slices), width)
    )
    # Until an adapter is loaded, a slot may hold anything up to the pool's rank.
    ranks = torch.full((slots, len(slices)), rank, dtype=torch.int32, device=a[0].device)
    layer._projection = Projection(base, Pool(a, b, slices, ranks), routing.batch, is_fused)
    layer.__class__ = _OURS.get(type(layer), type(layer))
    is_later_row_shard = isinstance(layer, layers.RowParallelLinearWithLoRA) and layer.tp_rank > 0
    has_bias = is_fused and base.bias is not None and not base.skip_bias_add and not is_later_row_shard
    return Whole("vllm", a[0].dtype, width, slices, rank, is_fused, has_bias)


def _sharded(layer: Any) -> Layer:
    a, slices = layer.lora_a_stacked[0], tuple(layer.output_slices)
    is_row = isinstance(layer, layers.RowParallelLinearWithShardedLoRA)
    start, columns = (layer.tp_rank * slices[0], layer.output_size) if is_row else (0, sum(slices))
    return Sharded(a.dtype, a.shape[3], slices, layer.lora_b_stacked[0].shape[3], a.shape[2], start, columns)
