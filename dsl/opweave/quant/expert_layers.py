"""The ways that checkpoints hold a stack of experts: as a layer for each, or in tensors with a leading axis."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from . import stacks
from .given import cdiv
from .shards import Shards, check_expert
from .stored import Stored

Reader = Callable[[str, dict[str, Tensor]], Stored]  # of a layer's name and its tensors
_PARTS: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("w2",)],
}
_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def layers_of_experts(shards: Shards, model: Mapping[str, Any], layer: str) -> list[list[str]]:
    """For PREFIX.NAME that the files hold as PREFIX.0.NAME and so on, each expert's layers whose rows are joined."""
    prefix, _, name = layer.rpartition(".")
    pattern, given = re.compile(rf"{re.escape(prefix)}\.(\d+)\.(\w+)"), shards.given(layer)
    found = {(int(one[1]), one[2]) for one in map(pattern.fullmatch, shards.layers) if one}
    names = {own for _, own in found}
    parts = next((parts for parts in [(name,), *_PARTS.get(name, [])] if names.intersection(parts)), None)
    if shards.keys(layer) or parts is None:
        return []
    if len(parts) > 1 and model.get("model_type") == "gpt_oss":
        raise given.error("gpt-oss interleaves gate and up, and opweave joins separate ones with the gate first")
    if len(parts) > 1 and parts[0] not in names:
        raise given.error(f"the experts have no {parts[0]}; if they have no gate, ask for {prefix}.{parts[1]}")
    # Without an index, only the config can tell that the last file is missing.
    promised = [] if shards.has_index else [count for key in _COUNTS if type(count := model.get(key)) is int]
    count = max([*(expert + 1 for expert, _ in found), *promised])
    for expert in range(count):
        for part in (part for part in parts if (expert, part) not in found):
            raise given.error(f"there are {count} experts, and the files have no {prefix}.{expert}.{part}")
    return [[f"{prefix}.{expert}.{part}" for part in parts] for expert in range(count)]


def from_layers(shards: Shards, reader: Reader, layer: str, layers: list[list[str]], expert: int | None) -> Stored:
    given = shards.given(layer)

    def matrix(expert: int) -> Stored:
        return stacks.joined(given, {name: reader(name, shards.tensors(name, None)) for name in layers[expert]})

    if expert is None:
        return stacks.stacked(given, len(layers), matrix)
    check_expert(given, expert, len(layers))
    return matrix(expert)


def from_stack(shards: Shards, reader: Reader, layer: str, block: Any) -> Stored:
    """`block` is the config's, and counts only for FP8."""
    given, counts, is_transposed = shards.given(layer), shards.stacked(layer), _is_transposed(shards, layer)
    if len(set(counts.values())) > 1 or 0 in counts.values():
        raise given.error(f"its tensors have these numbers of experts, expected one above 0: {counts}")

    def matrix(expert: int) -> Stored:
        tensors = shards.tensors(layer, expert)
        if is_transposed:
            tensors = {name: one.T if one.dim() == 2 else one for name, one in tensors.items()}
        halves = _halves(tensors, given.block("weight_block_size", block)[0] if block else None)
        return stacks.joined(given, {f"half {at}": reader(layer, half) for at, half in enumerate(halves)})

    return stacks.stacked(given, max(counts.values()), matrix)


def _is_transposed(shards: Shards, layer: str) -> bool:
    """Qwen3-VL has [E, H, 2I] and [E, I, H]. One shape cannot tell, but the two together do."""
    prefix, _, name = layer.rpartition(".")
    keys = [shards.keys(f"{prefix}.{one}").get("weight") for one in _PARTS]
    match [shards.shape(key) for key in keys if key and name in _PARTS]:
        case [[_, hidden, both], [_, inner, other]]:
            return (hidden, both) == (other, 2 * inner)
    return False


def _halves(tensors: dict[str, Tensor], block: int | None) -> list[dict[str, Tensor]]:
    """Gate and up apart, if the scales have a row more than the whole needs because each has blocks of its own."""
    weight, scales = tensors.get("weight"), tensors.get("scale_inv")
    if weight is None or scales is None or len(weight) % 2:
        return [tensors]
    rows = block or len(weight)
    if not cdiv(len(weight), rows) < len(scales) == 2 * cdiv(len(weight) // 2, rows):
        return [tensors]
    return [tensors | {"weight": own, "scale_inv": scale} for own, scale in zip(weight.chunk(2), scales.chunk(2))]
