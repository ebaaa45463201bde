"""torch.compile freezes the Python values that it traces, so an opaque op finds its object by a number in a tensor.

That tensor is on the CPU, and comes last among an op's arguments: Inductor takes the op's device from its first tensor.
"""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_numbers = itertools.count()
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()


def handle_for(owner: object) -> Tensor:
    _owners[number := next(_numbers)] = owner
    return torch.tensor([number], device="cpu")


def owner_of(handle: Tensor) -> Any:
    return _owners[int(handle)]
