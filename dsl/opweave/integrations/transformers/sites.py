"""A module whose `forward` `Adapters` stands in for."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from torch import nn

from .passes import Context, Pass
from .patches import Patches, forward_name
from .quant_linear import QuantLinear


class Site(ABC):
    forward: Callable[..., Any]
    trailing_axes = 1  # of its input, after those that count tokens

    def __init__(self, name: str, module: Any, context: Context) -> None:
        self.name, self.module = name, module
        self.has_adapters = False
        self.is_in_tower = False  # it may see images or audio in place of the rows
        self.has_placeholders = False  # then the prompts say whose they are
        self.is_in_head = False  # in continuous batching it sees only the tokens that need logits
        self.is_called_in_a_trace = self.is_read_in_a_trace = False
        self._current = context.current
        self._base: Callable[..., Any] = getattr(module, forward_name(module))

    @property
    @abstractmethod
    def is_held(self) -> bool:
        """Whether a graph must know its rows, for the adapters of later replays."""

    def install(self, patches: Patches) -> None:
        patches.put(self.module, forward_name(self.module), self.forward)
        self._watch(self.module, patches)

    def _watch(self, module: nn.Module, patches: Patches) -> None:
        if isinstance(module, QuantLinear):
            patches.put(module, "_note_read", _both(module._note_read, self._note_read))
        else:
            patches.watch_weight(module, self._note_read)

    def _note_read(self) -> None:
        if (run := self._current()) is not None:
            run.note_read(self)

    def was_read(self, run: Pass) -> bool:
        return self.name in run.read or self.is_read_in_a_trace

    def is_skipped_in_a_trace(self) -> bool:
        return not self.is_called_in_a_trace and self.is_read_in_a_trace and self.has_adapters


def _both(first: Callable[[], None], second: Callable[[], None]) -> Callable[[], None]:
    def both() -> None:
        first()
        second()

    return both
