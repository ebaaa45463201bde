"""For transformers' models: many adapters served or trained in one batch, quantized weights, experts, attention."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ...errors import BackendError as _BackendError

try:
    from . import attention as _attention  # noqa: F401  # it registers itself
    from . import experts as _experts  # noqa: F401  # likewise
    from .adapters import Adapters
    from .quantized import quantize
except ModuleNotFoundError as error:
    raise _BackendError(
        f'adapter support is missing ({error}); install it with `pip install ".[transformers]"` in an opweave checkout'
    ) from error

if _TYPE_CHECKING:
    from .loading import from_pretrained
    from .saving import save_pretrained
    from .trainer import AdapterTrainer

__all__ = ["AdapterTrainer", "Adapters", "from_pretrained", "quantize", "save_pretrained"]
_LATE = {"AdapterTrainer": "trainer", "from_pretrained": "loading", "save_pretrained": "saving"}


def __getattr__(name: str) -> object:
    """These import slow parts of transformers, which serving adapters does not need."""
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f".{_LATE[name]}", __name__), name)
