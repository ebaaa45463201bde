"""The slots of all layers, and which adapter is in which. Its caller holds a lock."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch

from ...errors import ArgumentError
from .layers import Layer
from .slots import Shape, Slots, Weights

_FIRST_SLOTS, _FIRST_RANK = 8, 16


@dataclass(frozen=True)
class Loaded:
    slot: int
    targets: frozenset[str]


@dataclass(frozen=True)
class Limits:
    """What is None grows as adapters need."""

    slots: int | None
    rank: int | None
    layers: Collection[str] | None


class Pool:
    def __init__(self, layers: Mapping[str, Layer], first_layers: Collection[str], limits: Limits) -> None:
        self.adapters: dict[str, Loaded] = {}
        self.count, self.rank = limits.slots or _FIRST_SLOTS, limits.rank or _FIRST_RANK
        self.captors: set[object] = set()  # whoever has a graph that holds the slots' addresses
        self.retired: list[Slots] = []  # those that a running batch may still read
        self._layers, self._limits = layers, limits
        self._reshape({name: self._shape(layers[name], self.count, self.rank, None) for name in first_layers})

    @property
    def is_captured(self) -> bool:
        return bool(self.captors)

    @property
    def devices(self) -> set[torch.device]:
        return {layer.slots.shape.device for layer in self._layers.values() if layer.slots}

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for layer in self._layers.values() if layer.slots for one in layer.slots.tensors.values())

    def put(self, name: str, adapter: Mapping[str, Weights]) -> None:
        """Whatever can fail comes before the first write."""
        taken = {loaded.slot for loaded in self.adapters.values()}
        free = next((slot for slot in range(self.count) if slot not in taken), None)
        slot = free if free is not None else self.adapters[name].slot if name in self.adapters else self.count
        self._grow(name, slot, adapter)
        self.wait()  # a batch that has ended may still be reading this slot
        if slot in taken:
            del self.adapters[name]
        with torch.inference_mode(False):
            for layer in self._layers.values():
                if layer.slots:
                    layer.slots.write(slot, adapter.get(layer.name))
        self.wait()  # other streams may read it next
        self.adapters[name] = Loaded(slot, frozenset(adapter))

    def wait(self) -> None:
        _wait_for(self.devices)

    def _grow(self, name: str, slot: int, adapter: Mapping[str, Weights]) -> None:
        limits, highest = self._limits, max(len(weights.a) for weights in adapter.values())
        count = self.count if slot < self.count else 2 * self.count
        rank = self.rank if highest <= self.rank else 1 << (highest - 1).bit_length()
        shapes = {
            layer.name: shape
            for layer in self._layers.values()
            if layer.slots or layer.name in adapter
            if (shape := self._shape(layer, count, rank, adapter.get(layer.name)))
            != (layer.slots and layer.slots.shape)
        }
        added = [layer for layer in shapes if not self._layers[layer].slots]
        needs = [
            (count > self.count, limits.slots, f"a free slot, and all {self.count} are taken", "slots"),
            (rank > self.rank, limits.rank, f"rank {highest}, and the pool has rank {self.rank}", "rank"),
            (added, limits.layers, f"{''.join(added[:1])}, which the pool leaves out", "targets"),
        ]
        for is_needed, limit, need, argument in needs:
            if is_needed and (limit is not None or self.is_captured):
                fixed = f"Adapters({argument}=...) sets that" + ", and a captured graph keeps it" * self.is_captured
                raise ArgumentError(f"cannot load {name!r}: it needs {need}. {fixed}")
        if shapes and self.is_captured:
            raise ArgumentError(
                f"cannot load {name!r}: a captured graph has {next(iter(shapes))} without DoRA or lora_bias, or on "
                "another device. Load an adapter like this one before the capture"
            )
        self._reshape(shapes)
        self.count, self.rank = count, rank

    @staticmethod
    def _shape(layer: Layer, count: int, rank: int, weights: Weights | None) -> Shape:
        layer.check_weight()
        if layer.device.type == "meta" or layer.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ArgumentError(
                f"{layer.name} is {layer.dtype} on {layer.device}, expected fp32, fp16 or bf16 that is not offloaded"
            )
        holders = [one for one in (layer.slots, weights) if one]
        has_column_scales = any(one.column_scales is not None for one in holders)
        has_bias = any(one.bias is not None for one in holders)
        return Shape(count, rank, layer.dtype, layer.device, has_column_scales, has_bias)

    def _reshape(self, shapes: Mapping[str, Shape]) -> None:
        """All the new slots exist before any takes over, so running out of memory changes nothing."""
        made: dict[Layer, Slots] = {}
        with torch.inference_mode(False):  # or only a caller in that mode could write to them
            for name, shape in shapes.items():
                layer = self._layers[name]
                made[layer] = Slots.empty(shape, layer.inputs, layer.outputs)
                if layer.slots:
                    made[layer].copy_from(layer.slots)
        _wait_for({shape.device for shape in shapes.values()})
        for layer, slots in made.items():
            self.retired += [layer.slots] if layer.slots else []
            layer.slots = slots


def _wait_for(devices: set[torch.device]) -> None:
    for device in devices - {torch.device("cpu")}:
        torch.accelerator.synchronize(device)
