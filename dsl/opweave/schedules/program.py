"""What the planner makes: kernels that run in order and share one argument struct."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

from ..analysis.dense import DenseProduct
from ..codegen import module
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..codegen.names import ascii_name
from ..codegen.target import Target
from ..ir.nodes import Node, Symbol, is_fixed
from ..ir.program import Sorting, Stage, Store, Tensor
from .choices import Choice, Config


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

    @property
    def config(self) -> Config | None:
        return self.options.config if self.options else None

    @property
    def counts(self) -> list[Node]:
        """The sizes that must fit 32 bits. Only `loops` and a library count further."""
        if self.schedule in ("loops", "library"):
            return []
        stores = [stage.of_keys if isinstance(stage, Sorting) else stage for stage in self.stages]
        extents = [loop.extent for store in stores if isinstance(store, Store) for loop in store.all_loops]
        return [*filter(is_fixed, extents), *self.reach]

    def step(self, name: str, arguments: Arguments) -> KernelSource | DenseProduct:
        if not callable(self.work):
            return self.work
        source = self.work(name, arguments)
        return replace(source, launch=replace(source.launch, releases_next=self.releases_next))


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    target: Target
    kernels: tuple[Kernel, ...]
    arguments: Arguments
    outputs: tuple[Tensor, ...]
    body: int
    origin: str = "the cost model"  # what chose the body and the configs

    @property
    def choice(self) -> Choice:
        return Choice(self.body, tuple((kernel.number, kernel.config) for kernel in self.kernels if kernel.config))

    @property
    def microseconds(self) -> float:
        return sum(kernel.microseconds for kernel in self.kernels)

    @cached_property
    def counts(self) -> list[Node]:
        """What a call's sizes must keep to 32 bits: its kernels' tiles, and the lengths of their loops."""
        counts = [count for kernel in self.kernels for count in kernel.counts]
        return list(dict.fromkeys([*counts, *(source.launch.tiles for source in self.sources)]))

    @cached_property
    def steps(self) -> list[KernelSource | DenseProduct]:
        return [
            kernel.step(f"{ascii_name(self.name)}_{kernel.schedule}_{at}", self.arguments)
            for at, kernel in enumerate(self.kernels)
        ]

    @property
    def sources(self) -> list[KernelSource]:
        return [step for step in self.steps if isinstance(step, KernelSource)]

    def source(self, notes: Sequence[str] = ()) -> str:
        """One file for a reader, with its launch recipe."""
        recipe = ["", "To launch: fill in Args, then run these in order on one stream."]
        for step in self.steps:
            if isinstance(step, KernelSource):
                recipe.append(f"  {step.name}: {step.launch}")
                recipe += [f"    maps.{side}: {tensor_map}" for side, tensor_map in step.launch.maps.items()]
            else:
                recipe.append(f"  with cuBLAS: {step}")
        return self._render([*notes, *recipe], self.sources)

    @cached_property
    def units(self) -> dict[str, list[KernelSource]]:
        """The files to compile. A kernel alone serves many programs, but SYCL's headers take too long for that."""
        parts = [[kernel] for kernel in self.sources] if self.target.dialect == "cuda" else [self.sources]
        return {self._render((), kernels): kernels for kernels in parts if kernels}

    def _render(self, notes: Sequence[str], kernels: Sequence[KernelSource]) -> str:
        title = f"{self.name} for {self.target.dialect.upper()}, {self.target.arch}"
        return module.render(title, notes, self.target, self.arguments, kernels)
