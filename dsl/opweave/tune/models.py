"""The LoRA and quantized calls of a transformer's layers, from its Hugging Face config.json."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from ..errors import ArgumentError
from ..ops import quant_weights
from ..ops.built_in import BUILT_IN
from ..runtime.files import read_json
from ..schedules.choices import TYPICAL_ROWS
from ..testing import Case

_OPS = ("lora_linear", "add_lora")
_WITHOUT_ADAPTERS = [op.__name__ for op in quant_weights.LINEAR.values()]
_QUANTIZED = [*_WITHOUT_ADAPTERS, *(op.__name__ for op in quant_weights.LORA_LINEAR.values())]
_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}
_UNGATED = ("falcon", "gpt_neox", "nemotron", "persimmon", "phi", "starcoder2")  # their MLP has no gate projection
_MOST_DECODE_TOKENS = 256


def model_cases(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    ranks: Sequence[int] = (16,),
    tokens: Sequence[int] = TYPICAL_ROWS,
    tensor_parallel: int = 1,
    fused: bool = True,
    ops: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Case]:
    """Cases for one shard's qkv, o, gate_up and down projections. `config` is the file, its folder or its contents.

    Unless they are `fused`, q, k, v, gate and up are products of their own, as in transformers' models.
    By default there is one token count from each bucket. `settings` go to every case, as in `{"b": "transposed"}`.
    `ops` are lora_linear and add_lora, unless the model is quantized. For the quantized ops, G=-1 is one group a row.
    """
    for name, values in (("ranks", ranks), ("tokens", tokens), ("tensor_parallel", [tensor_parallel])):
        if not (isinstance(values, Sequence) and values and all(type(value) is int and value > 0 for value in values)):
            given = values[0] if name == "tensor_parallel" else values
            raise ArgumentError(f"{name} is {given!r}, expected whole numbers above 0")
    for name in set(ops or ()) - {*_OPS, *_QUANTIZED}:
        known = ", ".join([*_OPS, *_QUANTIZED])
        raise ArgumentError(f"ops holds {name!r}; a model's config gives the sizes of {known}")
    settings = dict(settings or {})
    for name in settings.keys() & {"T", "K", "N", "R", "S", "slices"}:
        raise ArgumentError(f"{name} comes from the model's config, ranks and tokens, so it cannot be given too")
    fields = _read(config)
    settings = {"F": settings.get("F") or fields.dtype()} | settings
    if ops is None and fields.values.get("quantization_config"):
        raise fields.error("quantization_config", "is set, so name the ops, as in linear_int4 G=128 W_SCALE=f16")
    whole, cases = list(_projections(fields, tensor_parallel)), []
    shapes = dict.fromkeys(whole if fused else [(width, (one,)) for width, slices in whole for one in slices])
    for name in _OPS if ops is None else ops:
        for rank, count, (width, slices) in product(ranks[: 1 if name in _WITHOUT_ADAPTERS else None], tokens, shapes):
            own = settings | ({"G": width} if settings.get("G") == -1 else {})
            if name in _WITHOUT_ADAPTERS:
                cases.append(Case(BUILT_IN[name], T=count, K=width, N=sum(slices), **own))
            else:
                sizes = {"T": count, "K": width, "slices": slices, "R": rank}
                cases += [Case(BUILT_IN[name], **sizes | batch | own) for batch in _batches(count)]
    return cases


def _batches(tokens: int) -> list[dict[str, Any]]:
    """Decode mixes a few adapters or many; prefill comes as one run of tokens for each."""
    if tokens > _MOST_DECODE_TOKENS:
        return [{"L": 8, "plan": "runs"}]
    return [{"L": adapters, "plan": "even"} for adapters in dict.fromkeys((min(tokens, 8), min(tokens, 32)))]


@dataclass(frozen=True)
class _Fields:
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


def _read(config: str | os.PathLike[str] | Mapping[str, Any]) -> _Fields:
    source, values = "config", config
    if not isinstance(config, Mapping):
        path = Path(config) / "config.json" if Path(config).is_dir() else Path(config)
        source, values = str(path), read_json(path)
    if not isinstance(values, Mapping):
        raise ArgumentError(f"{source} holds a {type(values).__name__}, expected an object with hidden_size")
    if "peft_type" in values:
        raise ArgumentError(f"{source} has peft_type, so it is an adapter's config; give its base model's")
    text = values.get("text_config")  # of a model that also takes images
    return _Fields(
        source, {**values, **{k: v for k, v in text.items() if v is not None}} if isinstance(text, Mapping) else values
    )


def _projections(fields: _Fields, shards: int) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Each one's input width and slices."""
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
