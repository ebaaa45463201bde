"""SGLang's own LoRA manager and layers, on a model that is some blocks' linear layers."""

import argparse
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

from bare import DEVICE, DTYPE, ON_GPU

import torch
from sglang.srt import distributed
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.layers import linear
from sglang.srt.layers.moe.token_dispatcher import standard
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from sglang.srt.lora.backend.lora_registry import create_triton_v2_backend, register_lora_backend
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.runner_utils.capture_mode import capture_lora_variant, model_capture_mode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_context, get_exec, get_lora, get_parallel, publish
from sglang.srt.server_args import ServerArgs
from torch import nn
from transformers import LlamaConfig

from block import PARTS, fill
from mixture import TILE

LOGGER = "sglang.opweave"
_STOCK = "triton_v2 itself"
register_lora_backend(_STOCK)(create_triton_v2_backend)
_PLACES = {"qkv_proj": "self_attn", "o_proj": "self_attn", "gate_up_proj": "mlp", "down_proj": "mlp"}


def parsed(*words):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return ServerArgs.from_cli_args(parser.parse_args(["--model-path", "dummy", "--device", DEVICE, *words]))


def start(meeting_file, shard=0, shards=1, backend="opweave", splits_experts=False):
    load_plugins()
    sizes = "--tp-size", str(shards), "--ep-size", str(shards if splits_experts else 1)
    arguments = parsed("--lora-backend", backend, *sizes, "--moe-runner-backend", "lora_triton")
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=shard, gpu_id=0))
    initialize_moe_config()
    standard.get_device = lambda: DEVICE  # its own refuses a CPU
    distributed.set_custom_all_reduce(False)
    distributed.init_distributed_environment(shards, shard, f"file://{meeting_file}", 0, "gloo")
    make_group = distributed.parallel_state.init_model_parallel_group

    def without_nccl(*arguments, **keywords):  # the shards share one GPU
        return make_group(*arguments, **keywords | {"use_pynccl": False})

    with mock.patch.object(distributed.parallel_state, "init_model_parallel_group", without_nccl):
        distributed.initialize_model_parallel()


def invariance():
    return get_exec().deterministic.override(enable_deterministic_inference=True)


@contextmanager
def without_its_experts():
    with mock.patch("opweave.integrations.sglang.experts._make_hosts") as make:
        make.return_value.run.side_effect = lambda given, _: standard.StandardCombineInput(given.hidden_states)
        yield make.return_value.run


def _key(part):
    if part in ("embed_tokens", "lm_head"):
        return {"embed_tokens": "model.embed_tokens", "lm_head": "lm_head"}[part]
    return f"model.layers.{{at}}.{'self_attn' if part[:2] in ('q_', 'k_', 'v_', 'o_') else 'mlp'}.{part}"


class Server:
    def __init__(
        self, block, slots, rank, *, blocks=1, most_tokens=64, ours=True, quantized=False, ends=False, mixture=None
    ):
        self.block, self.mixture, self._most_tokens, self._references = block, mixture, most_tokens, {}
        self.shard, self.shards = get_parallel().tp_rank, get_parallel().tp_size
        names = [*PARTS][:2] if mixture else [*PARTS]
        weights = {name: block.shard(name, self.shard, self.shards) for name in names}
        model = nn.ModuleDict({"model": nn.ModuleDict({"layers": nn.ModuleList()})})
        moe = {"num_experts": mixture.experts, "moe_intermediate_size": mixture.inner} if mixture else {}
        model.config = LlamaConfig(**block.config, num_hidden_layers=blocks, **moe)
        with torch.device(DEVICE):
            for _ in range(blocks):
                model.model.layers.append(own := nn.ModuleDict({"self_attn": nn.ModuleDict(), "mlp": nn.ModuleDict()}))
                for name in names:
                    own[_PLACES[name]][name] = self._linear(name, *weights[name], quantized)
            if ends:
                self._add_ends(model)
            if mixture:
                self._add_experts(model)
        with get_lora().override(experts_shared_outer_loras=bool(mixture and mixture.shares_outer)):
            self.manager = LoRAManager(
                model, model.config, slots, LoadConfig(), DTYPE, get_context().server_args,
                lora_backend=get_lora().lora_backend if ours else _STOCK, max_lora_rank=rank,
                target_modules=[*PARTS, *["embed_tokens", "lm_head"] * ends],
            )  # fmt: skip
        self._experts = model.model.layers[0].mlp.experts if mixture else None
        self.layers = [{name: own[_PLACES[name]][name] for name in names} for own in model.model.layers]
        if ends:
            self.embed, self.logits = model.model.embed_tokens, model.lm_head

    def _linear(self, name, weight, bias, quantized):
        block = self.block
        make = {
            "qkv_proj": partial(
                linear.QKVParallelLinear, block.hidden, block.hidden // block.heads, block.heads, block.key_heads
            ),
            "o_proj": partial(linear.RowParallelLinear, block.hidden, block.hidden),
            "gate_up_proj": partial(linear.MergedColumnParallelLinear, block.hidden, [block.inner] * 2),
            "down_proj": partial(linear.RowParallelLinear, block.inner, block.hidden),
        }
        fill(base := make[name](bias=bias is not None, params_dtype=DTYPE), weight, bias, quantized)
        return base

    def _add_ends(self, model):
        block = self.block
        model.model["embed_tokens"] = VocabParallelEmbedding(block.vocabulary, block.hidden, params_dtype=DTYPE)
        model["lm_head"] = ParallelLMHead(block.vocabulary, block.hidden, params_dtype=DTYPE)
        fill(model.model.embed_tokens, block.weight("embed_tokens").T.contiguous(), None)
        fill(model.lm_head, block.weight("lm_head"), None)

    def _add_experts(self, model):
        from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
        from sglang.srt.layers.quantization.fp8 import Fp8Config
        from sglang.srt.lora.utils import get_hidden_dim, get_stacked_multiply

        mixture, own = self.mixture, (self.shard, self.shards)
        form = {"activation": mixture.activation, "is_gated": mixture.activation != "relu2"}
        if mixture.activation == "swigluoai":
            form = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
        if mixture.activation == "relu2":  # as such a model tells its pool
            model.get_stacked_multiply = lambda name: 1 if name == "gate_up_proj_moe" else get_stacked_multiply(name)
            model.get_hidden_dim = lambda name, at: (
                (mixture.hidden, mixture.inner)
                if name == "gate_up_proj_moe"
                else get_hidden_dim(name, model.config, None, at)
            )
        layer = model.model.layers[0].mlp["experts"] = FusedMoE(
            mixture.experts, mixture.hidden, mixture.inner, 0, top_k=mixture.top,
            params_dtype=torch.bfloat16 if mixture.is_fp8 else DTYPE,  # it admits FP8 with no other
            reduce_results=True, with_bias=mixture.has_bias, swiglu_limit=mixture.limit,
            routed_scaling_factor=mixture.routed_scale, **form,
            quant_config=Fp8Config(True, weight_block_size=[TILE, TILE]) if mixture.is_fp8 else None,
        )  # fmt: skip
        layer.w13_weight.data, layer.w2_weight.data = mixture.shard(mixture.weights, *own)
        if mixture.has_bias:
            for held, bias in zip((layer.w13_weight_bias, layer.w2_weight_bias), mixture.shard(mixture.biases, *own)):
                held.copy_(bias)
        if mixture.is_fp8:
            layer.w13_weight_scale_inv.data, layer.w2_weight_scale_inv.data = mixture.shard(mixture.scales, *own)
        layer.quant_method.process_weights_after_loading(layer)

    def experts(self, x, ids, shares):
        return self._experts(x, StandardTopKOutput(shares, ids, x.new_empty(len(x), self.mixture.experts)))

    def experts_alone(self, x, ids, shares):
        """Without the dispatcher and the communication."""
        dispatched = standard.StandardDispatchOutput(x, None, StandardTopKOutput(shares, ids, None))
        return self._experts._moe_lora_runner.run(dispatched, None).hidden_states

    def expert_weights(self):
        return self._experts.base_layer.w13_weight, self._experts.base_layer.w2_weight

    def expert_pools(self):
        """A and B of each part, as [L, E, R, K] and [L, E, N, R]."""
        layer = self._experts
        halves = zip(layer.gate_up_lora_a_weights.chunk(2, 2), layer.gate_up_lora_b_weights.chunk(2, 2))
        return [*halves, (layer.down_lora_a_weights, layer.down_lora_b_weights)]

    def experts_without_lora(self):
        """The host's own kernels, as in a server with no adapters. One provider serves both orders of rows."""
        layer, providers = self._experts, self._experts._moe_lora_runner.providers
        providers |= dict.fromkeys(("expert_major", "route_major"), next(iter(providers.values())))
        return mock.patch.object(layer.base_layer, "run_moe_core", layer._run_moe_core_base_only)

    def register(self, adapter):
        """Into the host's memory, and not yet into a slot."""
        if adapter and adapter not in self._references:
            tensors = {}
            for part, pair in adapter.pairs.items():
                sides = (
                    ("lora_embedding_A", "lora_embedding_B")
                    if part == "embed_tokens"
                    else ("lora_A.weight", "lora_B.weight")
                )
                for at in range(len(self.layers)):
                    tensors |= {
                        f"base_model.model.{_key(part).format(at=at)}.{side}": matrix
                        for side, matrix in zip(sides, pair)
                    }
            targets = sorted({part.rpartition(".")[2] for part in adapter.pairs})
            config = {
                "r": adapter.rank,
                "lora_alpha": adapter.scale * adapter.rank,
                "target_modules": targets,
                "peft_type": "LORA",
            }
            reference = self._references[adapter] = LoRARef(
                lora_name=f"{adapter.number}", lora_path=f"{adapter.number}", pinned=False
            )
            result = self.manager.load_lora_adapter_from_tensors(reference, tensors, config)
            assert result.success, result.error_message
        return adapter and self._references[adapter].lora_id

    def select(self, requests, *, graph=False):
        manager, lengths = self.manager, [tokens for _, tokens in requests]
        if graph and not hasattr(manager, "max_bs_in_decode_cuda_graph"):
            manager.init_decode_cuda_graph_batch_info(min(self._most_tokens, 256), 1)
            manager.init_prefill_cuda_graph_batch_info(self._most_tokens)
        names = [self.register(adapter) for adapter, _ in requests]
        manager.fetch_new_loras(set(names))
        batch = SimpleNamespace(
            forward_mode=ForwardMode.EXTEND if max(lengths) > 1 else ForwardMode.DECODE,
            batch_size=len(requests), lora_ids=names, extend_seq_lens_cpu=lengths, extend_num_tokens=sum(lengths),
            return_logprob=False, is_prefill_only=False,
        )  # fmt: skip
        manager.prepare_lora_batch(batch)

    @contextmanager
    def running(self, *, capturing=False, base_only=False):
        with model_capture_mode() if capturing and ON_GPU else nullcontext():
            with capture_lora_variant("nolora" if base_only else None):
                yield

    def pools(self, name):
        """A and B of each slice, as [L, R, K] and [L, N, R]."""
        layer = self.layers[0][name]
        starts, rank = layer.lora_offsets, layer.lora_b.shape[2]
        return list(zip(layer.lora_a.split(rank, 1), layer.lora_b.tensor_split(starts[1:-1], 1)))

    def slot_of(self, adapter):
        return self.manager.memory_pool.get_buffer_id(self._references[adapter].lora_id)
