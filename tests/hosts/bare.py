"""Lets a host run from its Python files alone, with all its traffic on this machine. Import this before the host."""

import os
import sys
from functools import partial
from importlib.util import find_spec
from unittest.mock import MagicMock

import torch

HOST = next((name for name in ("vllm", "sglang") if find_spec(name)), None)
ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1", MASTER_ADDR="127.0.0.1")
if not ON_GPU:
    os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")


def unpinned(make, *arguments, pin_memory=False, **keywords):
    return make(*arguments, **keywords)


def silu_and_mul(output, both):
    gate, up = both.chunk(2, -1)
    output.copy_(torch.nn.functional.silu(gate) * up)


def shared_memory(device):
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin


if HOST == "vllm" and ON_GPU:
    sys.modules["vllm._C_stable_libtorch"] = sys.modules["vllm.vllm_flash_attn._vllm_fa2_C"] = MagicMock()
    torch.ops._C.cutlass_scaled_mm_supports_fp8 = torch.ops._C.cutlass_scaled_mm_supports_block_fp8 = lambda _: False
    torch.ops._C.silu_and_mul = silu_and_mul
    torch.ops._C_cuda_utils.get_max_shared_memory_per_block_device_attribute = shared_memory
    torch.ops._moe_C.moe_sum = lambda parts, output, *_: torch.sum(parts, 1, out=output)
elif HOST == "sglang" and ON_GPU:
    from importlib.abc import Loader, MetaPathFinder
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    class Absent(ModuleType):
        """Importing from it works, and calling what was imported fails."""

        def __getattr__(self, name):
            if name.startswith("__"):
                raise AttributeError(name)
            return MagicMock(side_effect=NotImplementedError(f"{self.__name__}.{name} is compiled, and not here"))

    class AbsentKernels(MetaPathFinder, Loader):
        def find_spec(self, name, path, target=None):
            return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "sgl_kernel" else None

        def create_module(self, spec):
            return Absent(spec.name)

        def exec_module(self, module):
            pass

    sys.meta_path.append(AbsentKernels())
elif HOST == "sglang":
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros, torch.empty = (
        partial(unpinned, make) for make in (torch.tensor, torch.zeros, torch.empty)
    )
    if torch.version.cuda is None:  # PyPI's torchvision cannot load its own ops then, and expects these two
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")
