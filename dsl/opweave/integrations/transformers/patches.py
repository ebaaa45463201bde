"""Stand-ins for modules' methods. A module's class and weights stay as they are, and a copy gets no patch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any
from weakref import WeakSet

from torch import nn

ATTACHED: WeakSet[nn.Module] = WeakSet()


def forward_name(module: nn.Module) -> str:
    """accelerate's hook moves the input to the module's device, so it must stay outermost."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


class Patches:
    def __init__(self) -> None:
        self._stand_ins: dict[nn.Module, dict[str, object]] = {}
        self._originals: dict[nn.Module, dict[str, Any]] = {}  # those of the instance, not of its class
        self._children: dict[nn.Module, str] = {}

    def put(self, module: nn.Module, name: str, stand_in: object) -> None:
        self._attach(module)
        if name in vars(module) and vars(module)[name] is not self._stand_ins[module].get(name):
            self._originals[module][name] = vars(module)[name]
        vars(module)[name] = self._stand_ins[module][name] = stand_in

    def watch_weight(self, module: nn.Module, on_read: Callable[[], None]) -> None:
        self._attach(module)
        module._parameters = _Watched(module._parameters, on_read)

    def adopt(self, module: nn.Module, name: str, child: nn.Module | None) -> None:
        """None takes the child away again."""
        self._attach(module)
        if child is None:
            del module._modules[name], self._children[module]
        else:
            module._modules[name], self._children[module] = child, name

    def undo(self) -> None:
        for module in self._stand_ins:
            self._strip(module, vars(module))
            ATTACHED.discard(module)
        self._stand_ins, self._originals, self._children = {}, {}, {}

    def _attach(self, module: nn.Module) -> None:
        if module not in self._stand_ins:
            self._stand_ins[module], self._originals[module] = {}, {}
            ATTACHED.add(module)
            self.put(module, "__getstate__", partial(self._state, module))  # `copy` and `pickle` ask the instance
            if hasattr(module, "__deepcopy__"):  # as a parametrized module has, which does not ask
                self.put(module, "__deepcopy__", partial(self._deep_copy, module))

    def _strip(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        for name, stand_in in self._stand_ins[module].items():
            originals = self._originals[module]
            if state.get(name) is stand_in:
                del state[name]
                state |= {name: originals[name]} if name in originals else {}
            elif state.get("_old_forward") is stand_in:  # accelerate has since put its hook around it
                state["_old_forward"] = original = originals.get(name) or getattr(type(module), name).__get__(module)
                state[name] = update_wrapper(partial(state[name].func, module), original)
        if child := self._children.get(module):
            state["_modules"] = {name: one for name, one in state["_modules"].items() if name != child}
        if isinstance(state.get("_parameters"), _Watched):
            state["_parameters"] = dict(state["_parameters"].items())
        return state

    def _state(self, module: nn.Module) -> dict[str, Any]:
        return self._strip(module, dict(type(module).__getstate__(module)))

    def _deep_copy(self, module: Any, memo: dict[int, Any]) -> Any:
        bare = object.__new__(type(module))
        vars(bare).update(self._strip(module, dict(vars(module))))
        memo.setdefault(id(memo), []).append(bare)  # the memo knows it by its id
        return bare.__deepcopy__(memo)


class _Watched(dict[str, Any]):
    """`module.weight` comes through here. A layer's own product uses `get`, which does not."""

    def __init__(self, parameters: dict[str, Any], on_read: Callable[[], None]) -> None:
        super().__init__(parameters.items())
        self._on_read: tuple[Callable[[], None], ...] = (*getattr(parameters, "_on_read", ()), on_read)

    def __getitem__(self, name: str) -> Any:
        if name == "weight":
            for on_read in self._on_read:
                on_read()
        return dict.__getitem__(self, name)
