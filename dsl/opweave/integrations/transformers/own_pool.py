"""The loaded adapters' own modules, on the model's devices. Its caller holds a lock."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from .own_modules import Home, OwnWeights
from .switches import Option, Switch

_NO_SLOT = -2  # no row has it


class Held:
    """One adapter's. A graph runs all that it has seen and picks by slot, so a later adapter can take one over."""

    def __init__(self, weights: OwnWeights) -> None:
        self.name: str | None = None
        self.modules, self.layout = weights.modules, weights.layout
        self.masters: Mapping[str, nn.Parameter] = {}  # if it is trainable
        self.move(weights.tensors, _NO_SLOT)

    @property
    def homes(self) -> dict[str, Home]:
        return {key: home for one in self.modules.values() for key, home in one.homes().items()}

    @property
    def has_moved(self) -> bool:
        return self.homes != self._homes

    def move(self, tensors: Mapping[str, Tensor], slot: int) -> None:
        homes = self.homes
        with torch.inference_mode(False):
            self.tensors = {key: _copy_at(tensors[key], *home) for key, home in homes.items()}
            devices = {one.device for one in self.modules.values()}
            self.slots = {device: torch.tensor(slot, dtype=torch.int32, device=device) for device in devices}
        for tensor in self.tensors.values():  # or torch.compile's graphs would copy each at every replay
            torch._dynamo.mark_static_address(tensor, guard=True)
        self.bound = {name: one.bound(self.tensors) for name, one in self.modules.items()}
        self._homes = homes

    def assign(self, name: str | None, slot: int) -> None:
        self.name, self.masters = name, {}
        for tensor in self.slots.values():
            tensor.fill_(slot)

    def for_training(self, module: str) -> Callable[..., object]:
        """On the masters, rounded so that autograd follows."""
        own, tensors = self.modules[module], self.tensors
        rounded = {key: self.masters[key].to(tensors[key].dtype) for key in own.homes() if key in self.masters}
        return own.bound(tensors | rounded, is_trained=True)

    def refresh(self) -> None:
        for key, master in self.masters.items():
            self.tensors[key].data.copy_(master.detach())


class OwnPool:
    def __init__(self, switch_for: Callable[[str], Switch]) -> None:
        self.held: list[Held] = []  # those without a name are kept for a graph
        self._switch_for = switch_for
        self._switches: dict[str, Switch] = {}

    def prepare(self, name: str, weights: OwnWeights, is_captured: bool) -> Held | None:
        """Changes nothing."""
        if not weights.modules:
            return None
        fitting = [one for one in self.held if one.name in (name, None) and one.layout == weights.layout]
        if found := next((one for one in fitting if not one.has_moved), None):
            return found
        if is_captured:
            raise ArgumentError(
                f"cannot load {name!r}: it has weights of its own for {next(iter(weights.modules))}, and a captured "
                "graph has no free place for those. Load an adapter like it before the capture, and replace that one"
            )
        return Held(weights)

    def put(self, name: str, slot: int, held: Held, weights: OwnWeights) -> None:
        if held in self.held:
            for key, tensor in held.tensors.items():
                tensor.copy_(weights.tensors[key])
        else:
            self.held.append(held)
        held.assign(name, slot)

    def release(self, name: str) -> None:
        for one in self.held:
            if one.name == name:
                one.assign(None, _NO_SLOT)

    def settle(self, is_captured: bool) -> list[Held]:
        """Tells the switches, and returns those that nothing needs any more."""
        dropped = [one for one in self.held if one.name is None and not is_captured]
        self.held = [one for one in self.held if one not in dropped]
        for module in (module for one in self.held for module in one.modules if module not in self._switches):
            self._switches[module] = self._switch_for(module)
        for module, switch in self._switches.items():
            switch.options = tuple(
                Option(one, one.modules[module], one.bound[module]) for one in self.held if module in one.modules
            )
        return dropped


def _copy_at(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)
