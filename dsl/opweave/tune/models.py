"""The LoRA and quantized calls of a transformer's layers, from its Hugging Face config.json."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from ..errors import ArgumentError
from ..ops import quant_weights
from ..ops.built_in import BUILT_IN
from ..schedules.choices import TYPICAL_ROWS
from ..testing import Case
from .model_config import read_config
from .projections import projections

_OPS = ("lora_linear", "add_lora")
_WITHOUT_ADAPTERS = [op.__name__ for op in quant_weights.LINEAR.values()]
_QUANTIZED = [*_WITHOUT_ADAPTERS, *(op.__name__ for op in quant_weights.LORA_LINEAR.values())]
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
    """Cases for one shard of the language model's linear layers. `config` is the file, its folder or its contents.

    Layers such as q, k and v are `fused` into one product, as in the servers, or else are as in transformers' model.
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
    fields = read_config(config)
    settings = {"F": settings.get("F") or fields.dtype()} | settings
    if ops is None and fields.values.get("quantization_config"):
        raise fields.error("quantization_config", "is set, so name the ops, as in linear_int4 G=128 W_SCALE=f16")
    found, cases = projections(fields, tensor_parallel), []
    unfused = [(one.width, (columns,)) for one in found for columns in one.layers]
    shapes = dict.fromkeys([(one.width, one.slices) for one in found] if fused else unfused)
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
