"""The linear layers of a language model's blocks."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Linear(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Siblings:
    """The linear layers of one module, such as an attention or an MLP."""

    module: str  # its own name, without its parents'
    linears: Mapping[str, Linear]
    heads: int | None = None  # the model's query heads
    head_size: int | None = None
