"""`quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...errors import ArgumentError
from ...quant import QuantWeight
from .config import ends_with_any
from .layers import called_modules, is_plain_linear
from .patches import ATTACHED
from .quant_linear import QuantLinear


def quantize(
    model: nn.Module, scheme: Literal["int2", "int4", "int8", "fp8", "mxfp4"] = "int4", *, skip: Sequence[str] = (),
    group_size: int | None = None, block_size: Sequence[int] | None = None, symmetric: bool = True,
) -> list[str]:  # fmt: skip
    """Round the linear layers' weights to `QuantWeight`s in place, all or none, and return the layers' names.

    The head stays dense, as do layers whose names end in one of `skip`. The rest is as in `QuantWeight.quantize`.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"quantize: model is a {type(model).__name__}, expected a torch module")
    if any(module in ATTACHED or hasattr(module, "lora_A") for module in model.modules()):
        raise ArgumentError("quantize: the model has adapters; quantize the base first")
    if isinstance(skip, str):
        raise ArgumentError(f"quantize: skip is {skip!r}, expected a list of names")
    linears: dict[str, Any] = {name: module for name, module in called_modules(model) if is_plain_linear(module)}
    for name in (name for name in skip if not any(ends_with_any(layer, [name]) for layer in linears)):
        raise ArgumentError(f"quantize: skip holds {name!r}, and no dense linear layer's name ends in that")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    made: dict[nn.Module, QuantLinear] = {}
    for name, module in linears.items():
        if module is head or ends_with_any(name, list(skip)):
            continue
        if hasattr(module, "_hf_hook"):
            raise ArgumentError(f"quantize: accelerate has hooked {name}; load the model on one device")
        is_conv, dense = isinstance(module, Conv1D), module.weight.detach()
        try:
            weight = QuantWeight.quantize(
                dense.T if is_conv else dense, scheme, group_size=group_size, block_size=block_size, symmetric=symmetric
            )
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from None
        made[module] = QuantLinear(weight, module.bias, dense.dtype, is_conv).train(module.training)
    if not made:
        raise ArgumentError(f"quantize: this {type(model).__name__} has no dense linear layers to quantize")
    places = {name: made[module] for name, module in model.named_modules(remove_duplicate=False) if module in made}
    for name, module in places.items():
        model.set_submodule(name, module)
    return list(places)
