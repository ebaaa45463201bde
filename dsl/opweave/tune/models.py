"""The LoRA, quantized and expert calls of a transformer's layers, from its Hugging Face config.json."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from ..errors import ArgumentError
from ..ops import quant_weights
from ..ops.built_in import BUILT_IN
from ..runtime.op import Op
from ..schedules.choices import TYPICAL_ROWS
from ..testing import Case
from . import expert_cases as experts
from .cells import MOST_DECODE_TOKENS
from .mixtures import mixtures
from .model_config import Fields, read_config
from .projections import projections
from .quantization import format_of

_OPS = ("lora_linear", "add_lora")
_WITHOUT_ADAPTERS = [op.__name__ for op in quant_weights.LINEAR.values()]
_QUANTIZED = [*_WITHOUT_ADAPTERS, *(op.__name__ for op in quant_weights.LORA_LINEAR.values())]
_OF_THE_MODEL = ("T", "K", "N", "R", "slices", "E", "ALL", "TOP", "H", "INNER", "UP", "all_experts", "shards")


def model_cases(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    ranks: Sequence[int] = (16,),
    tokens: Sequence[int] | None = None,
    tensor_parallel: int = 1,
    expert_parallel: int = 1,
    fused: bool = True,
    ops: Sequence[str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> list[Case]:
    """Cases for one shard of the language model's layers. `config` is the file, its folder or its contents.

    Layers such as q, k and v are `fused` into one product, as in the servers, or else all are as in transformers'
    model. The experts are dealt to `expert_parallel` of the `tensor_parallel` shards. By default there is one token
    count from each bucket. `settings` go to each op that has their names, as in `{"b": "transposed"}`.
    `ops` are lora_linear and add_lora, unless the model is quantized, and experts and experts_with_lora in the config's
    format. For the quantized ops, G=-1 is one group a row.
    """
    _check_counts(ranks=ranks, tokens=[1] if tokens is None else tokens)
    for name, value in (("tensor_parallel", tensor_parallel), ("expert_parallel", expert_parallel)):
        if type(value) is not int or value < 1:
            raise ArgumentError(f"{name} is {value!r}, expected a whole number above 0")
    for name in set(ops or ()) - set(known := [*_OPS, *_QUANTIZED, *experts.OPS]):
        raise ArgumentError(f"ops holds {name!r}; a model's config gives the sizes of {', '.join(known)}")
    settings = dict(settings or {})
    fields = read_config(config)
    wants_experts = ops is None or expert_parallel > 1 or bool(experts.OPS.keys() & set(ops))
    layers = mixtures(fields, tensor_parallel, expert_parallel) if wants_experts else []
    names = _usual_ops(fields, bool(layers)) if ops is None else ops
    linear = [BUILT_IN[name] for name in names if name not in experts.OPS]
    routed = [experts.op_for(name, fields) for name in names if name in experts.OPS]
    if routed and not layers:
        raise ArgumentError(f"{fields.source} has no experts that {routed[0][0].__name__} can run")
    for name in settings.keys() & {*_OF_THE_MODEL, *["S"] * (not routed)}:
        raise ArgumentError(f"{name} comes from the model's config, ranks and tokens, so it cannot be given too")
    settings = {"F": settings.get("F") or fields.dtype()} | settings
    shared_out = _shared_out(settings, [*linear, *(op for op, _ in routed)])
    cases: list[Case] = []
    found = projections(fields, tensor_parallel) if linear else []
    unfused = [(one.width, (columns,)) for one in found for columns in one.layers]
    shapes = list(dict.fromkeys([(one.width, one.slices) for one in found] if fused else unfused))
    for op in linear:
        own = {name: value for name, value in shared_out[op].items() if name != "S"}
        cases += _linear_cases(op, shapes, ranks, tokens or TYPICAL_ROWS, own)
    for (op, stored), layer in product(routed, layers):
        cases += experts.expert_cases(op, stored, layer, ranks, tokens, fused, shared_out[op])
    return cases


def _check_counts(**counts: Sequence[int]) -> None:
    for name, values in counts.items():
        if not (isinstance(values, Sequence) and values and all(type(value) is int and value > 0 for value in values)):
            raise ArgumentError(f"{name} is {values!r}, expected whole numbers above 0")


def _usual_ops(fields: Fields, has_experts: bool) -> Sequence[str]:
    of_experts = experts.PLAIN_OPS if has_experts else ()
    if not fields.values.get("quantization_config"):
        return *_OPS, *of_experts
    error = fields.error("quantization_config", "is set, so name the ops, as in linear_int4 G=128 W_SCALE=f16")
    if not (of_experts and format_of(fields)):
        raise error
    warnings.warn(f"{error}, for more than the experts", stacklevel=1)
    return of_experts


def _shared_out(settings: Mapping[str, Any], ops: Sequence[Op]) -> dict[Op, dict[str, Any]]:
    """A setting that no op has goes to all, so that the first one's case refuses it."""
    names = {}
    for op in ops:
        own = {one.name for one in (*op._spec.sizes, *op._spec.dtype_variables, *op._spec.parameters)}
        names[op] = own | {name for name in experts.OF_A_STACK if f"down_{name}" in own}
    known = set().union(*names.values())
    return {op: {name: value for name, value in settings.items() if name not in known - names[op]} for op in ops}


def _linear_cases(
    op: Op, shapes: Sequence[tuple[int, tuple[int, ...]]], ranks: Sequence[int], tokens: Sequence[int],
    settings: dict[str, Any],
) -> Iterator[Case]:  # fmt: skip
    has_lora = op.__name__ not in _WITHOUT_ADAPTERS
    for rank, count, (width, slices) in product(ranks if has_lora else ranks[:1], tokens, shapes):
        own = settings | ({"G": width} if settings.get("G") == -1 else {})
        if has_lora:
            sizes = {"T": count, "K": width, "slices": slices, "R": rank}
            yield from (Case(op, **sizes | batch | own) for batch in _batches(count))
        else:
            yield Case(op, T=count, K=width, N=sum(slices), **own)


def _batches(tokens: int) -> list[dict[str, Any]]:
    """Decode mixes a few adapters or many; prefill comes as one run of tokens for each."""
    if tokens > MOST_DECODE_TOKENS:
        return [{"L": 8, "plan": "runs"}]
    return [{"L": adapters, "plan": "even"} for adapters in dict.fromkeys((min(tokens, 8), min(tokens, 32)))]
