"""An adapter as PEFT keeps it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from .config import Config
from .own_modules import OwnWeights


@dataclass(frozen=True)
class Stored:
    path: Path  # of the weights
    config: Config
    saved_as: Mapping[str, str]  # the file's name for each layer whose LoRA goes into the pool
    parts: Mapping[str, Mapping[str, Tensor]]  # by that name
    own: OwnWeights = field(default_factory=OwnWeights)
    tied: Sequence[str] = ()  # layers that share one A and B, the embedding first
