"""A new adapter from the fields of PEFT's `LoraConfig`, as PEFT would have saved it before any training."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...errors import ArgumentError
from .config import Config, ends_with_any
from .expert_layers import Experts, Router
from .expert_reading import matrix_sizes, prefixes_of, targeted_stacks
from .layers import Layer, Lookup
from .own_creating import initial_tensors, with_heads_and_ties
from .own_reading import with_own_modules
from .stored import Stored
from .vocabulary import tied_layers

_CALLER = "create"
_NARROWING = "exclude_modules", "layers_to_transform", "layers_pattern"
_SAVED = (
    "r", "lora_alpha", "lora_dropout", "target_modules", "target_parameters", "use_rslora", "rank_pattern",
    "alpha_pattern", "init_lora_weights", "task_type", "fan_in_fan_out", "modules_to_save", "trainable_token_indices",
    "ensure_weight_tying",
)  # fmt: skip
_ONLY = {"bias": "none", "use_dora": False, "lora_bias": False, "inference_mode": False}
_OLD_MATRIX = re.compile(r"experts\.\*\.(\w+)\.weight")


def created(fields: Mapping[str, Any], model: nn.Module, layers: Mapping[str, Layer]) -> Stored:
    config = _resolved(with_heads_and_ties(_checked(fields), model, layers), model, layers)
    parts = {name: own for name, layer in layers.items() if (own := _initial(config, layer))}
    stored = Stored(Path(_CALLER), config, {name: name for name in parts}, parts)
    return with_own_modules(stored, initial_tensors(config, model, layers), model, layers, any_base=False)


def _checked(fields: Mapping[str, Any]) -> Config:
    given: dict[str, Any] = {"peft_type": "LORA"}
    for name, value in fields.items():
        if name in _SAVED or name in _NARROWING:
            is_listed = isinstance(value, set | frozenset | tuple | range)
            given[name] = (
                sorted(value, key=str) if is_listed else value.copy() if isinstance(value, dict | list) else value
            )
        elif name not in _ONLY or value != _ONLY[name]:
            known = ", ".join((*_SAVED, *_NARROWING))
            raise ArgumentError(f"{_CALLER}: opweave does not train with {name}={value!r:.60}; it takes {known}")
    config = Config(_CALLER, given)
    for name, is_right, expected in (
        (
            "init_lora_weights",
            given.get("init_lora_weights", True) in (True, False, "gaussian"),
            'a bool or "gaussian"',
        ),
        ("task_type", isinstance(given.get("task_type"), str | None), "a string"),
        ("fan_in_fan_out", isinstance(given.get("fan_in_fan_out", False), bool), "a bool"),
    ):
        if not is_right:
            raise config.error(name, f"is {given[name]!r:.60}, expected {expected}")
    return config


def _resolved(config: Config, model: nn.Module, layers: Mapping[str, Layer]) -> Config:
    """With its targets spelled out, since the servers take no pattern."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    old_names, modules = _old_matrices(model, layers), [name for name, _ in model.named_modules() if name]
    former = {
        f"{name}.{old}": f"{name}.{stack}"
        for name, layer in layers.items()
        if isinstance(layer, Experts)
        for old, stack in old_names.items()
    }
    routers = {name: f"{name}.weight" for name, layer in layers.items() if isinstance(layer, Router)}
    if not config.lists_its_targets:
        linear = [
            name
            for name, one in layers.items()
            if not isinstance(one, Lookup | Experts | Router) and one.module is not head
        ]
        ends = {name.rpartition(".")[2] for name in (*linear, *former, *(routers if former else ()))}
        config = Config(_CALLER, config.given | {"target_modules": sorted(ends)})
        modules = [name for name in modules if name in layers and layers[name].module is not head]
    _check_targets(config, [*modules, *former], layers)
    # A stack's own name may be that of a former matrix, as down_proj is.
    stacks = {stack for name, stack in former.items() if config.targets(name)}
    for name in (name for name, stack in former.items() if stack in stacks and not config.targets(name)):
        raise config.error("target_modules", f"leaves out {name}, which is fused with a matrix that it takes in")
    chosen = [name for name in modules if config.targets(name)]
    if config.keeps_ties and not set(tied := tied_layers(model, layers)).isdisjoint(chosen):
        chosen += [name for name in tied if name not in chosen]
    weights = stacks | {routers[name] for name in chosen if name in routers}
    for name in (name for name in chosen if name not in layers or isinstance(layers[name], Experts)):
        kind = type(model.get_submodule(name)).__name__
        raise config.error(
            "target_modules", f"takes in {name}, and a {kind} is no linear layer, router or token embedding"
        )
    given = {name: value for name, value in config.given.items() if name not in _NARROWING}
    everything = [name for name, _ in model.named_modules()]
    given["target_modules"] = _shortest([name for name in chosen if name not in routers], [*everything, *former], 1)
    all_weights = [f"{name}.{own}" for name, layer in layers.items() for own in layer.parameter_names]
    if weights := weights | set(filter(config.targets_parameter, all_weights)):
        given["target_parameters"] = _shortest(weights, all_weights, 2)
    if not (given["target_modules"] or weights):
        raise config.error("target_modules", "and the fields that narrow it take in no layer of this model")
    if any(stack.endswith(".gate_up_proj") for stack in stacks):  # as in PEFT, each half keeps its rank and scale
        for pattern, field in (("rank_pattern", "r"), ("alpha_pattern", "lora_alpha")):
            given[pattern] = (given.get(pattern) or {}) | {r".*\.gate_up_proj": 2 * given[field]}
    if (
        given.get("task_type") is None
        and isinstance(model, PreTrainedModel)
        and type(model).__name__.endswith("CausalLM")
    ):
        given["task_type"] = "CAUSAL_LM"
    base = str(getattr(model, "name_or_path", "")) or None
    return Config(_CALLER, given | {"base_model_name_or_path": base, "bias": "none"})


def _check_targets(config: Config, modules: Collection[str], layers: Mapping[str, Layer]) -> None:
    """PEFT passes over a misspelt name if another one matches."""
    named = config.given["target_modules"]
    for target in named if isinstance(named, list) else ():
        if not any(ends_with_any(name, [target]) for name in modules):
            raise config.error("target_modules", f"holds {target!r}, and no layer's name ends in that")
    weights = [
        f"{name}.{own}" for name, one in layers.items() if not isinstance(one, Lookup) for own in one.parameter_names
    ]
    for target in config.target_parameters:
        if not any(ends_with_any(name, [target]) for name in weights):
            expected = "a stack of experts, or the weight of a router or a linear layer"
            raise config.error("target_parameters", f"holds {target!r}, expected the end of the name of {expected}")


def _old_matrices(model: nn.Module, layers: Mapping[str, Layer]) -> dict[str, str]:
    """The stack for each linear layer that an expert had in transformers 4. PEFT takes those names as targets."""
    if not (isinstance(model, PreTrainedModel) and any(isinstance(one, Experts) for one in layers.values())):
        return {}
    from transformers.conversion_mapping import get_model_conversion_mapping

    return {
        found[1]: conversion.target_patterns[0].rpartition(".")[2]
        for conversion in get_model_conversion_mapping(model)
        for found in map(_OLD_MATRIX.search, conversion.source_patterns)
        if found
    }


def _shortest(chosen: Collection[str], names: Collection[str], words: int) -> list[str]:
    """Their last words where those take in no other of the names, and otherwise in full."""
    ends = {name: ".".join(name.split(".")[-words:]) for name in (*names, *chosen)}
    shared = {ends[name] for name in set(names).difference(chosen)}
    return sorted({name if ends[name] in shared else ends[name] for name in chosen})


def _initial(config: Config, layer: Layer) -> dict[str, Tensor]:
    """Drawn on the CPU, so that a seed gives the same adapter on any device."""
    way = config.given.get("init_lora_weights", True)

    def uniform(rows: int, columns: int) -> Tensor:
        """As `nn.Linear` starts."""
        return _zeros(rows, columns).uniform_(-(columns**-0.5), columns**-0.5)

    def pair(prefix: str, rank: int, outputs: int, inputs: int, experts: int = 1) -> dict[str, Tensor]:
        rows = rank * experts
        a = _zeros(rows, inputs).normal_(std=1 / rank) if way == "gaussian" else uniform(rows, inputs)
        return {f"{prefix}lora_A": a, f"{prefix}lora_B": _zeros(outputs, rows) if way else uniform(outputs, rows)}

    if isinstance(layer, Experts):
        keys, parts = targeted_stacks(config, layer, layer.name), dict[str, Tensor]()
        for role, prefix in prefixes_of(keys).items():
            parts |= pair(prefix, config.rank(keys[role]), *matrix_sizes(layer, role), layer.count)
        return parts
    if (key := config.key(layer.name)) == layer.name and not config.targets(key):
        return {}
    if not isinstance(layer, Lookup):
        return pair("", config.rank(key), layer.outputs, layer.inputs)
    a, b = _zeros(config.rank(key), layer.inputs), _zeros(layer.outputs, config.rank(key)).normal_()
    return {"lora_embedding_A": a if way else a.normal_(), "lora_embedding_B": b}


def _zeros(rows: int, columns: int) -> Tensor:
    return torch.zeros(rows, columns, dtype=torch.float32, device="cpu")
