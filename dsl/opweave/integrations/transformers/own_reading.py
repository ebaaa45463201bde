"""From the tensors of an adapter's file that are not LoRA to its own modules, checked against the model."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...errors import ArgumentError
from .layers import Layer, Lookup
from .own_modules import Copy, OwnWeights, Width, state_of
from .own_rows import TOKENS, RowsReader, differing_rows
from .parts import missing_weights
from .quant_linear import QuantLinear
from .quant_module import QuantModule
from .stored import Stored
from .vocabulary import head_of, is_inside, saved_modules, tied_layers, token_layers, vocabulary_layers

_TOKENS = re.compile(rf"(.+)\.{re.escape(TOKENS)}(?:\.default)?")
_BASE = re.compile(r"\.(?:original_module|(?:token_adapter\.)?base_layer)(?=\.)")
_COPY = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)")
_FLOATS = torch.float32, torch.float16, torch.bfloat16


@dataclass(frozen=True)
class Whole:
    """A tensor that is no LoRA matrix. A plain one is a copy's if its module is saved, and else the base's."""

    key: str
    module: str
    part: str
    role: Literal["plain", "base", "tokens"]
    tensor: Tensor

    @staticmethod
    def of(key: str, tensor: Tensor) -> Whole:
        if found := _TOKENS.fullmatch(key):
            return Whole(f"{found[1]}.{TOKENS}", found[1], TOKENS, "tokens", tensor)
        key = _COPY.sub("", key)
        module, _, part = _BASE.sub("", key).rpartition(".")
        return Whole(key, module, part, "base" if _BASE.search(key) else "plain", tensor)

    @property
    def name(self) -> str:
        return f"{self.module}.{self.part}".lstrip(".")


def with_own_modules(
    stored: Stored, given: Sequence[Whole], model: nn.Module, layers: Mapping[str, Layer], any_base: bool
) -> Stored:
    path, config, own = stored.path, stored.config, OwnWeights()
    saved = saved_modules(config, model, layers, {one.module for one in given if one.role == "plain"})
    groups = vocabulary_layers(model, layers)
    tied = tied_layers(model, layers) if config.keeps_ties else []
    copies, tables = defaultdict[str, dict[str, Whole]](dict), defaultdict[str, dict[str, Whole]](dict)
    for one in (one for one in given if one.role != "tokens"):
        holder = next((name for name in saved if is_inside(one.module, name)), None)
        if holder and one.role == "plain":
            copies[holder][one.name.removeprefix(f"{holder}.")] = one
        elif one.part in ("weight", "bias") and any(one.module in names for names in groups):
            tables[one.module][one.part] = one
        elif not holder:
            _check_base_tensor(stored, model, one)
    for name, holder in ((name, holder) for name in stored.saved_as for holder in saved if is_inside(name, holder)):
        raise config.error("modules_to_save", f"takes in {holder}, and {path.name} has LoRA weights for {name} too")

    rows = RowsReader(stored, layers, own, head_of(model))
    for name in sorted(saved, key=lambda name: name not in tied[:1]):
        shared = copies[tied[0]].get("weight") if name in tied[1:] else None
        _add_copy(stored, model, own, name, copies[name], shared)
        if isinstance(layers.get(name), Lookup) and isinstance(copy := own.modules.pop(name), Copy):
            rows.add_all(name, copy.keys["weight"])
    for names in groups:
        if plain := [name for name in names if not any(is_inside(name, holder) for holder in saved)]:
            found = {name: {part: (one.key, one.tensor) for part, one in tables[name].items()} for name in names}
            rows.add_base(plain, found, any_base)
    tokens, deltas = token_layers(config, model, layers), {one.module: one for one in given if one.role == "tokens"}
    for name in deltas.keys() - tokens.keys():
        raise config.error("trainable_token_indices", f"leaves out {name}, which has trained tokens in {path.name}")
    for name, (source, ids) in tokens.items():
        if any(is_inside(name, holder) for holder in saved):
            raise config.error("trainable_token_indices", f"takes in {name}, and so does modules_to_save")
        if source not in deltas:
            raise missing_weights(path, config, "trainable_token_indices", source)
        rows.add_tokens(name, ids, deltas[source].key, deltas[source].tensor)
    tied = tied if all(name in stored.saved_as for name in tied) else []
    rows.finish(tied)
    _check_values(stored, own, layers)
    in_the_pool = {name: old for name, old in stored.saved_as.items() if name not in own.modules}
    return replace(stored, saved_as=in_the_pool, own=own, tied=[name for name in tied if name in in_the_pool])


def _add_copy(
    stored: Stored, model: nn.Module, own: OwnWeights, name: str, given: Mapping[str, Whole], shared: Whole | None
) -> None:
    """`shared` is the weight of the embedding that it is tied to."""
    path, module = stored.path, model.get_submodule(name)
    _check_can_be_copied(stored, name, module, state := state_of(module))
    if not state:
        return
    if not (given or shared):
        raise missing_weights(path, stored.config, "modules_to_save", name)
    if shared:  # PEFT's tied head has no bias
        given = {**given, "weight": replace(shared, key=given["weight"].key if "weight" in given else f"{name}.weight")}
        state = {part: one for part, one in state.items() if part in given}
    for part in sorted(state.keys() ^ given.keys()):
        raise ArgumentError(f"{path} {'lacks' if part in state else 'has an unexpected'} {name}.{part}")
    width, free = _width(model, module, state, given)
    buffers = {part for part, _ in module.named_buffers(remove_duplicate=False)}
    firsts = {id(state["weight"]): shared.key} if shared else {}
    for part, like in state.items():
        key, tensor = given[part].key, given[part].tensor
        shape = [width.own, *like.shape[1:]] if width and id(like) in free else list(like.shape)
        if list(tensor.shape) != shape:
            cause = "the adapter was made for another model"
            raise ArgumentError(f"{path}: {key} has shape {list(tensor.shape)}, expected {shape}: {cause}")
        if tensor.is_floating_point() != like.is_floating_point():
            raise ArgumentError(f"{path}: {key} is {tensor.dtype}, and the model's is {like.dtype}")
        if (first := firsts.setdefault(id(like), key)) != key:
            own.tied[key] = first, False
        else:
            own.tensors[key] = tensor
            (own.buffers if part in buffers else own.parameters).append(key)
    own.modules[name] = Copy(module, {part: firsts[id(like)] for part, like in state.items()}, width)


def _check_can_be_copied(stored: Stored, name: str, module: nn.Module, state: Mapping[str, Tensor]) -> None:
    is_dense = all(
        type(one) is nn.Parameter and one.dtype in _FLOATS and not one.is_meta for one in module.parameters()
    ) and not any(isinstance(one, QuantModule) and not isinstance(one, QuantLinear) for one in module.modules())
    for is_refused, cause in (
        (type(module).forward is nn.Module.forward, f"a {type(module).__name__} is never called; name what it holds"),
        (not is_dense, "it holds quantized experts, offloaded weights or another library's tensors"),
        (len({one.device for one in state.values()}) > 1, "it lies on several devices"),
    ):
        if is_refused:
            raise stored.config.error("modules_to_save", f"takes in {name}, and {cause}")


def _width(
    model: nn.Module, module: nn.Module, state: Mapping[str, Tensor], given: Mapping[str, Whole]
) -> tuple[Width | None, set[int]]:
    """Of a head or an embedding, with the ids of the tensors that have it as their first axis."""
    head, linears = (
        head_of(model),
        [one for one in model.modules() if isinstance(one, nn.Linear | QuantLinear | Conv1D)],
    )
    for prefix, one in module.named_modules():
        is_vocabulary = one is head or (one is module and isinstance(one, nn.Embedding))
        is_last = one in linears[-1:] and one not in getattr(model, "base_model", nn.Identity()).modules()
        weight, bias = (f"{prefix}.{part}".lstrip(".") for part in ("weight", "bias"))
        if (is_vocabulary or is_last) and weight in state and given[weight].tensor.dim() == 2:
            width = Width(len(given[weight].tensor) or 1, len(state[weight]), is_vocabulary)
            return width, {id(state[part]) for part in (weight, bias) if part in state}
    return None, set()


def _check_base_tensor(stored: Stored, model: nn.Module, one: Whole) -> None:
    path, key, saved = stored.path, one.key, one.tensor
    try:
        own = model.get_parameter(one.name)
    except AttributeError:
        raise ArgumentError(f"{path} holds {key}, which is neither LoRA nor a dense weight of this model") from None
    if own.shape != saved.shape:
        cause = "the adapter was made for another model"
        raise ArgumentError(f"{path}: {key} has shape {list(saved.shape)}, and the model's {list(own.shape)}: {cause}")
    if differing_rows(torch.atleast_1d(saved), torch.atleast_1d(own)).any():
        raise ArgumentError(f"{path}: {key} differs from the model's, and modules_to_save leaves its module out")


def _check_values(stored: Stored, own: OwnWeights, layers: Mapping[str, Layer]) -> None:
    for name, module in own.modules.items():
        for key, (_, dtype) in module.homes().items():
            tensor = own.tensors[key]
            if tensor.is_floating_point() and key not in own.buffers and not tensor.to(dtype).isfinite().all():
                raise ArgumentError(f"{stored.path}: the weights for {name} hold NaN, or values beyond {dtype}")
    widths = {name: one.width for name, one in own.modules.items() if one.width and one.width.is_vocabulary}
    lengths = [
        max(widths[name].own if name in widths else 0, one.inputs)
        for name, one in layers.items()
        if isinstance(one, Lookup)
    ]
    for name, width in widths.items():
        if lengths and width.own > max(width.models, *lengths):
            raise ArgumentError(
                f"{stored.path}: {name} has {width.own} tokens, and the file has no embedding for the added ones; "
                f"call model.resize_token_embeddings({width.own}) before Adapters(model)"
            )
