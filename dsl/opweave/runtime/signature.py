"""Tells calls apart cheaply: two with one signature pass the same checks and launch the same way.

This is most of an eager call's host time, so the loops over tensors run in C.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch

from .sorted_rows import SortedRows

PLAIN_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
tensor_facts = attrgetter("shape", "dtype", "device")
training_facts = attrgetter("shape", "dtype", "device", "requires_grad")
plan_facts = attrgetter("_num_slots", "_capacity", "_padded", "_length")
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype)

Reader = Callable[[Sequence[Any]], tuple[Any, ...]]


def _picker(places: list[int]) -> Reader:
    """itemgetter, but always giving a tuple, if given one."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class ArgumentKinds:
    """How to read the arguments of calls that have these Python types."""

    def __init__(self, kinds: Sequence[type], is_scalar: Sequence[bool]) -> None:
        self.has_subclass = any(issubclass(kind, torch.Tensor) and kind not in PLAIN_TENSORS for kind in kinds)
        places = [at for at in range(len(kinds)) if not is_scalar[at]]
        tensors = [at for at in places if issubclass(kinds[at], torch.Tensor)]
        values = [at for at in places if kinds[at] in _PLAIN_VALUES]
        self.is_flat = len(tensors) + len(values) == len(places)
        self.tensors, self.values, self._all = _picker(tensors), _picker(values), _picker(places)

    def spread(self, arguments: Sequence[Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """The tensors and the other values, where some arguments are tuples or plans."""
        tensors: list[Any] = []
        values: list[Any] = []
        for value in self._all(arguments):
            if type(value) in _PLAIN_VALUES:
                values.append(value)
            elif isinstance(value, torch.Tensor):
                tensors.append(value)
            elif isinstance(value, SortedRows):
                tensors.append(value._buffer)
                values.append(plan_facts(value))
            elif isinstance(value, (tuple, list)):
                kinds = tuple(map(type, value))
                are_tensors = all([issubclass(kind, torch.Tensor) for kind in kinds])
                tensors += value if are_tensors else ()
                values.append(kinds if are_tensors else (kinds, repr(value)))
            else:  # such as numpy's integers
                values.append(repr(value))
        return tensors, tuple(values)
