"""From an adapter's files to each layer's weights, checked against the model and ready to copy into a slot."""

from __future__ import annotations

import operator
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ...quant.given import refusing_deep_nesting
from . import files
from .config import Config
from .layers import Layer, Lookup
from .naming import names_today
from .slots import Weights

_PART = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")
_NORM_ROWS = 4096  # at a time, which bounds DoRA's scratch


def read_adapter(
    source: str | os.PathLike[str], model: nn.Module, layers: Mapping[str, Layer], any_base: bool,
    hub_options: Mapping[str, Any],
) -> dict[str, Weights]:  # fmt: skip
    with refusing_deep_nesting(f"{files.CONFIG[0]} in {source}"):
        return _read_adapter(source, model, layers, any_base, hub_options)


def _read_adapter(
    source: str | os.PathLike[str], model: nn.Module, layers: Mapping[str, Layer], any_base: bool,
    hub_options: Mapping[str, Any],
) -> dict[str, Weights]:  # fmt: skip
    config = Config(files.find(source, files.CONFIG, hub_options))
    if not any_base:
        _check_base_name(config, str(getattr(model, "name_or_path", "")))
    path, parts = files.find(source, files.WEIGHTS, hub_options), defaultdict[str, dict[str, Tensor]](dict)
    others = {}
    for key, tensor in files.read_tensors(path).items():
        if found := _PART.fullmatch(key := key.removeprefix("base_model.model.")):
            parts[found[1]][f"lora_{found[2]}{found[3] or ''}"] = tensor.detach()
        else:
            others[key] = tensor
    holders = {key: key.replace(".base_layer.", ".").rpartition(".") for key in others}
    today = names_today(path, model, dict.fromkeys([*parts, *(module for module, _, _ in holders.values())]))
    saved_as = {today[name]: name for name in parts}
    _check_layers(path, config, model, layers, saved_as)
    for key, (module, dot, parameter) in holders.items():
        _check_base_tensor(path, model, key, f"{today[module]}{dot}{parameter}", others[key])
    adapter = {name: _weights(path, config, layers[name], saved, parts[saved]) for name, saved in saved_as.items()}
    are_finite = [weights.is_finite() for weights in adapter.values()]  # all are started before the first is awaited
    for name, is_finite in zip(adapter, are_finite):
        if not is_finite:
            raise ArgumentError(f"{path}: the weights for {name} hold NaN, or values beyond {layers[name].dtype}")
    return adapter


def _check_base_name(config: Config, own: str) -> None:
    """A folder's name says nothing, and a mirror has another owner."""
    names = [config.base_model, own]
    if all(map(files.is_hub_id, names)) and len({Path(name).name.casefold() for name in names}) > 1:
        advice = "if they are meant to go together, pass any_base=True"
        raise config.error("base_model_name_or_path", f"is {config.base_model}, and this model is {own}; {advice}")


def _check_layers(
    path: Path, config: Config, model: nn.Module, layers: Mapping[str, Layer], saved_as: Mapping[str, str]
) -> None:
    if not saved_as:
        raise ArgumentError(f"{path} holds no LoRA weights")
    for name in saved_as:
        if name not in layers:
            module = dict(model.named_modules()).get(name)
            cause = (
                "this model has no such layer, so the adapter was made for another model"
                if module is None
                else f"that {type(module).__name__} is no linear layer or token embedding that sees whole rows"
            )
            raise ArgumentError(f"{path} has weights for {name}, and {cause}")
    # Under today's names the config may take in layers that it did not mean, so only the adapted ones' siblings count.
    kinds = None if all(map(operator.eq, saved_as, saved_as.values())) else set(map(_without_numbers, saved_as))
    for name in layers if config.lists_its_targets else ():
        if name in saved_as and not (config.targets(name) or config.targets(saved_as[name])):
            raise config.error("target_modules", f"and the fields that narrow it leave out {name}, which has weights")
        if name not in saved_as and config.targets(name) and (kinds is None or _without_numbers(name) in kinds):
            cause = "the adapter was made for another model, or was not saved whole"
            raise config.error("target_modules", f"takes in {name}, which has no weights in {path.name}: {cause}")


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _check_base_tensor(path: Path, model: nn.Module, key: str, name: str, saved: Tensor) -> None:
    """PEFT saves the embeddings beside their LoRA, in case they were resized or trained."""
    try:
        own = model.get_parameter(name)
    except AttributeError:
        raise ArgumentError(f"{path} holds {key}, which is neither LoRA nor a dense weight of this model") from None
    if own.shape != saved.shape:
        cause = "the adapter was made for another model, or added tokens"
        raise ArgumentError(f"{path}: {key} has shape {list(saved.shape)}, and the model's {list(own.shape)}: {cause}")
    for ours, theirs in zip(own.detach().split(_NORM_ROWS), saved.split(_NORM_ROWS)):
        if not torch.allclose(theirs.to(ours.device).float(), ours.float(), rtol=2**-7, atol=1e-7):  # either's rounding
            raise ArgumentError(
                f"{path}: {key} differs from the model's, and rows cannot have base weights of their own"
            )


def _weights(path: Path, config: Config, layer: Layer, saved_as: str, parts: Mapping[str, Tensor]) -> Weights:
    rank, scale, infix = config.rank(saved_as), config.scale(saved_as), "embedding_" * isinstance(layer, Lookup)
    shapes = {f"lora_{infix}A": [rank, layer.inputs], f"lora_{infix}B": [layer.outputs, rank]}
    for field, part, is_set in (
        ("use_dora", "lora_magnitude_vector", config.has_dora),
        ("lora_bias", "lora_B.bias", config.has_bias),
    ):
        if is_set != (part in parts):
            raise config.error(
                field, f"is {str(is_set).lower()}, and {layer.name} has {'no' if is_set else 'a'} {part}"
            )
        if is_set and field not in layer.extras:
            raise config.error(field, f"is true, which opweave does not implement on a {type(layer.module).__name__}")
        shapes |= {part: [layer.outputs]} if is_set else {}
    for part in sorted(shapes.keys() ^ parts.keys()):
        raise ArgumentError(f"{path} {'lacks' if part in shapes else 'has an unexpected'} {layer.name}.{part}")
    for part, shape in shapes.items():
        if not parts[part].is_floating_point():
            raise ArgumentError(f"{path}: {layer.name}.{part} is {parts[part].dtype}, expected floats")
        if (given := list(parts[part].shape)) != shape:
            axis = 0 if part.endswith("A") else 1
            is_rank = len(given) == len(shape) == 2 and given[1 - axis] == shape[1 - axis]
            cause = f"r or rank_pattern gives it rank {rank}" if is_rank else "the adapter was made for another model"
            raise ArgumentError(f"{path}: {layer.name}.{part} has shape {given}, expected {shape}: {cause}")

    moved = {part: parts[part].to(layer.device) for part in shapes}
    (a, b, *_), magnitudes, bias = moved.values(), moved.get("lora_magnitude_vector"), moved.get("lora_B.bias")
    return Weights(
        a.to(layer.dtype),
        b.to(layer.dtype),
        scale * layer.gain,
        None if magnitudes is None else magnitudes.float() / _norms(layer.matrix(), a, b, scale),
        None if bias is None else bias.to(layer.dtype),
    )


def _norms(base: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    pieces = zip(base.split(_NORM_ROWS), b.split(_NORM_ROWS))
    with torch.autocast(base.device.type, enabled=False):
        return torch.cat([torch.addmm(w.float(), up.float(), a.float(), alpha=scale).norm(dim=1) for w, up in pieces])
