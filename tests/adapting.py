"""Tiny models, adapters that PEFT makes for them, and PEFT's own results with one adapter at a time."""

import copy
import json
import warnings

import peft
import torch
import transformers

VOCABULARY = 96  # as wide as the MLPs, so that a head needs no kernels of its own
LLAMA = {
    "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 16,
}  # fmt: skip
MODELS = {
    "llama": LLAMA,
    "gemma3_text": LLAMA,
    "gpt2": {"n_embd": 32, "n_inner": 96, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "opt": {"hidden_size": 32, "ffn_dim": 96, "num_hidden_layers": 2, "num_attention_heads": 2, "init_std": 0.2},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2},
}


def tiny(kind="llama", device="cpu", **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens | MODELS[kind] | {"initializer_range": 0.2} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
    return model.to(device)


def saved_adapter(model, folder, safe_serialization=True, **config):
    with warnings.catch_warnings(action="ignore"):  # of tied weights, Conv1D and the saved embeddings
        lora = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config)
        adapted = peft.get_peft_model(copy.deepcopy(model), lora)
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.uniform_(0.5, 1.5) if "magnitude" in name else parameter.data.normal_(std=0.15)
        adapted.save_pretrained(str(folder), safe_serialization=safe_serialization)
    return folder


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def in_peft(model, folder):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(copy.deepcopy(model), str(folder)) if folder else model


def prompts(rows, device="cpu", length=5):
    return torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(rows)).to(device)


@torch.no_grad()
def expected_logits(model, folders, ids):
    return torch.cat([in_peft(model, folder)(row[None]).logits for folder, row in zip(folders, ids, strict=True)])


def assert_same_logits(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=2e-4)
