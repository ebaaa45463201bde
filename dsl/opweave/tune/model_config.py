"""A transformer's Hugging Face config.json, with errors that name its fields."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import ArgumentError
from ..runtime.files import read_json

_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}


@dataclass(frozen=True, eq=False)
class Fields:
    source: str
    whole: Mapping[str, Any]

    @cached_property
    def values(self) -> Mapping[str, Any]:
        """The language model's, where the model also takes images."""
        text = self.whole.get("text_config")
        own = {name: value for name, value in text.items() if value is not None} if isinstance(text, Mapping) else {}
        return {**self.whole, **own}

    def error(self, name: str, message: str) -> ArgumentError:
        return ArgumentError(f"{self.source}: {name} {message}")

    def size(self, name: str, default: int | None = None) -> int:
        value = default if self.values.get(name) is None else self.values[name]
        if value is None:
            raise self.error(name, "is missing")
        if type(value) is not int or value < 1:
            raise self.error(name, f"is {value!r:.40}, expected a whole number above 0")
        return value

    def share(self, name: str, size: int, shards: int) -> int:
        if size % shards:
            raise self.error(name, f"is {size}, which the tensor-parallel size {shards} does not divide")
        return size // shards

    def dtype(self) -> str:
        name = "dtype" if self.values.get("dtype") else "torch_dtype"
        if (value := self.values.get(name)) is None:
            raise self.error("dtype", "is missing, as is torch_dtype; give it as F=bf16")
        if str(value) not in _DTYPES:
            raise self.error(name, f"is {value!r:.40}, expected {' or '.join(_DTYPES)}")
        return _DTYPES[value]


def read_config(config: str | os.PathLike[str] | Mapping[str, Any]) -> Fields:
    source, values = "config", config
    if not isinstance(config, Mapping):
        path = Path(config) / "config.json" if Path(config).is_dir() else Path(config)
        source, values = str(path), read_json(path)
    if not isinstance(values, Mapping):
        raise ArgumentError(f"{source} holds a {type(values).__name__}, expected an object with hidden_size")
    if "peft_type" in values:
        raise ArgumentError(f"{source} has peft_type, so it is an adapter's config; give its base model's")
    return Fields(source, values)
