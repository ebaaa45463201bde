"""A config of `loops`."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from ..choices import Config


@dataclass(frozen=True)
class LoopsConfig(Config):
    threads: int
    team: int  # threads of a block that share a point
    width: int  # lanes of a vector
    cluster: int = 1  # blocks that share a point
    repeat: int = 1  # rows that one thread takes, where they share loads

    FORM = "loops"
    OPTIONAL = MappingProxyType({"cluster": 1, "repeat": 1})
    SPACE = MappingProxyType({
        "threads": (1, 32, 64, 128, 256, 512, 1024), "team": (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
        "width": (1, 2, 4, 8, 16), "cluster": (1, 2, 4, 8), "repeat": (1, 2, 4, 8),
    })  # fmt: skip

    @property
    def members(self) -> int:
        return self.team * self.cluster
