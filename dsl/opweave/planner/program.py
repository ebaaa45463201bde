"""What the planner makes: kernels that run in order and share one argument struct."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ..analysis.dense import DenseProduct
from ..codegen import module
from ..codegen.arguments import Arguments
from ..codegen.module import KernelSource
from ..codegen.names import ascii_name
from ..codegen.target import Target
from ..ir.nodes import Node
from ..ir.program import Tensor
from ..schedules.choices import Choice
from ..schedules.kernel import Kernel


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

    def source(self, notes: Sequence[str] = (), header: str = "") -> str:
        """One file for a reader, with its launch recipe. It is self-contained, unless it includes a `header`."""
        recipe = ["", "To launch: fill in Args, then run these in order on one stream."]
        for step in self.steps:
            if isinstance(step, KernelSource):
                recipe.append(f"  {step.name}: {step.launch}")
                recipe += [f"    maps.{name}: {tensor_map}" for name, tensor_map in step.launch.maps.items()]
            else:
                recipe.append(f"  with cuBLAS: {step}")
        return self._render([*notes, *recipe], self.sources, header)

    @cached_property
    def units(self) -> dict[str, list[KernelSource]]:
        """The files to compile."""
        parts = [[kernel] for kernel in self.sources] if self.target.compiles_kernels_apart else [self.sources]
        return {self._render((), kernels): kernels for kernels in parts if kernels}

    def _render(self, notes: Sequence[str], kernels: Sequence[KernelSource], header: str = "") -> str:
        title = f"{self.name} for {self.target.dialect.upper()}, {self.target.arch}"
        return module.render(title, notes, self.target, self.arguments, kernels, header)
