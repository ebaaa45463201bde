"""Loads cubins with CuPy, and launches them on torch's current stream."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..codegen.module import KernelSource
from ..codegen.target import cuda_target
from ..errors import BackendError
from ..ir.nodes import evaluate
from ..planner.carve_outs import carve_outs
from ..planner.program import Program
from .backend import Backend, Geometry, Launcher
from .nvrtc import INSTALL, compile_cuda

try:
    import cupy
    from cuda.bindings import driver

    from .tensor_maps import NO_MAP, encoder
except ImportError as error:
    raise BackendError(f"the CUDA back end is missing ({error}); {INSTALL}") from error

_MOST_STREAMS = 64
_TwoPointers = ctypes.c_char_p * 2


class _Thread(threading.local):
    """The driver's calls need a context, and a thread has none until it calls the runtime."""

    device = -1  # whose context it has been given


_thread = _Thread()


class CudaBackend(Backend):
    def __init__(self, index: int) -> None:
        super().__init__()
        device: Any = torch.cuda.get_device_properties(index)
        if torch.version.hip or device.major < 8:
            raise BackendError(f"opweave needs an NVIDIA GPU of compute capability 8.0 or later, not {device.name}")
        self.target = cuda_target(device)
        self.device_name, self._index = device.name, index
        self._modules: list[Any] = []  # a captured graph may use one at any time, so none is unloaded

    def _load(self, program: Program, source: str, kernels: Sequence[KernelSource]) -> dict[str, Any]:
        cubin, functions = compile_cuda(source, self.target.arch), {}
        with torch.cuda.device(self._index):
            cupy.cuda.runtime.setDevice(self._index)
            self._modules.append(module := cupy.cuda.Module())
            module.load(cubin)
            for kernel in kernels:
                function = functions[kernel.name] = driver.CUfunction(module.get_function(kernel.name).ptr)
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                most = self.target.shared_bytes if kernel.launch.spreads else kernel.launch.shared_bytes
                _check(driver.cuFuncSetAttribute(function, limit, most)[0], kernel.name)
        return functions

    def launcher(self, program: Program, kernels: Sequence[KernelSource], geometry: Geometry) -> Launcher:
        loaded, index, thread = self.functions(program), self._index, _thread
        functions = [loaded[kernel.name] for kernel in kernels]
        map_makers = [_map_maker(program, kernel, geometry) if kernel.takes_maps else None for kernel in kernels]
        has_other_devices = torch.cuda.device_count() > 1
        by_stream: dict[int, list[tuple[Any, Any, Any]]] = {}
        current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice
        launch_kernel, pointer_to, address_of = driver.cuLaunchKernelEx, ctypes.c_char_p, ctypes.addressof

        def launch(arguments: bytes, addresses: Sequence[int]) -> None:
            if has_other_devices and current_device() != index:
                with torch.cuda.device(index):
                    return launch(arguments, addresses)
            stream = current_stream(index)
            launches = by_stream.get(stream)
            if launches is None:
                if len(by_stream) >= _MOST_STREAMS:
                    by_stream.clear()
                launches = by_stream[stream] = list(
                    zip(self._configs(kernels, geometry, stream), functions, map_makers)
                )
            if thread.device != index:
                cupy.cuda.runtime.setDevice(index)
                thread.device = index
            for config, function, make_maps in launches:
                parameters = _TwoPointers(arguments, make_maps(addresses)) if make_maps else pointer_to(arguments)
                if status := launch_kernel(config, function, address_of(parameters), 0)[0]:
                    _check(status, program.name)

        return launch

    def _configs(self, kernels: Sequence[KernelSource], geometry: Geometry, stream: int) -> list[Any]:
        configs, launches = [], [kernel.launch for kernel in kernels]
        grids = [evaluate(launch.blocks, geometry.sizes) for launch in launches]
        for launch, blocks, carve_out in zip(launches, grids, carve_outs(launches, grids, self.target)):
            configs.append(config := driver.CUlaunchConfig())
            config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
            config.sharedMemBytes, config.hStream = carve_out.block_bytes, driver.CUstream(stream)
            attributes = []
            if self.target.starts_early:
                attributes.append(early := driver.CUlaunchAttribute())
                early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
                early.value.programmaticStreamSerializationAllowed = 1
            if carve_out.percent:
                attributes.append(shared := driver.CUlaunchAttribute())
                shared.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                shared.value.sharedMemCarveout = carve_out.percent
            if attributes:
                config.attrs, config.numAttrs = attributes, len(attributes)
        return configs


def _map_maker(program: Program, kernel: KernelSource, geometry: Geometry) -> Callable[[Sequence[int]], bytes]:
    """A function from a call's addresses to the kernel's struct of maps."""

    def maker(name: str) -> tuple[Callable[[int], bytes], int]:
        if not (wanted := kernel.launch.maps.get(name)):
            return lambda _: NO_MAP, 0
        shape = [evaluate(size, geometry.sizes) for size in wanted.tensor.shape]
        return encoder(wanted, shape, geometry.strides[wanted.tensor.name][0]), program.arguments.place(wanted.tensor)

    makers = [maker(name) for name in kernel.map_names]
    return lambda addresses: b"".join([encode(addresses[at]) for encode, at in makers])


def capture_number(stream: int) -> int:
    """Of the graph that a stream is capturing. No two captures have the same, and none has 0."""
    status, _, number, *_ = driver.cuStreamGetCaptureInfo(stream)
    _check(status, "reading a stream's capture")
    return int(number) + 1


def _check(status: Any, name: str) -> None:
    if status:
        raise BackendError(f"{name}: CUDA reported {status.name}")
