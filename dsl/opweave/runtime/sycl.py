"""Loads SPIR-V with dpctl, and launches it on the CPU device or on torch's current XPU stream."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from ..codegen.module import KernelSource
from ..codegen.target import Target, intel_registers
from ..errors import BackendError
from ..ir.nodes import evaluate
from ..planner.program import Program
from .backend import Backend, Geometry, Launcher, loading
from .spirv import INSTALL, LARGE_REGISTER_FILE, compile_sycl, compiler, wheel_file


def _add_cpu_driver() -> None:
    """The wheel's own registration holds a wrong path. This must come before the first device query."""
    driver, listed = wheel_file("intel-opencl-rt", "libintelocl.so"), os.environ.get("OCL_ICD_FILENAMES", "")
    if driver not in listed.split(os.pathsep):
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, (listed, driver)))
    os.environ.setdefault("SYCL_CPU_NUM_CUS", str(torch.get_num_threads()))


@cache
def _dpctl() -> Any:
    try:
        import dpctl
        import dpctl.program
    except ImportError as error:
        raise BackendError(f"the SYCL back end is missing ({error}); {INSTALL}") from error
    return dpctl


@cache
def _xpu_queue(address: int) -> Any:
    """torch's own sycl::queue, so that launches keep their order with torch's."""
    new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    return _dpctl().SyclQueue(new_capsule(("PyCapsule_New", ctypes.pythonapi))(address, _QUEUE_CAPSULE, None))


_QUEUE_CAPSULE = b"SyclQueueRef"  # a capsule keeps the pointer to its name


class SyclBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        compiler()  # so that a missing one is reported at once
        if device.type == "cpu":
            _add_cpu_driver()
            try:
                self._cpu_queue = _dpctl().SyclQueue("opencl:cpu", property="in_order")
            except _dpctl().SyclQueueCreationError as error:
                raise BackendError(
                    "SYCL finds no CPU device. If other code queried SYCL devices first, start the process with "
                    f"OCL_ICD_FILENAMES={os.environ['OCL_ICD_FILENAMES']}; also check ONEAPI_DEVICE_SELECTOR"
                ) from error
        found = self._queue().sycl_device
        self.device_name = found.name.strip()
        # The GPU forms count processors as NVIDIA does; an Intel core has 8 vector engines.
        processors = found.max_compute_units if device.type == "cpu" else max(1, found.max_compute_units // 8)
        self.target = Target("sycl", device.type, processors, found.local_mem_size, self.device_name)
        if device.type == "xpu":
            self.target = replace(self.target, registers=intel_registers(min(found.sub_group_sizes)))

    def _queue(self) -> Any:
        if self._device.type == "cpu":
            return self._cpu_queue
        return _xpu_queue(torch.xpu.current_stream(self._device).sycl_queue)

    def _load(self, program: Program, source: str, kernels: Sequence[KernelSource]) -> dict[str, Any]:
        programs = _dpctl().program
        options = "-cl-opt-disable" if program.target.emulates_warps else ""  # its many barriers optimise for minutes
        options = LARGE_REGISTER_FILE if self._device.type == "xpu" else options
        try:
            loaded = [
                programs.create_program_from_spirv(self._queue(), module, options) for module in compile_sycl(source)
            ]
        except programs.SyclProgramCompilationError as error:
            raise BackendError(
                f"{program.name}: the driver of {self.device_name} could not build the kernels"
            ) from error
        symbols = {kernel.name: f"__sycl_kernel_{kernel.name}" for kernel in kernels}
        return {
            name: next(one.get_sycl_kernel(symbol) for one in loaded if one.has_sycl_kernel(symbol))
            for name, symbol in symbols.items()
        }

    def launcher(self, program: Program, kernels: Sequence[KernelSource], geometry: Geometry) -> Launcher:
        functions, launches = self.functions(program), []
        for kernel in kernels:
            blocks, threads = evaluate(kernel.launch.blocks, geometry.sizes), kernel.launch.threads
            launches.append((functions[kernel.name], [blocks * threads], [threads]))
        raw_argument = _dpctl().RawKernelArg

        def launch_on_xpu(arguments: bytes, _: Sequence[int]) -> None:
            queue, struct = self._queue(), [raw_argument(arguments)]
            for kernel, total, group in launches:
                queue.submit_async(kernel, struct, total, group)

        def launch_on_cpu(arguments: bytes, _: Sequence[int]) -> None:
            queue, struct = self._cpu_queue, [raw_argument(arguments)]
            with loading:  # a fork while a kernel runs would hang the child
                for kernel, total, group in launches:
                    event = queue.submit_async(kernel, struct, total, group)
                event.wait()

        return launch_on_cpu if self._device.type == "cpu" else launch_on_xpu
