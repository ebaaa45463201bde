"""A reader for each `quant_method` of a checkpoint's config. Each takes what it reads out of a layer's tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..ops.quant_weights import NV_GROUP
from . import nf4, readers
from .given import Given
from .stored import Stored

Config = Mapping[str, Any]
_COMPRESSED_FORMATS = {
    "int": ("pack-quantized", "int-quantized", "naive-quantized"),
    "float": ("float-quantized", "naive-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized", "mxfp8-quantized"),
}
# The names that makers of FP8 files give one tensor. All of the scales multiply.
_FP8_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight", "scale_inv")
_FP8_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
USUAL_FP8_BLOCK = (128, 128)  # transformers' default
MODELOPT_NVFP4, _MODELOPT_FP8 = ("NVFP4", "W4A16_NVFP4"), ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class Method(NamedTuple):
    read: Callable[[Given, Config, dict[str, Tensor], str], Stored]
    check: Callable[[Given, Config], object] = lambda *_: None  # refuses what the config alone tells, for any layer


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
    version = _gptq_version(given, config)
    qweight, qzeros, scales, g_idx = _take(tensors, "qweight", "qzeros", "scales", "g_idx")
    if config.get("desc_act") and g_idx is None and not config.get("static_groups") and config.get("group_size") != -1:
        raise given.error("g_idx is missing, and desc_act needs it")
    return readers.gptq(given, qweight, qzeros, scales, g_idx, config.get("bits"), version, config.get("group_size"))


def _gptq_version(given: Given, config: Config) -> int:
    named = config.get("checkpoint_format") or config.get("format") or "gptq"
    given.choice("checkpoint_format", "marlin" if config.get("is_marlin_format") else named, ("gptq", "gptq_v2"))
    given.choice("bits", config.get("bits"), readers.BITS)
    return 2 if named == "gptq_v2" else 1


def _check_awq(given: Given, config: Config) -> None:
    given.choice("bits", config.get("bits", config.get("w_bit")), [4])
    given.choice("version", str(config.get("version") or config.get("format") or "gemm").lower(), ["gemm"])


def _awq(given: Given, config: Config, tensors: dict[str, Tensor], _: str) -> Stored:
    _check_awq(given, config)
    qweight, qzeros, scales = _take(tensors, "qweight", "qzeros", "scales")
    return readers.awq(given, qweight, qzeros, scales, config.get("group_size", config.get("q_group_size")))


def _fp8(given: Given, config: Config, tensors: dict[str, Tensor], _: str) -> Stored:
    name, input_name = _name_in_use(given, tensors, _FP8_SCALES), _name_in_use(given, tensors, _FP8_INPUT_SCALES)
    weight, scale, input_scale = _take(tensors, "weight", name, input_name)
    if weight is not None and weight.dtype in readers.FP4_PAIRS:  # DeepSeek-V4's experts, whatever the config's block
        if input_scale is not None:
            raise given.error(f"it has {input_name}, which opweave does not read for FP4 weights")
        return readers.mxfp4_pairs(given, weight, scale, name)
    block = config.get("weight_block_size", USUAL_FP8_BLOCK if readers.has_blocks(weight, scale) else None)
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


def _check_compressed(given: Given, config: Config) -> None:
    for name, group in given.mapping("config_groups", config.get("config_groups")).items():
        if given.mapping(name, group).get("weights"):
            _compressed_weights(given, config, group)


def _compressed_weights(given: Given, config: Config, group: Config) -> Config:
    weights = given.mapping("weights", group.get("weights"))
    given.choice("type", kind := weights.get("type", "int"), list(_COMPRESSED_FORMATS))
    given.choice("format", group.get("format") or config.get("format"), _COMPRESSED_FORMATS[kind])
    given.choice(
        "strategy", weights.get("strategy") or "group", ("tensor", "channel", "group", "tensor_group", "block")
    )
    if weights.get("num_bits") is not None:
        given.choice("bits", weights["num_bits"], readers.BITS)
    sparsity = given.mapping("sparsity_config", config.get("sparsity_config") or {})
    given.choice("sparsity_config's format", sparsity.get("format", "dense"), ["dense"])
    if config.get("transform_config"):
        raise given.error("the config has a transform_config, and opweave applies no transforms")
    return weights


def _compressed(given: Given, config: Config, tensors: dict[str, Tensor], layer: str) -> Stored:
    group = _compressed_group(given, config, layer)
    weights = _compressed_weights(given, config, group)
    kind = weights.get("type", "int")
    if "weight_global_scale" in tensors:  # no kernel rounds its input to FP4
        tensors.pop("input_global_scale", None)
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
    if "weight_zero_point" not in tensors and kind == "int" and not weights.get("symmetric", True):
        raise given.error("weight_zero_point is missing, and the weights are not symmetric")
    weight, scale, zeros, shape, g_idx, whole = _take(
        tensors, name, "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx", "weight_global_scale"
    )
    sizes = weights.get("num_bits"), weights.get("group_size"), weights.get("block_structure")
    stored = readers.compressed_tensors(given, weight, scale, zeros, shape, g_idx, whole, *sizes)
    return readers.with_input_scale(given, stored, input_scale)


def _check_bitsandbytes(given: Given, config: Config) -> None:
    if config.get("load_in_8bit"):
        raise given.error("load_in_8bit is set, and opweave reads bitsandbytes' 4-bit weights, not LLM.int8()")


def _bitsandbytes(given: Given, config: Config, tensors: dict[str, Tensor], _: str) -> Stored:
    _check_bitsandbytes(given, config)
    return nf4.from_saved(given, tensors)


def _check_modelopt(given: Given, config: Config) -> None:
    is_mixed = config.get("quant_algo") == "MIXED_PRECISION"
    layers = given.mapping("quantized_layers", config.get("quantized_layers")) if is_mixed else {"the config": config}
    for name, own in layers.items():
        given.choice("quant_algo", given.mapping(name, own).get("quant_algo"), (*MODELOPT_NVFP4, *_MODELOPT_FP8))
        if own["quant_algo"] in MODELOPT_NVFP4:
            given.choice("group_size", own.get("group_size") or NV_GROUP, [NV_GROUP])


def _modelopt(given: Given, config: Config, tensors: dict[str, Tensor], layer: str) -> Stored:
    """With mixed precision the config names a layer or its parent, so the tensors tell which it has."""
    if config.get("quant_algo") != "MIXED_PRECISION":
        _check_modelopt(given, config)
    if "weight" in tensors and tensors["weight"].dtype not in readers.FP4_PAIRS:
        return _fp8(given, {"weight_block_size": None}, tensors, layer)
    weight, scale, whole, _ = _take(tensors, "weight", "weight_scale", "weight_scale_2", "input_scale")
    return readers.nvfp4(given, weight, scale, whole, "weight_scale_2")


METHODS = {
    "gptq": Method(_gptq, _gptq_version),
    "awq": Method(_awq, _check_awq),
    "compressed-tensors": Method(_compressed, _check_compressed),
    "fp8": Method(_fp8),
    "mxfp8": Method(_fp8),
    "mxfp4": Method(_mxfp4),
    "bitsandbytes": Method(_bitsandbytes, _check_bitsandbytes),
    "modelopt": Method(_modelopt, _check_modelopt),
}
