"""Checks of the tensors and numbers that a weight is read from."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INDICES = (torch.int32, torch.int64)


def cdiv(count: int, step: int) -> int:
    return -(-count // step)


@contextmanager
def refusing_deep_nesting(source: object) -> Iterator[None]:
    """Around all of a reader: a value that just parses may still be too deep to print, or to compile as a pattern."""
    try:
        yield
    except RecursionError:
        raise ArgumentError(f"{source} is nested too deeply") from None


@dataclass
class Given:
    source: str
    device: torch.device | None = None

    def error(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.source}: {message}")

    def tensor(self, name: str, value: Any, dtypes: Collection[torch.dtype], *shapes: Sequence[int | str]) -> Tensor:
        """It must have one of the shapes, in which a name stands for any size above 0."""
        if not isinstance(value, Tensor):
            raise self.error(
                f"{name} is {'missing' if value is None else f'a {type(value).__name__}'}, expected a tensor"
            )
        if value.dtype not in dtypes:
            raise self.error(f"{name} has dtype {value.dtype}, expected {' or '.join(map(str, dtypes))}")
        if not any(_fits(value.shape, shape) for shape in shapes):
            wanted = " or ".join(dict.fromkeys(f"[{', '.join(map(str, shape))}]" for shape in shapes))
            raise self.error(f"{name} has shape {list(value.shape)}, expected {wanted}")
        self.device = self.device or value.device
        if value.is_meta or value.device != self.device:
            raise self.error(f"{name} is on {value.device}, expected {'data' if value.is_meta else self.device}")
        return value.detach()

    def choice(self, name: str, value: Any, choices: Collection[Any]) -> None:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            raise self.error(f"{name} is {value!r:.60}, and opweave reads {' or '.join(map(repr, choices))}")

    def count(self, name: str, value: Any) -> int:
        if type(value) is not int or value < 1:
            raise self.error(f"{name} is {value!r:.60}, expected a whole number above 0")
        return value

    def mapping(self, name: str, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self.error(f"{name} is {value!r:.40}, expected an object")
        return value

    def block(self, name: str, value: Any) -> tuple[int, int]:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise self.error(f"{name} is {value!r:.60}, expected a block's rows and columns")
        return self.count(f"{name}[0]", value[0]), self.count(f"{name}[1]", value[1])

    def group(self, group_size: Any, depth: int, groups: int) -> int:
        """The group size, which may be left out if only an even split or a power of two gives so many groups."""
        if group_size is not None:
            size = depth if group_size == -1 else self.count("group_size", group_size)
            if cdiv(depth, size) != groups:
                raise self.error(
                    f"group_size is {group_size}, so K = {depth} needs {cdiv(depth, size)} scales, not {groups}"
                )
            return size
        fitting = {
            size
            for size in (depth // groups, *(2**power for power in range(31)))
            if size and cdiv(depth, size) == groups
        }
        if groups > 1 and len(fitting) != 1:
            raise self.error(f"K = {depth} in {groups} groups does not tell their size; give group_size")
        return min(fitting) if groups > 1 else depth

    def sorted_groups(
        self, name: str, g_idx: Any, depth: int, groups: int, group_size: Any
    ) -> tuple[int, Tensor | None]:
        """The group size, and the order of the depths that brings each group together if they are not."""
        if g_idx is None:
            return self.group(group_size, depth, groups), None
        numbers, order = self.tensor(name, g_idx, INDICES, [depth]).sort(stable=True)
        size, steps = max(1, int((numbers == 0).sum())), torch.arange(depth, device=order.device)
        if not (torch.equal(numbers.long(), steps // size) and cdiv(depth, size) == groups):
            raise self.error(f"{name} does not put K = {depth} into the scales' {groups} groups of one size")
        if group_size is not None and min(self.group(group_size, depth, groups), depth) != size:
            raise self.error(f"group_size is {group_size}, and {name} has groups of {size}")
        return size, None if torch.equal(order, steps) else order


def _fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(
        size > 0 if isinstance(other, str) else size == other for size, other in zip(shape, wanted)
    )
