"""The trainable adapters' parameters, as a child of the model. There DistributedDataParallel and `to` find them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self
from urllib.parse import quote

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .patches import Patches
from .trainable import Trainable

_CHILD = "opweave_adapters"


class Masters:
    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self.adapters: dict[str, Trainable] = {}
        self._model, self._patches = model, patches
        self._frozen: list[nn.Parameter] = []

    def put(self, name: str, trainable: Trainable | None) -> None:
        """The base is frozen for as long as any adapter is trainable."""
        had_any = bool(self.adapters)
        if trainable:
            self.adapters[name] = trainable
        elif self.adapters.pop(name, None) is None:
            return
        if not had_any:
            self._frozen = [one.requires_grad_(False) for one in self._model.parameters() if one.requires_grad]  # type: ignore[misc]
        self._patches.adopt(self._model, _CHILD, _Holder(self.adapters) if self.adapters else None)
        while self._frozen and not self.adapters:
            self._frozen.pop().requires_grad_()

    def clear(self) -> None:
        for name in list(self.adapters):
            self.put(name, None)

    def have_moved(self) -> bool:
        """To another device than the pool's, or the model to another dtype."""
        firsts = {stack.layers[0] for one in self.adapters.values() for stack in one.stacks}
        return any(one.has_moved for one in self.adapters.values()) or any(
            one.slots and (one.slots.shape.device, one.slots.shape.dtype) != (one.device, one.dtype) for one in firsts
        )

    def tied(self, result: Any) -> Any:
        """A batch without trainable rows needs a backward too: other processes wait for it, and a trainer calls it."""
        is_shared = torch.distributed.is_available() and torch.distributed.is_initialized()
        if not (self.adapters and (self._model.training or is_shared)):
            return result
        parameters = [parameter for one in self.adapters.values() for parameter in one.parameters.values()]
        zero = _Zero.apply(*parameters)  # type: ignore[no-untyped-call]
        return tree_map_only(Tensor, lambda one: one + zero if one.is_floating_point() else one, result)

    def forget_the_pool(self) -> None:
        for one in self.adapters.values():
            one.forget_the_pool()


class _Zero(torch.autograd.Function):
    """It depends on the parameters, and gives them no gradient."""

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[None, ...]:
        return (None,) * len(context.needs_input_grad)


class _Holder(nn.Identity):
    """An `nn.Sequential` calls all of its children."""

    def __init__(self, adapters: dict[str, Trainable]) -> None:
        super().__init__()
        for name, trainable in adapters.items():
            owner = quote(name, safe="").replace(".", "%2E")
            for label, parameter in trainable.parameters.items():
                self.register_parameter(f"{owner}/{label.replace('.', '/')}", parameter)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """They follow the model's device, and stay in f32."""

        def keeping_the_dtype(tensor: Tensor) -> Tensor:
            like = fn(tensor.new_empty(0))
            return fn(tensor) if like.dtype == tensor.dtype else tensor.to(like.device)

        super()._apply(keeping_the_dtype, recurse)  # type: ignore[no-untyped-call]
        return self
