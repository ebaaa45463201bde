"""A transformer's dtype and projections, from its Hugging Face config.json."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import ArgumentError
from ..runtime.files import read_json

_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_UNGATED = ("falcon", "gpt_neox", "nemotron", "persimmon", "phi", "starcoder2")  # their MLP has no gate projection


@dataclass(frozen=True)
class Fields:
    source: str
    values: Mapping[str, Any]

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
    text = values.get("text_config")  # of a model that also takes images
    return Fields(
        source, {**values, **{k: v for k, v in text.items() if v is not None}} if isinstance(text, Mapping) else values
    )


def projections(fields: Fields, shards: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The input width and the slices of one shard's qkv, o, gate_up and down."""
    if fields.values.get("kv_lora_rank"):
        raise fields.error(
            "kv_lora_rank", "is set, and latent attention has other projections; tune them by their sizes"
        )
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    if fields.values.get("head_dim") is None and hidden % heads:
        raise fields.error(
            "num_attention_heads", f"is {heads}, which does not divide hidden_size, and head_dim is missing"
        )
    head, key_heads = fields.size("head_dim", hidden // heads), fields.size("num_key_value_heads", heads)
    if heads % key_heads:
        raise fields.error("num_key_value_heads", f"is {key_heads}, which does not divide num_attention_heads")
    query = head * fields.share("num_attention_heads", heads, shards)
    # With more shards than key heads, each shard has a copy of one.
    key = head * (1 if shards % key_heads == 0 else fields.share("num_key_value_heads", key_heads, shards))
    inner = fields.share("intermediate_size", fields.size("intermediate_size"), shards)
    yield hidden, (query, key, key)
    yield query, (hidden,)
    yield hidden, (inner,) if fields.values.get("model_type") in _UNGATED else (inner, inner)
    yield inner, (hidden,)
