"""A linear layer on a `QuantWeight`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from ... import quant
from ...errors import ArgumentError
from .quant_module import QuantModule


class QuantLinear(QuantModule):
    packed: quant.QuantWeight

    def __init__(
        self, name: str, linear: Any, weight: quant.QuantWeight | Tensor, rounding: Mapping[str, Any] | None = None
    ) -> None:
        """A dense `weight` is rounded."""
        super().__init__(linear.weight.dtype, is_transposed=isinstance(linear, Conv1D))
        self._name, self.bias = name, linear.bias
        self._take("weight", weight, rounding)
        self.out_features, self.in_features = self.packed.shape

    @property
    def weight(self) -> quant.QuantWeight:
        return _AsTensor(self)

    @weight.setter
    def weight(self, weight: quant.QuantWeight) -> None:
        self.packed = quant.QuantWeight(weight._stored)

    def forward(self, input: Tensor) -> Tensor:
        return quant.linear(input, self.packed, self.bias)

    def _note_read(self) -> None:
        """`Adapters` stands in for this."""

    def _attribute(self, name: str) -> str:
        return "packed"


class _AsTensor(quant.QuantWeight):
    """Some modules read a layer's weight and do not call it, as Mamba does. What they compute with gets its values."""

    def __init__(self, layer: QuantLinear) -> None:
        self._layer, self._stored, self._addresses = layer, layer.packed._stored, layer.packed._addresses
        self.dtype, self.ndim, self.requires_grad = layer.dtype, 2, False

    def _values(self, use: str) -> Tensor:
        layer = self._layer
        advice = f"quantize(model, skip=[{layer._name.rpartition('.')[2]!r}]) keeps it dense"
        if use in ("__setitem__", "__iadd__", "__imul__") or (use.endswith("_") and not use.endswith("__")):
            raise ArgumentError(f"the weight of {layer._name} is quantized, and {use} would change it; {advice}")
        layer._note_read()
        message = f"a weight that is read from outside its layer is decoded at each read; {advice}"
        warnings.warn(message, quant.QuantWarning, stacklevel=1)
        return layer._dense("weight").to(self.device)

    @classmethod
    def __torch_function__(cls, function: Any, _: object, arguments: Any = (), keywords: Any = None) -> Any:
        target = arguments[0] if arguments else (keywords or {}).get("tensor")

        def values(weight: _AsTensor) -> Tensor:
            return weight._values(function.__name__ if weight is target else "")

        arguments, keywords = tree_map_only(cls, values, (arguments, keywords or {}))
        return function(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return self if name == "data" else getattr(self._values(name), name)

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        place, *others = *arguments, *keywords.values()
        if others or isinstance(place, torch.dtype | Tensor):
            return self._values("to").to(*arguments, **keywords)
        moved = _AsTensor(self._layer)
        quant.QuantWeight.__init__(moved, self._stored.on(place))
        return moved


def _operator(name: str) -> Callable[..., Any]:
    return lambda weight, *others: getattr(weight._values(name), name)(*others)


for _name in ("getitem", "setitem", "neg", "matmul", "mul", "rmul", "add", "radd", "sub", "truediv", "iadd", "imul"):
    setattr(_AsTensor, f"__{_name}__", _operator(f"__{_name}__"))
