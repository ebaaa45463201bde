"""The kinds of layer that take adapters. Each stands in for its module's `forward`, and leaves the module as it is."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ... import lora
from ...errors import ArgumentError
from ...ops import lora as specs
from ...ops import lora_dropout
from ...quant import QuantWeight
from ...runtime.op import Op
from ...runtime.repeats import Repeats
from .naming import without_numbers
from .passes import Context
from .patches import forward_name
from .quant_linear import QuantLinear
from .sites import Site
from .slots import Pooled, Shape, Slots


class Layer(Site):
    _base: Callable[..., Tensor]
    extras: tuple[str, ...] = ()  # the config's fields that it implements beyond plain LoRA
    parameter_names: tuple[str, ...] = ("weight",)  # those that `target_parameters` may name
    gain = 1.0  # of its result, which the delta gets too
    is_in_the_first_pool = True  # otherwise it gets slots when an adapter or `targets` asks

    def __init__(self, name: str, module: Any, inputs: int, outputs: int, context: Context) -> None:
        super().__init__(name, module, context)
        self.inputs, self.outputs, self.kind = inputs, outputs, without_numbers(name)
        self.slots: Pooled | None = None

    @property
    def is_held(self) -> bool:
        return self.slots is not None

    def check_weight(self) -> None:
        is_compressed = getattr(self.module, "quantization_status", None) == "compressed"
        if is_compressed or not hasattr(self.module, "weight"):
            advice = "; load the model with quantization_config=CompressedTensorsConfig(dequantize=True)"
            cause = "is packed by compressed-tensors" + advice if is_compressed else "has no weight"
            raise ArgumentError(f"{self.name} {cause}")
        self._check_place()

    def _check_place(self) -> None:
        if self.device.type == "meta" or self.dtype not in (torch.float32, torch.float16, torch.bfloat16):
            raise ArgumentError(
                f"{self.name} is {self.dtype} on {self.device}, expected fp32, fp16 or bf16 that is not offloaded"
            )

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.weight.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.module.weight.dtype
        return dtype

    def shape_for(self, plain: Shape, weights: Any) -> Shape:
        """With what its slots have already, and what these weights need."""
        holders: list[Any] = [one for one in (self.slots, weights) if one]
        has_column_scales = any(one.column_scales is not None for one in holders)
        return replace(
            plain, has_column_scales=has_column_scales, has_bias=any(one.bias is not None for one in holders)
        )

    def empty_slots(self, shape: Shape) -> Pooled:
        return Slots.empty(shape, self.inputs, self.outputs)

    def forward(self, input: Tensor, *rest: Any, **options: Any) -> Tensor:
        if (run := self._current()) is None:
            return self._base(input, *rest, **options)
        slots, tokens = self.slots, run.tokens(self, input)
        if run.copies is not None and (training := run.batch.training):
            slots = training.slots_of(self, run.copies, self.name in run.batch.layers)
        if slots is None or not tokens:
            return self._base(input, *rest, **options)
        batch = run.batch.seen_by(self) if self.is_in_head else run.batch
        return self._adapted(input, tokens, slots, batch.plan(tokens, slots), *rest, **options)

    @abstractmethod
    def _adapted(self, x: Tensor, tokens: int, slots: Any, plan: lora.Plan | Tensor, /) -> Tensor: ...

    def _dropout(self, slots: Slots) -> tuple[Tensor, ...]:
        """Its arguments, if it is on. The seed comes from the device's generator, which a checkpoint restores."""
        if slots.drops is None or not self.module.training:
            return ()
        return torch.randint(2**63 - 1, (1,), device=slots.shape.device), slots.drops

    def _add_delta(self, y: Tensor, x: Tensor, slots: Slots, plan: lora.Plan | Tensor) -> None:
        op = lora_dropout.add_lora_dropout if (dropout := self._dropout(slots)) else specs.add_lora
        op(y, x, slots.a, slots.b, plan, (self.outputs,), slots.ranks, slots.scales, *dropout)

    def matrix(self) -> Tensor:
        """[outputs, inputs]."""
        raise NotImplementedError


class Product(Layer):
    """A linear layer whose product is ours."""

    extras = ("use_dora", "lora_bias")

    @property
    def dtype(self) -> torch.dtype:
        return self.module.dtype if isinstance(self.module, QuantLinear) else super().dtype

    def _weight(self) -> Tensor | QuantWeight:
        if isinstance(self.module, QuantLinear):
            return self.module.packed
        weight: Tensor = self.module.weight
        return weight.T if isinstance(self.module, Conv1D) else weight

    def matrix(self) -> Tensor:
        return weight.dequantize(self.dtype) if isinstance(weight := self._weight(), QuantWeight) else weight.detach()

    def _adapted(self, x: Tensor, tokens: int, slots: Slots, plan: lora.Plan | Tensor, /) -> Tensor:
        key, bias = None, self.module._parameters.get("bias")  # as an attribute, it would take a microsecond
        if isinstance(plan, lora.Plan) and (repeats := slots.repeats) is not None:
            key = Repeats.key(x, (self._weight_facts(), bias is None or bias.data_ptr()))
            if repeat := repeats.get(key):
                return repeat(x, plan)
        if x.dtype != slots.shape.dtype and torch.is_autocast_enabled(x.device.type):
            x, key = x.to(slots.shape.dtype), None
        (op, arguments), shape = self.call(x.reshape(tokens, -1), slots, plan), (*x.shape[:-1], self.outputs)
        y: Tensor = op(*arguments)
        if key and repeats is not None and key not in repeats:
            repeats.learn(key, op, arguments, shape)
        return y.view(shape)

    def call(self, rows: Tensor, slots: Slots, plan: lora.Plan | Tensor) -> tuple[Op, tuple[Any, ...]]:
        weight, bias = self._weight(), self.module._parameters.get("bias")
        rest = slots.a, slots.b, plan, (self.outputs,), bias, slots.ranks, slots.scales, slots.column_scales, slots.bias
        op, arguments = lora._linear_call(rows, weight, rest)
        if not (dropout := self._dropout(slots)):
            return op, arguments
        if isinstance(weight, QuantWeight):
            return lora_dropout.LORA_LINEAR[weight.scheme], (*arguments, *dropout)
        return lora_dropout.lora_linear_dropout, (rows, weight, None, *rest, *dropout)

    def _weight_facts(self) -> Hashable:
        if (weight := self.module._parameters.get("weight")) is None:
            addresses: Hashable = self.module.packed._addresses
            return addresses
        return weight.data_ptr(), weight.dtype, weight.shape, weight.stride()


class Foreign(Layer):
    """A linear layer with a `forward` of its own, such as another library's quantized one."""

    activations = torch.float32

    @property
    def dtype(self) -> torch.dtype:
        own = super().dtype
        return own if own.is_floating_point and own.itemsize > 1 else self.activations

    def _adapted(
        self, x: Tensor, tokens: int, slots: Slots, plan: lora.Plan | Tensor, /, *rest: Any, **options: Any
    ) -> Tensor:
        result, dtype = self._base(x, *rest, **options), slots.shape.dtype
        if not (isinstance(result, Tensor) and result.shape == (*x.shape[:-1], self.outputs)):  # a router's, say
            if self.has_adapters:
                kind = type(self.module).__name__
                raise ArgumentError(
                    f"{self.name} has an adapter, and that {kind} returns more or less than its product"
                )
            return result
        y, x = result.reshape(tokens, -1).to(dtype), x.reshape(tokens, -1).to(dtype)
        self._add_delta(y, x, slots, plan)
        return y.to(result.dtype).view(result.shape)


class Lookup(Layer):
    """A token embedding."""

    extras = ("use_dora",)
    trailing_axes = 0
    is_in_the_first_pool = False

    @property
    def gain(self) -> float:  # type: ignore[override]
        return float(torch.as_tensor(getattr(self.module, "embed_scale", 1)).to(self.dtype))

    def matrix(self) -> Tensor:
        weight: Tensor = self.module.weight
        return weight.detach().T

    def _adapted(self, x: Tensor, tokens: int, slots: Slots, plan: lora.Plan | Tensor, /) -> Tensor:
        y = self._base(x).reshape(tokens, -1)
        specs.add_lora_embedding(
            y, x.reshape(tokens), slots.a, slots.b, plan, slots.ranks, slots.scales, slots.column_scales
        )
        return y.view(*x.shape, -1)


def is_plain_linear(module: nn.Module, forwards: tuple[object, ...] = (nn.Linear.forward, Conv1D.forward)) -> bool:
    """The instance's `forward` counts: compressed-tensors puts one there that rounds the input."""
    return (
        getattr(getattr(module, forward_name(module)), "__func__", None) in forwards
        and type(module._parameters.get("weight")) is nn.Parameter
        and "bias" in module._parameters
    )


def called_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Without those whose parent reads their weights and never calls them."""
    skipped = {module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)}
    return ((name, module) for name, module in model.named_modules() if name and module not in skipped)


def layers_of(model: nn.Module, context: Context) -> Iterator[Layer]:
    for name, module in called_modules(model):
        if hasattr(module, "lora_A"):
            raise ArgumentError(f"{name} has PEFT's LoRA in it; give Adapters the base model")
        if "experts" in name.split("."):  # an expert sees tokens of any row
            continue
        if isinstance(module, Conv1D) and is_plain_linear(module):
            yield Product(name, module, module.weight.shape[0], module.nf, context)
        elif isinstance(module, nn.Linear | QuantLinear):
            kind = Product if isinstance(module, QuantLinear) or is_plain_linear(module) else Foreign
            layer = kind(name, module, module.in_features, module.out_features, context)
            if isinstance(layer, Foreign):
                layer.activations = getattr(model, "dtype", torch.float32)
            yield layer
        elif isinstance(module, nn.Embedding) and module.max_norm is None and _embeds_tokens(model, module):
            yield Lookup(name, module, module.num_embeddings, module.embedding_dim, context)


def _embeds_tokens(model: Any, module: nn.Embedding) -> bool:
    """Those of positions get one input for all rows."""
    try:
        return module is (own := model.get_input_embeddings()) or module.weight is own.weight
    except (AttributeError, NotImplementedError):  # it is no model of transformers
        return type(module) is nn.Embedding
