"""The back end of a torch device, and the programs that it has loaded."""

from __future__ import annotations

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import Any

import torch

from ..codegen.module import KernelSource
from ..codegen.target import Target
from ..errors import BackendError
from ..ir.nodes import Symbol
from ..planner.program import Program
from .nvrtc import compile_cuda
from .spirv import compile_sycl

# Runs kernels on the current stream, given their argument struct and the addresses that it starts with.
Launcher = Callable[[bytes, Sequence[int]], None]


@dataclass(frozen=True)
class Geometry:
    """A call's sizes, and the strides of each part of each tensor."""

    sizes: Mapping[Symbol, int]
    strides: Mapping[str, Sequence[Sequence[int]]]


# Held while compiling or loading. A fork waits for it, so that no child inherits either half done.
loading = threading.RLock()
os.register_at_fork(before=loading.acquire, after_in_parent=loading.release, after_in_child=loading.release)


class Backend(ABC):
    target: Target
    device_name: str

    def __init__(self) -> None:
        self._by_source: dict[str, dict[str, Any]] = {}

    def functions(self, program: Program) -> dict[str, Any]:
        """The program's loaded kernels, by name."""
        found: dict[str, Any] = {}
        for source, kernels in program.units.items():
            if source not in self._by_source:
                with loading:
                    self._by_source[source] = self._by_source.get(source) or self._load(program, source, kernels)
            found |= self._by_source[source]
        return found

    @abstractmethod
    def _load(self, program: Program, source: str, kernels: Sequence[KernelSource]) -> dict[str, Any]: ...

    @abstractmethod
    def launcher(self, program: Program, kernels: Sequence[KernelSource], geometry: Geometry) -> Launcher: ...


def compile_unit(source: str, target: Target) -> None:
    """Into the disk cache. This needs no device."""
    if target.dialect == "cuda":
        compile_cuda(source, target.arch)
    else:
        compile_sycl(source)


def compile_units(sources: Iterable[str], target: Target, after_each: Callable[[], None] = lambda: None) -> None:
    """On all cores. An error or Ctrl-C drops those that have not started, and does not wait for the others."""
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for job in as_completed([pool.submit(compile_unit, source, target) for source in sources]):
            job.result()
            after_each()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
