"""The weights of its own that a new adapter starts with, which are the model's."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .config import Config, ends_with_any
from .layers import Layer
from .own_reading import Whole
from .own_rows import TOKENS, table_of
from .vocabulary import is_inside, saved_modules, tied_layers, token_layers, vocabulary_layers


def with_heads_and_ties(config: Config, model: nn.Module, layers: Mapping[str, Layer]) -> Config:
    """`modules_to_save` with the task's head, and with all tied layers if it has one and they are to stay tied."""
    modules = [name for name, _ in model.named_modules()]

    def is_known(end: str) -> bool:
        return any(ends_with_any(name, [end]) for name in modules)

    for end in (end for end in config.modules_to_save if not (is_known(end) or end in config.heads)):
        raise config.error("modules_to_save", f"holds {end!r}, and no module's name ends in that")
    if config.heads and not any(map(is_known, config.heads)) and not config.modules_to_save:
        raise config.error("task_type", f"trains a head, and this model has no {' or '.join(config.heads)}")
    names = [*config.modules_to_save, *filter(is_known, config.heads)]
    tied = tied_layers(model, layers) if config.keeps_ties else []
    if any(ends_with_any(name, names) for name in tied):
        names += [name for name in tied if not ends_with_any(name, names)]
        for name in (name for name in tied if getattr(layers[name].module, "bias", None) is not None):
            raise config.error("ensure_weight_tying", f"is true, and PEFT would drop the bias of {name}")
    return Config(config.path, config.given | {"modules_to_save": [*dict.fromkeys(names)]}) if names else config


def initial_tensors(config: Config, model: nn.Module, layers: Mapping[str, Layer]) -> list[Whole]:
    found = [
        Whole.of(key, tensor)
        for name in saved_modules(config, model, layers)
        for key, tensor in model.get_submodule(name).state_dict(prefix=f"{name}.").items()
    ]
    for source, tokens in dict(token_layers(config, model, layers).values()).items():
        if max(tokens) >= len(table := table_of(layers[source])):
            raise config.error(
                "trainable_token_indices",
                f"holds {max(tokens)}, and {source} has {len(table)} tokens; call model.resize_token_embeddings "
                "before Adapters(model)",
            )
        found.append(Whole.of(f"{source}.{TOKENS}", table[tokens]))
    return found


def embedding_tensors(
    keys: Collection[str], fields: dict[str, Any], model: nn.Module, layers: Mapping[str, Layer]
) -> dict[str, Tensor]:
    """The model's embeddings and head, where PEFT's wrappers put them in an adapter with those keys."""
    config, found = Config("save", fields), dict[str, Tensor]()
    saved, tokens = saved_modules(config, model, layers), token_layers(config, model, layers)
    for name in (name for names in vocabulary_layers(model, layers) for name in names):
        if not any(is_inside(name, holder) for holder in saved):
            prefix = f"base_model.model.{name}."
            prefix += "base_layer." * any(key.startswith(f"{prefix}lora_") for key in keys)
            prefix += "token_adapter.base_layer." * (name in tokens)
            found |= layers[name].module.state_dict(prefix=prefix)
    return {key: one.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, one in found.items()}
