"""Added and trainable tokens: the rows in which an adapter's embeddings and head differ from the model's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...errors import ArgumentError
from .layers import Layer, Lookup
from .own_modules import Delta, OwnWeights, Replaced, Rows, Width
from .parts import ROWS_AT_ONCE, check_extras, layer_weights
from .stored import Stored

TOKENS = "token_adapter.trainable_tokens_delta"  # the rows themselves, whatever PEFT calls them


def differing_rows(saved: Tensor, own: Tensor) -> Tensor:
    """A flag for each of the saved rows. Either's rounding is no difference."""
    shared, flags = min(len(saved), len(own)), torch.ones(len(saved), dtype=torch.bool, device="cpu")
    for start in range(0, shared, ROWS_AT_ONCE):
        rows = slice(start, min(start + ROWS_AT_ONCE, shared))
        are_close = torch.isclose(saved[rows].to(own.device).float(), own[rows].detach().float(), rtol=2**-7, atol=1e-7)
        flags[rows] = ~are_close.reshape(len(are_close), -1).all(1).cpu()
    return flags


def table_of(layer: Layer) -> Tensor:
    """The model's weight, with a row for each token."""
    if isinstance(layer, Lookup):
        return layer.matrix().T
    layer.check_weight()
    return layer.matrix()


class RowsReader:
    """It fills `own`."""

    def __init__(self, stored: Stored, layers: Mapping[str, Layer], own: OwnWeights, head: nn.Module | None) -> None:
        self._stored, self._layers, self._own, self._head = stored, layers, own, head
        self._rows: dict[str, Rows] = {}
        self._has_own_base = False

    def add_all(self, name: str, key: str) -> None:
        """Of a token embedding in `modules_to_save`."""
        self._resize(name, count := len(self._own.tensors[key]))
        self._replace(name, key, torch.arange(count, device="cpu"))

    def add_base(
        self, names: Sequence[str], given: Mapping[str, Mapping[str, tuple[str, Tensor]]], any_base: bool
    ) -> None:
        """Of layers that share a weight. PEFT saves it whole, in case tokens were added."""
        path, weights = self._stored.path, [parts["weight"] for parts in given.values() if "weight" in parts]
        if not any(given.values()):
            return
        table = table_of(self._layers[names[0]])
        key, weight = weights[-1] if weights else (f"{names[0]}.weight", table)
        biases = {name: given[name]["bias"] for name in names if "bias" in given[name]}
        self._check_shape(key, weight, [len(weight) or 1 if weight.dim() else 1, table.shape[1]])
        differs = differing_rows(weight, table)
        for name, (bias_key, bias) in biases.items():
            if (models := getattr(self._layers[name].module, "bias", None)) is None:
                raise ArgumentError(f"{path} holds {bias_key}, and this model's {name} has no bias")
            self._check_shape(bias_key, bias, [len(weight)])
            differs |= differing_rows(bias, models)
        if differs[: len(table)].float().mean() > 0.5 and not any_base:
            raise ArgumentError(
                f"{path}: {key} differs from the model's in most rows, as if the adapter was made for another model; "
                "if it was trained whole, pass any_base=True"
            )
        self._own.embeddings.update(pair for parts in given.values() for pair in parts.values())
        if len(weight) == len(table) and not differs.any():
            return
        tokens, self._has_own_base = differs.nonzero()[:, 0], True
        self._own.tensors[rows := f"{names[0]}:base"] = weight[tokens.to(weight.device)]
        for name in names:
            self._resize(name, len(weight))
            if name in biases:
                self._own.tensors[f"{name}:bias"] = biases[name][1]
            if len(tokens):
                self._replace(name, rows, tokens)

    def add_tokens(self, name: str, tokens: Sequence[int], key: str, rows: Tensor) -> None:
        layer, known = self._layers[name], self._of(name).width
        self._check_shape(key, rows, [len(tokens), layer.outputs if isinstance(layer, Lookup) else layer.inputs])
        added = [token for token in tokens if token >= known.own]
        if added and not (known.is_vocabulary and max(added) - known.own < len(added)):
            raise self._stored.config.error(
                "trainable_token_indices",
                f"holds {max(added)}, and {name} has {known.own} tokens; call model.resize_token_embeddings before "
                "Adapters(model)",
            )
        if key not in self._own.tensors:
            self._own.tensors[key] = rows
            self._own.parameters.append(key)
        self._resize(name, known.own + len(added))
        self._replace(name, key, torch.tensor(tokens, device="cpu"))

    def finish(self, tied: Sequence[str]) -> None:
        """`tied` layers share one A and B."""
        tensors = self._own.tensors
        if not self._has_own_base:
            self._own.embeddings.clear()
        for name in () if self._rows.keys().isdisjoint(tied) else tied:
            self._of(name)
        for name in sorted(self._rows, key=lambda name: name not in tied[:1]):
            rows = self._rows[name]
            for one in rows.replaced:  # a tied head has its embedding's length
                tokens, length = tensors[one.tokens], max(rows.width.own, rows.width.models)
                places = torch.full((length,), -1, dtype=torch.int32, device="cpu")
                tensors[one.places] = places.index_copy(0, tokens, torch.arange(len(tokens), device="cpu").int())
            if (bias := getattr(rows.module, "bias", None)) is not None:
                bias = tensors.get(key := f"{name}:bias", bias.detach())
                tensors[key], rows = pad(bias, (0, rows.width.own - len(bias))), replace(rows, bias=key)
            if name in self._stored.saved_as:
                first = self._rows.get(tied[0]) if name in tied[1:] else None
                rows = replace(rows, delta=self._delta(rows, first.delta if first else None))
            self._own.modules[name] = self._rows[name] = rows

    def _delta(self, rows: Rows, shared: Delta | None) -> Delta:
        layer, config, tensors = rows.layer, self._stored.config, self._own.tensors
        parts, is_lookup = self._stored.parts[saved := self._stored.saved_as[layer.name]], isinstance(layer, Lookup)
        check_extras(config, layer)
        table = self._table(rows)
        weights = layer_weights(self._stored.path, config, layer, saved, parts, table.T if is_lookup else table)
        names = [f"lora_{'embedding_' * is_lookup}{letter}" for letter in "AB"]
        keys = [f"{saved}.{name}{'' if is_lookup else '.weight'}" for name in names]
        is_flipped = shared is not None and not is_lookup
        if shared:
            sources = (shared.b, shared.a) if is_flipped else (shared.a, shared.b)
            self._own.tied.update({key: (source, is_flipped) for key, source in zip(keys, sources)})
            keys = [shared.a, shared.b]
        else:
            tensors.update({key: parts[name] for key, name in zip(keys, names)})
            self._own.parameters.extend(keys)
        extras = {f"{layer.name}:column_scales": weights.column_scales, f"{layer.name}:lora_bias": weights.bias}
        tensors.update({key: one for key, one in extras.items() if one is not None})
        column_scales, bias = (key if key in tensors else None for key in extras)
        return Delta(keys[0], keys[1], is_flipped, weights.scale, config.dropout, column_scales, bias)

    def _table(self, rows: Rows) -> Tensor:
        """The adapter's whole weight. Only DoRA reads its values."""
        layer, length = rows.layer, rows.width.own
        if not self._stored.config.has_dora:
            return torch.empty(length, layer.outputs if isinstance(layer, Lookup) else layer.inputs, device="meta")
        table = pad(table_of(layer), (0, 0, 0, length - rows.width.models))
        for one in rows.replaced:
            tokens, values = self._own.tensors[one.tokens], self._own.tensors[one.rows]
            table = table.index_copy(0, tokens.to(table.device), values.to(table))
        return table

    def _of(self, name: str) -> Rows:
        if name not in self._rows:
            (layer := self._layers[name]).check_weight()
            count = layer.inputs if isinstance(layer, Lookup) else layer.outputs
            width = Width(count, count, is_vocabulary=isinstance(layer, Lookup) or layer.module is self._head)
            self._rows[name] = Rows(layer, width, (), layer.gain)
        return self._rows[name]

    def _resize(self, name: str, count: int) -> None:
        rows = self._of(name)
        self._rows[name] = replace(rows, width=replace(rows.width, own=count))

    def _replace(self, name: str, key: str, tokens: Tensor) -> None:
        rows, padding = self._of(name), getattr(self._layers[name].module, "padding_idx", None)
        place = None if padding is None else next(iter((tokens == padding).nonzero()[:, 0].tolist()), None)
        self._own.tensors[f"{key}:tokens"] = tokens
        replaced = Replaced(key, f"{key}:tokens", f"{key}:places", place)
        self._rows[name] = replace(rows, replaced=(*rows.replaced, replaced))

    def _check_shape(self, key: str, tensor: Tensor, shape: list[int]) -> None:
        path = self._stored.path
        if list(tensor.shape) != shape:
            cause = "the adapter was made for another model, or has another config"
            raise ArgumentError(f"{path}: {key} has shape {list(tensor.shape)}, expected {shape}: {cause}")
        if not tensor.is_floating_point():
            raise ArgumentError(f"{path}: {key} is {tensor.dtype}, expected floats")
