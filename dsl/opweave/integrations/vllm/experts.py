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
from ..serving.experts import Activation, ExpertPool, Experts, Weights, misfit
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
    slots, _, rank, _ = down_a.shape
    # Until an adapter is loaded, a slot may hold anything up to the pool's rank.
    layer._ranks = torch.full((slots,), rank, dtype=torch.int32, device=down_a.device)
    a, b = (parts if len(parts) > 1 else parts[0] for parts in (layer.w13_lora_a_stacked, layer.w13_lora_b_stacked))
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
    return Weights(routed.w13_weight, routed.w2_weight, quant.w1_bias, quant.w2_bias, routed.expert_map)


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
    if hosts.quant_config.is_quantized or hosts.quant_config.w1_scale is not None:
        return "a quantization other than FP8 in blocks of 128"
    if routed.apply_router_weight_on_input:
        return "the router's weight on the input"
    if name not in _ACTIVATIONS:
        return f"the activation {name}"
    if name == "silu" and hosts.activation_config.clamp_limit is not None:
        return "a clamped silu"
    if name == "swigluoai" and len(layer.w13_lora_b_stacked) > 1:
        return "separate adapters for an interleaved gate and up"
    (down_a,), (down_b,) = layer.w2_lora_a_stacked, layer.w2_lora_b_stacked
    shape = down_a.shape[1], down_b.shape[2], down_a.shape[3]
    return misfit(_weights(routed, kernel), _ACTIVATIONS[name], shape, down_a.dtype)
