"""A whole model's milliseconds a token, for 32 rows over 8 adapters of rank 16 on every projection, or on experts."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ..integrations.transformers import Adapters
from . import timing
from .models import Contender, allocated, described, random_llama, sharing_weights
from .report import Report

_ROWS, _PROMPT, _IN_USE, _MANY, _RANK = 32, 32, 8, 256, 16
_NAMES = [f"a{row % _IN_USE}" for row in range(_ROWS)]
_STACKS = "gate_up_proj", "down_proj"
_QWEN3_30B_A3B: dict[str, Any] = {
    "hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8, "head_dim": 128,
    "num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True, "num_hidden_layers": 4,
    "vocab_size": 151936 * 4 // 48,  # so that the head has the share that it has beside all 48 layers
}  # fmt: skip
_QWEN3_ON_A_CPU = _QWEN3_30B_A3B | {
    "hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 8, "num_experts_per_tok": 2, "head_dim": 32,
    "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 1024,
}  # fmt: skip


def per_token(device: torch.device) -> Report:
    base = random_llama(device)
    report = Report(f"Adapters on {described(base)}, in milliseconds a token")
    ids, contenders = torch.randint(1000, (_ROWS, _PROMPT), device=device), {"Base": Contender(base)}
    with TemporaryDirectory() as temporary:
        folders = [_random_adapter(base, Path(temporary, str(number))) for number in range(_IN_USE)]
        for count in (_IN_USE, _MANY):
            before = allocated(device)
            adapters = Adapters(model := sharing_weights(base), slots=count, rank=_RANK)
            for number in range(count):
                adapters.load(f"a{number}", folders[number % _IN_USE])
            contenders[f"{count} loaded"] = Contender(model, partial(adapters.use, _NAMES))
            weights = count * sum(one.nbytes for one in safetensors.torch.load_file(_file(folders[0])).values())
            taken = allocated(device) - before or adapters.nbytes
            report.notes.append(f"- A pool of {count} takes {taken / weights:.3f}x its slots' weights.")
        if find_spec("peft"):
            contenders["PEFT"] = Contender(_in_peft(base, folders), options={"adapter_names": _NAMES})
        else:
            report.notes.append("- PEFT was not found, so nothing checks the results.")
    _check(contenders, ids)
    report.rows += _timed(contenders, ids)
    return report


def experts_per_token(device: torch.device) -> Report:
    config = AutoConfig.for_model("qwen3_moe", **_QWEN3_ON_A_CPU if device.type == "cpu" else _QWEN3_30B_A3B)
    with device:
        base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="opweave").eval()  # type: ignore[no-untyped-call]
    layers, ids = config.num_hidden_layers, torch.randint(1000, (_ROWS, 1), device=device)  # no prefill to compile
    report = Report(f"Adapters on a Qwen3-MoE's experts, {config.hidden_size} wide, in milliseconds a token")
    adapters = Adapters(model := sharing_weights(base), slots=_IN_USE, rank=_RANK, targets=["experts"])
    for number in range(_IN_USE):
        tensors = _random_stacks(base)
        with TemporaryDirectory() as folder:
            _save(Path(folder), tensors, target_parameters=_STACKS)
            adapters.load(f"a{number}", folder)
    contenders = {"Base": Contender(base), f"{_IN_USE} loaded": Contender(model, partial(adapters.use, _NAMES))}
    with torch.no_grad():
        _check_experts(base, model, partial(adapters.use, f"a{_IN_USE - 1}"), tensors)
        report.rows += _timed(contenders, ids)
    weights = _IN_USE * sum(one.nbytes for one in tensors.values())
    report.notes += [
        f"- {layers} layers of {config.num_experts} experts with random weights, and a vocabulary of "
        f"{config.vocab_size}. Qwen3-30B-A3B has 48 layers, and 151936.",
        f"- {_ROWS} rows over {_IN_USE} adapters of rank {_RANK} on both stacks, after a prompt of one token.",
        "- The base model has opweave's experts too, so the ratio is the adapters' own cost.",
        f"- The pool takes {adapters.nbytes / weights:.3f}x its slots' weights.",
    ]
    return report


def _timed(contenders: dict[str, Contender], ids: Tensor) -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    timers: dict[str, dict[str, Callable[[], float]]] = {
        "Eager": {name: partial(one.eager_us, ids) for name, one in contenders.items()}
    }
    if ids.device.type == "cuda":
        timers["In a graph"] = {name: one.graph_timer(ids) for name, one in contenders.items() if name != "PEFT"}
    for way, each in timers.items():
        times = {name: time / 1000 for name, time in timing.in_turns(each, 3 if way == "Eager" else 15).items()}
        rows.append({"Way": way, **times, "Over the base": times[f"{_IN_USE} loaded"] / times["Base"]})
    return rows


def _check(contenders: dict[str, Contender], ids: Tensor) -> None:
    """What the adapters change, since the logits are mostly the base model's."""
    base, *changed = (contender.logits(ids) for contender in contenders.values())
    for name, logits in zip(list(contenders)[1:], changed):
        timing.require_close(name, logits - base, changed[-1] - base, 0.2)


def _check_experts(base: Any, model: Any, inside: Callable[[], Any], tensors: dict[str, Tensor]) -> None:
    """One layer beside transformers' own loop on merged weights. In a whole model, roundings change the routing."""
    name = "model.layers.0.mlp.experts"
    plain, merged = base.get_submodule(name), copy.deepcopy(base.get_submodule(name))
    merged.config._experts_implementation = "eager"
    for stack, wrapper in zip(_STACKS, (f"{name}.base_layer", name)):
        weight = merged.get_parameter(stack)
        a, b = (tensors[f"{wrapper}.lora_{part}"] for part in "AB")
        weight.baddbmm_(b.unflatten(1, (_RANK, -1)).permute(2, 0, 1), a.unflatten(0, (-1, _RANK)))
    x = plain.down_proj.new_empty(_ROWS, base.config.hidden_size).normal_()
    _, weights, ids = base.model.layers[0].mlp.gate(x)
    with inside():
        got = model.get_submodule(name)(x, ids, weights).float()
    without = plain(x, ids, weights).float()
    timing.require_close("Adapters", got - without, merged(x, ids, weights).float() - without, 0.1)


def _file(folder: Path) -> Path:
    return folder / "adapter_model.safetensors"


def _random_adapter(model: Any, folder: Path) -> Path:
    tensors, layers = {}, {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    for name, module in layers.items():
        for part, shape in (("A", (_RANK, module.in_features)), ("B", (module.out_features, _RANK))):
            weight = module.weight.new_empty(shape).normal_(std=0.7 * shape[1] ** -0.5)
            tensors[f"{name}.lora_{part}"] = weight
    folder.mkdir()
    _save(folder, tensors, target_modules=sorted({name.rpartition(".")[2] for name in layers}))
    return folder


def _random_stacks(model: Any) -> dict[str, Tensor]:
    tensors = {}
    for name, weight in model.named_parameters():
        if name.endswith(_STACKS):
            wrapper = name.replace("gate_up_proj", "base_layer").removesuffix(".down_proj")
            count, outputs, inputs = weight.shape
            for part, shape in (("A", (count * _RANK, inputs)), ("B", (outputs, _RANK * count))):
                tensors[f"{wrapper}.lora_{part}"] = weight.new_empty(shape).normal_(std=0.05)  # half the base's size
    return tensors


def _save(folder: Path, tensors: dict[str, Tensor], **targets: Sequence[str]) -> None:
    safetensors.torch.save_file(
        {f"base_model.model.{name}.weight": one for name, one in tensors.items()}, _file(folder)
    )
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": _RANK, **targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _in_peft(base: Any, folders: list[Path]) -> Any:
    from peft import PeftModel

    options: dict[str, Any] = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True}
    model = PeftModel.from_pretrained(sharing_weights(base), folders[0], "a0", **options)
    for number, folder in enumerate(folders[1:], 1):
        model.load_adapter(folder, f"a{number}", **options)
    return model.eval()
