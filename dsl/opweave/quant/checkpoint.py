"""The quantized layers of a Hugging Face checkpoint folder."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..errors import ArgumentError
from . import expert_layers
from .given import Given, refusing_deep_nesting
from .methods import METHODS, USUAL_FP8_BLOCK, Config
from .shards import BESIDE_THE_WEIGHT, Shards, json_object
from .stored import Stored

# Files that hold the settings where config.json does not, and their methods.
OLDER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
CONFIG_FIELDS = ("quantization_config", "compression_config")
_PACKED = {"qweight", "weight_packed", "blocks", "weight.absmax"}
_BYTES = ("F8_", "F4", "I8", "U8")


class NotQuantized(ArgumentError):
    """The folder's configs name no quantization."""


class Checkpoint:
    """Making one reads only the folder's configs."""

    def __init__(self, folder: Path) -> None:
        source, self._config, self._model = _config(folder)
        self._given = Given(str(source))
        self._given.choice("quant_method", self._config.get("quant_method"), list(METHODS))
        self._method = METHODS[self._config["quant_method"]]

    def check(self) -> None:
        """Refuses a config under which some layer could not be read."""
        self._method.check(self._given, self._config)

    def read(self, shards: Shards, layer: str, expert: int | None = None) -> Stored:
        reader = partial(self._matrix, shards)
        if layers := expert_layers.layers_of_experts(shards, self._model, layer):
            return expert_layers.from_layers(shards, reader, layer, layers, expert)
        if expert is None and shards.stacked(layer):
            block = self._config.get("weight_block_size", USUAL_FP8_BLOCK)
            return expert_layers.from_stack(shards, reader, layer, block)
        return reader(layer, shards.tensors(layer, expert))

    def _matrix(self, shards: Shards, layer: str, tensors: dict[str, Tensor]) -> Stored:
        given, method = shards.given(layer), self._config["quant_method"]
        if tensors.keys() <= {"weight", *BESIDE_THE_WEIGHT} and (weight := tensors.get("weight")) is not None:
            raise given.error(f"it is not quantized: its weight is {weight.dtype}, with no scales")
        stored = self._method.read(given, self._config, tensors, layer)
        for name in sorted(tensors.keys() - set(BESIDE_THE_WEIGHT)):
            raise given.error(f"it has a tensor {name}, which opweave does not read for {method}")
        return stored


def read(folder: Path, layer: str, expert: int | None, device: torch.device | str) -> Stored:
    with refusing_deep_nesting(f"config.json or another JSON file in {folder}"):
        checkpoint = Checkpoint(folder)
        with Shards(folder, device) as shards:
            return checkpoint.read(shards, layer, expert)


def quantized_layers(shards: Shards) -> list[str]:
    """By their tensors, since configs list what they skip in many ways. Matrices of bytes count, scaled or not."""

    def is_quantized(keys: Mapping[str, str]) -> bool:
        if keys.keys() & _PACKED or not (weight := keys.get("weight")):
            return bool(keys.keys() & _PACKED)
        return shards.dtype(weight).startswith(_BYTES) and len(shards.shape(weight)) > 1

    owned = {key for keys in shards.layers.values() if is_quantized(keys) for key in keys.values()}
    layers = dict.fromkeys([*shards.layers, *shards.all_keys])
    return [layer for layer in layers if layer not in owned and is_quantized(shards.keys(layer))]


def _config(folder: Path) -> tuple[Path, Config, Config]:
    """The quantization's file and its config, and the language model's config."""
    older = [name for name in OLDER_CONFIGS if (folder / name).is_file()]
    path = folder / "config.json"
    whole = json_object(path) if path.exists() or not older else {}
    model = text if isinstance(text := whole.get("text_config"), Mapping) else whole
    for holder in (whole, model):
        for name in CONFIG_FIELDS:
            if holder.get(name):
                return path, _flat(path, Given(str(path)).mapping(name, holder[name])), model
    if not older:
        raise NotQuantized(f"{path} has no quantization_config")
    path = folder / older[0]
    return path, _flat(path, {"quant_method": OLDER_CONFIGS[older[0]], **json_object(path)}), model


def _flat(path: Path, config: Config) -> Config:
    """ModelOpt may keep its settings one level down, and name no method."""
    config = {**config, **Given(str(path)).mapping("quantization", config.get("quantization", {}))}
    return {"quant_method": "modelopt", **config} if "quant_algo" in config else config
