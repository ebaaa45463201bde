"""Loads the peers' kernels, from installed servers or from a folder that their wheels were unpacked into.

Unpacked kernels run unchanged, with their default settings; only what they import from the server is replaced.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from ..errors import BackendError

VLLM_KERNELS = "vllm.lora.ops.triton_ops"
Modules = Mapping[str, Mapping[str, Any] | None]


@dataclass(frozen=True)
class Vllm:
    shrink: Any
    expand: Any
    metadata: Any
    pointer_caches: tuple[dict[Any, Any], ...]  # keyed by address, so stale once weights are freed


@dataclass(frozen=True)
class Sglang:
    """Its `triton_v2` back end."""

    runner: Any
    workspace: Any
    phases: Any
    linear: Any


@dataclass(frozen=True)
class Peers:
    vllm: Vllm | None = None
    sglang: Sglang | None = None
    flash_attention: Any = None  # version 3
    yoso: Any = None
    vllm_experts: Any = None  # these two are `moe_peers`'s
    sglang_experts: Any = None
    flash_mla: Any = None

    @property
    def notes(self) -> list[str]:
        return [f"- {name} was not found." for name, peer in (("vLLM", self.vllm), ("SGLang", self.sglang)) if not peer]


@contextmanager
def needed_only_if(unpacked: Path | None, name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        if unpacked:
            raise BackendError(f"cannot load {name}'s kernels from {unpacked}: {error}") from error


def load_vllm(unpacked: Path | None) -> Vllm | None:
    with needed_only_if(unpacked, "vLLM"):
        if unpacked:
            stand_in(unpacked, vllm_server())
        names = "lora_shrink_op", "lora_expand_op", "lora_kernel_metadata", "utils"
        shrink, expand, metadata, utils = (importlib.import_module(f"{VLLM_KERNELS}.{name}") for name in names)
        caches = utils._LORA_A_PTR_DICT, utils._LORA_B_PTR_DICT
        return Vllm(shrink._lora_shrink, expand._lora_expand, metadata.LoRAKernelMeta, caches)
    return None


def load_sglang(unpacked: Path | None) -> Sglang | None:
    with needed_only_if(unpacked, "SGLang"):
        if unpacked:
            stand_in(unpacked, sglang_server())
            # Routing is not timed, and its builders for fewer rows need the server's own JIT.
            vars(importlib.import_module("sglang.kernels.ops.lora.common.routing"))["_LARGE_ROUTE_MIN_PAIRS"] = 0
        runner = importlib.import_module("sglang.srt.lora.dense.runner")
        return Sglang(runner.DenseLoraRunner, runner.LoraWorkspace, runner.Phase, runner.DenseLoraKind.LINEAR)
    return None


def load_flash_attention(unpacked: Path | None) -> Any:
    return _hopper_ops(unpacked, "vllm_flash_attn", "_vllm_fa3_C")


def load_flash_mla(unpacked: Path | None) -> Any:
    return _hopper_ops(unpacked, "", "_flashmla_C")


def _hopper_ops(unpacked: Path | None, package: str, name: str) -> Any:
    """The ops of a library that vLLM's wheel holds, if it is there and the device is a Hopper."""
    installed = None if unpacked else importlib.util.find_spec("vllm")
    folder = unpacked / "vllm" if unpacked else installed and installed.origin and Path(installed.origin).parent
    library = folder / package / f"{name}.abi3.so" if folder else None
    if not (library and library.is_file() and torch.cuda.get_device_capability() == (9, 0)):
        return None
    torch.ops.load_library(str(library))
    return getattr(torch.ops, name)


def build_yoso(sources: Path) -> Any:
    """Its authors' kernels, which transformers 4.46 ships as source. This needs nvcc and ninja."""
    from torch.utils.cpp_extension import load

    try:
        return load("fast_lsh_cumulation", [str(path) for kind in ("cpp", "cu") for path in sources.glob(f"*.{kind}")])
    except (OSError, RuntimeError) as error:
        raise BackendError(f"cannot build YOSO's kernels from {sources}: {error}") from error


def load_humming() -> Any:
    """Its layer class, if the package is installed."""
    with needed_only_if(None, "Humming"):
        return importlib.import_module("humming.layer").HummingLayer
    return None


def stand_in(unpacked: Path, *groups: Modules) -> None:
    """A module with no contents given answers to any name. One that stands in already gains the contents."""
    for name, contents in (item for group in groups for item in group.items()):
        path = [str(unpacked.joinpath(*name.split(".")))]
        if getattr(sys.modules.get(name), "__path__", None) != path:
            sys.modules[name] = mock.MagicMock() if contents is None else ModuleType(name)
        vars(sys.modules[name]).update(contents or {}, __path__=path)


def _has_capability(wanted: int) -> bool:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor >= wanted


def vllm_server() -> Modules:
    import triton

    def to_device(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.tensor(data, dtype=dtype, device=device)

    switches = "BATCH_INVARIANT", "LORA_DISABLE_PDL", "LORA_ENABLE_DUAL_STREAM", "TUNED_CONFIG_FOLDER"
    platform = SimpleNamespace(
        **dict.fromkeys(["is_cuda", "is_cuda_alike"], lambda: True),
        **dict.fromkeys(["is_rocm", "is_xpu", "is_integrated_gpu"], lambda *_: False),
        num_compute_units=lambda index: torch.cuda.get_device_properties(index).multi_processor_count,
        has_device_capability=_has_capability,
        is_device_capability=lambda wanted: _has_capability(wanted) and not _has_capability(wanted + 1),
    )
    return {
        "vllm": {},
        "vllm.envs": {f"VLLM_{name}": None for name in switches},
        "vllm.lora": {},
        "vllm.lora.ops": {},
        VLLM_KERNELS: {},
        "vllm.logger": {"init_logger": mock.Mock()},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.torch_utils": {"direct_register_custom_op": mock.Mock(), "async_tensor_h2d": to_device},
    }


class _Unset:
    def __getattr__(self, variable: str) -> SimpleNamespace:
        return SimpleNamespace(get=lambda: None)


def sglang_server() -> Modules:
    packages = "sglang", "sglang.srt", "sglang.srt.lora", "sglang.kernels", "sglang.kernels.ops"
    unused = "hf_transformers", "lora.lora_config", "model_executor.forward_batch_info"
    return {
        **{name: {} for name in packages},
        **{f"sglang.srt.{name}": None for name in unused},
        "sglang.kernels.ops.lora.moe.virtual_experts": None,
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: _has_capability(90)},
        "sglang.srt.environ": {"envs": _Unset()},
    }
