"""Checks that an adapter's file has the tensors that its config and the model call for."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ...errors import ArgumentError
from .config import Config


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
