"""Stand-ins for a module's methods. Its class, its children and its state stay as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from torch import nn

ATTACHED: WeakSet[nn.Module] = WeakSet()


class Patch:
    def __init__(self, module: nn.Module, method: str, stand_in: Callable[..., Any]) -> None:
        self._module, self._stand_in = module, stand_in
        # accelerate's hook moves the input to the layer's device, so it must stay outermost.
        self._method = "_old_forward" if method == "forward" and hasattr(module, "_hf_hook") else method
        self.original: Callable[..., Any] = getattr(module, self._method)
        self._was_patched = self._method in vars(module)

    def apply(self) -> None:
        setattr(self._module, self._method, self._stand_in)
        ATTACHED.add(self._module)

    def undo(self) -> None:
        if self._was_patched:
            setattr(self._module, self._method, self.original)
        else:
            delattr(self._module, self._method)
        ATTACHED.discard(self._module)
