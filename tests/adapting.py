"""Tiny models, adapters that PEFT makes for them, and PEFT's own results with one adapter at a time."""

import copy
import json
import re
import warnings

import peft
import safetensors.torch
import torch
import transformers

from opweave.integrations.transformers import Adapters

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


def built(kind, config, device="cpu"):
    torch.manual_seed(0)
    model = kind(config).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.normal_(std=module.in_features**-0.5)
    return model.to(device)


def tiny(kind="llama", device="cpu", **changes):
    torch.manual_seed(0)
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **tokens | MODELS[kind] | {"initializer_range": 0.2} | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.2)
    return model.to(device)


def saved_adapter(model, folder, safe_serialization=True, save_embedding_layers="auto", **config):
    with warnings.catch_warnings(action="ignore"):  # of tied weights, Conv1D and the saved embeddings
        lora = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config)
        adapted = peft.get_peft_model(copy.deepcopy(model), lora)
        for name, parameter in adapted.named_parameters():
            if "lora_" in name:
                parameter.data.uniform_(0.5, 1.5) if "magnitude" in name else parameter.data.normal_(std=0.15)
            elif parameter.requires_grad or "modules_to_save" in name:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
        adapted.save_pretrained(str(folder), safe_serialization, save_embedding_layers=save_embedding_layers)
    return folder


def merged_adapter(model, folder, pattern, rename=str):
    """Saves an adapter for the linear layers that match, and returns a copy of the model with it merged in."""
    merged, tensors, names = copy.deepcopy(model), {}, []
    for name, layer in merged.named_modules():
        if isinstance(layer, torch.nn.Linear) and re.search(pattern, name):
            a, b = 0.2 * torch.randn(4, layer.in_features), 0.2 * torch.randn(layer.out_features, 4)
            layer.weight = torch.nn.Parameter(layer.weight + 2 * (b @ a).to(layer.weight), requires_grad=False)
            names.append(rename(name))
            tensors |= {f"base_model.model.{names[-1]}.lora_{part}.weight": one for part, one in zip("AB", (a, b))}
    assert names, pattern
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": "|".join(map(re.escape, names))}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def with_two_adapters(model, folder, pattern):
    """`Adapters` with "a" and "b", and the merged model for each name."""
    merged = {name: merged_adapter(model, folder / name, pattern) for name in "ab"} | {None: copy.deepcopy(model)}
    adapters = Adapters(model)
    for name in "ab":
        adapters.load(name, folder / name)
    return adapters, merged


def check_rows(model, folder, pattern, batch, names=("a", "b"), run=lambda model, batch: model(**batch)[0]):
    """Each row is what its merged model gives for the same batch."""
    adapters, merged = with_two_adapters(model, folder, pattern)
    batch = {name: value.to(next(model.parameters()).device) for name, value in batch.items()}
    with torch.no_grad(), adapters:
        results = {name: run(one, batch).chunk(len(names)) for name, one in merged.items()}
        expected = torch.cat([results[name][row] for row, name in enumerate(names)])
        assert (expected - torch.cat(results[None])).abs().max() > 2e-3, "the adapters change too little"
        with adapters.use(list(names)):
            assert_same_logits(run(model, batch), expected)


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
