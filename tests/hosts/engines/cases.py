"""The models, and the batches that each engine gets."""

from dataclasses import dataclass, replace

import torch

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bfloat16") if ON_GPU else ("cpu", "float32")
RANK = 16


@dataclass(frozen=True)
class Load:
    adapters: int = 8
    requests: tuple[int, ...] = (1, 8, 32, 128)
    prompt: int = 64
    steps: int = 96  # the decode steps that are timed
    prefill: tuple[int, int] = (16, 1024)  # requests, and tokens in each
    checked: tuple[int, int] = (32, 16)  # tokens of a prompt and of its answer, where logprobs are compared
    step_tokens: int = 8192
    longest: int = 2048
    cached_tokens: int = 32768


@dataclass(frozen=True)
class Case:
    title: str
    config: dict  # as in config.json
    load: Load = Load()

    @property
    def layers(self):
        return self.config["num_hidden_layers"]

    @property
    def experts(self):
        return self.config.get("num_experts", 0)

    @property
    def is_fp8(self):
        return "quantization_config" in self.config

    def tiny(self):
        """The same architecture, small enough for a CPU."""
        sizes = dict(
            hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1,
            head_dim=64, vocab_size=512, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128,
        )  # fmt: skip
        load = Load(3, (1, 4), prompt=4, steps=8, prefill=(2, 16), checked=(6, 4), step_tokens=32, longest=32,
                    cached_tokens=1024)  # fmt: skip
        config = {name: sizes.get(name, value) for name, value in self.config.items()}
        return replace(self, title=f"Tiny {self.title.split(',')[0]}", config=config, load=load)


_COMMON = dict(
    dtype=DTYPE, head_dim=128, hidden_act="silu", max_position_embeddings=8192, tie_word_embeddings=False,
    bos_token_id=1, eos_token_id=2,
)  # fmt: skip
_LLAMA = dict(
    _COMMON, architectures=["LlamaForCausalLM"], model_type="llama", hidden_size=4096, intermediate_size=14336,
    num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256, rope_theta=5e5,
    rms_norm_eps=1e-5,
)  # fmt: skip
_QWEN = dict(
    _COMMON, architectures=["Qwen2ForCausalLM"], model_type="qwen2", hidden_size=3584, intermediate_size=18944,
    num_hidden_layers=28, num_attention_heads=28, num_key_value_heads=4, vocab_size=152064, rope_theta=1e6,
    rms_norm_eps=1e-6,
)  # fmt: skip
# Three engines of a quarter of the layers fit in 80 GB. The vocabulary is cut alike, or the head would hide LoRA's tax.
_QWEN_MOE = dict(
    _COMMON, architectures=["Qwen3MoeForCausalLM"], model_type="qwen3_moe", hidden_size=2048, intermediate_size=6144,
    num_hidden_layers=48 // 4, num_attention_heads=32, num_key_value_heads=4, vocab_size=151936 // 4, rope_theta=1e6,
    rms_norm_eps=1e-6, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
    decoder_sparse_step=1, mlp_only_layers=[],
)  # fmt: skip
_E4M3 = dict(num_bits=8, type="float", symmetric=True)
_FP8 = dict(
    quant_method="compressed-tensors", format="float-quantized", quantization_status="compressed", ignore=["lm_head"],
    config_groups={"group_0": dict(
        targets=["Linear"],
        weights=dict(_E4M3, strategy="channel", dynamic=False),
        input_activations=dict(_E4M3, strategy="token", dynamic=True),
    )},
)  # fmt: skip

CASES = {
    "llama": Case("Llama-3-8B", _LLAMA),
    "qwen": Case("Qwen2.5-7B", _QWEN),
    "experts": Case("Qwen3-30B-A3B, 12 layers", _QWEN_MOE),
    "fp8": Case("Llama-3-8B in FP8", dict(_LLAMA, quantization_config=_FP8)),
}
