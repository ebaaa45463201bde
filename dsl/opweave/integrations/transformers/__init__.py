"""For transformers' models: many adapters served or trained in one batch, quantized weights, experts, attention."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from ...errors import BackendError as _BackendError

try:
    from . import attention as _attention  # noqa: F401  # it registers itself
    from . import experts as _experts  # noqa: F401  # likewise
    from .adapters import Adapters
    from .loading import from_pretrained
    from .quantized import quantize
    from .saving import save_pretrained
except ModuleNotFoundError as error:
    raise _BackendError(
        f'adapter support is missing ({error}); install it with `pip install ".[transformers]"` in an opweave checkout'
    ) from error

if _TYPE_CHECKING:
    from .trainer import AdapterTrainer

__all__ = ["AdapterTrainer", "Adapters", "from_pretrained", "quantize", "save_pretrained"]


def __getattr__(name: str) -> object:
    """transformers' `Trainer` is slow to import, and serving does not need it."""
    if name != "AdapterTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .trainer import AdapterTrainer

    return AdapterTrainer
