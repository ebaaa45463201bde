"""One trainable adapter's f32 weights. Layers of one kind share a parameter, so a step launches few kernels."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .expert_layers import Experts
from .expert_reading import from_stacks, has_pairs, prefixes_of, shared_scale
from .layers import Layer, Lookup
from .own_pool import Held
from .slots import RANK_AXES
from .stored import Stored

_STACKS_LAYOUT = "0.19.1"  # the first release of PEFT that lays out stacks as they are saved here


@dataclass(frozen=True)
class _Matrix:
    layer: Layer
    part: str  # of the layer's `Pooled.matrices`, whose layout the values have
    key: str  # in PEFT's file
    values: Tensor
    gain: float = 1.0  # where the slot's scale is not its own


@dataclass(frozen=True, eq=False)
class Stack:
    layers: Sequence[Layer]
    part: str
    keys: Sequence[str]
    values: nn.Parameter
    gain: float

    @property
    def label(self) -> str:
        first = self.layers[0]
        return f"{first.kind}.{self.part[:-1]}lora_{self.part[-1].upper()}"


class Trainable:
    def __init__(self, stored: Stored, layers: Mapping[str, Layer]) -> None:
        """From an adapter that `adapter_of` has accepted."""
        config, own = stored.config, [layer for name, layer in layers.items() if name in stored.saved_as]
        for field in (field for field in ("use_dora", "lora_bias") if config.given.get(field)):
            raise config.error(field, "is true, which opweave serves and does not train")
        self.dropout, self.layers = config.dropout, frozenset(stored.saved_as)
        has_experts = any(isinstance(layer, Experts) for layer in own)
        if self.dropout and config.target_parameters:
            raise config.error(
                "lora_dropout", f"is {self.dropout}, and as in PEFT, experts and target_parameters take none"
            )
        self.config: dict[str, Any] = config.given | ({"peft_version": _STACKS_LAYOUT} if has_experts else {})
        alike = defaultdict[tuple[object, ...], list[_Matrix]](list)
        for layer in own:
            for one in _of_experts(stored, layer) if isinstance(layer, Experts) else _of_layer(stored, layer):
                alike[layer.kind, layer.device, one.part, one.values.shape, one.gain].append(one)
        with torch.inference_mode(False):
            self.stacks = _tied([_stacked(matrices) for matrices in alike.values()], stored.tied)
            whole, homes = (
                stored.own,
                {key: at for one in stored.own.modules.values() for key, at in one.homes().items()},
            )
            self._own = {key: _master(whole.tensors[key], homes[key][0]) for key in whole.parameters}
            self._buffers = {key: whole.tensors[key] for key in whole.buffers}
            self._embeddings = {key: one.to("cpu", copy=True) for key, one in whole.embeddings.items()}
        self._tied, self.has_embeddings = whole.tied, bool(self._embeddings)
        self._held: Held | None = None
        self.parameters = _labelled(self.stacks) | self._own
        self.places = {(layer, one.part): (one, at) for one in self.stacks for at, layer in enumerate(one.layers)}
        scales = [config.scale(config.key(stored.saved_as[layer.name])) for layer in own]
        stacks, shapes = (
            [(one.keys, one.gain) for one in self.stacks],
            {key: one.shape for key, one in self.state.items()},
        )
        self.layout = scales, stacks, shapes, whole.modules
        self._addresses: list[int] = []
        self._views: list[tuple[list[Tensor], tuple[Tensor, ...]]] = []

    def serve_from(self, held: Held | None) -> None:
        """The pool's copy of its own modules, whose buffers training may change."""
        self._held = held
        if held:
            held.masters, self._buffers = self._own, {key: held.tensors[key] for key in self._buffers}

    @property
    def state(self) -> dict[str, Tensor]:
        """All that training changes."""
        return {
            **self.parameters,
            **{key: (self._held.tensors if self._held else self._buffers)[key] for key in self._buffers},
        }

    @property
    def has_moved(self) -> bool:
        return bool(self._held and self._held.has_moved)

    def tensors(self) -> dict[str, Tensor]:
        state = self.state
        found = self._embeddings | {key: state[key].detach().cpu() for key in (*self._own, *self._buffers)}
        found |= {key: found[same].T if is_flipped else found[same] for key, (same, is_flipped) in self._tied.items()}
        for stack in self.stacks:
            found |= {key: _as_in_peft(stack.part, one) for key, one in zip(stack.keys, stack.values.detach().cpu())}
        return {
            f"base_model.model.{key}": one.clone(memory_format=torch.contiguous_format) for key, one in found.items()
        }

    def refresh(self, slot: int) -> None:
        """Round the weights into the pool. Not every optimizer marks what it changes, so this never skips."""
        if (addresses := [stack.values.data_ptr() for stack in self.stacks]) != self._addresses:
            with torch.inference_mode(False):
                self._views = [(_in_the_pool(stack, slot), stack.values.detach().unbind()) for stack in self.stacks]
            self._addresses = addresses
        for stack, (targets, sources) in zip(self.stacks, self._views):
            torch._foreach_copy_(targets, sources if stack.gain == 1 else torch._foreach_mul(sources, stack.gain))
        if self._held:
            self._held.refresh()

    def forget_the_pool(self) -> None:
        self._addresses, self._views = [], []


def _in_the_pool(stack: Stack, slot: int) -> list[Tensor]:
    """Through `data`: a backward that has saved the pool reads other slots, and must not take it for changed."""
    axis = RANK_AXES[stack.part]
    pools = (layer.slots.matrices[stack.part] for layer in stack.layers if layer.slots)
    return [pool.data[slot].narrow(axis, 0, stack.values.shape[axis]) for pool in pools]


def _stacked(matrices: Sequence[_Matrix]) -> Stack:
    first = matrices[0]
    values = torch.stack([one.values.float() for one in matrices]).contiguous().to(first.layer.device)
    layers, keys = [one.layer for one in matrices], [one.key for one in matrices]
    return Stack(layers, first.part, keys, nn.Parameter(values), first.gain)


def _tied(stacks: list[Stack], names: Sequence[str]) -> list[Stack]:
    """A tied head's A is its embedding's B, and its B that one's A."""
    shared = {one.part: one.values for one in stacks if one.layers[0].name in names[:1]}

    def sharing(stack: Stack) -> Stack:
        part = stack.part if isinstance(stack.layers[0], Lookup) else {"a": "b", "b": "a"}[stack.part]
        return replace(stack, values=shared[part])

    return [sharing(one) if one.layers[0].name in names[1:] else one for one in stacks]


def _labelled(stacks: Sequence[Stack]) -> dict[str, nn.Parameter]:
    found, seen = dict[str, nn.Parameter](), Counter[str]()
    for stack in stacks:
        if not any(stack.values is one for one in found.values()):
            found[stack.label + (f".{seen[stack.label]}" if seen[stack.label] else "")] = stack.values
            seen[stack.label] += 1
    return found


def _master(values: Tensor, device: torch.device) -> nn.Parameter:
    return nn.Parameter(values.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format))


def _of_layer(stored: Stored, layer: Layer) -> Iterator[_Matrix]:
    saved = stored.saved_as[layer.name]
    infix, suffix = ("embedding_", "") if isinstance(layer, Lookup) else ("", ".weight")
    yield _Matrix(layer, "a", f"{saved}.lora_{infix}A{suffix}", stored.parts[saved][f"lora_{infix}A"])
    yield _Matrix(layer, "b", f"{saved}.lora_{infix}B{suffix}", stored.parts[saved][f"lora_{infix}B"].T)


def _of_experts(stored: Stored, layer: Experts) -> Iterator[_Matrix]:
    if has_pairs(stored.parts[saved := stored.saved_as[layer.name]]):
        raise ArgumentError(
            f"{stored.path} has a pair for each expert of {layer.name}, and only whole stacks can be trained; "
            "load the adapter with PEFT and save it again"
        )
    factors = from_stacks(stored.path, stored.config, layer, saved, stored.parts[saved])
    for role, prefix in prefixes_of(factors).items():
        own, key = factors[role], f"{saved}.{prefix}lora_{{}}.weight"
        part, a = ("gate_up", own.a[:, None]) if role == "both" else ("down", own.a)
        yield _Matrix(layer, f"{part}_a", key.format("A"), a)
        yield _Matrix(layer, f"{part}_b", key.format("B"), own.b, own.scales[0] / shared_scale(factors))


def _as_in_peft(part: str, values: Tensor) -> Tensor:
    if part in ("gate_up_b", "down_b"):
        return values.permute(1, 2, 0).flatten(1)  # experts vary fastest
    return values.T if part == "b" else values.flatten(0, -2)
