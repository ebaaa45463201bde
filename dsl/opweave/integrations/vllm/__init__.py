"""The vLLM plug-in. vLLM calls `register` in each of its processes, and `VLLM_USE_OPWEAVE=1` turns it on."""

import os
from importlib.metadata import version

from ...errors import ArgumentError
from ..serving.versions import require_supported

_SWITCH = "VLLM_USE_OPWEAVE"
_MEANINGS = {"1": True, "true": True, "0": False, "false": False, "": False}


def register() -> None:
    if (value := os.environ.get(_SWITCH)) is None:
        return
    if (is_on := _MEANINGS.get(value.strip().lower())) is None:
        raise ArgumentError(f"{_SWITCH} is {value!r}, expected 1 or 0")
    import vllm
    from vllm import envs

    if is_on:
        require_supported("vLLM", vllm.__version__, f"unset {_SWITCH}")
        _hook_before_first_wrapper()
    # The variables in this table key vLLM's compile cache, which would otherwise bring back the other kernels.
    envs.environment_variables[_SWITCH] = lambda: is_on and version("opweave")


def _hook_before_first_wrapper() -> None:
    """So only a worker with LoRA imports the layers, which take seconds and may start CUDA."""
    from vllm.platforms import current_platform

    name_wrapper = current_platform.get_punica_wrapper

    def hook_and_name_wrapper() -> str:
        from .layers import hook_layers

        hook_layers()
        return str(name_wrapper())

    type(current_platform).get_punica_wrapper = staticmethod(hook_and_name_wrapper)
