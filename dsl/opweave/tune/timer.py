"""Times one case's calls with a cold L2."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from ..runtime.binding import bind
from ..testing import Case

_COPIED_BYTES, _MOST_COPIES = 200e6, 12
_FLUSHED_BYTES = 120e6


class Timer:
    """Each call has its own copy of the arguments, and the caches are flushed before the first.

    The `shared` arguments are the same in all calls, as activations that the kernel before has left in the L2.
    """

    def __init__(self, case: Case, device: torch.device, shared: Collection[str]) -> None:
        self._op, self._device, self.arguments = case.op, device, case.arguments(device)
        views = bind(case.op._spec, self.arguments).views
        size = sum(view.tensor.nbytes for parts in views.values() for view in parts)
        names = [parameter.name for parameter in case.op._spec.parameters]
        self._calls = [
            [value if name in shared else _copied(value) for name, value in zip(names, self.arguments)]
            for _ in range(min(_MOST_COPIES, max(1 + (size < _COPIED_BYTES), math.ceil(_COPIED_BYTES / max(size, 1)))))
        ]
        self._flushed = torch.ones(int(_FLUSHED_BYTES / 4), device=device)
        self._spacer = torch.ones(1024, device=device)
        if device.type == "cuda":
            self._pool, self._spacers = torch.cuda.graph_pool_handle(), 0.0
            self._empty = self._captured(lambda *_: None)  # it also keeps the pool alive
            self._spacers = min(self._empty() for _ in range(5))

    def prepared(self) -> Callable[[], float]:
        """A function that gives a call's microseconds, with the kernels that the op would choose now."""
        return self._captured(self._op) if self._device.type == "cuda" else self._by_clock

    def _captured(self, op: Callable[..., Any]) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        self._spacer.neg_()
        graph.capture_begin(self._pool)
        for arguments in self._calls:
            self._spacer.neg_()  # as in a model, where no product overlaps the one before it
            op(*arguments)
        graph.capture_end()
        return partial(self._by_events, graph)

    def _by_events(self, graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        for _ in range(2):  # long enough to hide the graph's launch
            self._flushed.sum()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return max(0.01, start.elapsed_time(end) * 1e3 / len(self._calls) - self._spacers)

    def _by_clock(self) -> float:
        self._flushed.sum().item()
        start = time.perf_counter()
        for arguments in self._calls:
            self._op(*arguments)
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return (time.perf_counter() - start) * 1e6 / len(self._calls)


def _copied(value: Any) -> Any:
    """With the same strides and alignment."""
    if isinstance(value, tuple):
        return tuple(map(_copied, value))
    if not isinstance(value, torch.Tensor):
        return value
    whole = value if value._base is None else value._base
    return whole.clone().as_strided(value.shape, value.stride(), value.storage_offset())
