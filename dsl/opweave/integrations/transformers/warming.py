"""Compiles and loads every kernel that the layers can need, by running one of each kind at each count of tokens."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ... import lora
from ...errors import ArgumentError
from ...runtime.backend import compile_units
from ...runtime.op import current_overrides, program_for, target_on
from ...runtime.variants import first_of_each_program
from ...schedules.choices import BUCKET_LIMITS, NO_OVERRIDES
from .expert_layers import Experts, Router
from .layers import Layer, Lookup, Product
from .passes import Context, Pass
from .quant_module import QuantModule
from .slots import Slots

_COUNTS = 1, *(limit + 1 for limit in BUCKET_LIMITS)  # the fewest tokens of each program


@dataclass(frozen=True)
class _Part:
    """A layer, or the block around experts, since only that knows the dtypes and layouts of its router's choices."""

    module: nn.Module
    layer: Layer
    is_adapted: bool
    has_our_base: bool


def warm(model: nn.Module, layers: Mapping[str, Layer], context: Context, start: Callable[[], Pass], most: int) -> None:
    """`start` gives a pass without adapters."""
    parts, choices = _distinct_parts(model, layers), _choices(model)
    with torch.no_grad():
        _compile_together([one.layer for one in parts], [count for count in _COUNTS if count <= most])
        for part in parts:
            for x in _inputs(part, most, choices):
                for run in [start()] * part.is_adapted + [None] * part.has_our_base:
                    with context.inside(run):
                        part.module(x)


def _distinct_parts(model: nn.Module, layers: Mapping[str, Layer]) -> list[_Part]:
    parts: dict[object, _Part] = {}
    for layer in layers.values():
        module, is_experts = layer.module, isinstance(layer, Experts)
        is_ours = is_experts and getattr(getattr(module, "config", None), "_experts_implementation", None) == "opweave"
        if not ((has_our_base := is_ours or isinstance(module, QuantModule)) or layer.slots):
            continue
        if isinstance(layer, Experts | Router):
            module = model.get_submodule(layer.name.rpartition(".")[0])
            try:
                inspect.signature(module.forward).bind(None)
            except TypeError:
                kind = type(module).__name__
                raise ArgumentError(f"warm: {layer.name} is in a {kind}, which needs more than hidden states") from None
        weights = [(one.stride(), one.data_ptr() % 16) for one in module.parameters()]
        key = layer.kind, repr(module), layer.slots and layer.slots.shape, layer.device, *weights
        parts.setdefault(key, _Part(module, layer, layer.slots is not None, has_our_base))
    return list(parts.values())


def _choices(model: nn.Module) -> set[int]:
    """How many experts a token may take. Experts have kernels over tokens, and kernels over their choices."""
    names = "top_k", "num_experts_per_tok"
    holders = (holder for one in model.modules() for holder in (one, getattr(one, "config", None)))
    return {
        count for holder in holders for name in names if type(count := getattr(holder, name, None)) is int and count
    }


def _inputs(part: _Part, most: int, choices: set[int]) -> Iterator[Tensor]:
    layer, counts = part.layer, set(_COUNTS)
    if isinstance(layer, Experts):
        counts.update(*map(first_of_each_program, choices))
    for count in sorted(count for count in counts if count <= most):
        if isinstance(layer, Lookup):  # continuous batching gives 32-bit tokens
            yield from (torch.zeros(1, count, dtype=one, device=layer.device) for one in (torch.int32, torch.int64))
        else:
            yield torch.zeros(1, count, layer.inputs, dtype=layer.dtype, device=layer.device)


def _compile_together(layers: Sequence[Layer], counts: Sequence[int]) -> None:
    """The linear layers' kernels, which are most of them, on all cores."""
    overrides, sources = current_overrides() or NO_OVERRIDES, dict[Any, dict[str, None]]()
    for layer in layers:
        if isinstance(layer, Product) and isinstance(slots := layer.slots, Slots):
            target = target_on(layer.device, overrides)
            for count in counts:
                plan = lora.route(torch.full((count,), -1, dtype=torch.int32, device=layer.device), slots.shape.count)
                x = torch.empty(count, layer.inputs, dtype=layer.dtype, device=layer.device)
                units = program_for(*layer.call(x, slots, plan), target, overrides).units
                sources.setdefault(target, {}).update(dict.fromkeys(units))
    for target, own in sources.items():
        compile_units(own, target)
