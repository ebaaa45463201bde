"""The slots of all layers, and which adapter is in which. Its caller holds a lock."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

import torch

from ...errors import ArgumentError
from .expert_layers import Experts
from .expert_slots import ExpertWeights
from .layers import Layer
from .own_modules import OwnWeights
from .own_pool import Held, OwnPool
from .slots import Pooled, Shape, Weights
from .switches import Switch

_FIRST_SLOTS, _FIRST_RANK = 8, 16
SERIALS = itertools.count()  # no two sets of weights have the same

Adapter = Mapping[str, Weights | ExpertWeights]  # by layer


@dataclass(frozen=True)
class Loaded:
    slot: int
    targets: frozenset[str]
    own: Held | None
    resized: str | None  # see `Batch`
    serial: int = field(default_factory=SERIALS.__next__)


@dataclass(frozen=True)
class Limits:
    """What is None grows as adapters need."""

    slots: int | None
    rank: int | None
    layers: Collection[str] | None


@dataclass(frozen=True)
class _Ranks:
    """Experts' slots are many times the others' size, so they have a rank of their own and no more than they need."""

    linear: int
    experts: int

    def of(self, layer: Layer) -> int:
        return self.experts if isinstance(layer, Experts) else self.linear

    def holding(self, layer: Layer, rank: int) -> _Ranks:
        if isinstance(layer, Experts):
            return replace(self, experts=max(self.experts, layer.padded(rank)))
        return replace(self, linear=max(self.linear, 1 << (rank - 1).bit_length()))


class Pool:
    def __init__(
        self, layers: Mapping[str, Layer], first_layers: Collection[str], limits: Limits,
        switch_for: Callable[[str], Switch],
    ) -> None:  # fmt: skip
        self.adapters: dict[str, Loaded] = {}
        self.count, rank = limits.slots or _FIRST_SLOTS, limits.rank or _FIRST_RANK
        has_experts = any(isinstance(layers[name], Experts) for name in first_layers)
        self._ranks = _Ranks(rank, rank if has_experts or limits.rank else 0)
        self.is_captured = False  # by a graph that needs the addresses to stay
        self.addresses = object()  # another whenever any of them changes
        self._own = OwnPool(switch_for)
        self.retired: list[object] = []  # those that a running batch may still read
        self._layers, self._limits = layers, limits
        self._reshape({name: _shape(layers[name], self.count, self._ranks, None) for name in first_layers})

    @property
    def devices(self) -> set[torch.device]:
        of_layers = {layer.slots.shape.device for layer in self._layers.values() if layer.slots}
        return of_layers.union(*(one.slots for one in self._own.held))

    @property
    def nbytes(self) -> int:
        of_layers = [layer.slots.tensors for layer in self._layers.values() if layer.slots]
        return sum(one.nbytes for own in (*of_layers, *(one.tensors for one in self._own.held)) for one in own.values())

    def put(self, name: str, adapter: Adapter, own: OwnWeights) -> None:
        """Whatever can fail comes before the first write."""
        adapter = {layer: self._fitted(self._layers[layer], weights) for layer, weights in adapter.items()}
        taken = {loaded.slot for loaded in self.adapters.values()}
        free = next((slot for slot in range(self.count) if slot not in taken), None)
        slot = free if free is not None else self.adapters[name].slot if name in self.adapters else self.count
        held = self._own.prepare(name, own, self.is_captured)
        self._grow(name, slot, adapter)
        self.wait()  # a batch that has ended may still be reading this slot
        if slot in taken:
            del self.adapters[name]
        with torch.inference_mode(False):
            for layer in self._layers.values():
                if layer.slots:
                    layer.slots.write(slot, adapter.get(layer.name))
            before = list(self._own.held)
            self._own.release(name)
            if held:
                self._own.put(name, slot, held, own)
        self._settle(before)
        self.wait()  # other streams may read it next
        self.adapters[name] = Loaded(slot, frozenset((*adapter, *own.modules)), held, _resized(name, own))

    def unload(self, name: str) -> None:
        if self.adapters.pop(name).own:
            self.wait()
            self._own.release(name)
            self._settle(self._own.held)
            self.wait()

    def clear(self) -> None:
        self.wait()
        for name in self.adapters:
            self._own.release(name)
        self._own.settle(is_captured=False)
        for layer in self._layers.values():
            layer.slots = None

    def _settle(self, before: list[Held]) -> None:
        self.retired += self._own.settle(self.is_captured)
        if self._own.held != before:
            self.addresses = object()

    def follow_the_model(self) -> None:
        """To the devices and dtypes that its layers have now."""
        if self.is_captured:
            raise ArgumentError("the model has moved, and a captured graph keeps the pool where it was")
        held = {name: layer for name, layer in self._layers.items() if layer.slots}
        self._reshape({name: _shape(layer, self.count, self._ranks, None) for name, layer in held.items()})
        for loaded in self.adapters.values():
            if loaded.own and loaded.own.has_moved:
                self.retired.append(loaded.own.tensors)
                loaded.own.move(loaded.own.tensors, loaded.slot)
        self._settle([])

    def wait(self) -> None:
        _wait_for(self.devices)

    def _grow(self, name: str, slot: int, adapter: Adapter) -> None:
        limits, count = self._limits, self.count if slot < self.count else 2 * self.count
        adapter_ranks = {layer: weights.rank for layer, weights in adapter.items()}
        too_high = {layer: rank for layer, rank in adapter_ranks.items() if rank > self._ranks.of(self._layers[layer])}
        ranks = self._ranks
        for layer, rank in too_high.items():
            ranks = ranks.holding(self._layers[layer], rank)
        shapes = {
            layer.name: shape
            for layer in self._layers.values()
            if layer.slots or layer.name in adapter
            if (shape := _shape(layer, count, ranks, adapter.get(layer.name))) != (layer.slots and layer.slots.shape)
        }
        added = [layer for layer in shapes if not self._layers[layer].slots]
        needs = [
            (count > self.count, limits.slots, f"a free slot, and all {self.count} are taken", "slots"),
            (added, limits.layers, f"{''.join(added[:1])}, which the pool leaves out", "targets"),
        ]
        if too_high:
            highest = max(too_high, key=too_high.__getitem__)
            own = self._ranks.of(self._layers[highest])
            where = f" on {highest}" * isinstance(self._layers[highest], Experts)  # PEFT may have doubled theirs
            needs += [(True, limits.rank, f"rank {too_high[highest]}, and the pool has rank {own}{where}", "rank")]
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
        self.count, self._ranks = count, ranks

    def _fitted(self, layer: Layer, weights: Weights | ExpertWeights) -> Weights | ExpertWeights:
        """A graph's experts cannot take a second A, but one A of twice the rank does the same."""
        has_one_a = layer.slots is not None and layer.slots.shape.parts == 1
        return weights.joined() if isinstance(weights, ExpertWeights) and self.is_captured and has_one_a else weights

    def _reshape(self, shapes: Mapping[str, Shape]) -> None:
        """All the new slots exist before any takes over, so running out of memory changes nothing."""
        made: dict[Layer, Pooled] = {}
        with torch.inference_mode(False):  # or only a caller in that mode could write to them
            for name, shape in shapes.items():
                layer = self._layers[name]
                made[layer] = layer.empty_slots(shape)
                for tensor in made[layer].tensors.values():  # or torch.compile's graphs would copy each at every replay
                    torch._dynamo.mark_static_address(tensor, guard=True)
                if layer.slots:
                    made[layer].copy_from(layer.slots)
        _wait_for({shape.device for shape in shapes.values()})
        for layer, slots in made.items():
            self.retired += [layer.slots] if layer.slots else []
            layer.slots, self.addresses = slots, object()


def _resized(name: str, own: OwnWeights) -> str | None:
    for module, one in own.modules.items():
        if (width := one.width) and not width.fits_the_config and not isinstance(one.module, torch.nn.Embedding):
            advice = (
                f"call model.resize_token_embeddings({width.own}) before Adapters(model)"
                if width.is_vocabulary
                else "compute it from the logits"
            )
            return f"{module} has {width.own} outputs in {name!r} and {width.models} in the model; {advice}"
    return None


def _shape(layer: Layer, count: int, ranks: _Ranks, weights: Weights | ExpertWeights | None) -> Shape:
    layer.check_weight()
    return layer.shape_for(Shape(count, ranks.of(layer), layer.dtype, layer.device), weights)


def _wait_for(devices: set[torch.device]) -> None:
    for device in devices - {torch.device("cpu")}:
        torch.accelerator.synchronize(device)
