"""From an adapter's files to each layer's weights, checked against the model and ready to copy into a slot."""

from __future__ import annotations

import operator
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ...runtime.files import read_json
from . import files
from .config import Config, in_memory
from .expert_layers import Experts
from .expert_reading import check_no_expert_is_missing, expert_weights
from .expert_slots import ExpertWeights
from .layers import Layer
from .naming import names_today, without_numbers
from .own_reading import Whole, with_own_modules
from .parts import check_extras, layer_weights, missing_weights
from .pool import Adapter
from .slots import Weights
from .stored import Stored
from .vocabulary import tied_layers

# Between a layer and its part may stand nested wrappers, or one expert and its matrix.
_PART = re.compile(
    r"(?P<layer>.+?)\.(?P<inner>(?:base_layer\.)*|(?<=\.experts\.)\d+\.\w+\.)"
    r"(?P<part>lora_(?:A|B|embedding_A|embedding_B|magnitude_vector))(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)


def read_stored(
    source: str | os.PathLike[str], model: nn.Module, layers: Mapping[str, Layer], any_base: bool,
    hub_options: Mapping[str, Any],
) -> Stored:  # fmt: skip
    path = files.find(source, files.CONFIG, hub_options)
    config = Config(path, read_json(path))
    if not any_base:
        _check_base_name(config, model)
    path = files.find(source, files.WEIGHTS, hub_options)
    return _stored(path, config, files.read_tensors(path), model, layers, any_base)


def given_stored(
    tensors: Mapping[Any, Any], fields: Any, model: nn.Module, layers: Mapping[str, Layer], any_base: bool
) -> Stored:
    config = in_memory("load", fields)
    if not any_base:
        _check_base_name(config, model)
    for key, one in tensors.items():
        is_plain = type(one) in (Tensor, nn.Parameter) and one.layout == torch.strided and not one.is_meta
        if not (isinstance(key, str) and is_plain):
            kind = f"{one.layout} {type(one).__name__} on {one.device}" if torch.is_tensor(one) else type(one).__name__
            raise ArgumentError(f"load: {key!r:.200} is a {kind}, expected whole dense tensors by their names")
    return _stored(Path("load: the state dict"), config, tensors, model, layers, any_base)


def _stored(
    path: Path, config: Config, tensors: Mapping[str, Tensor], model: nn.Module, layers: Mapping[str, Layer],
    any_base: bool,
) -> Stored:  # fmt: skip
    parts, others = defaultdict[str, dict[str, Tensor]](dict), list[Whole]()
    for key, tensor in tensors.items():
        if found := _PART.fullmatch(key := key.removeprefix("base_model.model.")):
            parts[found["layer"]][f"{found['inner']}{found['part']}{found['bias'] or ''}"] = tensor.detach()
        else:
            others.append(Whole.of(key, tensor.detach()))
    today = names_today(path, model, dict.fromkeys([*parts, *(one.module for one in others)]))
    saved_as = {today[name]: name for name in parts}
    _check_layers(path, config, model, layers, saved_as)
    others = [replace(one, module=today[one.module]) for one in others]
    return with_own_modules(Stored(path, config, saved_as, parts), others, model, layers, any_base)


def adapter_of(stored: Stored, layers: Mapping[str, Layer]) -> Adapter:
    path, config, saved_as, parts = stored.path, stored.config, stored.saved_as, stored.parts
    adapter: dict[str, Weights | ExpertWeights] = {}
    for name, saved in saved_as.items():
        check_extras(config, layer := layers[name])
        read: Any = expert_weights if isinstance(layer, Experts) else layer_weights
        adapter[name] = read(path, config, layer, saved, parts[saved])
    check_no_expert_is_missing(path, config, layers, saved_as, parts)
    are_finite = [weights.is_finite() for weights in adapter.values()]  # all are started before the first is awaited
    for name, is_finite in zip(adapter, are_finite):
        if not is_finite:
            raise ArgumentError(f"{path}: the weights for {name} hold NaN, or values beyond {layers[name].dtype}")
    return adapter


def _check_base_name(config: Config, model: nn.Module) -> None:
    """A folder's name says nothing, and a mirror has another owner."""
    own = str(getattr(model, "name_or_path", ""))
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
    tied = tied_layers(model, layers) if config.keeps_ties else []
    is_tie_targeted = any(config.targets(name) for name in tied)  # then PEFT takes in all of them
    for name, layer in layers.items():
        field, is_experts = _targeting(config, layer, name), isinstance(layer, Experts)
        if name in tied and is_tie_targeted:
            field = field or "ensure_weight_tying"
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
