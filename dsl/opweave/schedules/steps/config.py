"""A config of `steps`."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType

from ...codegen.target import Target
from ..choices import Config
from ..loops.config import LoopsConfig


@dataclass(frozen=True)
class StepsConfig(Config):
    threads: int
    team: int  # threads that share a point: its vector of states, or else its steps
    width: int  # lanes of a vector, likewise
    ahead: int = 1  # steps whose loads are in flight together, where the lanes are states
    parts: int = 1  # of a point's steps, each with a team of its own
    repeat: int = 1  # neighbouring points that one team takes together, where the lanes are states
    stride: int = 1  # threads from one member of a team to the next

    FORM = "steps"
    SPACE = MappingProxyType({
        "threads": (1, 32, 64, 128, 256, 512, 1024), "team": (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024),
        "width": (1, 2, 4, 8, 16), "ahead": (1, 2, 4, 8), "parts": (1, 2, 4, 8, 16, 32, 64, 128, 256),
        "repeat": (1, 2, 4, 8), "stride": (1, 32),
    })  # fmt: skip

    @property
    def of_loops(self) -> LoopsConfig:
        return LoopsConfig(self.threads, self.team, self.width)

    def is_shaped_for(self, target: Target) -> bool:
        if target.is_cpu:
            return self.threads == self.team == self.stride == 1
        if self.stride > 1:
            return 1 < self.team < 32 and self.threads == 32 * self.team <= target.most_threads
        # Emulated warps meet at barriers, so all of a block must take as many steps.
        shares_a_warp = self.team <= 32 <= self.threads and (self.threads == 32 or not target.emulates_warps)
        return self.threads <= target.most_threads and (self.threads == self.team >= 32 or shares_a_warp)
