"""Under `torch.autocast`, gives one dtype to float arguments that must share one and do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..gradients.products import operands_dtype
from ..ir.dtypes import FLOATS, DTypeVariable
from ..ir.nodes import find
from ..ir.parameters import DTypeParameter, TensorParameter
from ..lang.spec import Spec

_FLOATS = [one.torch for one in FLOATS]


class Autocast:
    """As in torch, the operands of matrix products get autocast's dtype, and others get f32.

    An argument that cannot be cast decides in its place: a written one, a frozen one, or the dtype itself.
    """

    def __init__(self, spec: Spec) -> None:
        sums = find("reduce", *(root for stage in spec.sample_body.stages for root in stage.inputs))
        dtypes: list[object] = [operands_dtype(total) for total in sums if total.payload == "sum"]
        of_products = {one.whole or one for one in dtypes if isinstance(one, DTypeVariable)}
        # For each dtype variable: its arguments, those that are fixed, its dtypes, and whether it is lowered.
        self._groups: list[tuple[list[int], list[int], list[torch.dtype], bool]] = []
        for variable in spec.dtype_variables:
            places, fixed = [], []
            for at, one in enumerate(spec.parameters):
                if isinstance(one, TensorParameter) and one.type.dtype is variable:
                    places.append(at)
                    fixed += [at] * (one.written or one.type.frozen)
                elif isinstance(one, DTypeParameter) and one.variable is variable:
                    places.append(at)
                    fixed.append(at)
            if allowed := [one.torch for one in variable.choices if one in FLOATS]:
                self._groups.append((places, fixed, allowed, variable in of_products))

    def cast(self, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
        """None if it changes nothing. Dynamo traces this, so it keeps to plain Python."""
        given, has_changed = list(arguments), False
        for places, fixed, allowed, is_lowered in self._groups:
            tensors = [one for at in places for one in _parts(arguments[at]) if isinstance(one, torch.Tensor)]
            if not (tensors and tensors[0].device.type != "meta" and torch.is_autocast_enabled(tensors[0].device.type)):
                continue
            dtypes = _dtypes(arguments, places)
            usual = torch.get_autocast_dtype(tensors[0].device.type) if is_lowered else torch.float32
            dtype, *others = _dtypes(arguments, fixed) or [usual]
            if len(dtypes) > 1 and not others and dtype in allowed and all([one in _FLOATS for one in dtypes]):
                has_changed = True
                for at in places:
                    given[at] = _cast(arguments[at], dtype)
        return tuple(given) if has_changed else None


def _parts(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (tuple, list)) else (value,)


def _dtypes(arguments: Sequence[Any], places: Sequence[int]) -> list[torch.dtype]:
    found = []
    for at in places:
        for part in _parts(arguments[at]):
            dtype = part.dtype if isinstance(part, torch.Tensor) else part
            if isinstance(dtype, torch.dtype) and dtype not in found:
                found.append(dtype)
    return found


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, (tuple, list)):
        return tuple([_cast(part, dtype) for part in value])
    return value.to(dtype) if isinstance(value, torch.Tensor) else value
