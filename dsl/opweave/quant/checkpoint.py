"""One layer of a Hugging Face checkpoint folder, by its method of quantization."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from . import expert_layers, readers
from .given import Given, refusing_deep_nesting
from .shards import BESIDE_THE_WEIGHT, Shards, json_object
from .stored import Stored

Config = Mapping[str, Any]
_OLDER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_COMPRESSED_FORMATS = {
    "int": ("pack-quantized", "int-quantized", "naive-quantized"),
    "float": ("float-quantized", "naive-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
}
# The names that makers of FP8 files give one tensor. All of the scales multiply.
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight", "scale_inv")
_FP8_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
_USUAL_FP8_BLOCK = (128, 128)  # transformers' default


def read(folder: Path, layer: str, expert: int | None, device: torch.device | str) -> Stored:
    with refusing_deep_nesting(f"config.json or another JSON file in {folder}"):
        source, config, model = _config(folder)
        Given(str(source)).choice("quant_method", config.get("quant_method"), list(_METHODS))
        with Shards(folder, device) as shards:
            reader = partial(_matrix, shards, config)
            if layers := expert_layers.layers_of_experts(shards, model, layer):
                return expert_layers.from_layers(shards, reader, layer, layers, expert)
            if expert is None and shards.stacked(layer):
                block = config.get("weight_block_size", _USUAL_FP8_BLOCK)
                return expert_layers.from_stack(shards, reader, layer, block)
            return reader(layer, shards.tensors(layer, expert))


def _matrix(shards: Shards, config: Config, layer: str, tensors: dict[str, Tensor]) -> Stored:
    given, method = shards.given(layer), config["quant_method"]
    if tensors.keys() <= {"weight", *BESIDE_THE_WEIGHT} and (weight := tensors.get("weight")) is not None:
        raise given.error(f"it is not quantized: its weight is {weight.dtype}, with no scales")
    stored = _METHODS[method](given, config, tensors, layer)
    for name in sorted(tensors.keys() - set(BESIDE_THE_WEIGHT)):
        raise given.error(f"it has a tensor {name}, which opweave does not read for {method}")
    return stored


def _config(folder: Path) -> tuple[Path, Config, Config]:
    """The quantization's file and its config, and the language model's config."""
    older = [name for name in _OLDER_CONFIGS if (folder / name).is_file()]
    path = folder / "config.json"
    whole = json_object(path) if path.exists() or not older else {}
    model = text if isinstance(text := whole.get("text_config"), Mapping) else whole
    for holder in (whole, model):
        for name in ("quantization_config", "compression_config"):
            if holder.get(name):
                return path, Given(str(path)).mapping(name, holder[name]), model
    if not older:
        raise ArgumentError(f"{path} has no quantization_config")
    return folder / older[0], {"quant_method": _OLDER_CONFIGS[older[0]], **json_object(folder / older[0])}, model


def _take(tensors: dict[str, Tensor], *names: str) -> list[Tensor | None]:
    return [tensors.pop(name, None) for name in names]


def _matches(given: Given, pattern: str, layer: str) -> bool:
    try:
        return bool(re.match(pattern, layer))
    except re.error as error:
        raise given.error(f"the config's pattern {pattern!r} is not a regular expression: {error}") from None


def _gptq(given: Given, config: Config, tensors: dict[str, Tensor], layer: str) -> Stored:
    for pattern, changes in given.mapping("dynamic", config.get("dynamic") or {}).items():
        if not pattern.startswith("-:") and _matches(given, pattern.removeprefix("+:"), layer):
            config = {**config, **given.mapping(pattern, changes)}
            break
    kind = (
        "marlin"
        if config.get("is_marlin_format")
        else config.get("checkpoint_format") or config.get("format") or "gptq"
    )
    given.choice("checkpoint_format", kind, ("gptq", "gptq_v2"))
    qweight, qzeros, scales, g_idx = _take(tensors, "qweight", "qzeros", "scales", "g_idx")
    if config.get("desc_act") and g_idx is None and not config.get("static_groups") and config.get("group_size") != -1:
        raise given.error("g_idx is missing, and desc_act needs it")
    version = 1 + (kind == "gptq_v2")
    return readers.gptq(given, qweight, qzeros, scales, g_idx, config.get("bits"), version, config.get("group_size"))


def _awq(given: Given, config: Config, tensors: dict[str, Tensor], _: str) -> Stored:
    given.choice("bits", config.get("bits", config.get("w_bit")), [4])
    given.choice("version", str(config.get("version") or config.get("format") or "gemm").lower(), ["gemm"])
    qweight, qzeros, scales = _take(tensors, "qweight", "qzeros", "scales")
    return readers.awq(given, qweight, qzeros, scales, config.get("group_size", config.get("q_group_size")))


def _fp8(given: Given, config: Config, tensors: dict[str, Tensor], _: str) -> Stored:
    name, input_name = _name_in_use(given, tensors, _FP8_SCALES), _name_in_use(given, tensors, _FP8_INPUT_SCALES)
    weight, scale, input_scale = _take(tensors, "weight", name, input_name)
    if weight is not None and weight.dtype in readers.FP4_PAIRS:  # DeepSeek-V4's experts, whatever the config's block
        if input_scale is not None:
            raise given.error(f"it has {input_name}, which opweave does not read for FP4 weights")
        return readers.mxfp4_pairs(given, weight, scale, name)
    block = config.get("weight_block_size", _USUAL_FP8_BLOCK if readers.has_blocks(weight, scale) else None)
    stored = readers.fp8(given, weight, scale, block and given.block("weight_block_size", block), name)
    return readers.with_input_scale(given, stored, input_scale, input_name)


def _name_in_use(given: Given, tensors: Mapping[str, Tensor], names: tuple[str, ...]) -> str:
    found = [name for name in names if name in tensors]
    if len(found) > 1:
        raise given.error(f"it has both {found[0]} and {found[1]}, which are names for one tensor")
    return (found or names)[0]


def _mxfp4(given: Given, _: Config, tensors: dict[str, Tensor], __: str) -> Stored:
    blocks, scales = _take(tensors, "blocks", "scales")
    return readers.mxfp4(given, blocks, scales)


def _compressed_group(given: Given, config: Config, layer: str) -> Config:
    """compressed-tensors ranks the targets: the layer's own name, then patterns as they sort, then its class.

    A target that several groups list belongs to the last.
    """
    by_target: dict[str, Config] = {}
    for name, group in given.mapping("config_groups", config.get("config_groups")).items():
        targets = given.mapping(name, group).get("targets") or []
        if not (isinstance(targets, list) and all(isinstance(target, str) for target in targets)):
            raise given.error(f"the targets of {name} are {targets!r:.40}, expected a list of names")
        by_target |= dict.fromkeys(targets, group)
    patterns = sorted(one for one in by_target if one.startswith("re:") and _matches(given, one[3:], layer))
    for target in (layer, *patterns, "Linear"):
        if target in by_target:
            return by_target[target]
    raise given.error("it is a target of none of the config_groups")


def _compressed(given: Given, config: Config, tensors: dict[str, Tensor], layer: str) -> Stored:
    group = _compressed_group(given, config, layer)
    weights = given.mapping("weights", group.get("weights"))
    given.choice("type", kind := weights.get("type", "int"), list(_COMPRESSED_FORMATS))
    given.choice("format", group.get("format") or config.get("format"), _COMPRESSED_FORMATS[kind])
    given.choice("strategy", weights.get("strategy") or "group", ("tensor", "channel", "group", "block"))
    sparsity = given.mapping("sparsity_config", config.get("sparsity_config") or {})
    given.choice("sparsity_config's format", sparsity.get("format", "dense"), ["dense"])
    if config.get("transform_config"):
        raise given.error("the config has a transform_config, and opweave applies no transforms")
    input_scale, input_zero = _take(tensors, "input_scale", "input_zero_point")
    if input_zero is not None and input_zero.float().any():
        raise given.error("input_zero_point is not 0, and opweave reads only symmetric input scales")
    if input_scale is not None:
        given.choice(
            "input_activations' type",
            given.mapping("input_activations", group.get("input_activations")).get("type", "int"),
            [kind],
        )
    name = "weight_packed" if "weight_packed" in tensors else "weight"
    weight, scale, zeros, shape, g_idx = _take(
        tensors, name, "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"
    )
    if zeros is None and kind == "int" and not weights.get("symmetric", True):
        raise given.error("weight_zero_point is missing, and the weights are not symmetric")
    sizes = weights.get("num_bits"), weights.get("group_size"), weights.get("block_structure")
    return readers.with_input_scale(
        given, readers.compressed_tensors(given, weight, scale, zeros, shape, g_idx, *sizes), input_scale
    )


_METHODS = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed, "fp8": _fp8, "mxfp8": _fp8, "mxfp4": _mxfp4}
