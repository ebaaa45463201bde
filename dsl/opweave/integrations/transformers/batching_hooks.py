"""The methods of transformers' continuous batching that `Adapters` stands in for. It promises none of them."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from ...errors import ArgumentError

_HOOKS = {
    "continuous_api.ContinuousBatchingManager": ("_get_batch_processor",),
    "continuous_api.OutputRouter": ("deliver", "deliver_batch"),
    "model_runner.ModelRunner": ("compute_batch",),
    "cache.PagedAttentionCache": ("search_prefix_match", "mark_complete_blocks"),
    "scheduler.Scheduler": ("clear_cancelled_requests",),
}
_OLDER_NAMES = {
    "_get_batch_processor": "_create_batch_processor",
    "mark_complete_blocks": "mark_shareable_blocks_as_complete",
}


def wrap(owner: Any, name: str, stand_in: Callable[..., Any]) -> None:
    """The stand-in gets the original first."""
    original = getattr(owner, name := _name_in(owner, name))
    setattr(owner, name, functools.update_wrapper(functools.partial(stand_in, original), original))


def _name_in(owner: Any, name: str) -> str:
    return name if hasattr(owner, name) else _OLDER_NAMES.get(name, name)


@functools.cache
def missing_hook() -> str | None:
    for place, methods in _HOOKS.items():
        module, kind = place.split(".")
        try:
            owner = getattr(importlib.import_module(f"transformers.generation.continuous_batching.{module}"), kind)
        except (ImportError, AttributeError):
            return kind
        for method in (method for method in methods if not hasattr(owner, _name_in(owner, method))):
            return f"{kind}.{method}"
    return None


def check_hooks() -> None:
    if missing := missing_hook():
        raise ArgumentError(
            f"Adapters cannot follow this transformers' continuous batching, which has no {missing}; use generate()"
        )
