"""The stages of a backward so far, and their temps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..ir import nodes
from ..ir.dtypes import F32, DType, DTypeVariable
from ..ir.nodes import Node, make
from ..ir.program import Line, Loop, Stage, Store, Tensor


@dataclass
class Stages:
    names: set[str]  # of tensors
    all: list[Stage] = field(default_factory=list)

    def free_name(self, name: str) -> str:
        while name in self.names:
            name += "2"
        self.names.add(name)
        return name

    def temp(self, name: str, dtype: DType | DTypeVariable, shape: Sequence[Node]) -> Tensor:
        return Tensor(self.free_name(name), dtype, tuple(shape), "temp")

    def add(self, store: Store) -> None:
        """With loop variables of its own, since stores that share loops promise to meet only within one iteration."""
        own = {loop.var: nodes.var(loop.var.payload.name) for loop in store.loops}
        # The prover takes a younger variable for an inner one.
        for total in reversed(nodes.find("reduce", *store.inputs)):
            own.setdefault(total.args[0], nodes.var(total.args[0].payload.name))
        store = store.map(lambda node: nodes.substitute(node, own))
        self.all.append(replace(store, loops=tuple(Loop(own[loop.var], loop.extent) for loop in store.loops)))

    def copying(self, name: str, dtype: DType | DTypeVariable, source: Tensor, line: Line) -> Store:
        """The store of a copy, which it does not add."""
        axes, copy = axes_of(source), self.temp(name, dtype, source.shape)
        at, copy.refinement = tuple(axis.var for axis in axes), source.refinement
        return Store(axes, (), copy, at, make("load", *at, payload=source), line)

    def filled(self, name: str, dtype: DType | DTypeVariable, source: Tensor, line: Line) -> Tensor:
        self.add(store := self.copying(name, dtype, source, line))
        return store.tensor

    def zeros(self, name: str, like: Tensor, line: Line) -> Tensor:
        """In f32, for a sum."""
        axes, made = axes_of(like), self.temp(name, F32, like.shape)
        self.add(Store(axes, (), made, tuple(axis.var for axis in axes), nodes.const(0.0), line))
        return made


def axes_of(tensor: Tensor) -> tuple[Loop, ...]:
    return tuple(Loop(nodes.var(f"i{axis}"), size) for axis, size in enumerate(tensor.shape))
