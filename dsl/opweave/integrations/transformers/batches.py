"""One `use`: each row's adapter, and the plans that take the rows' tokens to their slots."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor

from ... import lora
from ...errors import ArgumentError
from .slots import Slots


@dataclass(eq=False)
class Batch:
    names: Sequence[str | None]
    slots: Mapping[torch.device, Tensor]  # each row's, or -1
    targets: Sequence[Collection[str]]  # the layers of each adapter in use
    for_graphs: Callable[[Batch], Mapping[torch.device, Tensor]]  # slots that later uses will overwrite
    is_for_all: bool = False  # its one name serves any input
    may_repeat: bool = False  # each row may come several times in a run, as beams do
    _plans: dict[tuple[object, ...], lora.Plan] = field(default_factory=dict)
    _counts: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.rows = len(self.names)  # if torch.compile saw the names, it would compile again for others

    def tokens(self, shape: Sequence[int], is_flat: bool) -> int | None:
        """Of an input with these leading axes, if they come in a run of one length for each row."""
        rows, tokens = self.rows, prod(shape)
        if self.is_for_all:
            return tokens
        if not shape or shape[0] % rows:
            return None
        if torch.compiler.is_compiling():
            return tokens
        if shape[0] == rows or (self.may_repeat and not is_flat):
            self._counts.update((shape[0], tokens))
            return tokens
        # An input of flattened sequences has a length that we have seen, and one of image patches need not.
        return tokens if is_flat and tokens in self._counts else None

    def refuse_if_needed(self, layer: str, shape: Sequence[int]) -> None:
        """A graph would go on leaving the layer out, whatever adapters came later."""
        if torch.compiler.is_compiling() or is_capturing() or any(layer in targets for targets in self.targets):
            raise ArgumentError(
                f"use() got {self.rows} names, and {layer} got an input that starts with the axes {list(shape)}; "
                "expected one name for each row, in a layer that sees the rows along its first axis"
            )

    def plan(self, tokens: int, slots: Slots) -> lora.Plan | Tensor:
        device, count = slots.shape.device, slots.shape.count
        if device not in self.slots:
            raise ArgumentError(f"the model has moved to {device} inside use(); enter it again")
        if torch.compiler.is_compiling():  # a compiled graph cannot keep a plan, so each call groups its rows
            return _for_tokens(self.slots[device], tokens)
        stream, capture = _stream_and_capture(device)
        if (plan := self._plans.get(key := (tokens, count, device, stream, capture))) is None:
            rows = (self.for_graphs(self) if capture else self.slots)[device]
            plan = self._plans[key] = lora.route(_for_tokens(rows, tokens), count)
        return plan


def _for_tokens(rows: Tensor, tokens: int) -> Tensor:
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
