"""A batch with trainable adapters. Each pass rounds their weights into slots of its own, which autograd follows.

Those hold just the batch's adapters, so their gradient is small, and an adapter without a row gets none.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import ArgumentError
from ...ops.lora_dropout import LEVELS
from .batches import is_capturing
from .layers import Layer
from .slots import RANK_AXES, Pooled
from .trainable import Stack, Trainable

Copies = Mapping[str, Pooled]  # by layer
_ALIGNMENT = 8  # in elements: a row that is not aligned would compile kernels of its own


@dataclass(frozen=True)
class Member:
    slot: int  # in the pool
    trainable: Trainable | None


class Training:
    def __init__(
        self, rows: Sequence[str | None], members: Mapping[str, Member], devices: Collection[torch.device],
        lock: AbstractContextManager[Any],
    ) -> None:  # fmt: skip
        names = sorted(members, key=lambda name: members[name].trainable is not None)
        slots, numbers = [members[name].slot for name in names], {name: at for at, name in enumerate(names)}
        self._trained = {one.slot: one.trainable for one in members.values() if one.trainable}
        self._count, self._frozen, self._lock = len(names), len(names) - len(self._trained), lock
        self._layers = frozenset[str]().union(*(one.layers for one in self._trained.values()))
        self._dropping = frozenset[str]().union(*(one.layers for one in self._trained.values() if one.dropout))
        drops = [min(round(one.dropout * LEVELS), LEVELS - 1) for one in self._trained.values()]

        def on_devices(values: Sequence[int]) -> dict[torch.device, Tensor]:
            with torch.inference_mode(False):
                tensor = torch.tensor(values, dtype=torch.int32, device="cpu")
                return {device: tensor.to(device, non_blocking=True) for device in devices}

        self.rows = on_devices([-1 if name is None else numbers[name] for name in rows])  # their slots in a copy
        self._in_pool = on_devices(slots + slots[:1] * (-len(slots) % _ALIGNMENT))
        self._drops = on_devices([0] * self._frozen + drops)

    def of_row(self, row: int) -> Training:
        own = copy.copy(self)
        own.rows = {device: rows[row : row + 1] for device, rows in self.rows.items()}
        return own

    def refresh(self) -> None:
        """Gives the pool the latest weights. A graph must not keep their addresses."""
        with self._lock:
            for slot, trainable in () if is_capturing() else self._trained.items():
                trainable.refresh(slot)

    def needs_copies(self, layers: Iterable[Layer]) -> bool:
        """The pool has neither gradients nor dropout."""
        return torch.is_grad_enabled() or any(one.name in self._dropping and one.module.training for one in layers)

    def slots_of(self, layer: Layer, copies: Copies, is_adapted: bool) -> Pooled | None:
        """A layer that is called outside a pass gets a copy for that call."""
        if layer.name in copies:
            return copies[layer.name]
        if not torch.compiler.is_compiling() and is_capturing() and not self.needs_copies([layer]):
            return layer.slots
        if layer.name not in self._layers:
            return layer.slots if is_adapted else None  # the base product saves no input for its backward
        return _outside_any_graph(self, [layer])[layer.name]

    def copies(self, layers: Iterable[Layer]) -> Copies:
        if is_capturing():
            raise ArgumentError(
                "a CUDA graph cannot capture the training of Adapters; capture in model.eval() and torch.no_grad()"
            )
        alike = defaultdict[tuple[object, ...], dict[Layer, Pooled]](dict)
        for layer in layers:
            if (slots := layer.slots) and layer.name in self._layers:
                alike[layer.kind, slots.shape, *(one.shape for one in slots.tensors.values())][layer] = slots
        with torch.autocast("cpu", enabled=False):  # there it would promote what is stacked
            return {name: made for pools in alike.values() for name, made in self._copied(pools).items()}

    def _copied(self, pools: Mapping[Layer, Pooled]) -> Copies:
        """All layers of a kind go through each kernel together."""
        first, layers = next(iter(pools.values())), list(pools)
        shape, matrices = replace(first.shape, count=self._count, is_copy=True), first.matrices
        in_pool, parts = self._in_pool[shape.device], dict[str, Sequence[Tensor]]()
        for part in first.tensors:
            if part not in matrices:
                all_slots = torch.stack([getattr(one, part) for one in pools.values()])
                parts[part] = all_slots.index_select(1, in_pool)[:, : self._count].unbind()
                continue
            pieces = [_rounded(one, layers, part, matrices[part]) for one in self._trained.values()]
            if self._frozen:
                frozen = in_pool[: self._frozen]
                pieces.insert(0, torch.stack([one.matrices[part].index_select(0, frozen) for one in pools.values()]))
            parts[part] = (torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0].contiguous()).unbind()
        drops = {"drops": self._drops[shape.device]}
        return {
            layer.name: slots.like(shape, dict(zip(parts, own), **drops if layer.name in self._dropping else {}))
            for (layer, slots), *own in zip(pools.items(), *parts.values())
        }


_outside_any_graph: Callable[[Training, Iterable[Layer]], Copies] = torch.compiler.disable(Training.copies)


def _rounded(trainable: Trainable, layers: Sequence[Layer], part: str, pool: Tensor) -> Tensor:
    """One slot like the pool's for each of the layers. It is zero beyond the adapter's rank and layers."""

    def fitted(stack: Stack, values: Tensor) -> Tensor:
        values, axis = (values if stack.gain == 1 else values * stack.gain).to(pool.dtype), RANK_AXES[part]
        if missing := pool.shape[axis] - values.shape[axis]:
            values = pad(values, (0, 0) * (-1 - axis) + (0, missing))
        return values[:, None].expand(-1, 1, *pool.shape[1:])

    places = [trainable.places.get((layer, part)) for layer in layers]
    if places[0] and (stack := places[0][0]).layers == layers:
        return fitted(stack, stack.values)
    if places[0] and len(layers) == 1:
        return fitted(stack, stack.values.narrow(0, places[0][1], 1))
    zeros = pool.new_zeros(()).expand(1, *pool.shape[1:])
    rows = {stack: fitted(stack, stack.values).unbind() for stack in dict.fromkeys(one[0] for one in places if one)}
    return torch.stack([rows[place[0]][place[1]] if place else zeros for place in places])
