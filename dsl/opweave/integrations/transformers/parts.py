"""Checks that an adapter's file has the tensors that its config and the model call for, and reads one layer's."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...errors import ArgumentError
from .config import Config
from .layers import Layer, Lookup
from .slots import Weights

ROWS_AT_ONCE = 4096  # of a base weight, which bounds the scratch


def check_parts(
    path: Path, layer: str, parts: Mapping[str, Tensor], shapes: Mapping[str, list[int]], wrong_rank: str
) -> None:
    """`wrong_rank` is the cause to give where the rank's axis alone differs."""
    for part in sorted(shapes.keys() ^ parts.keys()):
        raise ArgumentError(f"{path} {'lacks' if part in shapes else 'has an unexpected'} {layer}.{part}")
    for part, shape in shapes.items():
        if not parts[part].is_floating_point():
            raise ArgumentError(f"{path}: {layer}.{part} is {parts[part].dtype}, expected floats")
        if (given := list(parts[part].shape)) != shape:
            axis = 0 if part.endswith("A") else 1
            is_rank = len(given) == len(shape) == 2 and given[1 - axis] == shape[1 - axis]
            cause = wrong_rank if is_rank else "the adapter was made for another model"
            raise ArgumentError(f"{path}: {layer}.{part} has shape {given}, expected {shape}: {cause}")


def missing_weights(path: Path, config: Config, field: str, name: str) -> ArgumentError:
    cause = "the adapter was made for another model, or was not saved whole"
    return config.error(field, f"takes in {name}, which has no weights in {path.name}: {cause}")


def check_extras(config: Config, layer: Layer) -> None:
    for field, is_set in (("use_dora", config.has_dora), ("lora_bias", config.has_bias)):
        if is_set and field not in layer.extras:
            raise config.error(field, f"is true, which opweave does not implement on a {type(layer.module).__name__}")


def layer_weights(
    path: Path, config: Config, layer: Layer, saved_as: str, parts: Mapping[str, Tensor], base: Tensor | None = None
) -> Weights:
    """`base` is the adapter's own weight, as [outputs, inputs], if it has one."""
    layer.check_weight()
    key, (outputs, inputs) = config.key(saved_as), (layer.outputs, layer.inputs) if base is None else base.shape
    rank, scale, infix = config.rank(key), config.scale(key), "embedding_" * isinstance(layer, Lookup)
    shapes = {f"lora_{infix}A": [rank, inputs], f"lora_{infix}B": [outputs, rank]}
    for field, part, is_set in (
        ("use_dora", "lora_magnitude_vector", config.has_dora),
        ("lora_bias", "lora_B.bias", config.has_bias),
    ):
        if is_set != (part in parts):
            raise config.error(
                field, f"is {str(is_set).lower()}, and {layer.name} has {'no' if is_set else 'a'} {part}"
            )
        shapes |= {part: [outputs]} if is_set else {}
    if (a := parts.get("lora_embedding_A")) is not None and a.dim() == 2 and a.shape[1] > inputs and base is None:
        raise ArgumentError(
            f"{path}: {layer.name} has LoRA for {a.shape[1]} tokens and the model has {inputs}, so the adapter was "
            f"made for another model, or needs model.resize_token_embeddings({a.shape[1]}) before Adapters(model)"
        )
    check_parts(path, layer.name, parts, shapes, f"r or rank_pattern gives it rank {rank}")

    moved = {part: parts[part].to(layer.device) for part in shapes}
    (a, b, *_), magnitudes, bias = moved.values(), moved.get("lora_magnitude_vector"), moved.get("lora_B.bias")
    return Weights(
        a.to(layer.dtype),
        b.to(layer.dtype),
        scale * layer.gain,
        None
        if magnitudes is None
        else magnitudes.float() / _norms(layer.matrix() if base is None else base, a, b, scale),
        None if bias is None else bias.to(layer.dtype),
    )


def _norms(base: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    pieces = zip(base.split(ROWS_AT_ONCE), b.split(ROWS_AT_ONCE))
    with torch.autocast(base.device.type, enabled=False):
        return torch.cat([torch.addmm(w.float(), up.float(), a.float(), alpha=scale).norm(dim=1) for w, up in pieces])
