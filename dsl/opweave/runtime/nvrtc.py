"""CUDA C++ to a cubin. This needs no GPU and no driver."""

from functools import cache
from typing import Any

import torch

from ..errors import BackendError, CompileError
from .cache import cached


def install_advice() -> str:
    extra = "cuda12" if (torch.version.cuda or "").startswith("12.") else "cuda"
    return f'install it with `pip install ".[{extra}]"` in an opweave checkout'


INSTALL = install_advice()


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise BackendError(f"the CUDA back end is missing ({error}); {INSTALL}") from error
    return nvrtc


def version() -> str:
    return "NVRTC {1}.{2}".format(*_nvrtc().nvrtcVersion())


def shortcoming() -> str | None:
    """What an old NVRTC, as torch's builds for CUDA 12.6 bring it, cannot compile."""
    if _nvrtc().nvrtcVersion()[1:] >= (12, 8):
        return None
    return f"{version()} is too old for the kernels of sm_90 and later GPUs; use a torch for CUDA 12.8 or later"


def build(source: str, arch: str) -> tuple[bytes, str]:
    """The cubin, and the compiler's report of registers and spills."""
    nvrtc = _nvrtc()
    # CuPy's own compile path would flush subnormals and cannot target sm_90a.
    options = [
        f"--gpu-architecture={arch}".encode(),
        b"--std=c++17",
        b"--device-as-default-execution-space",
        b"--ptxas-options=-v",
        b"--diag-suppress=177,550",
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"opweave.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            cause = f"{old}. " if (old := shortcoming()) and not arch.startswith("sm_8") else ""
            raise CompileError(f"{cause}NVRTC failed for {arch} ({status.name}):\n{log.decode()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin), log.decode()


def compile_cuda(source: str, arch: str) -> bytes:
    return cached((version(), arch, source), lambda: build(source, arch)[0])
