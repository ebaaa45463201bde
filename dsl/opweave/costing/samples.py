"""The calls that are timed: a seeded draw from many models' layers, ranks, pools, token counts and weight formats."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..bench.lora_workload import MODELS
from ..ops.built_in import BUILT_IN
from ..testing import Case

_NAMES = [name for name in MODELS if name != "width 2049"]
LEFT_OUT = ("Llama-3.2-3B", "Gemma-2-9B", "Qwen3-32B / 4")  # of the fit, to test it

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


@dataclass(frozen=True)
class Sample:
    model: str
    op: str
    settings: dict[str, Any]

    @property
    def case(self) -> Case:
        return Case(BUILT_IN[self.op], **self.settings)


def drawn(seed: int) -> Iterator[Sample]:
    chance = random.Random(seed)

    def pick(weights: dict[int, int]) -> int:
        return chance.choices(list(weights), list(weights.values()))[0]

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
