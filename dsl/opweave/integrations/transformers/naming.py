"""The names that layers had when an adapter was saved, and those that transformers gives them now."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel

from ...errors import ArgumentError

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def without_numbers(name: str) -> str:
    """The same for a layer in each of the model's blocks."""
    return _NUMBER.sub("*", name)


def numbered_as(name: str, other: str) -> str:
    """That name, in the block of the layer `other`."""
    numbers = iter(_NUMBER.findall(other))
    return _NUMBER.sub(lambda own: next(numbers, own[0]), name)


def names_today(path: Path, model: nn.Module, saved: Collection[str]) -> dict[str, str]:
    """For each saved name of a module. One that the model lacks under either name stays as it is."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if all(name in modules for name in saved) or not isinstance(model, PreTrainedModel):
        return {name: name for name in saved}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    mapping, weights = get_model_conversion_mapping(model), {f"{name}.weight": True for name in modules}
    renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
    converters = [one for one in mapping if isinstance(one, WeightConverter)]
    today: dict[str, str] = {}
    for name in saved:
        key, converted = rename_source_key(f"{name}.weight", renamings, converters, model.base_model_prefix, weights)
        if converted:
            raise ArgumentError(
                f"{path} has weights for {name}, which transformers has since fused, split or reordered into {key}; "
                "load the adapter with PEFT and save it again"
            )
        now = key.removesuffix(".weight") if key in weights else name
        if now in today.values():
            raise ArgumentError(f"{path} has weights for {now} under both an old name and a new one")
        today[name] = now
    return today
