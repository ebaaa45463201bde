"""What an adapter has in place of one of the model's modules: a whole copy, or some tokens' rows. They run in torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import Layer, Lookup
from .quant_linear import QuantLinear

Tensors = Mapping[str, Tensor]  # all of an adapter's, by key
Home = tuple[torch.device, torch.dtype]

# They would lead a copy's calls back to the model's module.
_BOUND = "forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "__getstate__", "__deepcopy__"


@dataclass(frozen=True)
class Width:
    """Of a head's result, or the length of a token embedding."""

    own: int
    models: int
    is_vocabulary: bool

    @property
    def least(self) -> int:
        """Losses and beam search count on the model's whole vocabulary."""
        return self.models if self.is_vocabulary else 0

    @property
    def fits_the_config(self) -> bool:
        return max(self.own, self.least) == self.models


@dataclass(frozen=True)
class Copy:
    """Of a module in `modules_to_save`."""

    module: nn.Module
    keys: Mapping[str, str]  # for each name in the module's state
    width: Width | None

    @property
    def device(self) -> torch.device:
        return next(iter(self.homes().values()))[0]

    def homes(self) -> dict[str, Home]:
        state = state_of(self.module)
        return {key: (state[name].device, state[name].dtype) for name, key in self.keys.items()}

    def bound(self, tensors: Tensors, is_trained: bool = False) -> Callable[..., Any]:
        return _BoundCopy(self.module, _copied(self.module, {name: tensors[key] for name, key in self.keys.items()}))


@dataclass(frozen=True)
class Replaced:
    """The keys of some tokens' rows."""

    rows: str
    tokens: str
    places: str  # for each token of the vocabulary, its place among these or -1
    padding: int | None  # the place of the padding token, which gets no gradient


@dataclass(frozen=True)
class Delta:
    """LoRA on a layer whose base weight is the adapter's own, and so does not fit the pool."""

    a: str
    b: str
    is_flipped: bool  # a tied head takes its embedding's matrices
    scale: float
    dropout: float
    column_scales: str | None
    bias: str | None


@dataclass(frozen=True)
class Rows:
    """Of a token embedding or a linear layer. Later ones win, and all other tokens keep the model's."""

    layer: Layer
    width: Width
    replaced: Sequence[Replaced]
    gain: float
    bias: str | None = None
    delta: Delta | None = None

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.layer.module
        return module

    @property
    def device(self) -> torch.device:
        return self.layer.device

    def homes(self) -> dict[str, Home]:
        keys = [self.bias, *(key for one in self.replaced for key in (one.rows, one.tokens, one.places))]
        if delta := self.delta:
            keys += [delta.a, delta.b, delta.column_scales, delta.bias]
        return {key: (self.layer.device, self.layer.dtype) for key in keys if key}

    def bound(self, tensors: Tensors, is_trained: bool = False) -> Callable[..., Any]:
        """It takes the layer's input and the model's result for that."""
        return (_BoundEmbedding if isinstance(self.layer, Lookup) else _BoundLinear)(self, tensors, is_trained)


OwnModule = Copy | Rows


@dataclass(frozen=True)
class OwnWeights:
    """An adapter's own modules, as they were read."""

    modules: dict[str, OwnModule] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    parameters: list[str] = field(default_factory=list)  # keys of tensors, which are those of PEFT's file
    buffers: list[str] = field(default_factory=list)  # likewise
    tied: dict[str, tuple[str, bool]] = field(default_factory=dict)  # other keys for those, and whether transposed
    embeddings: dict[str, Tensor] = field(default_factory=dict)  # the file's base weights, which nothing trains

    @property
    def layout(self) -> object:
        """All that a graph knows of them, besides their addresses."""
        return self.modules, {key: one.shape for key, one in self.tensors.items()}


def writes_to_the_cache(module: nn.Module) -> bool:
    """transformers tells such a module which of the cache's layers is its own."""
    return any(hasattr(one, "layer_idx") for one in module.modules())


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """As `state_dict`, but a quantized weight is not decoded: only its shape, dtype and device are right."""
    state: dict[str, Tensor] = {}
    for prefix, one in module.named_modules(remove_duplicate=False):
        buffers = {name: own for name, own in one._buffers.items() if name not in one._non_persistent_buffers_set}
        found = dict(one._parameters.items()) | buffers
        if isinstance(one, QuantLinear):
            shape = (one.in_features, one.out_features) if one.is_transposed else (one.out_features, one.in_features)
            found["weight"] = torch.empty((), dtype=one.dtype, device=one.packed.device).expand(shape)
        state |= {f"{prefix}.{name}".lstrip("."): own for name, own in found.items() if own is not None}
    return state


def _copied(module: nn.Module, tensors: Tensors, prefix: str = "") -> nn.Module:
    """It shares all but its state with the module."""
    if isinstance(module, QuantLinear):
        weight = tensors[f"{prefix}weight"]
        return _Dense(weight.T if module.is_transposed else weight, tensors.get(f"{prefix}bias")).train(module.training)
    made = object.__new__(type(module))
    vars(made).update({name: value for name, value in vars(module).items() if name not in _BOUND})
    vars(made).update(
        _parameters={name: tensors.get(prefix + name) for name in module._parameters},
        _buffers={name: tensors.get(prefix + name, own) for name, own in module._buffers.items()},
        _modules={
            name: None if own is None else _copied(own, tensors, f"{prefix}{name}.")
            for name, own in module._modules.items()
        },
    )
    return made


class _Dense(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight, self.bias)


class _BoundCopy:
    def __init__(self, original: nn.Module, copy: nn.Module) -> None:
        self._original, self._copy = original, copy

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self._copy.training != self._original.training:
            self._copy.train(self._original.training)
        return self._copy.forward(*arguments, **keywords)  # the module's hooks run around all rows


class _BoundRows:
    def __init__(self, rows: Rows, tensors: Tensors, is_trained: bool) -> None:
        self._rows, self._tensors, self._is_trained = rows, tensors, is_trained

    def _factors(self, delta: Delta) -> tuple[Tensor, Tensor]:
        a, b = self._tensors[delta.a], self._tensors[delta.b]
        return (b.T, a.T) if delta.is_flipped else (a, b)


class _BoundEmbedding(_BoundRows):
    def __call__(self, tokens: Tensor, y: Tensor) -> Tensor:
        rows, tensors = self._rows, self._tensors
        for one in rows.replaced:
            places = tensors[one.places][tokens]
            own = functional.embedding(places.clamp(min=0), tensors[one.rows], one.padding)
            y = torch.where(places[..., None] >= 0, own * rows.gain, y)
        if delta := rows.delta:
            (a, b), is_known = self._factors(delta), tokens < rows.width.own
            h = functional.embedding(tokens * is_known, a.T) * is_known[..., None]
            y = y + functional.linear(h, b) * delta.scale
            y = y * tensors[delta.column_scales] if delta.column_scales else y
        return y


class _BoundLinear(_BoundRows):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        rows, tensors = self._rows, self._tensors
        bias = tensors[rows.bias] if rows.bias else None
        if more := rows.width.own - y.shape[-1]:
            y = functional.pad(y, (0, more))
        for one in rows.replaced:
            tokens = tensors[one.tokens]
            own = functional.linear(x, tensors[one.rows], None if bias is None else bias[tokens])
            y = y.index_copy(-1, tokens, own.to(y.dtype))
        if delta := rows.delta:
            a, b = self._factors(delta)
            h = functional.linear(functional.dropout(x, delta.dropout, self._is_trained and rows.module.training), a)
            y = y + functional.linear(h, b, tensors[delta.bias] if delta.bias else None) * delta.scale
            if delta.column_scales:
                scales = tensors[delta.column_scales]
                y = y * scales if bias is None else (y - bias) * scales + bias
        return y
