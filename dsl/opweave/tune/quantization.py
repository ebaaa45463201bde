"""The format of a model's experts, from its config's `quantization_config`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..quant.methods import MODELOPT_NVFP4
from .model_config import Fields

FP8_IN_BLOCKS = {"B": 128, "G": 128, "W_SCALE": "f32"}


class Format(NamedTuple):
    scheme: str
    settings: Mapping[str, Any] = {}  # of both stacks, by the names of one


def format_of(fields: Fields) -> Format | None:
    """None is one that has no built-in op for stacks, or that the config does not tell in full."""
    config: Any = fields.values.get("quantization_config")
    match config:
        case {"quant_method": "mxfp4"}:
            return Format("mxfp4")
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(depth)]}:
            return Format("fp8", FP8_IN_BLOCKS | {"B": rows, "G": depth})
        case {"quant_method": "gptq" | "awq" as method, "bits": 4, "group_size": int(group)}:
            is_symmetric = config.get("sym", True) if method == "gptq" else not config.get("zero_point", True)
            return _int4(group, is_symmetric, W_SCALE="f16")
        case {"quant_method": "bitsandbytes", "load_in_4bit": True}:
            return Format("nf4", {"W_SCALE": "f32"})
        case {"quant_method": "modelopt", "quant_algo": algorithm} if algorithm in MODELOPT_NVFP4:
            return Format("nvfp4")
        case {"quant_method": "compressed-tensors", "config_groups": {**groups}} if len(groups) == 1:
            return _of_compressed_tensors(*groups.values())
    return None if config else Format("dense")


def _of_compressed_tensors(group: object) -> Format | None:
    match group:
        case {"weights": {"type": "int", "num_bits": 4} as weights}:
            return _int4(weights.get("group_size") or -1, weights.get("symmetric", True))
        case {"weights": {"type": "float", "num_bits": 4, "group_size": 32}}:
            return Format("mxfp4")
        case {"weights": {"type": "float", "num_bits": 4, "group_size": 16}}:
            return Format("nvfp4")
        case {"weights": {"type": "float", "num_bits": 8, "block_structure": [int(rows), int(depth)]}}:
            return Format("fp8", FP8_IN_BLOCKS | {"B": rows, "G": depth})
    return None


def _int4(group: int, is_symmetric: object, **others: str) -> Format:
    return Format("int4", {"G": group, **others} | ({} if is_symmetric else {"zeros": "given"}))
