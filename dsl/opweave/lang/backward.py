"""The function under `@my_op.backward`: what it may take and what it must return."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..analysis.polynomial import Polynomial
from ..ir.program import Tensor
from ..ir.text import shape_text
from .captured import Captured
from .declaration import definition_line, name_symbols
from .tensors import TensorValue
from .trace import Trace


class BackwardFunction:
    def __init__(self, op: str, function: Callable[..., Any]) -> None:
        name_symbols(function.__globals__)
        self._op, self.line, self.captured = op, definition_line(function), Captured(function)
        self._parameters = [*inspect.signature(function).parameters.values()]
        if any(one.kind is not one.POSITIONAL_OR_KEYWORD for one in self._parameters):
            raise self.line.error("a backward takes plain parameters, without *, ** or /")

    def arguments(self, offered: Mapping[str, Any]) -> list[Any]:
        """A default of None allows a temp that the forward has only for some static arguments."""
        for one in self._parameters:
            if one.name not in offered and one.default is not None:
                raise self.line.error(
                    f"the backward of {self._op} cannot take {one.name}; it can take {', '.join(offered)}"
                )
        return [offered.get(one.name) for one in self._parameters]

    def gradients(
        self, returned: object, trace: Trace, arguments: Sequence[Tensor], given: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """By the names of the forward's arguments. None stands for no gradient."""
        floats = {one.name: one for one in arguments if one.dtype.kind == "float"}
        if not isinstance(returned, dict):
            raise self.line.error(
                "a backward returns a dict from the names of arguments to their gradients, as in "
                f'{{"{next(iter(floats), "x")}": d_{next(iter(floats), "x")}}}, not {returned!r}'
            )
        found = {}
        for name, value in ((name, value) for name, value in returned.items() if value is not None):
            if name not in floats:
                raise self.line.error(f"{self._op} has no float tensor {name!r} here; it has {', '.join(floats)}")
            tensor = value._tensor if isinstance(value, TensorValue) else None
            if not (tensor and tensor.dtype.kind == "float" and (tensor in trace.writes or tensor in given)):
                raise self.line.error(
                    f"the gradient of {name} is {value!r}, expected a float tensor that the backward has stored to, "
                    "or one of the gradients that it takes"
                )
            if [*map(Polynomial.of, tensor.shape)] != [*map(Polynomial.of, floats[name].shape)]:
                raise self.line.error(f"the gradient of {name} is {value!r}, expected {shape_text(floats[name].shape)}")
            found[name] = tensor
        return found
