"""An extra leaves the user's torch alone, and `doctor` names one that does not fit it."""

import tomllib

import pytest
import torch
from packaging.requirements import Requirement

from helpers import ROOT
from opweave.cli import mismatches
from opweave.runtime import nvrtc

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
# Versions that torch's builds hold in place.
CUDA_12_6 = {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.6.85"}
CUDA_12_8 = {"cuda-bindings": "12.9.4", "nvidia-cuda-nvrtc-cu12": "12.8.93"}
CUDA_13 = {"cuda-bindings": "13.0.3", "nvidia-cuda-nvrtc": "13.0.88"}
XPU_2025 = {"intel-sycl-rt": "2025.3.2", "intel-opencl-rt": "2025.3.2", "dpctl": "0.21.1"}
XPU_2026 = {"intel-sycl-rt": "2026.0.0", "intel-opencl-rt": "2026.0.0", "dpctl": "0.22.1"}


@pytest.mark.parametrize(
    ("extra", "held"),
    [
        *(("cuda", held) for held in (CUDA_12_8, CUDA_13)),
        *(("cuda12", held) for held in (CUDA_12_6, CUDA_12_8)),
        *(("sycl", held) for held in (XPU_2025, XPU_2026)),
    ],
)
def test_an_extra_admits_what_torch_pins(extra, held):
    shared = [one for one in map(Requirement, EXTRAS[extra]) if one.name in held]
    assert shared and all(held[one.name] in one.specifier for one in shared)


@pytest.mark.parametrize(
    ("cuda", "xpu", "installed", "expected"),
    [
        ("13.0", None, CUDA_13 | {"cupy-cuda13x": "14.2.0"}, []),
        ("12.8", None, CUDA_12_8 | {"cupy-cuda12x": "14.2.0"}, []),
        (None, None, CUDA_13 | XPU_2026 | {"cupy-cuda13x": "14.2.0"}, []),
        (None, "20250302", XPU_2025, []),
        ("12.8", None, CUDA_12_8 | {"cupy-cuda13x": "14.2.0"}, ["CUDA 12.8", "uninstall cupy-cuda13x`", '".[cuda12]"']),
        ("13.0", None, {"cupy-cuda12x": "14", "cupy-cuda13x": "14"}, ["cupy-cuda12x cupy-cuda13x`", '".[cuda]"']),
        ("12.8", None, CUDA_13, ["cuda-bindings is 13.0.3", "cuda-bindings==12.*"]),
        (None, "20250302", XPU_2026, ["oneAPI 2025", "intel-sycl-rt is 2026.0.0"]),
    ],
)
def test_a_mismatch_is_named_with_its_remedy(cuda, xpu, installed, expected, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "xpu", xpu)
    monkeypatch.setattr(mismatches, "_version", installed.get)
    found = list(mismatches.mismatches())
    assert len(found) == bool(expected) and all(part in found[0] for part in expected)


def test_an_old_nvrtc_is_named_as_the_cause(monkeypatch):
    assert nvrtc.shortcoming() is None
    monkeypatch.setattr(nvrtc._nvrtc(), "nvrtcVersion", lambda: (0, 12, 6))
    with pytest.raises(nvrtc.CompileError, match=r"^NVRTC 12\.6 is too old .* CUDA 12\.8 or later"):
        nvrtc.build("not C++", "sm_90a")
    with pytest.raises(nvrtc.CompileError, match=r"^NVRTC failed"):
        nvrtc.build("not C++", "sm_80")
