"""vLLM's own LoRA layers for some blocks, driven as its LoRA manager drives them."""

import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

from bare import DEVICE, DTYPE

import torch
from vllm import distributed
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.lora.layers import LoRAMapping
from vllm.lora.layers.base import BaseLayerWithLoRA
from vllm.lora.ops.triton_ops import utils as kernel_utils
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.lora.utils import from_layer, from_layer_logits_processor
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.plugins import load_general_plugins

from block import PARTS, fill, rows_of
from mixture import DOWN, GATE, TILE, UP

LOGGER = "vllm.opweave"


def start(meeting_file, shard=0, shards=1, splits_experts=False):
    """vLLM learns how experts are split from each layer's config."""
    os.environ.setdefault("VLLM_USE_OPWEAVE", "1")
    os.environ["VLLM_DISABLE_PYNCCL"] = "1"  # the shards share one GPU
    load_general_plugins()
    distributed.set_custom_all_reduce(False)
    with set_current_vllm_config(VllmConfig()):
        distributed.init_distributed_environment(shards, shard, f"file://{meeting_file}", 0, "gloo")
        distributed.initialize_model_parallel(shards, 1)


@contextmanager
def invariance():
    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"):
        yield


def without_its_experts():
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

    return mock.patch.object(TritonExperts, "apply", return_value=None)


class Server:
    def __init__(
        self, block, slots, rank, *, blocks=1, most_tokens=64, ours=True, quantized=False, fully_sharded=False,
        ends=False, mixture=None, config=None, lora_dtype=DTYPE,
    ):  # fmt: skip
        for by_address in (kernel_utils._LORA_A_PTR_DICT, kernel_utils._LORA_B_PTR_DICT):
            by_address.clear()  # an earlier server's pool may have lain there
        self.block, self.mixture, self._ours, self._loaded = block, mixture, ours, [None] * slots
        self.shard, self.shards = distributed.get_tp_group().rank_in_group, distributed.get_tp_group().world_size
        self.config = config or VllmConfig()
        self.lora_config = self.config.lora_config = LoRAConfig(
            max_lora_rank=rank, max_loras=slots, lora_dtype=lora_dtype, fully_sharded_loras=fully_sharded,
            specialize_active_lora=True, enable_moe_shared_loras=bool(mixture and mixture.shares_outer),
        )  # fmt: skip
        self.wrapper = get_punica_wrapper(most_tokens, most_tokens, torch.device(DEVICE), lora_config=self.lora_config)
        self._parts = {}
        with set_current_vllm_config(self.config), torch.device(DEVICE):
            weights = {name: block.shard(name, self.shard, self.shards) for name in PARTS}
            self.layers = [
                {name: self.adapted(self._linear(name, at, *weights[name], quantized), PARTS[name]) for name in PARTS}
                for at in range(blocks)
            ]
            if ends:
                self._add_ends()
            if mixture:
                self._add_experts()

    def _linear(self, name, at, weight, bias, quantized):
        block = self.block
        make = {
            "qkv_proj": partial(
                linear.QKVParallelLinear, block.hidden, block.hidden // block.heads, block.heads, block.key_heads
            ),
            "o_proj": partial(linear.RowParallelLinear, block.hidden, block.hidden),
            "gate_up_proj": partial(linear.MergedColumnParallelLinear, block.hidden, [block.inner] * 2),
            "down_proj": partial(linear.RowParallelLinear, block.inner, block.hidden),
        }
        return self.filled(
            make[name](bias=bias is not None, params_dtype=DTYPE, prefix=f"{at}.{name}"), weight, bias, quantized
        )

    @staticmethod
    def filled(base, weight, bias=None, quantized=False):
        fill(base, weight, bias, quantized)
        if not quantized:
            base.quant_method.process_weights_after_loading(base)
        return base

    def adapted(self, base, parts):
        return self._mapped(
            from_layer(base, len(self._loaded), self.lora_config, list(parts) * (len(parts) > 1)), parts
        )

    def _mapped(self, layer, parts):
        if self._ours:
            layer.set_mapping(self.wrapper)
        else:
            BaseLayerWithLoRA.set_mapping(layer, self.wrapper)
        self._parts[layer] = parts
        return layer

    def _add_ends(self):
        block = self.block
        table = VocabParallelEmbedding(block.vocabulary, block.hidden, params_dtype=DTYPE)
        fill(table, block.weight("embed_tokens").T.contiguous(), None)
        self.embed = self.adapted(table, ["embed_tokens"])
        head = self.filled(ParallelLMHead(block.vocabulary, block.hidden, params_dtype=DTYPE), block.weight("lm_head"))
        logits = from_layer_logits_processor(
            LogitsProcessor(block.vocabulary), head, len(self._loaded), self.lora_config
        )
        self.logits = partial(self._mapped(logits, ["lm_head"])._get_logits, lm_head=head)

    def _add_experts(self):
        from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory, RoutedScaleMode
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config
        from vllm.v1.worker.workspace import init_workspace_manager

        init_workspace_manager(torch.device(DEVICE, 0))
        mixture, own = self.mixture, (self.shard, self.shards)
        self.config.parallel_config.enable_expert_parallel = mixture.splits_experts
        self.config.kernel_config.moe_backend = "triton"
        # On a CPU, vLLM has no experts with LoRA.
        with mock.patch.multiple(
            TritonExperts, _supports_current_device=lambda: True, _supports_quant_scheme=lambda *_: True
        ):
            runner = FusedMoEFactory(
                mixture.experts, mixture.top, mixture.hidden, mixture.inner, params_dtype=DTYPE,
                prefix="model.layers.0.mlp.experts", custom_routing_function=lambda **_: self._choices,
                activation=mixture.activation.replace("relu2", "relu2_no_mul"), swiglu_limit=mixture.limit,
                has_bias=mixture.has_bias, routed_scaling_factor=mixture.routed_scale,
                routed_scale_mode=RoutedScaleMode.OUTPUT,
                ckpt_names=("gate_proj", "down_proj", "up_proj" if UP in mixture.parts else None),
                quant_config=Fp8Config(weight_block_size=[TILE, TILE]) if mixture.is_fp8 else None,
            )  # fmt: skip
        routed = runner.routed_experts
        routed.w13_weight.data, routed.w2_weight.data = mixture.shard(mixture.weights, *own)
        if mixture.has_bias:
            routed.w13_bias.data, routed.w2_bias.data = mixture.shard(mixture.biases, *own)
        if mixture.is_fp8:
            routed.w13_weight_scale_inv.data, routed.w2_weight_scale_inv.data = mixture.shard(mixture.scales, *own)
        routed.quant_method.process_weights_after_loading(routed)
        model = SimpleNamespace(architectures=["GptOssForCausalLM" if mixture.activation == "swigluoai" else "Other"])
        packed = ["w13"] if mixture.shares_a else ["w1", "w3"]
        layer = self._experts = from_layer(runner, len(self._loaded), self.lora_config, packed, model)
        set_mapping = type(layer).set_mapping
        (set_mapping if self._ours else set_mapping.__wrapped__)(layer, self.wrapper)

    def experts(self, x, ids, shares):
        self._choices = shares, ids
        with self.running():
            return self._experts(hidden_states=x, router_logits=x.new_empty(len(x), self.mixture.experts))

    def experts_alone(self, x, ids, shares):
        """Without the router and the communication."""
        return self._experts.base_layer.routed_experts.forward_modular(x, shares, ids)

    def expert_weights(self):
        routed = self._experts.base_layer.routed_experts
        return routed.w13_weight, routed.w2_weight

    def expert_pools(self):
        """A and B of each part, as [L, E, R, K] and [L, E, N, R]."""
        layer = self._experts
        return zip(
            layer.w13_lora_a_stacked + layer.w2_lora_a_stacked, layer.w13_lora_b_stacked + layer.w2_lora_b_stacked
        )

    def experts_without_lora(self):
        """The host's own kernels, as in a server with no adapters."""
        return mock.patch.object(self._experts._moe_kernel.fused_experts, "_lora_context", None)

    def _load_experts(self, adapter, slot):
        mixture = self.mixture
        if GATE not in adapter.pairs:
            self._experts.reset_lora(slot)
            return
        pairs = [adapter.pairs.get(part, adapter.pairs[GATE]) for part in (GATE, DOWN, UP)]
        if mixture.splits_experts:
            pairs = [[side.chunk(self.shards)[self.shard] for side in pair] for pair in pairs]
        a, b = [a for a, _ in pairs], [b * adapter.scale for _, b in pairs]
        self._experts.set_lora(slot, *((a[:2], [mixture.joined(b[0], b[2]), b[1]]) if mixture.shares_a else (a, b)))

    def _load(self, adapter, slot):
        self._loaded[slot] = adapter
        if self.mixture:
            self._load_experts(adapter, slot)
        for layer, parts in self._parts.items():
            pairs = [adapter.pairs.get(part, (None, None)) for part in parts]
            a, b = [a for a, _ in pairs], [None if b is None else b * adapter.scale for _, b in pairs]
            if all(part is None for part in a):
                layer.reset_lora(slot)
            else:
                layer.set_lora(slot, *((a, b) if len(parts) > 1 else (a[0], b[0])))

    def select(self, requests, *, graph=False):
        wanted = [adapter for adapter, _ in requests if adapter]
        for adapter in dict.fromkeys(wanted):
            if adapter not in self._loaded:
                free = [slot for slot, held in enumerate(self._loaded) if held not in wanted]
                self._load(adapter, min(free, key=lambda slot: self._loaded[slot] is not None))

        def numbers(adapters):
            return tuple(adapter and adapter.number for adapter in adapters)

        tokens, sampled = (
            tuple(number or 0 for number in numbers(adapters))
            for adapters in (rows_of(requests), [adapter for adapter, _ in requests])
        )
        mapping = LoRAMapping(tokens, sampled, is_prefill=True)
        self.wrapper.update_metadata(mapping, list(numbers(self._loaded)), len(self._loaded) + 1, self.block.vocabulary)

    def running(self, *, capturing=False, base_only=False):
        return set_forward_context(None, self.config)

    def pools(self, name):
        """A and B of each slice, as [L, R, K] and [L, N, R]."""
        layer = self.layers[0][name]
        return [(a[:, 0], b[:, 0]) for a, b in zip(layer.lora_a_stacked, layer.lora_b_stacked)]

    def slot_of(self, adapter):
        return self._loaded.index(adapter)
