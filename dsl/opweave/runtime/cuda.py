"""Loads cubins with CuPy, and launches them on torch's current stream."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from ..codegen.target import Target
from ..errors import BackendError
from ..schedules.planner import Program
from .backend import Backend, Launcher
from .nvrtc import INSTALL, compile_cuda

try:
    import cupy
    from cuda.bindings import driver
except ImportError as error:
    raise BackendError(f"the CUDA back end is missing ({error}); {INSTALL}") from error

_MOST_STREAMS = 64
_NO_CONTEXT = (driver.CUresult.CUDA_ERROR_INVALID_CONTEXT, driver.CUresult.CUDA_ERROR_INVALID_HANDLE)


class CudaBackend(Backend):
    def __init__(self, index: int) -> None:
        super().__init__()
        device: Any = torch.cuda.get_device_properties(index)
        if torch.version.hip or device.major < 8:
            raise BackendError(f"opweave needs an NVIDIA GPU of compute capability 8.0 or later, not {device.name}")
        arch = f"sm_{device.major}{device.minor}{'a' * (device.major == 9)}"
        self.target = Target("cuda", arch, device.multi_processor_count, device.shared_memory_per_block_optin)
        self.device_name, self._index = device.name, index
        self._modules: list[Any] = []  # a captured graph may use one at any time, so none is unloaded

    def _load(self, program: Program, source: str) -> Sequence[Any]:
        cubin, functions = compile_cuda(source, self.target.arch), []
        with torch.cuda.device(self._index):
            cupy.cuda.runtime.setDevice(self._index)
            self._modules.append(module := cupy.cuda.Module())
            module.load(cubin)
            for kernel in program.sources:
                functions.append(function := driver.CUfunction(module.get_function(kernel.name).ptr))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                _check(driver.cuFuncSetAttribute(function, limit, kernel.launch.shared_bytes)[0], kernel.name)
        return functions

    def launcher(self, program: Program, blocks: Sequence[int]) -> Launcher:
        functions, index = self.kernels(program), self._index
        has_other_devices = torch.cuda.device_count() > 1
        by_stream: dict[int, list[tuple[Any, Any]]] = {}
        current_stream, current_device = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice
        launch_kernel, pointer_to, address_of = driver.cuLaunchKernelEx, ctypes.c_char_p, ctypes.addressof

        def launch(arguments: bytes) -> None:
            if has_other_devices and current_device() != index:
                with torch.cuda.device(index):
                    return launch(arguments)
            stream = current_stream(index)
            launches = by_stream.get(stream)
            if launches is None:
                if len(by_stream) >= _MOST_STREAMS:
                    by_stream.clear()
                launches = by_stream[stream] = list(zip(self._configs(program, blocks, stream), functions))
            parameters = pointer_to(arguments)
            for config, function in launches:
                status = launch_kernel(config, function, address_of(parameters), 0)[0]
                if status:
                    if status in _NO_CONTEXT:
                        cupy.cuda.runtime.setDevice(index)  # a thread has no context until it calls the runtime
                        status = launch_kernel(config, function, address_of(parameters), 0)[0]
                    _check(status, program.name)

        return launch

    def _configs(self, program: Program, blocks: Sequence[int], stream: int) -> list[Any]:
        configs = []
        for kernel, count in zip(program.sources, blocks):
            configs.append(config := driver.CUlaunchConfig())
            config.gridDimX, config.gridDimY, config.gridDimZ = count, 1, 1
            config.blockDimX, config.blockDimY, config.blockDimZ = kernel.launch.threads, 1, 1
            config.sharedMemBytes, config.hStream = kernel.launch.shared_bytes, driver.CUstream(stream)
            if self.target.is_hopper_or_later:
                early = driver.CUlaunchAttribute()
                early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
                early.value.programmaticStreamSerializationAllowed = 1
                config.attrs, config.numAttrs = [early], 1
        return configs


def _check(status: Any, name: str) -> None:
    if status:
        raise BackendError(f"{name}: CUDA reported {status.name}")
