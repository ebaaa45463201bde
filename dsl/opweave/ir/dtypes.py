"""Element types."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch

Kind = Literal["bool", "int", "float"]


@dataclass(frozen=True)
class DType:
    name: str
    torch: torch.dtype  # of the byte that holds one, where it is smaller than that
    kind: Kind
    bits: int

    @property
    def size(self) -> int:
        return self.torch.itemsize

    @property
    def is_narrow(self) -> bool:
        """Its values are codes: a rounding to it is the point of a spec, and no kernel skips one."""
        return self.bits <= 8

    @property
    def ends(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        low = 0 if self.name.startswith(("u", "boolean")) else -(1 << self.bits - 1)
        return low, low + (1 << self.bits) - 1


@dataclass(eq=False)
class DTypeVariable:
    """Stands for one of `choices`, the same one wherever a spec uses it."""

    choices: tuple[DType, ...]
    name: str = ""
    whole: DTypeVariable | None = None  # of which this is the floats or the integers
    _parts: dict[str, DTypeVariable] = field(default_factory=dict)

    @property
    def kind(self) -> Kind:
        return self.choices[0].kind

    @property
    def is_mixed(self) -> bool:
        return any(dtype.kind != self.kind for dtype in self.choices)

    def of_kind(self, kind: str) -> DTypeVariable:
        """Floats and integers make different expressions, so a spec is traced for each."""
        part = DTypeVariable(tuple(dtype for dtype in self.choices if dtype.kind == kind), self.name, self)
        return self._parts.setdefault(kind, part) if self.is_mixed else self


@dataclass(frozen=True)
class Packing:
    """Several elements in an integer word."""

    dtype: DType
    order: tuple[int, ...]  # each element's field, counted from the lowest bits

    @property
    def count(self) -> int:
        return len(self.order)


F16 = DType("f16", torch.float16, "float", 16)
BF16 = DType("bf16", torch.bfloat16, "float", 16)
F32 = DType("f32", torch.float32, "float", 32)
I32 = DType("i32", torch.int32, "int", 32)
I64 = DType("i64", torch.int64, "int", 64)
I8 = DType("i8", torch.int8, "int", 8)
U8 = DType("u8", torch.uint8, "int", 8)
BOOLEAN = DType("boolean", torch.bool, "int", 8)  # a byte, which the language turns into a condition and back
E4M3 = DType("e4m3", torch.float8_e4m3fn, "float", 8)
E5M2 = DType("e5m2", torch.float8_e5m2, "float", 8)
E8M0 = DType("e8m0", torch.float8_e8m0fnu, "float", 8)
I4 = DType("i4", torch.uint8, "int", 4)
U4 = DType("u4", torch.uint8, "int", 4)
U2 = DType("u2", torch.uint8, "int", 2)
E2M1 = DType("e2m1", torch.uint8, "float", 4)

FLOATS = (BF16, F16, F32)
INDICES = (I32, I64)
FP8 = (E4M3, E5M2)
# Those that a tensor can have.
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INDICES, I8, U8, BOOLEAN, *FP8, E8M0)}
BY_TORCH = {dtype.torch: dtype for dtype in BY_NAME.values()}


def choices(dtype: DType | DTypeVariable) -> tuple[DType, ...]:
    return dtype.choices if isinstance(dtype, DTypeVariable) else (dtype,)


def is_mixed(dtype: DType | DTypeVariable) -> bool:
    return isinstance(dtype, DTypeVariable) and dtype.is_mixed


def resolve(dtype: DType | DTypeVariable, chosen: Mapping[DTypeVariable, DType]) -> DType:
    return chosen[dtype.whole or dtype] if isinstance(dtype, DTypeVariable) else dtype
