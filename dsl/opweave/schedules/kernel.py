"""One kernel of a program: the stages that it runs, and how to write it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..analysis.dense import DenseProduct
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..ir.nodes import Node, Symbol, is_fixed
from ..ir.program import Stage, Tensor
from .choices import Config


class Options(Protocol):
    """A kernel's config, and the others that a sweep may try."""

    @property
    def config(self) -> Config: ...

    def rankings(self) -> list[list[tuple[float, Config]]]:
        """For each form that fits, its configs with their estimates, the best first."""

    def accepts(self, config: Config) -> bool: ...


@dataclass(frozen=True)
class Kernel:
    schedule: str
    stages: tuple[Stage, ...]
    work: Callable[[str, Arguments], KernelSource] | DenseProduct
    microseconds: float = 0  # an estimate
    number: int = -1  # of its first stage, if it has options
    options: Options | None = None
    details: Sequence[str] = ()
    refusals: Mapping[str, str] = field(default_factory=dict)
    scratch: tuple[Tensor, ...] = ()  # besides what its stages store
    private: tuple[Tensor, ...] = ()  # temps that it keeps out of memory
    derived: Mapping[Symbol, Node] = field(default_factory=dict)  # see Arguments
    reach: tuple[Node, ...] = ()  # positions that it keeps in 32 bits
    releases_next: bool = False  # the next kernel may start before the one ahead of this one has ended
    counted: Callable[[Any, int], Any] | None = None  # for the fit: what its estimate counts, by traffic and slots

    @property
    def config(self) -> Config | None:
        return self.options.config if self.options else None

    @property
    def counts(self) -> list[Node]:
        """The sizes that must fit 32 bits. Only `loops` and a library count further."""
        if self.schedule in ("loops", "library"):
            return []
        extents = [loop.extent for stage in self.stages for store in stage.stores for loop in store.all_loops]
        return [*filter(is_fixed, extents), *self.reach]

    def step(self, name: str, arguments: Arguments) -> KernelSource | DenseProduct:
        if not callable(self.work):
            return self.work
        source = self.work(name, arguments)
        return replace(source, launch=replace(source.launch, releases_next=self.releases_next))
