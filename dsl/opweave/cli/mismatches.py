"""Installed packages that were made for another build of torch than this one."""

from collections.abc import Iterator
from importlib import metadata

import torch

from ..runtime import nvrtc

_CUPY_BY_CUDA = {"12": "cupy-cuda12x", "13": "cupy-cuda13x"}


def mismatches() -> Iterator[str]:
    """Each with its remedy."""
    if cuda := torch.version.cuda:
        major, build = cuda.partition(".")[0], f"torch {torch.__version__} is built for CUDA {cuda}"
        for own, cupy in _CUPY_BY_CUDA.items():
            if own != major and _version(cupy):
                # Both CuPys unpack into one folder, so removing either breaks the other.
                removal = f"pip uninstall {' '.join(filter(_version, _CUPY_BY_CUDA.values()))}"
                yield f"{build}, and {cupy} is for CUDA {own}. Run `{removal}`, then {nvrtc.install_advice()}"
        if (bindings := _version("cuda-bindings")) and not bindings.startswith(f"{major}."):
            yield f'{build}, and cuda-bindings is {bindings}. Run `pip install "cuda-bindings=={major}.*"`'
    if xpu := torch.version.xpu:  # as in 20250302
        year = str(xpu)[:4]
        if (runtime := _version("intel-sycl-rt")) and not runtime.startswith(f"{year}."):
            yield (
                f"torch {torch.__version__} is built for oneAPI {year}, and intel-sycl-rt is {runtime}. Install the "
                "version that torch requires, which `pip check` names"
            )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
