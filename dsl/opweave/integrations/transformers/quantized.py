"""`quantize`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from torch import nn
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.pytorch_utils import Conv1D

from ...errors import ArgumentError
from ...quant import QuantWarning
from ...quant.weight import Scheme
from .config import ends_with_any
from .layers import called_modules, is_plain_linear
from .naming import without_numbers
from .patches import ATTACHED
from .quant_experts import QuantExperts, dense_stacks
from .quant_linear import QuantLinear

_PRODUCTS = nn.Linear.forward, Conv1D.forward, FalconLinear.forward  # each is x W^T + b and no more
_NOT_PRODUCTS = nn.Embedding, nn.modules.conv._ConvNd


def quantize(
    model: nn.Module, scheme: Scheme = "int4", *, skip: Sequence[str] = (),
    group_size: int | None = None, block_size: Sequence[int] | None = None, symmetric: bool = True,
) -> list[str]:  # fmt: skip
    """Round linear layers' and experts' weights to `QuantWeight`s in place, all or none, and return the layers' names.

    The head stays dense, as do layers and stacks whose names end in one of `skip`. A `QuantWarning` names any other
    matrices that do. The rest is as in `QuantWeight.quantize`.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"quantize: model is a {type(model).__name__}, expected a torch module")
    if any(module in ATTACHED or hasattr(module, "lora_A") for module in model.modules()):
        raise ArgumentError("quantize: the model has adapters; quantize the base first")
    if isinstance(skip, str):
        raise ArgumentError(f"quantize: skip is {skip!r}, expected a list of names")
    linears = plain_linears(model)
    stacks = {name: own for name, one in called_modules(model) if (own := dense_stacks(one))}
    others = {name: one for name, one in model.named_modules() if name not in linears and _matrices(one)}
    known = *linears, *others, *(f"{name}.{stack}" for name, own in stacks.items() for stack in own)
    for name in (name for name in skip if not any(ends_with_any(layer, [name]) for layer in known)):
        raise ArgumentError(f"quantize: skip holds {name!r}, and no dense linear layer's or experts' name ends in that")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    rounding = {"scheme": scheme, "group_size": group_size, "block_size": block_size, "symmetric": symmetric}
    made: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        taken = [stack for stack in stacks.get(name, ()) if not ends_with_any(f"{name}.{stack}", list(skip))]
        if not (taken or name in linears) or module is head or ends_with_any(name, list(skip)):
            continue
        if hasattr(module, "_hf_hook"):
            raise ArgumentError(f"quantize: accelerate has hooked {name}; load the model on one device")
        try:
            layer = (
                QuantExperts(module, {stack: module.get_parameter(stack) for stack in taken}, rounding)
                if taken
                else QuantLinear(name, module, module.get_parameter("weight"), rounding)
            )
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {error}") from None
        made[module] = layer.train(module.training)
    unasked = {
        without_numbers(f"{name}.{parameter}").lstrip("."): None
        for name, module in others.items()
        if module is not head and not (name in stacks or isinstance(module, QuantExperts))
        if not ends_with_any(name, list(skip))
        for parameter in _matrices(module)
    }
    told = f"these weights are in no plain linear layer, and stay as they are: {', '.join(unasked)}"
    if not made:
        cause = f"; {told}" if unasked else ""
        raise ArgumentError(f"quantize: this {type(model).__name__} has no dense linear layers to quantize{cause}")
    if unasked:
        warnings.warn(f"quantize left some dense: {told}", QuantWarning, stacklevel=2)
    places = {name: made[module] for name, module in model.named_modules(remove_duplicate=False) if module in made}
    for name, module in places.items():
        model.set_submodule(name, module)
    return list(places)


def plain_linears(model: nn.Module) -> dict[str, nn.Module]:
    return {name: one for name, one in called_modules(model) if is_plain_linear(one, _PRODUCTS)}


def _matrices(module: nn.Module) -> list[str]:
    """Such as a router's weight, or that of a linear layer with a `forward` of its own."""
    own = () if isinstance(module, _NOT_PRODUCTS) else module.named_parameters(recurse=False)
    return [name for name, parameter in own if sum(size > 1 for size in parameter.shape) > 1]
