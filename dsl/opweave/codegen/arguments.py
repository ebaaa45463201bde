"""The one struct that all kernels of a call take: addresses, then scalars, then strides and run-time sizes."""

import copy
import struct
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Self

from ..ir.nodes import Node, Symbol, evaluate
from ..ir.program import Tensor
from ..ir.text import shape_text, text
from .names import Names, c_type, comment


class Arguments:
    def __init__(
        self,
        tensors: Sequence[Tensor],
        scalars: Sequence[Node],
        sizes: Sequence[Symbol],
        derived: Mapping[Symbol, Node] = MappingProxyType({}),
    ) -> None:
        """`derived` are expressions of the sizes that would delay a kernel's first load, so the host works them out."""
        self.derived = {value: symbol for symbol, value in derived.items() if value.op != "const"}
        self.tensors, self.scalars, self.sizes = tuple(tensors), tuple(scalars), tuple(sizes)
        names = Names()
        things: list[Tensor | Symbol] = [
            *tensors,
            *(scalar.payload for scalar in scalars),
            *sizes,
            *self.derived.values(),
        ]
        self._names = {thing: names.fresh(thing.name) for thing in things}
        self._others: Mapping[Tensor | Symbol, str] = {}

    def field(self, thing: Tensor | Symbol) -> str:
        return self._others.get(thing) or f"args.{self._names[thing]}"

    def with_pointers(self, others: Mapping[Tensor | Symbol, str]) -> Self:
        """To arrays that lie inside another argument."""
        wider = copy.copy(self)
        wider._others = others
        return wider

    def place(self, tensor: Tensor) -> int:
        """Among the addresses."""
        return sum(len(other.parts or (1,)) for other in self.tensors[: self.tensors.index(tensor)])

    @property
    def _strided(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.shape and tensor.plan_capacity is None]

    def declarations(self) -> list[str]:
        def parts(tensor: Tensor) -> str:
            return f"[{len(tensor.parts)}]" if tensor.parts else ""

        lines = []
        for tensor in self.tensors:
            constant = "const " * (tensor.role == "in" and tensor.plan_capacity is None)
            lines.append(
                f"{constant}{c_type(tensor.element)}* {self._names[tensor]}{parts(tensor)};  // {_promises(tensor)}"
            )
        lines += [f"{'float' if node.kind == 'float' else 'i64'} {self._names[node.payload]};" for node in self.scalars]
        lines += [f"i64 {self._names[tensor]}stride{parts(tensor)}[{len(tensor.shape)}];" for tensor in self._strided]
        lines += [f"int {self._names[symbol]};" for symbol in self.sizes]
        return lines + [
            f"int {self._names[symbol]};  // {comment(text(value))}" for value, symbol in self.derived.items()
        ]

    @property
    def head(self) -> struct.Struct:
        """What changes from call to call."""
        addresses = sum(len(tensor.parts or (1,)) for tensor in self.tensors)
        return struct.Struct("P" * addresses + "".join("f" if node.kind == "float" else "q" for node in self.scalars))

    def tail(self, strides: Mapping[str, Sequence[Sequence[int]]], sizes: Mapping[Symbol, int]) -> bytes:
        """The rest, with the padding that C++ puts before and after it."""
        steps = [step for tensor in self._strided for part in strides[tensor.name] for step in part]
        counts = [*(sizes[symbol] for symbol in self.sizes), *(evaluate(value, sizes) for value in self.derived)]
        return struct.pack(f"{self.head.size}x{'q' * len(steps)}{len(counts)}i0P", *steps, *counts)[self.head.size :]


def _promises(tensor: Tensor) -> str:
    if tensor.plan_capacity is not None:
        return "the words of a plan; see Groups"
    facts = [f"{'scratch' if tensor.role == 'temp' else tensor.role} {shape_text(tensor.shape)}"]
    if tensor.merged_from:
        facts.append(f"a view of {shape_text(tensor.given_shape)}")
    if tensor.parts:
        facts.append(f"cut along axis {tensor.split_axis} into {tensor.parts}")
    if tensor.layout.unit_axis is not None:
        facts.append(f"stride 1 along axis {tensor.layout.unit_axis}")
    if tensor.layout.alignment > 1:
        facts.append(f"address and other strides multiples of {tensor.layout.alignment * tensor.element.size} bytes")
    return comment(", ".join(facts))
