"""SYCL C++ to SPIR-V, by Intel's JIT library or, if OPWEAVE_SYCL_COMPILER names it, by icpx."""

import base64
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from ..errors import BackendError, CompileError
from . import sycl_jit
from .cache import cached

INSTALL = 'install it with `pip install ".[sycl]"` in an opweave checkout, on x86-64 Linux'
_OPTIONS = ["-w"]
LARGE_REGISTER_FILE = "-ze-opt-large-register-file"  # for the driver of an Intel GPU
_ICPX_OPTIONS = ["-fsycl", "-fsycl-device-only", "-fsycl-device-obj=spirv", "-fp-model=precise", *_OPTIONS]


@cache
def wheel_file(package: str, name: str) -> str:
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == name:
            return os.path.normpath(str(file.locate()))
    raise BackendError(f"the SYCL back end is missing ({package} is not installed); {INSTALL}")


def compiler() -> tuple[str | None, str]:
    """The path of icpx if that is chosen, and the compiler's version."""
    chosen = os.environ.get("OPWEAVE_SYCL_COMPILER") or "jit"
    if chosen == "jit":
        return None, _jit_version()
    if path := shutil.which(chosen):
        return path, _icpx_version(path)
    raise BackendError(
        f"OPWEAVE_SYCL_COMPILER is {chosen!r}, which is not a program. Give icpx or its path, or unset it"
    )


@cache
def _jit_version() -> str:
    library, version = wheel_file("intel-sycl-rt", "libsycl-jit.so"), metadata.version("intel-sycl-rt")

    def self_test() -> bytes:
        test = subprocess.run([sys.executable, "-I", sycl_jit.__file__, library], capture_output=True, text=True)
        if test.returncode:
            raise BackendError(
                f"the JIT library of intel-sycl-rt {version} failed its self-test (status {test.returncode}). Install "
                f"intel-sycl-rt=={sycl_jit.KNOWN_VERSIONS[-1]}, or set OPWEAVE_SYCL_COMPILER=icpx. "
                + _explained(test.stderr)
            )
        return b"passed"

    if version not in sycl_jit.KNOWN_VERSIONS:
        cached(("self-test", library, version), self_test)
    return f"intel-sycl-rt {version}"


@cache
def _icpx_version(path: str) -> str:
    return subprocess.run([path, "--version"], capture_output=True, text=True).stdout.partition("\n")[0]


def _explained(log: str) -> str:
    if "' file not found" in log:
        return f"The SYCL compiler needs the system's C and C++ headers: `apt install g++`.\n{log}"
    return log


def build(source: str) -> list[bytes]:
    icpx, _ = compiler()
    if icpx is None:
        modules, errors = sycl_jit.compile_images(wheel_file("intel-sycl-rt", "libsycl-jit.so"), source, _OPTIONS)
    else:
        with tempfile.TemporaryDirectory() as folder:
            written, built = Path(folder, "opweave.cpp"), Path(folder, "opweave.spv")
            written.write_text(source)
            run = subprocess.run([icpx, *_ICPX_OPTIONS, written, "-o", built], capture_output=True, text=True)
            modules, errors = ([], run.stderr) if run.returncode else ([built.read_bytes()], None)
    if errors is not None:
        raise CompileError(f"the SYCL compiler failed. {_explained(errors)}")
    return modules


def compile_sycl(source: str) -> list[bytes]:
    """One source may give several modules; a kernel's symbol tells which holds it."""
    entry = cached((compiler()[1], *_ICPX_OPTIONS, source), lambda: b"\n".join(map(base64.b64encode, build(source))))
    return list(map(base64.b64decode, entry.split()))
