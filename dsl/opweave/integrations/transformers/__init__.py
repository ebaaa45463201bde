"""For transformers' models: many PEFT adapters in one batch, quantized weights, experts and attention."""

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

__all__ = ["Adapters", "quantize"]
