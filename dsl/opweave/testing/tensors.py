"""Random tensors that keep a type's promises, laid out in memory in awkward ways."""

import math
from collections.abc import Collection

import torch

from ..errors import ArgumentError
from ..ir.dtypes import BOOLEAN, E8M0, DType

LAYOUTS = ("transposed", "padded", "odd", "offset", "strided")
PATTERNS = ("even", "runs")  # of an index: every value as often, shuffled or in order
_GUARD_ELEMENTS = 64
_BAD_INTEGER = 2**30 + 12345


def random_values(shape: tuple[int, ...], dtype: DType, integers: bool, generator: torch.Generator) -> torch.Tensor:
    """Signed, so that a dropped term shows."""

    def between(low: int, high: int) -> torch.Tensor:
        return torch.randint(low, high + 1, shape, generator=generator, device=generator.device)

    if dtype == E8M0:
        return between(127 if integers else 124, 128).to(torch.uint8).view(dtype.torch)
    if dtype == BOOLEAN:
        return between(0, 1).bool()
    if dtype.kind == "int":
        is_full = dtype.is_narrow and not integers
        return between(*dtype.ends if is_full else (max(-2, dtype.ends[0]), 2)).to(dtype.torch)
    values = between(-2, 2) if integers else torch.randn(shape, generator=generator, device=generator.device)
    return values.to(dtype.torch)


def random_words(shape: tuple[int, ...], dtype: DType, generator: torch.Generator) -> torch.Tensor:
    low, high = dtype.ends
    return torch.randint(low, high + 1, shape, generator=generator, device=generator.device, dtype=dtype.torch)


def fill_with_nan(tensor: torch.Tensor, where: torch.Tensor) -> None:
    if tensor.element_size() == 1:  # torch cannot fill these, and all of them have this NaN
        tensor.view(torch.uint8).masked_fill_(where, 255)
    else:
        tensor.masked_fill_(where, torch.nan)


def refined_values(kind: str, shape: tuple[int, ...], low: int, limit: int, generator: torch.Generator) -> torch.Tensor:
    """The ends of the range and repeats are common."""

    def draw(high: int) -> torch.Tensor:
        values = torch.randint(low - 1, high + 2, shape, generator=generator, device=generator.device)
        at_top = torch.rand(shape, generator=generator, device=generator.device) < (0.1 if kind == "index" else 0.25)
        return torch.where(at_top, high, values.clamp(low, high))

    if kind in ("index", "extent"):
        return draw(max(low, limit - (kind == "index")))
    edges = draw(limit).sort().values
    return edges if kind == "offsets" else edges.diff(prepend=edges.new_zeros(1))


def unique_indices(
    name: str, shape: tuple[int, ...], limit: int, has_none: bool, generator: torch.Generator
) -> torch.Tensor:
    count = math.prod(shape)
    if count > limit and not has_none:
        raise ArgumentError(f"{name} is unique, and has {count} elements for {limit} values")
    drawn = torch.randperm(max(count, limit + limit // 8 * has_none), generator=generator, device=generator.device)
    return torch.where(drawn < limit, drawn, -1)[:count].view(shape)


def patterned_indices(shape: tuple[int, ...], limit: int, is_sorted: bool, generator: torch.Generator) -> torch.Tensor:
    values = torch.randperm(math.prod(shape), generator=generator, device=generator.device) % max(limit, 1)
    return (values.sort().values if is_sorted else values).view(shape)


def laid_out(values: torch.Tensor, layouts: Collection[str]) -> torch.Tensor:
    """The same values in a larger buffer whose other elements are NaN, or a huge integer."""
    order = list(range(values.dim()))
    if "transposed" in layouts:
        order[-2:] = order[-2:][::-1]
    strides, step = [0] * values.dim(), 2 if "strided" in layouts else 1
    padding = 32 if values.element_size() == 1 else 16
    for axis in reversed(order):
        strides[axis] = step
        step *= max(values.shape[axis], 1)
        if axis == order[-1]:
            step += (padding - step % (padding // 2)) * ("padded" in layouts) + 3 * ("odd" in layouts)
    is_integer = not (values.is_floating_point() or values.dtype == torch.bool)
    filler = min(_BAD_INTEGER, torch.iinfo(values.dtype).max) if is_integer else torch.nan
    buffer = values.new_full((step + 2 * _GUARD_ELEMENTS + 1,), filler)
    return buffer.as_strided(values.shape, strides, _GUARD_ELEMENTS + ("offset" in layouts)).copy_(values)
