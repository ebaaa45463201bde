"""A config of `top_k`."""

from dataclasses import dataclass
from types import MappingProxyType

from ..choices import Config


@dataclass(frozen=True)
class TopKConfig(Config):
    threads: int
    team: int  # threads that share a row. Fewer than a block hold it in registers, and go over those for each rank
    width: int  # lanes of a vector
    parts: int = 1  # of a row, each with a block of its own

    FORM = "top_k"
    SPACE = MappingProxyType({
        "threads": (1, 32, 64, 128, 256, 512), "team": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512),
        "width": (1, 2, 4, 8, 16), "parts": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    })  # fmt: skip
