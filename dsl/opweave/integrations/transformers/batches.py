"""One `use`: each row's adapter, and the plans that take the rows' tokens to their slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ... import lora
from ...errors import ArgumentError
from .slots import Pooled

if TYPE_CHECKING:
    from .sites import Site
    from .training import Training


@dataclass(frozen=True)
class Groups:
    """An axis, sorted by adapter."""

    places: Mapping[str | None, Tensor]
    unsort: Tensor


@dataclass(eq=False)
class Batch:
    names: Sequence[str | None]
    slots: Mapping[torch.device, Tensor]  # each row's, or -1
    targets: Mapping[str, frozenset[str]]  # the layers of each adapter in use
    for_graphs: Callable[[Batch], Mapping[torch.device, Tensor]]  # slots that later uses will overwrite
    is_for_all: bool = False  # its one name serves any input
    training: Training | None = None  # if any of its adapters is trainable
    resized: str | None = None  # says which adapter's head has more tokens, or other labels, than the model's config
    is_packed: bool = False  # its rows are the tokens of one sequence, as in continuous batching
    for_heads: Batch | None = None  # of those tokens, the ones that need logits
    idle_layers: set[str] = field(default_factory=set)  # a pass left them out, and they are still the model's
    _plans: dict[tuple[object, ...], lora.Plan] = field(default_factory=dict)
    _groups: dict[tuple[object, ...], Groups] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows = len(self.names)  # if torch.compile saw the names, it would compile again for others
        self.is_uniform = len(set(self.names)) == 1
        self.layers = frozenset[str]().union(*self.targets.values())

    def of_row(self, row: int) -> Batch:
        """That row's adapter, for any input."""
        name, slots = self.names[row], {device: own[row : row + 1] for device, own in self.slots.items()}
        targets, training = {name: self.targets[name]} if name else {}, self.training and self.training.of_row(row)
        return Batch([name], slots, targets, self.for_graphs, is_for_all=True, training=training)

    def seen_by(self, site: Site) -> Batch:
        return self.for_heads if site.is_in_head and self.for_heads else self

    def packed_axis(self, x: Tensor, shape: Sequence[int]) -> int | None:
        """Of the axes in `shape`. If attention has as many heads as there are tokens, its strides tell them apart."""
        found = None
        for axis, size in enumerate(shape):
            if size == self.rows and (found is None or x.stride(axis) > x.stride(found)):
                found = axis
        return found

    def has_tokens_first(self, x: Tensor, shape: Sequence[int]) -> bool:
        return (axis := self.packed_axis(x, shape)) is not None and prod(shape[:axis]) == 1

    def slots_along(self, length: int, device: torch.device) -> Tensor:
        """Of an axis on which the rows come in runs of one length."""
        if device not in self.slots:
            raise ArgumentError(f"the model has moved to {device} inside use(); enter it again")
        is_captured = not torch.compiler.is_compiling() and is_capturing()
        return _for_tokens((self.for_graphs(self) if is_captured else self.slots)[device], length)

    def groups(self, names: tuple[str | None, ...], length: int, device: torch.device) -> Groups:
        """Of such an axis. Rows with any other adapter than these go under None."""
        if (key := (names, length, device, _stream_and_capture(device))) not in self._groups:
            rows, run = dict[str | None, list[int]](), length // self.rows
            for row, name in enumerate(self.names):
                rows.setdefault(name if name in names else None, []).extend(range(row * run, (row + 1) * run))
            with torch.inference_mode(False):
                order = torch.tensor([place for own in rows.values() for place in own], device="cpu")
                order, unsort = torch.stack([order, order.argsort()]).to(device, non_blocking=True)
                self._groups[key] = Groups(dict(zip(rows, order.split([*map(len, rows.values())]))), unsort)
        return self._groups[key]

    def plan(self, tokens: int, slots: Pooled) -> lora.Plan | Tensor:
        device, count = slots.shape.device, slots.shape.count
        if device not in self.slots:
            raise ArgumentError(f"the model has moved to {device} inside use(); enter it again")
        own = self.training.rows if self.training and slots.shape.is_copy else None
        if torch.compiler.is_compiling():  # a compiled graph cannot keep a plan, so each call groups its rows
            return _for_tokens((own or self.slots)[device], tokens)
        stream, capture = _stream_and_capture(device)
        if (plan := self._plans.get(key := (tokens, count, device, stream, capture, own is None))) is None:
            rows = (own or (self.for_graphs(self) if capture else self.slots))[device]
            with torch.inference_mode(False):  # a later pass may save it for its backward
                plan = self._plans[key] = lora.route(_for_tokens(rows, tokens), count)
        return plan


def _for_tokens(rows: Tensor, tokens: int) -> Tensor:
    rows = rows[:1] if tokens % rows.shape[0] else rows  # only where all have one adapter
    return rows[:, None].expand(-1, tokens // rows.shape[0]).reshape(tokens)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _stream_and_capture(device: torch.device) -> tuple[object, int]:
    """A plan is ready only on the stream that made it, and each graph must make its own."""
    if device.type != "cuda":
        return device.type == "cpu" or torch.accelerator.current_stream(device), 0
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    if not torch.cuda.is_current_stream_capturing():
        return stream, 0
    from ...runtime.cuda import capture_number

    return stream, capture_number(stream)
