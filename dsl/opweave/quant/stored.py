"""A quantized weight in opweave's own layouts, which the views in `ops/quant_weights.py` decode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops.quant_weights import NV_GROUP, interleaved


@dataclass(frozen=True)
class Stored:
    scheme: str
    columns: int
    depth: int
    group: int  # depths that share a scale
    block: int  # columns that do
    tensors: Mapping[str, Tensor]  # by the views' names for them, and "order" and "input_scale"
    experts: int | None = None  # of a stack, whose tensors have this axis first
    is_borrowed: bool = False  # its tensors are the caller's

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of its view."""
        tensors = self.tensors
        first: tuple[Any, ...] = tensors.get("codes"), tensors.get("weight_scales")
        if self.experts is not None:
            first = (self.depth,), *first
        if self.scheme == "mxfp4":
            return first
        if self.scheme == "nvfp4":
            return *first, tensors.get("row_scales")
        if self.scheme == "nf4":
            return *first, tensors.get("levels"), self.group
        if self.scheme == "fp8":
            return *first, self.group, self.block
        return *first, tensors.get("zeros"), tensors.get("offsets"), self.group

    def on(self, device: torch.device | str | int) -> Stored:
        """A GPU takes one group's scales of many columns. A CPU goes along a column, so there they are transposed."""
        tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
        if self.is_borrowed and tensors["codes"] is self.tensors["codes"]:
            return self
        for name in tensors.keys() & {"weight_scales", "zeros", "offsets"}:
            tensors[name] = tensors[name].mT.contiguous().mT if tensors[name].is_cpu else tensors[name].contiguous()
        return replace(self, tensors=tensors, is_borrowed=False)

    def matrix(self, expert: int) -> Stored:
        """One of a stack, as views."""
        tensors = {name: tensor[expert] for name, tensor in self.tensors.items()}
        return replace(self, tensors=tensors, experts=None, is_borrowed=False)


def unpacked(words: Tensor, bits: int, length: int, order: Sequence[int] | None = None) -> Tensor:
    """The first `length` codes along the last axis, as bytes. Code i of a word lies in field `order[i]`, or else i."""
    whole = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
    fields = torch.stack([whole >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    if order:
        fields = fields.unflatten(-1, (-1, len(order)))[..., list(order)].flatten(-2)
    return fields[..., :length]


def in_words(codes: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """Bytes [rows, length] as i32 words, by default interleaved, with zeros after the last code."""
    order, per_byte = order or interleaved(bits), 8 // bits
    by_word = torch.nn.functional.pad(codes, (0, -codes.shape[1] % len(order))).unflatten(1, (-1, len(order)))
    by_byte = by_word[..., [order.index(field) for field in range(len(order))]].unflatten(2, (4, per_byte))
    whole = by_byte[..., 0].clone(memory_format=torch.contiguous_format)
    for at in range(1, per_byte):
        whole |= by_byte[..., at] << at * bits
    words: Tensor = whole.view(torch.int32).squeeze(2)
    return words


def owned(tensor: Tensor) -> Tensor:
    """So that the caller may free or change its own."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def of_integers(
    codes: Tensor, bits: int, scales: Tensor, zeros: Tensor | None, group: int, order: Tensor | None = None
) -> Stored:
    """From unsigned codes [N, K], and scales and zero points [G, N]. Without zero points, the middle code is zero."""

    def packed(values: Tensor) -> Tensor:
        return in_words(values, bits) if bits < 8 else (values ^ 128).contiguous().view(torch.int8)

    tensors = {"codes": packed(codes if order is None else codes[:, order]), "weight_scales": owned(scales)}
    if order is not None:
        tensors["order"] = order.int()
    if zeros is not None and zeros.is_floating_point():
        tensors["offsets"] = owned(zeros) if bits < 8 else owned(zeros.float() - 128)
    elif zeros is not None and (zeros != 2 ** (bits - 1)).any():
        tensors["zeros"] = packed(zeros)
    columns, depth = codes.shape
    return Stored(f"int{bits}", columns, depth, min(group, depth), 1, tensors)


def of_mxfp4(pairs: Tensor, scales: Tensor, depth: int) -> Stored:
    """From bytes [N, K / 2] with even k in the low half, and scales [N, K / 32]."""
    powers = owned(scales.view(torch.uint8).T).view(torch.float8_e8m0fnu)
    tensors = {"codes": in_words(unpacked(pairs, 4, depth), 4), "weight_scales": powers}
    return Stored("mxfp4", len(pairs), depth, 32, 1, tensors)


def of_nvfp4(codes: Tensor, scales: Tensor, row_scales: Tensor) -> Stored:
    """From E2M1 codes [N, K], E4M3 scales [N, K / 16], and a multiplier for all rows or for each."""
    columns, depth = codes.shape
    tensors = {"codes": in_words(codes, 4), "weight_scales": owned(scales.T)}
    tensors["row_scales"] = owned(row_scales.float().flatten().expand(columns))
    return Stored("nvfp4", columns, depth, NV_GROUP, 1, tensors)
