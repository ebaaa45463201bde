"""The names of a model's weights in a checkpoint's files, which are not always those of its parameters."""

from __future__ import annotations

import re
from collections.abc import Collection

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

OF_AN_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)")


class SavedNames:
    def __init__(self, model: PreTrainedModel, weights: Collection[str], key_mapping: dict[str, str] | None) -> None:
        mapping = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
        self._converters = [one for one in mapping if isinstance(one, WeightConverter)]
        self._prefix, self._weights = model.base_model_prefix, dict.fromkeys(weights, True)

    def parameter(self, key: str) -> tuple[str | None, list[object]]:
        """The one that a saved tensor goes into, and transformers' operations on the way."""
        for renamings, converters in (self._renamings, self._converters), ([], []):
            name, pattern = rename_source_key(key, renamings, converters, self._prefix, self._weights)
            if name in self._weights:
                return name, next((list(one.operations) for one in converters if pattern in one.source_patterns), [])
        return None, []


def only_stack(operations: Collection[object]) -> bool:
    """Whether they stack the experts' matrices and join gate to up, as `QuantWeight.from_checkpoint` does."""
    return all(
        type(one) in (MergeModulelist, Concatenate) and getattr(one, "dim", None) == (type(one) is Concatenate)
        for one in operations
    )


def as_saved(model: PreTrainedModel, name: str, shape: torch.Size) -> dict[str, torch.Size]:
    """The tensors that transformers would save for a parameter."""
    saved = revert_weight_conversion(model, {name: torch.empty(shape, device="meta")})
    return {key: tensor.shape for key, tensor in saved.items()}
