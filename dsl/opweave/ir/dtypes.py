"""Element types."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch

Kind = Literal["bool", "int", "float"]


@dataclass(frozen=True)
class DType:
    name: str
    torch: torch.dtype
    kind: Kind

    @property
    def size(self) -> int:
        return self.torch.itemsize


@dataclass(eq=False)
class DTypeVariable:
    """Stands for one of `choices`, the same one wherever a spec uses it."""

    choices: tuple[DType, ...]
    name: str = ""

    @property
    def kind(self) -> Kind:
        return self.choices[0].kind


F16 = DType("f16", torch.float16, "float")
BF16 = DType("bf16", torch.bfloat16, "float")
F32 = DType("f32", torch.float32, "float")
I32 = DType("i32", torch.int32, "int")
I64 = DType("i64", torch.int64, "int")

FLOATS = (BF16, F16, F32)
INDICES = (I32, I64)
BY_NAME = {dtype.name: dtype for dtype in (*FLOATS, *INDICES)}
BY_TORCH = {dtype.torch: dtype for dtype in BY_NAME.values()}


def choices(dtype: DType | DTypeVariable) -> tuple[DType, ...]:
    return dtype.choices if isinstance(dtype, DTypeVariable) else (dtype,)


def resolve(dtype: DType | DTypeVariable, chosen: Mapping[DTypeVariable, DType]) -> DType:
    return chosen[dtype] if isinstance(dtype, DTypeVariable) else dtype
