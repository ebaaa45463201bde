"""Takes over vLLM's expert layers with LoRA, between its router and its communication."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers import BaseLayerWithLoRA, FusedMoE3DWithLoRA, FusedMoEWithLoRA
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

from ..serving.batch import Batch
from ..serving.experts import FP8_BLOCK, OTHER_QUANTIZATION, Activation, ExpertPool, Experts, Weights, misfit
from ..serving.variants import Declined, Layer, Routed

# vLLM's swigluoai has gpt-oss's alpha and limit, whatever its config says.
_ACTIVATIONS = {
    "silu": Activation("silu"),
    "gelu": Activation("gelu"),
    "gelu_tanh": Activation("gelu_tanh"),
    "relu2_no_mul": Activation("relu2"),
    "swigluoai": Activation("swigluoai"),
}


class _WithRanks(BaseLayerWithLoRA):  # type: ignore[misc]
    _ranks: Tensor

    def reset_lora(self, index: int) -> None:
        super().reset_lora(index)
        self._ranks[index].fill_(0)

    def set_lora(self, index: int, lora_a: list[Tensor], lora_b: list[Tensor]) -> None:
        super().set_lora(index, lora_a, lora_b)
        self._ranks[index].fill_(max(part.shape[-1] for part in lora_b))


# vLLM knows these by their names.
_OURS = {
    stock: type(stock.__name__, (_WithRanks, stock), {"__module__": __name__})
    for stock in (FusedMoEWithLoRA, FusedMoE3DWithLoRA)
}


def take_over(layer: Any, batch: Batch) -> Layer:
    if reason := _obstacle(layer):
        return Declined(reason)
    (down_a,), (down_b,) = layer.w2_lora_a_stacked, layer.w2_lora_b_stacked
    slots, count, rank, _ = down_a.shape
    # Until an adapter is loaded, a slot may hold anything up to the pool's rank.
    layer._ranks = torch.full((slots,), rank, dtype=torch.int32, device=down_a.device)
    a, b = layer.w13_lora_a_stacked, layer.w13_lora_b_stacked
    a, b = (tuple(part.expand(-1, count, -1, -1) for part in a), b) if len(a) > 1 else (a[0], b[0])
    experts = Experts(
        partial(_weights, layer.base_layer.routed_experts, layer._moe_kernel),
        ExpertPool(a, b, down_a, down_b, layer._ranks),
        _ACTIVATIONS[layer.moe_config.activation.value],
        batch,
        has_adapters=lambda: not batch.is_base_only,
    )

    def apply(*, hidden_states: Tensor, topk_ids: Tensor, topk_weights: Tensor, **_: Any) -> Tensor:
        return experts(hidden_states, topk_ids, topk_weights)

    layer._moe_kernel.apply = apply  # a reload replaces what is inside the kernel, and keeps the kernel
    layer.__class__ = _OURS.get(type(layer), type(layer))
    return Routed.of(experts, layer.moe_config.experts_per_token)


def _weights(routed: Any, kernel: Any) -> Weights:
    quant = kernel.fused_experts.quant_config
    scales = (quant.w1_scale, quant.w2_scale) if quant.use_fp8_w8a8 else None
    return Weights(routed.w13_weight, routed.w2_weight, quant.w1_bias, quant.w2_bias, routed.expert_map, scales)


def _obstacle(layer: Any) -> str | None:
    routed, kernel, parallel = layer.base_layer.routed_experts, layer._moe_kernel, layer.moe_config.moe_parallel_config
    hosts, name = kernel.fused_experts, layer.moe_config.activation.value
    if type(layer) not in (*_OURS, *_OURS.values()):
        return f"the class {type(layer).__name__}"
    is_local = type(kernel.prepare_finalize) is MoEPrepareAndFinalizeNoDPEPModular
    if not is_local or max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1:
        return "tokens that move between workers"
    if layer.fully_sharded and layer.tp_size > 1:
        return "--fully-sharded-loras"
    if type(hosts) is not TritonExperts:
        return f"weights for {type(hosts).__name__}"
    quant = hosts.quant_config
    if quant.use_fp8_w8a8:
        if quant.block_shape != [FP8_BLOCK, FP8_BLOCK]:
            return OTHER_QUANTIZATION
    elif quant.is_quantized or quant.w1_scale is not None:
        return OTHER_QUANTIZATION
    if routed.apply_router_weight_on_input:
        return "the router's weight on the input"
    if name not in _ACTIVATIONS:
        return f"the activation {name}"
    if name == "silu" and hosts.activation_config.clamp_limit is not None:
        return "a clamped silu"
    if name == "swigluoai" and len(layer.w13_lora_b_stacked) > 1:
        return "separate adapters for an interleaved gate and up"
    (down_a,), (down_b,) = layer.w2_lora_a_stacked, layer.w2_lora_b_stacked
    if down_a.dtype != layer.moe_config.in_dtype:
        return "a --lora-dtype unlike the model's"
    shape = down_a.shape[1], down_b.shape[2], down_a.shape[3]
    return misfit(_weights(routed, kernel), _ACTIVATIONS[name], shape)
