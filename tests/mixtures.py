"""Tiny mixtures of experts, and adapters for their experts in the forms that PEFT has written."""

import copy
import json

import safetensors.torch
import torch
import transformers

from adapting import VOCABULARY

SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 16,
    "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "num_local_experts": 4,
    "initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0,
}  # fmt: skip
KINDS = {
    "qwen3_moe": {"moe_intermediate_size": 24},
    "mixtral": {},
    "deepseek_v3": {
        "moe_intermediate_size": 24, "first_k_dense_replace": 0, "n_group": 2, "topk_group": 1, "q_lora_rank": 32,
        "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16,
    },
    "gpt_oss": {},
}  # fmt: skip
STACKS = ["gate_up_proj", "down_proj"]
ON_STACKS = {"target_modules": [], "target_parameters": STACKS}


def mixture(kind="qwen3_moe", device="cpu", implementation="eager", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | KINDS[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
    return model.to(device).eval()


def stacks(model):
    """Views [E, outputs, inputs] of each layer's two."""
    return {
        name: [one.mT if module.is_transposed else one for one in (module.gate_up_proj, module.down_proj)]
        for name, module in model.named_modules()
        if name.endswith(".experts")
    }


def write(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    named = {f"base_model.model.{name}.weight": one.contiguous() for name, one in tensors.items()}
    safetensors.torch.save_file(named, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))


def pairs_adapter(model, folder, takes=lambda layer, expert, matrix: (4, 2.0), **config):
    """Saves a pair for each matrix under transformers 4's names, and returns a copy of the model with them merged in.

    `takes` gives a matrix's rank and scale, or None to leave it out.
    """
    merged, tensors, kind = copy.deepcopy(model), {}, model.config.model_type
    names = ("w1", "w3", "w2") if kind == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for layer, (name, (gate_up, down)) in enumerate(stacks(merged).items()):
        halves = (gate_up[:, ::2], gate_up[:, 1::2]) if kind == "gpt_oss" else gate_up.chunk(2, 1)
        saved = name.replace("mlp", "block_sparse_moe") if kind == "mixtral" else name
        for matrix, stack in zip(names, (*halves, down)):
            for expert, weight in enumerate(stack):
                if taken := takes(layer, expert, matrix):
                    a, b = 0.15 * torch.randn(taken[0], weight.shape[1]), 0.15 * torch.randn(len(weight), taken[0])
                    weight += taken[1] * (b @ a).to(weight)
                    tensors |= {f"{saved}.{expert}.{matrix}.lora_{part}": one for part, one in zip("AB", (a, b))}
    write(folder, tensors, **{"r": 4, "lora_alpha": 8, "target_modules": list(names)} | config)
    return merged


def old_stacks_adapter(model, folder, targets, *, a_spans_last_axis=False, **config):
    """The same for stacks, as in PEFT 0.18: A spans a stack's middle axis, whichever that is."""
    merged, tensors = copy.deepcopy(model), {}
    for name in stacks(merged):
        for depth, target in enumerate(reversed(targets)):
            stack = merged.get_parameter(f"{name}.{target}")
            count, first, second = (stack := stack.mT if a_spans_last_axis else stack).shape
            a, b = 0.15 * torch.randn(count * 2, first), 0.15 * torch.randn(second, 2 * count)
            for expert in range(count):
                stack[expert] += 3 * (b[:, expert::count] @ a[2 * expert : 2 * expert + 2]).T.to(stack)
            tensors |= {f"{name}{'.base_layer' * depth}.lora_{part}": one for part, one in zip("AB", (a, b))}
    write(folder, tensors, **{"r": 2, "lora_alpha": 6, "target_parameters": targets, "peft_version": "0.18.1"} | config)
    return merged
