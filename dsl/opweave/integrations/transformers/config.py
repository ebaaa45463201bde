"""PEFT's adapter_config.json: which layers an adapter changes, and with what rank and scale."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...errors import ArgumentError

# They steer training, describe the file, or mean something only beside a field that is refused.
_HARMLESS = {
    "task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout", "fan_in_fan_out",
    "merge_weights", "megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config", "astra_config",
    "lora_ga_config", "runtime_config",
}  # fmt: skip
_CLASSIFIERS = ["classifier", "score", "pre_classifier"]
_HEADS = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ["qa_outputs"]}
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30


def _is_flag(value: Any) -> bool:
    return type(value) is bool


def _one_or_more(kind: type) -> Callable[[Any], bool]:
    return lambda value: all(type(one) is kind for one in _listed(value))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _by_layer(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(test, value.values()))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and _one_or_more(str)(value)


def _is_tokens(value: Any) -> bool:
    are_numbers = isinstance(value, list) and all(type(one) is int and 0 <= one < 2**31 for one in value)
    return are_numbers and len(set(value)) == len(value)


# Each field's default, its test, and what passes that.
_FIELDS: dict[str, tuple[Any, Callable[[Any], bool], str]] = {
    "peft_type": (None, lambda value: value == "LORA", '"LORA"'),
    "r": (8, _is_rank, "a whole number above 0"),
    "lora_alpha": (8, _is_number, "a number"),
    "rank_pattern": ({}, _by_layer(_is_rank), "an object of whole numbers above 0"),
    "alpha_pattern": ({}, _by_layer(_is_number), "an object of numbers"),
    "use_rslora": (False, _is_flag, "true or false"),
    "use_dora": (False, _is_flag, "true or false"),
    "lora_bias": (False, _is_flag, "true or false"),
    "target_modules": (None, _one_or_more(str), "a list of names, or a regular expression"),
    "target_parameters": ([], _is_names, "a list of names"),
    "modules_to_save": ([], _is_names, "a list of names"),
    "trainable_token_indices": (
        [],
        lambda value: _is_tokens(value) or _by_layer(_is_tokens)(value),
        "a list of token ids without repeats, or an object of those by layer",
    ),
    "ensure_weight_tying": (False, _is_flag, "true or false"),
    "exclude_modules": ([], _one_or_more(str), "a list of names, or a regular expression"),
    "layers_to_transform": ([], _one_or_more(int), "layer numbers"),
    "layers_pattern": ([], _one_or_more(str), "names"),
    "base_model_name_or_path": ("", lambda value: isinstance(value, str), "a name"),
    "bias": ("none", lambda value: value == "none", '"none": rows cannot have base biases of their own'),
    "init_lora_weights": (
        True,
        _KEEP_THE_BASE.__contains__,
        "one that leaves the base weights alone; PEFT can convert some others to plain LoRA when it saves them",
    ),
}


class Config:
    def __init__(self, path: Path | str, given: Any) -> None:
        """`path` is what errors start with."""
        self.path = path
        if not isinstance(given, dict):
            raise ArgumentError(f"{path} holds a {type(given).__name__}, expected an object with peft_type and r")
        self.given: dict[str, Any] = given
        if given.get("target_parameters") and given.get("target_modules") is None:
            given = given | {"target_modules": []}
        self._values = {name: self._checked(name, given) for name in _FIELDS}
        for name, value in given.items():
            if name not in _FIELDS and name not in _HARMLESS and (value or type(value) in (int, float)):
                raise self.error(name, f"is {value!r:.60}, which opweave does not implement")
        self.base_model: str = self._values["base_model_name_or_path"]
        self.has_dora: bool = self._values["use_dora"]
        self.has_bias: bool = self._values["lora_bias"]
        self.target_parameters: list[str] = self._values["target_parameters"]
        self.modules_to_save: list[str] = self._values["modules_to_save"]
        self.heads = _HEADS.get(str(given.get("task_type")), [])  # PEFT saves them without being asked
        self.tokens: list[int] | dict[str, list[int]] = self._values["trainable_token_indices"]
        self.keeps_ties: bool = self._values["ensure_weight_tying"]
        self.release = given.get("peft_version")

    def error(self, name: str, message: str) -> ArgumentError:
        return ArgumentError(f"{self.path}: {name} {message}")

    def _checked(self, name: str, given: Mapping[str, Any]) -> Any:
        default, test, expected = _FIELDS[name]
        value = given.get(name, default)
        if value is None and name not in ("r", "lora_alpha"):
            value = default
        if not test(value):
            raise self.error(name, f"is {f'{value!r:.60}' if name in given else 'missing'}, expected {expected}")
        return value

    @property
    def dropout(self) -> float:
        """Checked here, since only training reads it."""
        rate = self.given.get("lora_dropout") or 0
        if not (_is_number(rate) and 0 <= rate < 1):
            raise self.error("lora_dropout", f"is {rate!r:.60}, expected a number from 0 to below 1")
        return float(rate)

    def key(self, layer: str) -> str:
        """What `rank` and `scale` know a layer with one weight by."""
        return weight if self.targets_parameter(weight := f"{layer}.weight") else layer

    def rank(self, layer: str) -> int:
        return int(self._for_layer("rank_pattern", "r", layer))

    def scale(self, layer: str) -> float:
        rank, alpha = self.rank(layer), self._for_layer("alpha_pattern", "lora_alpha", layer)
        return float(alpha / (math.sqrt(rank) if self._values["use_rslora"] else rank))

    def targets(self, layer: str) -> bool:
        names, numbers = self._values["target_modules"], _listed(self._values["layers_to_transform"])
        if self._names("exclude_modules", layer) or not self._names("target_modules", layer):
            return False
        if any(f".{name}." in f".{layer}." for name in self.modules_to_save):
            return False
        if not numbers or isinstance(names, str) or layer in names:
            return True
        lists = [rf"(?:.*?\.)??{name}" for name in _listed(self._values["layers_pattern"]) if name] or [r".*?\.[^.]*"]
        places = (self._match("layers_pattern", rf"{start}\.(?P<number>\d+)\..*", layer) for start in lists)
        return next((int(place["number"]) in numbers for place in places if place), False)

    def targets_parameter(self, parameter: str) -> bool:
        """The fields that narrow `target_modules` do not narrow these."""
        return ends_with_any(parameter, self.target_parameters)

    @property
    def lists_its_targets(self) -> bool:
        """PEFT spells "all-linear" out when it saves, but other trainers may not."""
        return str(self._values["target_modules"]).lower() != "all-linear"

    def _names(self, field: str, layer: str) -> bool:
        names = self._values[field]
        return bool(self._match(field, names, layer)) if isinstance(names, str) else ends_with_any(layer, names)

    def _for_layer(self, field: str, otherwise: str, layer: str) -> Any:
        values = (value for key, value in self._values[field].items() if self._match(field, rf"(.*\.)?({key})", layer))
        return next(values, self._values[otherwise])

    def _match(self, field: str, pattern: str, layer: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, layer)
        except re.error as error:
            raise self.error(field, f"holds a bad regular expression: {error.msg}") from None


def in_memory(caller: str, given: Any) -> Config:
    """From a mapping or PEFT's `LoraConfig`, as its file would have it."""
    given = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(given, Mapping):
        raise ArgumentError(f"{caller}: config is a {type(given).__name__}, expected a dict or PEFT's LoraConfig")
    fields = {"peft_type": "LORA"}
    for name, value in given.items():
        try:
            fields[str(name)] = json.loads(json.dumps(value, default=_as_a_list))
        except (TypeError, ValueError, RecursionError):
            raise ArgumentError(f"{caller}: {name} is {value!r:.60}, expected what a JSON file can hold") from None
    return Config(caller, fields)


def _as_a_list(value: object) -> list[Any]:
    if not isinstance(value, set | frozenset | range):
        raise TypeError
    return sorted(value)


def ends_with_any(layer: str, names: list[str]) -> bool:
    return f".{layer}".endswith(tuple(f".{name}" for name in names))
