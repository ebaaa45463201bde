"""One `use`: each row's adapter, and the plans that take the rows' tokens to their slots."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ... import lora
from ...errors import ArgumentError
from .slots import Pooled

if TYPE_CHECKING:
    from .training import Training


@dataclass(eq=False)
class Batch:
    names: Sequence[str | None]
    slots: Mapping[torch.device, Tensor]  # each row's, or -1
    targets: Mapping[str, frozenset[str]]  # the layers of each adapter in use
    for_graphs: Callable[[Batch], Mapping[torch.device, Tensor]]  # slots that later uses will overwrite
    is_for_all: bool = False  # its one name serves any input
    training: Training | None = None  # if any of its adapters is trainable
    idle_layers: set[str] = field(default_factory=set)  # a pass left them out, and they are still the model's
    _plans: dict[tuple[object, ...], lora.Plan] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.rows = len(self.names)  # if torch.compile saw the names, it would compile again for others
        self.is_uniform = len(set(self.names)) == 1
        self.layers = frozenset[str]().union(*self.targets.values())

    def of_row(self, row: int) -> Batch:
        """That row's adapter, for any input."""
        name, slots = self.names[row], {device: own[row : row + 1] for device, own in self.slots.items()}
        targets, training = {name: self.targets[name]} if name else {}, self.training and self.training.of_row(row)
        return Batch([name], slots, targets, self.for_graphs, is_for_all=True, training=training)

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
