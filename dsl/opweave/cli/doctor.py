"""`doctor`."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable

import torch
import typer

from .. import __version__
from ..errors import OpweaveError
from ..runtime import cache, nvrtc, spirv
from .common import available_devices
from .mismatches import mismatches

_SELF_TEST = ["run", "add_lora", "T=40", "K=256", "N=96"]


def doctor() -> None:
    """Show the back ends, test each device, and say how to mend what is missing."""
    print(f"opweave {__version__}, Python {platform.python_version()}, torch {torch.__version__}")
    for mismatch in mismatches():
        print(f"mismatch: {mismatch}")
    _report("CUDA compiler", lambda: nvrtc.shortcoming() or nvrtc.version())
    _report("SYCL compiler", lambda: spirv.compiler()[1])
    folder = next(path for path in (cache.folder().absolute(), *cache.folder().absolute().parents) if path.exists())
    is_writable = folder.is_dir() and os.access(folder, os.W_OK)
    print(f"cache: {cache.folder()}" + ("" if is_writable else " is not writable; set OPWEAVE_CACHE_DIR"))

    devices, passed = available_devices(), []
    for device in devices:
        # In a process of its own, so that a crash in a driver is a line here.
        test = subprocess.run(
            [sys.executable, "-m", "opweave", *_SELF_TEST, "--device", str(device)], capture_output=True, text=True
        )
        passed.append(test.returncode == 0)
        failure = test.stderr.strip().removeprefix("error: ") or f"the self-test died with status {test.returncode}"
        print(f"{device}: {f'ok, {test.stdout.strip()}' if passed[-1] else f'failed, {failure}'}")
    if len(devices) == 1:
        print(
            "GPU: torch sees none" + ("" if torch.version.cuda or torch.version.xpu else "; this torch is a CPU build")
        )
    if not passed[0]:  # the default device
        raise typer.Exit(1)


def _report(what: str, probe: Callable[[], str]) -> None:
    try:
        print(f"{what}: {probe()}")
    except OpweaveError as error:
        print(f"{what}: {error}")
