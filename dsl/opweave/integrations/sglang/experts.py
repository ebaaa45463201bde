"""Stands for SGLang's runner of experts with LoRA. Importing this hooks the making of that runner.

SGLang's own runner refuses biases, f16 and most GPUs as it is made, so ours takes its place from the start.
"""

from __future__ import annotations

from functools import partial
from typing import Any
from weakref import WeakSet

from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatcher
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.lora.moe.families import family_of_layer
from sglang.srt.lora.moe.runner import MoeLoraRunner
from torch import Tensor

from ..serving.batch import Batch
from ..serving.experts import OTHER_QUANTIZATION, Activation, ExpertPool, Experts, Weights, misfit
from ..serving.variants import Declined, Layer, Routed

_GATED = {"silu": Activation("silu"), "gelu": Activation("gelu"), "gelu_tanh": Activation("gelu_tanh")}
_workspaces: WeakSet[Any] = WeakSet()


def serve_with(workspace: Any) -> None:
    """The workspace is all that a runner learns of its back end."""
    _workspaces.add(workspace)


class _Runner:
    derived_base_weights = None
    experts: Experts  # once the layer has its pools

    def __init__(self, activation: Activation, routed_scale: float | None) -> None:
        self.activation, self._routed_scale = activation, routed_scale

    def run(self, dispatched: Any, batch: Any) -> Any:
        choices = dispatched.topk_output
        shares = choices.topk_weights if self._routed_scale in (None, 1) else choices.topk_weights * self._routed_scale
        return StandardCombineInput(self.experts(dispatched.hidden_states, choices.topk_ids, shares))

    def run_base_only(self, dispatched: Any, **_: Any) -> Any:
        """A layer with adapters gets this call only for a batch of no tokens."""
        return StandardCombineInput(dispatched.hidden_states.clone())

    def reserve_stage_slab(self, **_: Any) -> None:
        """Our scratch comes from torch's allocator."""


def take_over(layer: Any, batch: Batch, ranks: Tensor) -> Layer:
    base, runner = layer.base_layer, layer._moe_lora_runner
    if not isinstance(runner, _Runner):
        return Declined(str(_obstacle(base)))
    a, b = layer.gate_up_lora_a_weights, layer.gate_up_lora_b_weights
    pool = ExpertPool(a, b, layer.down_lora_a_weights, layer.down_lora_b_weights, ranks)
    runner.experts = Experts(partial(_weights, base), pool, runner.activation, batch, lambda: layer.lora_active)
    return Routed.of(runner.experts, base.moe_runner_config.top_k)


def _weights(base: Any) -> Weights:
    """The dispatcher has made the ids local."""
    gate_up_bias, down_bias = (base.w13_weight_bias, base.w2_weight_bias) if base.with_bias else (None, None)
    scales = None
    if hasattr(base, "w2_weight_scale_inv"):
        scales = base.w13_weight_scale_inv, base.w2_weight_scale_inv
    elif _is_quantized(base):  # by compressed-tensors
        scales = base.w13_weight_scale, base.w2_weight_scale
    return Weights(base.w13_weight, base.w2_weight, gate_up_bias, down_bias, scales=scales)


def _is_quantized(base: Any) -> bool:
    return type(base.quant_method) is not UnquantizedFusedMoEMethod


def _is_fp8_in_blocks(base: Any) -> bool:
    try:
        return bool(family_of_layer(base) == "fp8")
    except NotImplementedError:  # the host's own runner will say so
        return False


def _activation(config: Any) -> Activation | None:
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if config.swiglu_limit is not None:
        return None
    if alpha is None and limit is None:
        if config.is_gated:
            return _GATED.get(config.activation)
        return Activation("relu2") if config.activation == "relu2" else None
    is_gpt_oss = config.activation == "silu" and config.is_gated and config.gate_up_interleaved
    fits = is_gpt_oss and alpha is not None and limit is not None and config.gemm1_beta in (None, 1)
    return Activation("swigluoai", alpha, limit) if fits else None


def _obstacle(base: Any) -> str | None:
    config = base.moe_runner_config
    if not isinstance(base.dispatcher, StandardDispatcher) or base.dispatcher.skip_local_expert_mapping:
        return "tokens that move between workers"
    if _is_quantized(base) and not _is_fp8_in_blocks(base):
        return OTHER_QUANTIZATION
    if _is_quantized(base) and get_moe_runner_backend().is_lora_marlin():
        return "Marlin's layout, which --moe-runner-backend lora_triton avoids"
    if getattr(base, "use_intel_amx_backend", False):  # packed under the same shape
        return "repacked weights"
    if config.apply_router_weight_on_input or config.no_combine or base.should_fuse_routed_scaling_factor_in_topk:
        return "another use of the router's weights"
    if config.num_fused_shared_experts:
        return "fused shared experts"
    if (activation := _activation(config)) is None:
        return f"this form of the activation {config.activation}"
    shape = base.num_local_experts, base.hidden_size, base.intermediate_size_per_partition
    return misfit(_weights(base), activation, shape)


_make_hosts = MoeLoraRunner.from_layer


def _make_runner(base: Any, *, workspace: Any = None, physical_rank: int | None, **keywords: Any) -> Any:
    """A rank of None is a layer that no adapter targets."""
    config = base.moe_runner_config
    if workspace in _workspaces and physical_rank and not _obstacle(base) and (activation := _activation(config)):
        return _Runner(activation, config.routed_scaling_factor)
    return _make_hosts(base, workspace=workspace, physical_rank=physical_rank, **keywords)


MoeLoraRunner.from_layer = staticmethod(_make_runner)
