"""The SGLang back end. SGLang calls `register` in each of its processes, and `--lora-backend opweave` turns it on.

SGLang gives experts, MLA and some models their fast LoRA only when its setting reads `triton_v2`. So `opweave` resolves
to that name, and the factory of that name looks at what the user wrote.
"""

from collections.abc import Callable
from typing import Any

from ...errors import BackendError
from ..serving.versions import require_supported

_OURS, _HOSTS = "opweave", "triton_v2"


def register() -> None:
    """SGLang logs a plug-in's exception and starts anyway, so a refusal waits until the back end is asked for."""
    try:
        from sglang.srt.arg_groups.choices import LORA_BACKEND_CHOICES
        from sglang.srt.lora.backend.lora_registry import LORA_SUPPORTED_BACKENDS as factories
    except ImportError:
        _require_supported()  # its parser will refuse the name, and this says why
        raise

    LORA_BACKEND_CHOICES.append(_OURS)
    factories[_OURS] = _backend
    if _is_supported():
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        register_resolution_hook("validate_removed_options")(_resolve)  # the first step
        factories[_HOSTS] = _chosen_instead_of(factories[_HOSTS])


def _require_supported() -> None:
    import sglang

    require_supported("SGLang", sglang.__version__, "choose another --lora-backend")


def _is_supported() -> bool:
    try:
        _require_supported()
    except BackendError:
        return False
    return True


def _resolve(server_args: Any, step: Callable[[Any], None]) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    if server_args.lora_backend == _OURS:
        declare_resolution(server_args, _OURS, lora_backend=_HOSTS)
    step(server_args)


def _chosen_instead_of(factory: Callable[[], type]) -> Callable[[], type]:
    def choose() -> type:
        from sglang.srt.runtime_context import get_context

        return _backend() if get_context().server_args.lora_backend == _OURS else factory()

    return choose


def _backend() -> type:
    _require_supported()
    from .backend import OpweaveLoRABackend

    return OpweaveLoRABackend
