"""The layers of a mixture of experts that take adapters: the stacked experts, and their router."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ... import lora, moe
from ...errors import ArgumentError
from .expert_slots import ExpertSlots, ExpertWeights
from .experts import Activation, activation_of, has_stacks, is_whole, run_experts, stack_names, stacks_of
from .layers import Layer
from .passes import Context
from .quant_experts import QuantExperts
from .slots import Shape, Slots

_RANK_STEP = 8  # rows of B then start at multiples of 16 bytes


class _InAMixture(Layer):
    is_in_the_first_pool = False

    def forward(self, hidden_states: Tensor, *rest: Any, **options: Any) -> Tensor:  # type: ignore[override]
        """Under the name that transformers gives their input."""
        return super().forward(hidden_states, *rest, **options)


class Experts(_InAMixture):
    """Once they have slots they run in `moe.experts` inside `use`, whichever implementation the model has."""

    activation: Activation

    def __init__(self, name: str, module: Any, context: Context) -> None:
        first, (self.count, hidden, self.inner) = (one.shape for one in stacks_of(module))
        super().__init__(name, module, hidden, hidden, context)
        self.gate_up_width, self.parameter_names = first[1], stack_names(module)
        self._routing_names = tuple(inspect.signature(self._base).parameters)[1:3]

    def check_weight(self) -> None:
        if not is_whole(self.module):
            raise ArgumentError(f"{self.name} is sharded, or holds another library's tensors; expected whole experts")
        self._check_place()
        if not hasattr(self, "activation"):
            self.activation = activation_of(self.module, f"so {self.name} takes no adapters")

    @property
    def device(self) -> torch.device:
        return torch.device(self.module.down_proj.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = (self.module if isinstance(self.module, QuantExperts) else self.module.down_proj).dtype
        return dtype

    @property
    def is_interleaved(self) -> bool:
        return bool(self.activation[0] == "swigluoai")

    @staticmethod
    def padded(rank: int) -> int:
        return -(-rank // _RANK_STEP) * _RANK_STEP

    def shape_for(self, plain: Shape, weights: ExpertWeights | None) -> Shape:
        parts = max(self.slots.shape.parts if self.slots else 1, weights.parts if weights else 1)
        return replace(plain, rank=self.padded(plain.rank), parts=parts)

    def empty_slots(self, shape: Shape) -> ExpertSlots:
        return ExpertSlots.empty(shape, self.count, self.inputs, self.inner, self.gate_up_width)

    def _adapted(
        self, x: Tensor, tokens: int, slots: ExpertSlots, plan: lora.Plan | Tensor, /, *rest: Any, **options: Any
    ) -> Tensor:
        ids, weights = *rest, *[options[name] for name in self._routing_names[len(rest) :]]
        rows = x.to(slots.shape.dtype) if torch.is_autocast_enabled(x.device.type) else x
        pool = moe.ExpertLora(
            slots.gate_up_a, slots.gate_up_b, slots.down_a, slots.down_b, plan, slots.ranks, slots.scales
        )
        return run_experts(self.module, self.activation, rows, ids, weights, pool).to(x.dtype)


class Router(_InAMixture):
    """It multiplies by its weight and chooses in one `forward`, so the delta is added as it calls `linear`."""

    def _adapted(
        self, x: Tensor, tokens: int, slots: Slots, plan: lora.Plan | Tensor, /, *rest: Any, **options: Any
    ) -> Tensor:
        def with_delta(logits: Tensor, rows: Tensor) -> Tensor:
            rows, dtype = rows.reshape(tokens, -1).to(slots.shape.dtype), slots.shape.dtype
            is_in_place = logits.dtype == dtype  # f32 logits must not be rounded, or rows without an adapter change
            y = logits.reshape(tokens, -1) if is_in_place else rows.new_zeros(tokens, self.outputs)
            self._add_delta(y, rows, slots, plan)
            return y.view(logits.shape) if is_in_place else logits + y.view(logits.shape).to(logits.dtype)

        watch = _AfterLinear((self.outputs, self.inputs), with_delta)
        with watch:
            result = self._base(x, *rest, **options)
        if self.has_adapters and watch.calls != 1:
            kind = type(self.module).__name__
            raise ArgumentError(
                f"{self.name} has an adapter, and that {kind} does not call linear once with its weight"
            )
        return result


class _AfterLinear(TorchFunctionMode):
    """The weight is known by its shape, since many routers pass a copy in f32."""

    def __init__(self, shape: tuple[int, int], then: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self._shape, self._then, self.calls = shape, then, 0

    def __torch_function__(self, function: Any, _: object, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if function is nn.functional.linear and len(arguments) > 1 and arguments[1].shape == self._shape:
            self.calls += 1
            return self._then(result, arguments[0])
        return result


def expert_layers_of(model: nn.Module, context: Context) -> Iterator[Layer]:
    for name, module in model.named_modules():
        if not (name and has_stacks(module)):
            continue
        yield Experts(name, module, context)
        parent = name.rpartition(".")[0]
        for own, sibling in model.get_submodule(parent).named_children():
            weight = sibling._parameters.get("weight")
            if weight is not None and weight.dim() == 2 and not isinstance(sibling, nn.Linear | nn.Embedding | Conv1D):
                yield Router(f"{parent}.{own}".lstrip("."), sibling, weight.shape[1], weight.shape[0], context)
