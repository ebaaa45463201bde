"""A whole model's milliseconds a token, for 32 rows over 8 adapters of rank 16 on every projection."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from ..integrations.transformers import Adapters
from . import timing
from .report import Report

_ROWS, _PROMPT, _TOKENS, _IN_USE, _MANY, _RANK = 32, 32, 8, 8, 256, 16
_NAMES = [f"a{row % _IN_USE}" for row in range(_ROWS)]
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_LLAMA_3_8B, _ON_A_CPU = (4096, 14336, 32, 32, 8, 128256), (576, 1536, 2, 9, 3, 1024)


@dataclass(frozen=True)
class _Contender:
    model: Any
    inside: Callable[[], Any] = nullcontext
    options: dict[str, Any] = field(default_factory=dict)

    def logits(self, ids: Tensor) -> Tensor:
        with self.inside():
            logits: Tensor = self.model(ids, logits_to_keep=1, **self.options).logits.float()
        return logits

    def eager_us(self, ids: Tensor) -> float:
        """What a longer answer adds, so that the prompt does not count."""

        def generate(tokens: int) -> None:
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            self.model.generate(input_ids=ids, attention_mask=ids >= 0, pad_token_id=0, **lengths, **self.options)

        with self.inside():
            short, long = (timing.clock_timer(partial(generate, count), ids.device) for count in (1, 1 + _TOKENS))
        return (long - short) / _TOKENS

    def graph_timer(self, ids: Tensor) -> Callable[[], float]:
        """Each replay is the step after the prompt."""
        with self.inside():
            cache = self.model(ids, logits_to_keep=1).past_key_values

            def step() -> None:
                own = copy.copy(cache)
                own.layers = list(map(copy.copy, cache.layers))
                self.model(ids[:, :1], past_key_values=own)

            timer = timing.graph_timer(step)
        return lambda: cache and timer()  # the graph reads the cache, which must outlive it


def per_token(device: torch.device) -> Report:
    *sizes, vocabulary = _ON_A_CPU if device.type == "cpu" else _LLAMA_3_8B
    config: dict[str, Any] = dict(zip(_SIZES, sizes), vocab_size=vocabulary)
    with device:
        base = AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]
    report = Report(f"Adapters on a Llama of {sizes[2]} layers, {sizes[0]} wide, in milliseconds a token")
    ids, contenders = torch.randint(1000, (_ROWS, _PROMPT), device=device), {"Base": _Contender(base)}
    with TemporaryDirectory() as temporary:
        folders = [_random_adapter(base, Path(temporary, str(number))) for number in range(_IN_USE)]
        for count in (_IN_USE, _MANY):
            before = _allocated(device)
            adapters = Adapters(model := _sharing_weights(base), slots=count, rank=_RANK)
            for number in range(count):
                adapters.load(f"a{number}", folders[number % _IN_USE])
            contenders[f"{count} loaded"] = _Contender(model, partial(adapters.use, _NAMES))
            weights = count * sum(one.nbytes for one in safetensors.torch.load_file(_file(folders[0])).values())
            taken = _allocated(device) - before or adapters.nbytes
            report.notes.append(f"- A pool of {count} takes {taken / weights:.3f}x its slots' weights.")
        if find_spec("peft"):
            contenders["PEFT"] = _Contender(_in_peft(base, folders), options={"adapter_names": _NAMES})
        else:
            report.notes.append("- PEFT was not found, so nothing checks the results.")
    _check(contenders, ids)
    timers: dict[str, dict[str, Callable[[], float]]] = {
        "Eager": {name: partial(one.eager_us, ids) for name, one in contenders.items()}
    }
    if device.type == "cuda":
        timers["In a graph"] = {name: one.graph_timer(ids) for name, one in contenders.items() if name != "PEFT"}
    for way, each in timers.items():
        times = {name: time / 1000 for name, time in timing.in_turns(each, 3 if way == "Eager" else 15).items()}
        report.rows.append({"Way": way, **times, "Over the base": times[f"{_IN_USE} loaded"] / times["Base"]})
    return report


def _check(contenders: dict[str, _Contender], ids: Tensor) -> None:
    """What the adapters change, since the logits are mostly the base model's."""
    base, *changed = (contender.logits(ids) for contender in contenders.values())
    for name, logits in zip(list(contenders)[1:], changed):
        timing.require_close(name, logits - base, changed[-1] - base, 0.2)


def _allocated(device: torch.device) -> int:
    return 0 if device.type == "cpu" else torch.accelerator.memory_allocated(device)


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _file(folder: Path) -> Path:
    return folder / "adapter_model.safetensors"


def _random_adapter(model: Any, folder: Path) -> Path:
    tensors, layers = {}, {name: module for name, module in model.named_modules() if name.endswith("_proj")}
    for name, module in layers.items():
        for part, shape in (("A", (_RANK, module.in_features)), ("B", (module.out_features, _RANK))):
            weight = module.weight.new_empty(shape).normal_(std=0.7 * shape[1] ** -0.5)
            tensors[f"base_model.model.{name}.lora_{part}.weight"] = weight
    folder.mkdir()
    safetensors.torch.save_file(tensors, _file(folder))
    targets = sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": _RANK, "lora_alpha": _RANK, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _in_peft(base: Any, folders: list[Path]) -> Any:
    from peft import PeftModel

    options: dict[str, Any] = {"autocast_adapter_dtype": False, "low_cpu_mem_usage": True}
    model = PeftModel.from_pretrained(_sharing_weights(base), folders[0], "a0", **options)
    for number, folder in enumerate(folders[1:], 1):
        model.load_adapter(folder, f"a{number}", **options)
    return model.eval()
