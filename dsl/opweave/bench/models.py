"""Whole models of transformers with random weights, and the time that one takes for a token."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

from . import timing

_TOKENS = 8
_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
_LLAMA_3_8B, _ON_A_CPU = (4096, 14336, 32, 32, 8, 128256), (576, 1536, 2, 9, 3, 1024)


@dataclass(frozen=True)
class Contender:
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


def random_llama(device: torch.device, on_a_cpu: Sequence[int] = _ON_A_CPU, **changes: Any) -> Any:
    """Llama-3-8B, or a small one for a CPU. `changes` are fields of its config."""
    *sizes, vocabulary = on_a_cpu if device.type == "cpu" else _LLAMA_3_8B
    config: dict[str, Any] = dict(zip(_SIZES, sizes), vocab_size=vocabulary) | changes
    with device:
        return AutoModelForCausalLM.from_config(LlamaConfig(**config), dtype=torch.bfloat16).eval()  # type: ignore[no-untyped-call]


def described(model: Any) -> str:
    return f"a Llama of {model.config.num_hidden_layers} layers, {model.config.hidden_size} wide"


def sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def allocated(device: torch.device) -> int:
    return 0 if device.type == "cpu" else torch.accelerator.memory_allocated(device)
