"""vLLM's Triton LoRA kernels, from an installed vLLM or from a folder that its wheel was unpacked into."""

import importlib
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

_KERNELS = "vllm.lora.ops.triton_ops"


@dataclass(frozen=True)
class Vllm:
    shrink: Any
    expand: Any
    metadata: Any
    pointer_caches: tuple[dict[Any, Any], ...]  # keyed by address, so stale once weights are freed


def load(unpacked: Path | None) -> Vllm | None:
    try:
        if unpacked:
            _stand_in_for_the_server(unpacked)
        shrink, expand, metadata, utils = (
            importlib.import_module(f"{_KERNELS}.{name}")
            for name in ("lora_shrink_op", "lora_expand_op", "lora_kernel_metadata", "utils")
        )
    except ImportError:
        if unpacked:
            raise
        return None
    return Vllm(
        shrink._lora_shrink,
        expand._lora_expand,
        metadata.LoRAKernelMeta,
        (utils._LORA_A_PTR_DICT, utils._LORA_B_PTR_DICT),
    )


def _stand_in_for_the_server(unpacked: Path) -> None:
    """The kernels run unchanged, with vLLM's default settings; only what they import from the server is replaced."""
    import triton

    def has_capability(wanted: int) -> bool:
        major, minor = torch.cuda.get_device_capability()
        return 10 * major + minor >= wanted

    def to_device(data: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.tensor(data, dtype=dtype, device=device)

    switches = (
        "VLLM_BATCH_INVARIANT",
        "VLLM_LORA_DISABLE_PDL",
        "VLLM_LORA_ENABLE_DUAL_STREAM",
        "VLLM_TUNED_CONFIG_FOLDER",
    )
    platform = SimpleNamespace(
        is_cuda=lambda: True,
        has_device_capability=has_capability,
        is_device_capability=lambda wanted: has_capability(wanted) and not has_capability(wanted + 1),
    )
    contents: dict[str, dict[str, Any]] = {
        "vllm": {"envs": SimpleNamespace(**dict.fromkeys(switches))},
        "vllm.lora": {},
        "vllm.lora.ops": {},
        _KERNELS: {},
        "vllm.logger": {"init_logger": mock.Mock()},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": triton.language},
        "vllm.utils.math_utils": {"next_power_of_2": triton.next_power_of_2},
        "vllm.utils.torch_utils": {"direct_register_custom_op": mock.Mock(), "async_tensor_h2d": to_device},
    }
    for name, attributes in contents.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(attributes, __path__=[str(unpacked.joinpath(*name.split(".")))])
