"""Ops that torch.compile does not look into.

`torch.library.custom_op` would add 10 to 30 microseconds to each call, and a prefill makes one for each layer.
"""

from collections.abc import Callable
from typing import Any

import torch

_NAMESPACE = "opweave_serving"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")


def opaque(
    name: str, *, fake: Callable[..., Any] = lambda *_: None, mutates: tuple[str, ...] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function with type annotations. `fake` gives an empty result, if the function has one."""

    def registered(function: Callable[..., Any]) -> Callable[..., Any]:
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_library)
        overload: Callable[..., Any] = getattr(getattr(torch.ops, _NAMESPACE), name).default
        return overload

    return registered
