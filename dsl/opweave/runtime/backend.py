"""The back end of a torch device, and the programs that it has loaded."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..codegen.target import Target
from ..errors import BackendError
from ..schedules.planner import Program

Launcher = Callable[[bytes], None]  # runs a program's kernels on the current stream, given their argument struct

# Held while compiling or loading. A fork waits for it, so that no child inherits either half done.
loading = threading.RLock()
os.register_at_fork(before=loading.acquire, after_in_parent=loading.release, after_in_child=loading.release)


class Backend(ABC):
    target: Target
    device_name: str

    def __init__(self) -> None:
        self._by_source: dict[str, Sequence[Any]] = {}
        self._by_program: dict[Program, Sequence[Any]] = {}

    def kernels(self, program: Program) -> Sequence[Any]:
        if program not in self._by_program:
            with loading:
                source = program.source()
                if source not in self._by_source:
                    self._by_source[source] = self._load(program, source)
                self._by_program[program] = self._by_source[source]
        return self._by_program[program]

    @abstractmethod
    def _load(self, program: Program, source: str) -> Sequence[Any]: ...

    @abstractmethod
    def launcher(self, program: Program, blocks: Sequence[int]) -> Launcher: ...


_backends: dict[torch.device, Backend] = {}


def backend_for(device: torch.device) -> Backend:
    if device not in _backends:
        with loading:
            _backends[device] = _backends.get(device) or _open(device)
    return _backends[device]


def _open(device: torch.device) -> Backend:
    if device.type == "cuda":
        from .cuda import CudaBackend

        return CudaBackend(torch.cuda.current_device() if device.index is None else device.index)
    if device.type in ("cpu", "xpu"):
        from .sycl import SyclBackend

        return SyclBackend(device)
    raise BackendError(f"opweave runs on cuda, xpu and cpu tensors, not on {device.type}")
