"""Checks what `attention` and the paged calls share, and puts it in the specs' terms."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError

Result = Tensor | tuple[Tensor, Tensor]  # with the logsumexp, if that was asked for


@dataclass(frozen=True)
class Options:
    function: str

    def error(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.function}: {message}")

    def tensor(self, name: str, given: object, *axes: str) -> Tensor:
        if not isinstance(given, Tensor):
            raise self.error(f"{name} is a {type(given).__name__}, expected a tensor")
        if given.dim() != len(axes):
            raise self.error(f"{name} has shape {list(given.shape)}, expected [{', '.join(axes)}]")
        return given

    def check_heads(self, query: Tensor, name: str, key: Tensor) -> None:
        heads, groups = query.shape[-2], key.shape[-2]
        if groups == 0 or heads % groups:
            raise self.error(f"query has {heads} heads, expected a multiple of the {groups} that {name} has")

    def number(self, name: str, given: object) -> float:
        if isinstance(given, bool) or not isinstance(given, int | float) or not -math.inf < given < math.inf:
            raise self.error(f"{name} is {_shown(given)}, expected a finite number")
        return float(given)

    def scale(self, given: object, query: Tensor) -> float:
        return float(max(query.shape[-1], 1) ** -0.5) if given is None else self.number("scale", given)

    def softcap(self, given: object) -> float:
        if (value := 0.0 if given is None else self.number("softcap", given)) < 0:
            raise self.error(f"softcap is {given}, expected 0 for none, or more")
        return value

    def flag(self, name: str, given: object) -> bool:
        if not isinstance(given, int) or given not in (0, 1):
            raise self.error(f"{name} is {_shown(given)}, expected True or False")
        return bool(given)

    def reach(self, causal: object, window: object) -> tuple[int, int]:
        """The keys that a token sees before its own and after it, where -1 is all."""
        if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 1):
            raise self.error(f"window is {_shown(window)}, expected None, or 1 or more: it counts the token's own key")
        others = -1 if window is None else min(window, 2**31) - 1
        return others, 0 if self.flag("causal", causal) else others

    def cache_scale(self, name: str, given: object) -> tuple[Tensor | None, float]:
        """A tensor stays on the device, and a number goes with the launch."""
        if given is None or isinstance(given, Tensor):
            return given, 1.0
        if (value := self.number(name, given)) <= 0:
            raise self.error(f"{name} is {given}, expected a number above 0, or a tensor")
        return None, value

    def check_cache(self, name: str, cache: Tensor, of: str, like: Tensor) -> None:
        if cache.dtype not in (like.dtype, torch.float8_e4m3fn):
            raise self.error(f"{name} is {cache.dtype}, expected {of}'s {like.dtype} or torch.float8_e4m3fn")
        if cache.shape[1] == 0:
            raise self.error(f"{name} has shape {list(cache.shape)}, so its pages hold nothing")


def wanted(results: Any, return_lse: bool) -> Result:
    out, lse = results
    found: Result = (out, lse) if return_lse else out
    return found


def _shown(value: object) -> str:
    return "a tensor" if isinstance(value, Tensor) else f"{value!r:.40}"
