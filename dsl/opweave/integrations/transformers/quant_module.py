"""What quantized modules share: they move, save and load as the dense modules that they replaced."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ...quant import QuantWeight


class QuantModule(nn.Module):
    def __init__(self, dtype: torch.dtype, *, is_transposed: bool) -> None:
        super().__init__()
        self.dtype, self.is_transposed = dtype, is_transposed  # as the dense weights were
        # By the dense parameter's name. A weight from a checkpoint has none.
        self._roundings: dict[str, Mapping[str, Any] | None] = {}

    @property
    def weights(self) -> dict[str, QuantWeight]:
        return {name: self._packed(name) for name in self._roundings}

    def _attribute(self, name: str) -> str:
        """That holds the `QuantWeight` for a dense parameter."""
        return name

    def _take(self, name: str, weight: QuantWeight | Tensor, rounding: Mapping[str, Any] | None) -> None:
        if isinstance(weight, Tensor):
            if rounding is None:
                raise ArgumentError(
                    "it differs from the checkpoint's, and opweave cannot round as that one's maker did"
                )
            weight = QuantWeight.quantize((weight.mT if self.is_transposed else weight).detach(), **rounding)
        setattr(self, self._attribute(name), weight)
        self._roundings[name] = rounding

    def _packed(self, name: str) -> QuantWeight:
        packed: QuantWeight = getattr(self, self._attribute(name))
        return packed

    def _dense(self, name: str) -> Tensor:
        dense = self._packed(name).dequantize(self.dtype)
        return dense.mT.contiguous() if self.is_transposed else dense

    def extra_repr(self) -> str:
        return ", ".join(repr(self._packed(name)) for name in self._roundings)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and their like."""
        for name in self._roundings:
            like = fn(torch.empty(0, dtype=self.dtype, device=self._packed(name).device))
            setattr(self, self._attribute(name), self._packed(name).to(like.device))
            self.dtype = like.dtype
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """A saved model is the dense one, with the values as they were rounded."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: self._dense(name) for name in self._roundings})

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, strict: bool, missing_keys: list[str],
        unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        names = {prefix + name: name for name in self._roundings}
        rest = {key: value for key, value in state_dict.items() if key not in names}
        super()._load_from_state_dict(rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        for key, name in names.items():
            if key not in state_dict:
                missing_keys += [key] if strict else []
                continue
            given, own = state_dict[key], self._dense(name)
            if not (isinstance(given, Tensor) and given.shape == own.shape):
                error_msgs.append(f"{key} is not a tensor of shape {list(own.shape)}")
            elif not torch.equal(given := given.to(own), own):  # rounding again could move them
                try:
                    self._take(name, given, self._roundings[name])
                except ArgumentError as error:
                    error_msgs.append(f"{key}: {error}")
