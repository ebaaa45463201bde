"""Stacks of experts, made from one matrix at a time and without loss."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from ..ops.quant_weights import interleaved
from .given import Given, cdiv
from .stored import Stored, in_words, unpacked


def is_stack(tensor: Any, axes: int = 2) -> bool:
    """`axes` are those that it has for one matrix."""
    return isinstance(tensor, Tensor) and tensor.dim() == axes + 1


def read(given: Given, reader: Callable[..., Stored], axes: int = 2, /, **tensors: Any) -> Stored:
    """One matrix, or each of a stack if the first tensor has more than its `axes`."""
    first_name, first = next(iter(tensors.items()))
    if not is_stack(first, axes):
        return reader(given, *tensors.values())
    if not len(first):
        raise given.error(f"{first_name} has shape {list(first.shape)}, expected one or more experts")
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.shape[:1] != first.shape[:1]:
            raise given.error(
                f"{name} has shape {list(tensor.shape)}, expected a first axis of {len(first)} (from {first_name})"
            )

    def matrix(expert: int) -> Stored:
        own = (tensor[expert] if isinstance(tensor, Tensor) else tensor for tensor in tensors.values())
        return reader(Given(f"{given.source}, expert {expert}"), *own)

    return stacked(given, len(first), matrix)


def stacked(given: Given, count: int, matrix: Callable[[int], Stored]) -> Stored:
    """It keeps no matrix's own codes, so the stack is never in memory twice."""
    matrices: list[Stored] = []
    for expert in range(count):
        one = matrix(expert)
        if not matrices:
            codes = one.tensors["codes"].new_empty(count, *one.tensors["codes"].shape)
        _check_alike(given, {"expert 0": matrices[0] if matrices else one, f"expert {expert}": one}, "N")
        codes[expert] = one.tensors["codes"]
        matrices.append(replace(one, tensors={**one.tensors, "codes": codes[expert]}))
    block = gcd(*(one.block for one in matrices))
    factors = {name: _cat([one[None] for one in each]) for name, each in _factors(given, matrices, block).items()}
    return replace(matrices[0], block=block, tensors={"codes": codes, **factors}, experts=count)


def joined(given: Given, parts: Mapping[str, Stored]) -> Stored:
    """One part's rows after another's. Blocks shrink until none holds rows of two parts."""
    matrices = list(parts.values())
    if len(matrices) == 1:
        return matrices[0]
    _check_alike(given, parts)
    first, block = matrices[0], gcd(*(one.block for one in matrices), *(one.columns for one in matrices[:-1]))
    tensors = {"codes": _cat([one.tensors["codes"] for one in matrices])}
    for name, each in _factors(given, matrices, block).items():
        if name == "zeros" and (bits := _bits(first)) < 8:  # a part may end inside a word
            points = [unpacked(words, bits, one.columns, interleaved(bits)) for words, one in zip(each, matrices)]
            tensors[name] = in_words(torch.cat(points, 1), bits)
        elif name == "levels":
            if not all(torch.equal(one, each[0]) for one in each):
                raise given.error(f"{' and '.join(parts)} have different levels")
            tensors[name] = each[0]
        else:
            tensors[name] = _cat(each, -1)
    return replace(first, columns=sum(one.columns for one in matrices), block=block, tensors=tensors)


def rows_of(matrix: Stored, start: int, stop: int) -> Stored:
    """A part of what `joined` made. Blocks shrink until one starts at its first row."""
    block = gcd(matrix.block, start)
    tensors = {name: one if name == "levels" else one[..., start:stop] for name, one in matrix.tensors.items()}
    tensors["codes"] = matrix.tensors["codes"][start:stop]
    tensors["weight_scales"] = _scales(matrix, block)[:, start // block : cdiv(stop, block)]
    if "zeros" in tensors and (bits := _bits(matrix)) < 8:
        points = unpacked(matrix.tensors["zeros"], bits, matrix.columns, interleaved(bits))
        tensors["zeros"] = in_words(points[:, start:stop], bits)
    return replace(matrix, columns=stop - start, block=min(block, stop - start), tensors=tensors)


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Not every torch joins every float of 8 bits on a GPU."""
    if tensors[0].itemsize > 1:
        return torch.cat(list(tensors), axis)
    return torch.cat([one.view(torch.uint8) for one in tensors], axis).view(tensors[0].dtype)


def _facts(matrix: Stored) -> dict[str, object]:
    codes = matrix.tensors["codes"]
    return {
        "scheme": matrix.scheme, "dtype": codes.dtype, "device": codes.device, "K": matrix.depth,
        "group size": matrix.group, "N": matrix.columns,
    }  # fmt: skip


def _check_alike(given: Given, matrices: Mapping[str, Stored], *more: str) -> None:
    first_name, first = next(iter(matrices.items()))
    for name, matrix in matrices.items():
        if "order" in matrix.tensors:
            raise given.error(f"{name} is in act-order, and the experts of a stack all take x in its own order")
        for fact in ("scheme", "dtype", "device", "K", "group size", *more):
            if (own := _facts(matrix)[fact]) != (wanted := _facts(first)[fact]):
                raise given.error(f"the {fact} of {name} is {own}, and that of {first_name} is {wanted}")


def _factors(given: Given, matrices: Sequence[Stored], block: int) -> dict[str, list[Tensor]]:
    """Each matrix's scales for blocks of that many rows, and each other factor that any matrix has."""
    factors = {"weight_scales": [_scales(one, block) for one in matrices]}
    names = {name for one in matrices for name in one.tensors} & {"zeros", "offsets", "levels", "row_scales"}
    if "offsets" in names and not all("offsets" in one.tensors for one in matrices):
        raise given.error("some of the weights have floats for zero points, and others do not")
    for name in names:
        factors[name] = [one.tensors[name] if name in one.tensors else _middles(one) for one in matrices]
    return factors


def _scales(matrix: Stored, block: int) -> Tensor:
    scales = matrix.tensors["weight_scales"]
    if block == matrix.block:
        return scales
    return scales[:, torch.arange(0, matrix.columns, block, device=scales.device) // matrix.block]


def _middles(matrix: Stored) -> Tensor:
    """The zero points that a symmetric matrix leaves out."""
    scales, bits = matrix.tensors["weight_scales"], _bits(matrix)
    if bits == 8:
        return scales.new_zeros(scales.shape, dtype=torch.int8)
    return in_words(scales.new_full(scales.shape, 2 ** (bits - 1), dtype=torch.uint8), bits)


def _bits(matrix: Stored) -> int:
    return int(matrix.scheme.removeprefix("int"))
