"""The calls that are timed: a seeded draw from many models' layers, ranks, pools, token counts and weight formats."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..bench.lora_workload import MODELS
from ..ops.built_in import BUILT_IN
from ..testing import Case

_NAMES = [name for name in MODELS if name != "width 2049"]
# Experts, those of a token, and the hidden and inner widths.
_MIXTURES = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768),
    "Qwen3-235B-A22B / 4": (128, 8, 4096, 384),
    "Mixtral-8x7B": (8, 2, 4096, 14336),
    "Mixtral-8x22B / 8": (8, 2, 6144, 2048),
    "Granite-3B-A800M": (40, 8, 1536, 512),
    "DeepSeek-V2-Lite": (64, 6, 2048, 1408),
    "Phi-3.5-MoE / 2": (16, 2, 4096, 3200),
}
LEFT_OUT = ("Llama-3.2-3B", "Gemma-2-9B", "Qwen3-32B / 4", "DeepSeek-V2-Lite")  # of the fit, to test it

_TOKENS = {1: 2, 8: 3, 16: 2, 32: 4, 64: 3, 128: 4, 256: 4, 512: 1, 2048: 2, 8192: 1}
_RANKS = {8: 1, 16: 3, 32: 2, 64: 2, 128: 2}
_SLOTS = {2: 1, 8: 4, 32: 5, 128: 1}
_MOST_SLOTS_BY_RANK = 4096
_AS_IN_A_SERVER = {"b": "transposed", "ranks": "full", "scales": "given"}
_BLOCKS = {"G": 128, "B": 128, "W_SCALE": "f32"}
_CALLS: list[tuple[str, dict[str, Any], float]] = [
    ("lora_linear", {}, 14),
    ("lora_linear", _AS_IN_A_SERVER, 6),
    ("add_lora", {}, 7),
    ("add_lora", _AS_IN_A_SERVER, 3),
    ("lora_linear_int4", {"G": 128, "W_SCALE": "bf16"}, 1),
    ("linear_int4", {"G": 128, "W_SCALE": "bf16"}, 3),
    ("linear_mxfp4", {}, 1),
    ("linear_int8", {"W_SCALE": "f32", "activations": "int8"}, 1),
    ("linear_fp8", {"W_SCALE": "f32", "activations": "fp8"}, 1.5),
    ("linear_fp8", _BLOCKS, 1.5),
    ("linear_fp8", _BLOCKS | {"activations": "fp8_groups"}, 3),
]
_EXPERT_TOKENS, _EXPERT_RANKS = {1: 3, 8: 3, 32: 3, 128: 1, 256: 2, 1024: 1, 4096: 3}, {8: 1, 16: 4, 32: 1}
_EXPERT_CALLS: list[tuple[str, dict[str, Any], dict[str, Any], float]] = [  # with the settings of each stack
    ("experts", {}, {}, 5),
    ("experts_with_lora", {"S": 2}, {}, 5),
    ("experts_with_lora", {"S": 1, "ranks": "full", "scales": "given"}, {}, 1.5),
    ("experts_int4", {}, {"G": 128, "W_SCALE": "bf16"}, 2.5),
    ("experts_mxfp4", {}, {}, 1.5),
    ("experts_fp8", {}, _BLOCKS, 2),
    ("experts_fp8", {"activations": "fp8_groups"}, _BLOCKS, 1.5),
]


@dataclass(frozen=True)
class Sample:
    model: str
    op: str
    settings: dict[str, Any]

    @property
    def case(self) -> Case:
        return Case(BUILT_IN[self.op], **self.settings)

    @property
    def has_experts(self) -> bool:
        return "E" in self.settings


def _pick(chance: random.Random, weights: dict[int, int]) -> int:
    return chance.choices(list(weights), list(weights.values()))[0]


def projections(seed: int) -> Iterator[Sample]:
    pick = partial(_pick, chance := random.Random(seed))
    while True:
        model, tokens = chance.choice(_NAMES), pick(_TOKENS)
        width, slices = chance.choice(MODELS[model])
        name, settings, _ = chance.choices(_CALLS, [weight for *_, weight in _CALLS])[0]
        if "lora" in name:
            rank = pick(_RANKS)
            slots = min(pick(_SLOTS), _MOST_SLOTS_BY_RANK // rank)
            sizes = {"slices": list(slices), "R": rank, "L": slots, "plan": "plan+even"}
        else:
            sizes = {"N": sum(slices)} | ({"G": width} if "W_SCALE" in settings else {})
        yield Sample(model, name, {"T": tokens, "K": width} | sizes | settings)


def expert_layers(seed: int) -> Iterator[Sample]:
    pick = partial(_pick, chance := random.Random(seed))
    while True:
        model, (experts, top, hidden, inner) = chance.choice(list(_MIXTURES.items()))
        name, settings, of_stack, _ = chance.choices(_EXPERT_CALLS, [weight for *_, weight in _EXPERT_CALLS])[0]
        sizes = {"T": pick(_EXPERT_TOKENS), "E": experts, "ALL": experts, "TOP": top, "H": hidden, "INNER": inner}
        pool = {"R": pick(_EXPERT_RANKS), "L": 8, "plan": "plan+even"} if "lora" in name else {}
        stacks = {f"{stack}_{key}": value for stack in ("gate_up", "down") for key, value in of_stack.items()}
        yield Sample(model, name, sizes | {"UP": 2 * inner} | pool | settings | stacks)
