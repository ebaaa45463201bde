"""From an adapter's files to each layer's weights, checked against the model and ready to copy into a slot."""

from __future__ import annotations

import operator
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ...runtime.files import read_json
from . import files
from .config import Config
from .expert_layers import Experts
from .expert_reading import check_no_expert_is_missing, expert_weights
from .expert_slots import ExpertWeights
from .layers import Layer, Lookup
from .naming import names_today, without_numbers
from .parts import check_parts, missing_weights
from .pool import Adapter
from .slots import Weights

# Between a layer and its part may stand nested wrappers, or one expert and its matrix.
_PART = re.compile(
    r"(?P<layer>.+?)\.(?P<inner>(?:base_layer\.)*|(?<=\.experts\.)\d+\.\w+\.)"
    r"(?P<part>lora_(?:A|B|embedding_A|embedding_B|magnitude_vector))(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)
_NORM_ROWS = 4096  # at a time, which bounds DoRA's scratch


@dataclass(frozen=True)
class Stored:
    """An adapter as PEFT keeps it."""

    path: Path  # of the weights
    config: Config
    saved_as: Mapping[str, str]  # the file's name for each layer
    parts: Mapping[str, Mapping[str, Tensor]]  # by that name


def read_stored(
    source: str | os.PathLike[str], model: nn.Module, layers: Mapping[str, Layer], any_base: bool,
    hub_options: Mapping[str, Any],
) -> Stored:  # fmt: skip
    path = files.find(source, files.CONFIG, hub_options)
    config = Config(path, read_json(path))
    if not any_base:
        _check_base_name(config, str(getattr(model, "name_or_path", "")))
    path, parts = files.find(source, files.WEIGHTS, hub_options), defaultdict[str, dict[str, Tensor]](dict)
    others = {}
    for key, tensor in files.read_tensors(path).items():
        if found := _PART.fullmatch(key := key.removeprefix("base_model.model.")):
            parts[found["layer"]][f"{found['inner']}{found['part']}{found['bias'] or ''}"] = tensor.detach()
        else:
            others[key] = tensor
    holders = {key: key.replace(".base_layer.", ".").rpartition(".") for key in others}
    today = names_today(path, model, dict.fromkeys([*parts, *(module for module, _, _ in holders.values())]))
    saved_as = {today[name]: name for name in parts}
    _check_layers(path, config, model, layers, saved_as)
    for key, (module, dot, parameter) in holders.items():
        _check_base_tensor(path, model, key, f"{today[module]}{dot}{parameter}", others[key])
    return Stored(path, config, saved_as, parts)


def adapter_of(stored: Stored, layers: Mapping[str, Layer]) -> Adapter:
    path, config, saved_as, parts = stored.path, stored.config, stored.saved_as, stored.parts
    adapter: dict[str, Weights | ExpertWeights] = {}
    for name, saved in saved_as.items():
        _check_extras(config, layer := layers[name])
        read: Any = expert_weights if isinstance(layer, Experts) else _weights
        adapter[name] = read(path, config, layer, saved, parts[saved])
    check_no_expert_is_missing(path, config, layers, saved_as, parts)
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
                else f"that {type(module).__name__} is no linear layer, router or token embedding that sees whole "
                "rows, nor experts that take an experts_implementation"
            )
            raise ArgumentError(f"{path} has weights for {name}, and {cause}")
    parameters = [f"{name}.{own}" for name, layer in layers.items() for own in layer.parameter_names]
    parameters += [f"{saved}.{own}" for name, saved in saved_as.items() for own in layers[name].parameter_names]
    if config.target_parameters and not any(map(config.targets_parameter, parameters)):
        raise config.error("target_parameters", f"is {config.target_parameters!r:.200}, and no layer has such a weight")
    # Under today's names the config may take in layers that it did not mean, so only the adapted ones' siblings count.
    kinds = None if all(map(operator.eq, saved_as, saved_as.values())) else set(map(without_numbers, saved_as))
    for name, layer in layers.items():
        field, is_experts = _targeting(config, layer, name), isinstance(layer, Experts)
        if name in saved_as:
            if config.lists_its_targets and not (is_experts or field or _targeting(config, layer, saved_as[name])):
                raise config.error(
                    "target_modules", f"and the fields that narrow it leave out {name}, which has weights"
                )
        elif field and (kinds is None or without_numbers(name) in kinds):
            raise missing_weights(path, config, field, name)


def _targeting(config: Config, layer: Layer, name: str) -> str | None:
    """The field that takes in a layer under that name."""
    if any(config.targets_parameter(f"{name}.{own}") for own in layer.parameter_names):
        return "target_parameters"
    is_a_module = config.lists_its_targets and not isinstance(layer, Experts) and config.targets(name)
    return "target_modules" if is_a_module else None


def _check_extras(config: Config, layer: Layer) -> None:
    for field, is_set in (("use_dora", config.has_dora), ("lora_bias", config.has_bias)):
        if is_set and field not in layer.extras:
            raise config.error(field, f"is true, which opweave does not implement on a {type(layer.module).__name__}")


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
    layer.check_weight()
    key = config.key(saved_as)
    rank, scale, infix = config.rank(key), config.scale(key), "embedding_" * isinstance(layer, Lookup)
    shapes = {f"lora_{infix}A": [rank, layer.inputs], f"lora_{infix}B": [layer.outputs, rank]}
    for field, part, is_set in (
        ("use_dora", "lora_magnitude_vector", config.has_dora),
        ("lora_bias", "lora_B.bias", config.has_bias),
    ):
        if is_set != (part in parts):
            raise config.error(
                field, f"is {str(is_set).lower()}, and {layer.name} has {'no' if is_set else 'a'} {part}"
            )
        shapes |= {part: [layer.outputs]} if is_set else {}
    check_parts(path, layer.name, parts, shapes, f"r or rank_pattern gives it rank {rank}")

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
