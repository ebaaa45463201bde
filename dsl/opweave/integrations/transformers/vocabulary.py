"""The layers that have a row for each token, and which of them an adapter's config gives weights of its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from .config import Config, ends_with_any
from .layers import Foreign, Layer, Lookup, Product


def embedding_name(model: Any, layers: Mapping[str, Layer]) -> str | None:
    lookups = [layer for layer in layers.values() if isinstance(layer, Lookup)]
    try:
        own = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return lookups[0].name if len(lookups) == 1 else None
    return next((layer.name for layer in lookups if layer.module is own), None)


def head_of(model: nn.Module) -> nn.Module | None:
    head: nn.Module | None = getattr(model, "get_output_embeddings", lambda: None)()
    return head


def vocabulary_layers(model: nn.Module, layers: Mapping[str, Layer]) -> list[list[str]]:
    """Token embeddings and the head. Those that share a weight are in one list, the model's embedding first."""
    head, first, alike = head_of(model), embedding_name(model, layers), dict[int, list[str]]()
    for name in sorted(layers, key=lambda name: name != first):
        if isinstance(layer := layers[name], Lookup) or layer.module is head:
            alike.setdefault(id(layer.module._parameters.get("weight", layer)), []).append(name)
    return list(alike.values())


def tied_layers(model: nn.Module, layers: Mapping[str, Layer]) -> list[str]:
    """The embedding and those that share its weight, if any do."""
    first = embedding_name(model, layers)
    return next((names for names in vocabulary_layers(model, layers) if names[0] == first and names[1:]), [])


def saved_modules(
    config: Config, model: nn.Module, layers: Mapping[str, Layer], in_the_file: Collection[str] = ()
) -> list[str]:
    """The outermost that `modules_to_save` takes in. `in_the_file` are the modules that have tensors there.

    Earlier releases of PEFT let "norm" take in "input_layernorm", and left a task's head out of the config.
    """
    holders = {name[:at] for name in in_the_file for at, letter in enumerate(f"{name}.") if letter == "."}
    ends, tied = (*config.modules_to_save, *config.heads), tied_layers(model, layers) if config.keeps_ties else []
    if not ends:
        return []
    names = [name for name, _ in model.named_modules() if name]
    found = {
        name
        for name in names
        if ends_with_any(name, config.modules_to_save) or (name in holders and name.endswith(ends))
    }
    found |= set() if found.isdisjoint(tied) else set(tied)
    return [name for name in names if name in found and not any(is_inside(name, other) for other in found - {name})]


def is_inside(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def token_layers(config: Config, model: nn.Module, layers: Mapping[str, Layer]) -> dict[str, tuple[str, list[int]]]:
    """For each layer with trainable tokens, the layer that holds their rows, and the tokens."""
    field, first, named = "trainable_token_indices", embedding_name(model, layers), config.tokens
    if isinstance(named, list):
        if named and first is None:
            raise config.error(field, "is a list, and this model has no token embedding that takes adapters")
        named = {first: named} if first and named else {}
    found: dict[str, tuple[str, list[int]]] = {}
    for end, tokens in named.items():
        names = [name for name, one in layers.items() if isinstance(one, Lookup | Product | Foreign)]
        if not (names := [name for name in names if ends_with_any(name, [end])]):
            raise config.error(field, f"holds {end!r}, and no token embedding's or linear layer's name ends in that")
        found |= {name: (name, tokens) for name in names if tokens}
    if first in found and (tied := tied_layers(model, layers)):
        if all(found[name][1] == found[first][1] for name in tied if name in found):
            return found | dict.fromkeys(tied, found[first])
        if config.keeps_ties:
            raise config.error(field, f"gives {' and '.join(tied)} different tokens, and ensure_weight_tying ties them")
    return found
