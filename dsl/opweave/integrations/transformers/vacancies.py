"""The parameters of an empty model that a checkpoint has quantized. transformers loads the rest around them."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ...errors import ArgumentError
from ...quant import QuantWarning, QuantWeight
from ...quant.checkpoint import Checkpoint, quantized_layers
from ...quant.shards import Shards
from .experts import activation_of, has_stacks, stack_names
from .naming import without_numbers
from .quant_experts import QuantExperts
from .quant_linear import QuantLinear
from .quantized import plain_linears
from .saved_names import OF_AN_EXPERT, SavedNames, only_stack

_CACHE_SCALES = r"\.(q|k|v|kv|prob)_(scale|zero_point)$"  # the KV cache stays in the model's dtype


@dataclass
class _Vacancy:
    source: str  # as `Checkpoint.read` takes it
    layers: list[str] = field(default_factory=list)  # in the files


class Vacancies:
    def __init__(self, checkpoint: Checkpoint, shards: Shards, key_mapping: dict[str, str] | None) -> None:
        self._checkpoint, self._shards, self._key_mapping = checkpoint, shards, key_mapping
        self._layers = quantized_layers(shards)
        self._vacancies: dict[str, _Vacancy] = {}  # by parameter
        self._linears: set[str] = set()

    def open(self, model: PreTrainedModel) -> None:
        """A buffer of its packed size stands for each, so that `device_map` can plan with it."""
        weights = {name for name, one in model.named_parameters(remove_duplicate=False) if one.is_floating_point()}
        names, self._linears = SavedNames(model, weights, self._key_mapping), set(plain_linears(model))
        for layer in self._layers:
            self._place(model, names, layer)
        if not self._vacancies:
            raise ArgumentError(f"{self._shards.folder} has no quantized weight that a {type(model).__name__} takes")
        tied = model.all_tied_weights_keys
        for name, vacancy in self._vacancies.items():
            owner, _, own = name.rpartition(".")
            module, given = model.get_submodule(owner), self._shards.given(vacancy.source)
            for other in (other for other, source in tied.items() if source == name and other not in self._vacancies):
                raise given.error(f"it is quantized, and {other} is tied to it; opweave ties only dense weights")
            if module.get_parameter(own).dim() > 2:
                if not (has_stacks(module) and own in stack_names(module)):
                    raise given.error(f"opweave cannot run the experts of a {type(module).__name__}")
                activation_of(module, "load this checkpoint with transformers")
            self._check_biases(module, own, vacancy)
        for name, vacancy in self._vacancies.items():
            tied.pop(name, None)
            self._vacate(model, name, sum(map(self._shards.nbytes, vacancy.layers)))
        owners = {without_numbers(name.rpartition(".")[0] + ".") for name in self._vacancies}
        taken = {"^" + re.escape(owner).replace(r"\*", r"\d+") for owner in owners}
        known = model._keys_to_ignore_on_load_unexpected
        kind: Any = set if isinstance(known, set) else list  # by transformers' version
        model._keys_to_ignore_on_load_unexpected = kind([*(known or ()), *taken, _CACHE_SCALES])

    def _place(self, model: PreTrainedModel, names: SavedNames, layer: str) -> None:
        """One that the model lacks is left for transformers to report."""
        name, operations = names.parameter(layer)  # a stack of experts is a parameter itself
        source = layer
        if name is None:
            name, operations = names.parameter(f"{layer}.weight")
            if name and operations:
                if not ((expert := OF_AN_EXPERT.fullmatch(layer)) and only_stack(operations)):
                    cause = f"transformers fuses, splits or reorders it into {name}"
                    raise self._shards.given(layer).error(f"{cause}, which opweave cannot do to a quantized weight")
                source = f"{expert[1]}.{name.rpartition('.')[2]}"
        if name:
            self._vacancies.setdefault(name, _Vacancy(source)).layers.append(layer)

    def _check_biases(self, module: nn.Module, own: str, vacancy: _Vacancy) -> None:
        """GPTQ's makers saved zeros for layers that have none."""
        if getattr(module, "bias" if own == "weight" else f"{own}_bias", None) is None:
            for key in filter(None, (self._shards.keys(layer).get("bias") for layer in vacancy.layers)):
                if self._shards.tensor(key).any():
                    raise ArgumentError(f"{self._shards.folder} has {key}, and by its config that layer has no bias")

    def _vacate(self, model: PreTrainedModel, name: str, nbytes: int) -> None:
        owner, _, own = name.rpartition(".")
        module = model.get_submodule(owner)
        empty = torch.empty_like(module.get_parameter(own), device="meta")  # models' initializers still write to it
        delattr(module, own)
        setattr(module, own, empty)
        module.register_buffer(_room(own), torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)

    def fill(self, model: PreTrainedModel) -> None:
        decoded: dict[str, None] = {}
        for owner, names in groupby(sorted(self._vacancies), lambda name: name.rpartition(".")[0]):
            module = model.get_submodule(owner)
            weights = {name.rpartition(".")[2]: self._read(module, name) for name in names}
            if owner in self._linears:
                _replace(model, owner, QuantLinear(owner, module, weights["weight"]))
            elif has_stacks(module):
                _replace(model, owner, QuantExperts(module, weights))
            else:
                for own, weight in weights.items():
                    dense = weight.dequantize(getattr(module, own).dtype)
                    setattr(module, own, nn.Parameter(dense))
                    decoded[without_numbers(f"{owner}.{own}")] = None
        if decoded:
            message = f"these weights are in no plain linear layer, and were decoded to dense: {', '.join(decoded)}"
            warnings.warn(message, QuantWarning, stacklevel=3)

    def _read(self, module: nn.Module, name: str) -> QuantWeight:
        own, source = name.rpartition(".")[2], self._vacancies[name].source
        self._shards.device = module.get_buffer(_room(own)).device
        delattr(module, _room(own))
        weight, empty = QuantWeight(self._checkpoint.read(self._shards, source)), getattr(module, own)
        assert isinstance(empty, Tensor)
        is_transposed = isinstance(module, Conv1D) or (empty.dim() > 2 and module.is_transposed)
        if weight.shape != (wanted := (empty.mT if is_transposed else empty).shape):
            raise self._shards.given(source).error(
                f"it has shape {list(weight.shape)}, and by the config it has {list(wanted)}"
            )
        return weight


def _room(parameter: str) -> str:
    return f"_room_for_{parameter}"


def _replace(model: PreTrainedModel, name: str, layer: nn.Module) -> None:
    if hook := getattr(model.get_submodule(name), "_hf_hook", None):  # it brings inputs from another device
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    model.set_submodule(name, layer.eval())
