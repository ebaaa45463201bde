"""Logprobs from transformers' own layers in f32, with each adapter added to the weights in plain torch.

One layer is in memory at a time.
"""

import json
from collections import defaultdict

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch.func import functional_call
from transformers import AutoConfig, AutoModelForCausalLM

from .cases import DEVICE

_SEQUENCES_AT_ONCE = 32


@torch.no_grad()
def logprobs(checkpoint, sequences, adapters):
    """Of each token but the first, given those before it. Sequences have one length, and None is no adapter."""
    config = AutoConfig.from_pretrained(checkpoint.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        ).model.eval()
    ends, tokens = _read(checkpoint.ends), torch.tensor(sequences, device=DEVICE)
    hidden, length = ends["model.embed_tokens.weight"][tokens], tokens.shape[1]
    angles = type(model.rotary_emb)(config).to(DEVICE)(hidden, torch.arange(length, device=DEVICE)[None])
    mask = torch.full((1, 1, length, length), -torch.inf, device=DEVICE).triu(1)
    context, rows_of = {"attention_mask": mask, "position_embeddings": angles}, defaultdict(list)
    for row, adapter in enumerate(adapters):
        rows_of[adapter].append(row)
    additions = {adapter: _Adapter(checkpoint.adapter(adapter)) for adapter in rows_of if adapter is not None}

    for at, layer in enumerate(model.layers):
        base = _dequantized(_read(checkpoint.layer(at)))
        for adapter, rows in rows_of.items():
            weights = base if adapter is None else additions[adapter].added_to(base)
            weights = {name.removeprefix(f"model.layers.{at}."): weight for name, weight in weights.items()}
            hidden[rows] = functional_call(layer, _stacked(weights), hidden[rows], context, strict=True)

    hidden = functional_call(model.norm, {"weight": ends["model.norm.weight"]}, hidden)
    found = [
        (states @ ends["lm_head.weight"].T).log_softmax(2).gather(2, following[..., None])[..., 0]
        for states, following in zip(hidden[:, :-1].split(_SEQUENCES_AT_ONCE), tokens[:, 1:].split(_SEQUENCES_AT_ONCE))
    ]
    return torch.cat(found).cpu()


class _Adapter:
    def __init__(self, folder):
        config = json.loads((folder / "adapter_config.json").read_text())
        self._scale = config["lora_alpha"] / config["r"]
        self._file = safe_open(folder / "adapter_model.safetensors", "pt", DEVICE)
        self._names = set(self._file.keys())

    def added_to(self, weights):
        return {name: self._adapted(name, weight) for name, weight in weights.items()}

    def _adapted(self, name, weight):
        pair = [f"base_model.model.{name.removesuffix('.weight')}.lora_{side}.weight" for side in "BA"]
        if pair[0] not in self._names:
            return weight
        return weight.addmm(*(self._file.get_tensor(key).float() for key in pair), alpha=self._scale)


def _read(path):
    return {name: tensor.float() for name, tensor in load_file(path, DEVICE).items()}


def _dequantized(weights):
    scales = {name.removesuffix("_scale"): weights.pop(name) for name in list(weights) if name.endswith("_scale")}
    return weights | {name: weights[name] * scale for name, scale in scales.items()}


def _stacked(weights):
    """A checkpoint has each expert's matrices, and transformers holds them in two stacks."""
    if "mlp.gate.weight" not in weights:
        return weights
    gate, up, down = (
        torch.stack([weights.pop(f"mlp.experts.{at}.{part}.weight") for at in range(len(weights["mlp.gate.weight"]))])
        for part in ("gate_proj", "up_proj", "down_proj")
    )
    return weights | {"mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "mlp.experts.down_proj": down}
