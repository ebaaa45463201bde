"""Loads vLLM's and SGLang's expert kernels from a folder that their wheels were unpacked into, as `peers` does."""

import importlib
import json
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from . import peers

Tiles = dict[str, int]
_VLLM_MOE, _SGLANG_MOE = "vllm.model_executor.layers.fused_moe", "sglang.srt.lora.moe"
_SGLANG_TRITON = "sglang.srt.layers.moe.moe_runner.triton_utils"


@dataclass(frozen=True)
class Vllm:
    kernels: Any
    package: Any  # its get_config gives the tiles that override the kernels' own
    punica: Any
    metadata: Any
    tables: Path


@dataclass(frozen=True)
class Sglang:
    kernels: Any
    runner: Any
    provider: Any
    weights: Any
    routing: Any
    sorter: Any  # the module that would hold its C++ sort
    default_tiles: Any
    tables: Path


def load_vllm(unpacked: Path) -> Vllm | None:
    with peers.needed_only_if(unpacked, "vLLM"):
        peers.stand_in(unpacked, peers.vllm_server(), _vllm_layer())
        metadata = importlib.import_module(f"{peers.VLLM_KERNELS}.lora_kernel_metadata").LoRAKernelMeta
        fused = importlib.import_module(f"{peers.VLLM_KERNELS}.fused_moe_lora_op")._fused_moe_lora
        exports = {"LoRAKernelMeta": metadata, "fused_moe_lora": fused, "lora_expand": None, "lora_shrink": None}
        peers.stand_in(unpacked, {peers.VLLM_KERNELS: exports})
        punica = importlib.import_module("vllm.lora.punica_wrapper.punica_gpu").PunicaWrapperGPU
        kernels = importlib.import_module(f"{_VLLM_MOE}.fused_moe")
        return Vllm(kernels, sys.modules[_VLLM_MOE], punica, metadata, unpacked.joinpath(*_VLLM_MOE.split(".")))
    return None


def load_sglang(unpacked: Path) -> Sglang | None:
    with peers.needed_only_if(unpacked, "SGLang"):
        peers.stand_in(unpacked, peers.sglang_server(), _sglang_layer())
        return Sglang(
            importlib.import_module("sglang.kernels.ops.moe.fused_moe_triton_kernels"),
            importlib.import_module(f"{_SGLANG_MOE}.runner"),
            importlib.import_module(f"{_SGLANG_MOE}.base_gemm_provider.triton").TritonBf16PairProvider,
            importlib.import_module(f"{_SGLANG_MOE}.quant_info").MoeLoraBf16QuantInfo,
            importlib.import_module("sglang.kernels.ops.lora.common.routing"),
            sys.modules[f"{_SGLANG_TRITON}.moe_align_block_size"],
            importlib.import_module(f"{_SGLANG_TRITON}.fused_moe_triton_config").get_default_config,
            unpacked.joinpath(*_SGLANG_TRITON.split(".")),
        )
    return None


def tuned_tiles(folder: Path, experts: int, inner: int, tokens: int, *, device: str | None = None) -> Tiles | None:
    """From a server's newest table for those sizes on a device, by default this one."""
    name = f"E={experts},N={inner},device_name={device or _device_name()}.json"
    if not (path := max(folder.glob(f"configs/**/{name}"), default=None)):
        return None
    table = {int(key): tiles for key, tiles in json.loads(path.read_text()).items() if key.isdigit()}
    nearest = table[min(table, key=lambda key: abs(key - tokens))]
    return {field: value for field, value in nearest.items() if field != "USE_TMA"}


def in_blocks(ids: Tensor, block: int, experts: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The servers' sort: the pairs of each expert in whole blocks, each block's expert, and the length in use.

    Pairs whose id is -1 are left out. The arrays are as long as the servers' own, since that sets their grids.
    """
    owners, count = ids.flatten().cpu(), ids.numel()
    runs = [(owners == expert).nonzero().flatten() for expert in range(experts)]
    used = torch.cat([torch.nn.functional.pad(run, (0, -len(run) % block), value=count) for run in runs])
    room = count * block if count < experts else count + experts * (block - 1)
    pairs = torch.nn.functional.pad(used, (0, room - len(used)), value=count)
    keys = torch.cat([owners, owners.new_tensor([-1])])[pairs[::block]]
    return pairs.to(ids), keys.to(ids), ids.new_tensor([len(used)])


def _device_name() -> str:
    return torch.cuda.get_device_name().replace(" ", "_")


def _vllm_layer() -> peers.Modules:
    packages = "model_executor", "model_executor.layers", "lora.punica_wrapper"
    unused = "distributed", "lora.utils", "utils.gpu_sync_debug", "model_executor.determinism.batch_invariant_configs"
    card: Any = torch.cuda.get_device_properties()
    return {
        "vllm": {"_custom_ops": None},
        **{f"vllm.{name}": {} for name in packages},
        **{f"vllm.{name}": None for name in unused},
        **{f"{_VLLM_MOE}.{name}": None for name in ("modular_kernel", "activation")},
        _VLLM_MOE: {"get_config": lambda: None},
        f"{_VLLM_MOE}.config": {
            "FUSED_MOE_UNQUANTIZED_CONFIG": None,
            "FusedMoEQuantConfig": object,
            "_get_config_dtype_str": lambda **_: None,
        },
        f"{_VLLM_MOE}.moe_align_block_size": {"moe_align_block_size": in_blocks},
        f"{_VLLM_MOE}.utils": dict.fromkeys(["enable_swap_ab", "moe_kernel_quantize_input", "moe_use_td_hw_supported"])
        | {"resolve_moe_use_td": lambda: False, "warn_if_moe_use_td_ineffective": mock.Mock()},
        "vllm.lora.layers": {"LoRAMapping": object},
        "vllm.lora.punica_wrapper.punica_base": {"PunicaWrapperBase": object},
        "vllm.triton_utils": {"HAS_TRITON": True},
        "vllm.utils.math_utils": {"round_up": None},
        "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": lambda _: card.shared_memory_per_block_optin},
        "vllm.utils.platform_utils": {"get_device_name_as_file_name": _device_name},
    }


def _sglang_layer() -> peers.Modules:
    import triton

    packages = "kernels.ops.moe", "kernels.ops.lora", "kernels.ops.lora.moe", "kernels.ops.quantization"
    unused = "layers.moe.topk", "layers.dp_attention", "batch_invariant_ops"
    elsewhere = dict.fromkeys(["is_hip", "is_musa", "is_sail", "is_xpu", "is_gfx95_supported"], lambda: False)
    major, minor = torch.cuda.get_device_capability()
    context = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=False))
    return {
        **{f"sglang.{name}": {} for name in packages},
        **{f"sglang.srt.{name}": None for name in unused},
        **{f"sglang.kernels.ops.quantization.{name}_kernel": None for name in ("fp8", "int8")},
        _SGLANG_MOE: {},
        f"{_SGLANG_MOE}.base_gemm_provider": {"select_provider_cls": None},
        _SGLANG_TRITON: {},
        f"{_SGLANG_TRITON}.moe_align_block_size": {"moe_align_block_size": in_blocks},
        "sglang.kernels.arch": {"current_arch": lambda: SimpleNamespace(is_sm=lambda *sm: sm == (major, minor))},
        "sglang.kernels.jit.utils": dict.fromkeys(["is_hip_runtime", "is_musa_runtime"], lambda: False),
        "sglang.srt.distributed.device_communicators.pynccl_allocator": {
            "use_symmetric_memory": lambda *_, **__: nullcontext()
        },
        "sglang.srt.layers.moe.token_dispatcher.standard": {"StandardCombineInput": SimpleNamespace},
        "sglang.srt.layers.moe.utils": {"get_moe_padding_size": lambda _: 0, "get_moe_runner_backend": None},
        "sglang.srt.runtime_context": {"get_exec": lambda: context, "get_parallel": mock.MagicMock()},
        "sglang.srt.utils": {
            **elsewhere,
            "is_cuda": lambda: True,
            "is_sm90_supported": lambda: major == 9,
            "get_device_sm": lambda: 10 * major + minor,
            "get_device_name": torch.cuda.get_device_name,
            "ceil_div": triton.cdiv,
        },
    }
