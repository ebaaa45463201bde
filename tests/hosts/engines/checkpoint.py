"""Writes a case's random model and adapters as ordinary checkpoints, which the engines and the reference all read."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from .cases import DEVICE, DTYPE, RANK

ALPHA = 2 * RANK  # a scale of 1 would hide an engine that drops it
_ADAPTERS_SHARE = 0.25  # of a layer's output


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @property
    def model(self):
        return self.folder / "model"

    @property
    def ends(self):
        return self.model / "model-ends.safetensors"

    def layer(self, at):
        return self.model / f"model-layer-{at}.safetensors"

    def adapter(self, number):
        return self.folder / f"adapter-{number}"

    def write(self, case):
        self.model.mkdir(parents=True)
        (self.model / "config.json").write_text(json.dumps(case.config))
        with ThreadPoolExecutor(8) as threads:
            jobs = [threads.submit(_save, self.ends, _ends(case))]
            jobs += [threads.submit(_save, self.layer(at), _layer(case, at)) for at in range(case.layers)]
            jobs += [threads.submit(self._write_adapter, case, number) for number in range(case.load.adapters)]
        for job in jobs:
            job.result()

    def _write_adapter(self, case, number):
        (folder := self.adapter(number)).mkdir()
        targets = sorted({name.rpartition(".")[2] for name in _projections(case)})
        config = dict(peft_type="LORA", task_type="CAUSAL_LM", r=RANK, lora_alpha=ALPHA, target_modules=targets)
        (folder / "adapter_config.json").write_text(json.dumps(config))
        _save(folder / "adapter_model.safetensors", _adapter(case, number))


def _save(path, tensors):
    save_file({name: tensor.cpu() for name, tensor in tensors}, path, metadata={"format": "pt"})


def _drawing(seed, device=DEVICE):
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))

    def draw(*shape, spread=None, mean=0.0):
        """By default a matrix that keeps its input's size. So tokens stay distinct, and spread over the experts."""
        empty = torch.empty(shape, device=device)
        return empty.normal_(mean, spread or shape[-1] ** -0.5, generator=generator).to(getattr(torch, DTYPE))

    return draw


def _projections(case):
    """The shapes of a layer's matrices that have adapters."""
    config = case.config
    hidden, inner = config["hidden_size"], config["moe_intermediate_size" if case.experts else "intermediate_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    attention = dict(q_proj=(queries, hidden), k_proj=(keys, hidden), v_proj=(keys, hidden), o_proj=(hidden, queries))
    mlp = dict(gate_proj=(inner, hidden), up_proj=(inner, hidden), down_proj=(hidden, inner))
    owners = [f"mlp.experts.{expert}" for expert in range(case.experts)] or ["mlp"]
    shapes = {f"self_attn.{name}": shape for name, shape in attention.items()}
    return shapes | {f"{owner}.{name}": shape for owner in owners for name, shape in mlp.items()}


def _ends(case):
    draw, vocabulary, hidden = _drawing("ends"), case.config["vocab_size"], case.config["hidden_size"]
    yield "model.embed_tokens.weight", draw(vocabulary, hidden, spread=1)
    yield "model.norm.weight", draw(hidden, spread=0.1, mean=1)
    yield "lm_head.weight", draw(vocabulary, hidden)


def _layer(case, at):
    draw, prefix, config = _drawing(f"layer {at}"), f"model.layers.{at}", case.config
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), config["hidden_size"])
    if config["model_type"] == "qwen3_moe":
        norms |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), config["head_dim"])
        yield f"{prefix}.mlp.gate.weight", draw(case.experts, config["hidden_size"])
    for name, size in norms.items():
        yield f"{prefix}.{name}.weight", draw(size, spread=0.1, mean=1)
    for name, shape in _projections(case).items():
        weight = draw(*shape)
        if case.is_fp8:
            scales = weight.abs().amax(1, keepdim=True).float() / torch.finfo(torch.float8_e4m3fn).max
            weight = (weight / scales).to(torch.float8_e4m3fn)
            yield f"{prefix}.{name}.weight_scale", scales
        yield f"{prefix}.{name}.weight", weight
        if config["model_type"] == "qwen2" and name.endswith(("q_proj", "k_proj", "v_proj")):
            yield f"{prefix}.{name}.bias", draw(shape[0], spread=0.1)


def _adapter(case, number):
    draw = _drawing(f"adapter {number}", "cpu")  # with experts, thousands of small tensors
    for at in range(case.layers):
        for name, (columns, width) in _projections(case).items():
            prefix = f"base_model.model.model.layers.{at}.{name}"
            yield f"{prefix}.lora_A.weight", draw(RANK, width)
            yield f"{prefix}.lora_B.weight", draw(columns, RANK, spread=_ADAPTERS_SHARE * RANK**0.5 / ALPHA)
