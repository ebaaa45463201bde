"""Rounds a dense weight to the nearest codes. It runs once for a weight, so torch does all but MXFP4."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops import quant_weights, quantizers
from . import readers
from .given import FLOATS, Given, cdiv
from .stored import Stored, of_integers, of_mxfp4

_USUAL_GROUP = 128


def quantized(given: Given, dense: Any, scheme: Any, group_size: Any, block_size: Any, symmetric: Any) -> Stored:
    given.choice("scheme", scheme, list(quant_weights.VIEWS))
    dense = given.tensor("dense", dense, FLOATS, ["N", "K"])
    is_integer, depth = scheme.startswith("int"), dense.shape[1]
    unused = {
        "group_size": group_size is not None and not is_integer,
        "block_size": block_size is not None and scheme != "fp8",
        "symmetric=False": not (symmetric or is_integer),
    }
    for name in (name for name, is_unused in unused.items() if is_unused):
        raise given.error(f"{scheme} takes no {name}")
    if not dense.isfinite().all():
        raise given.error("dense holds NaN or an infinity")
    if scheme == "mxfp4":
        pairs, scales = quantizers.quantize_mxfp4(dense)
        return of_mxfp4(pairs, scales, depth)
    if scheme == "fp8":
        block = (1, depth) if block_size is None else given.block("block_size", block_size)
        scales = _not_zero(_blocks(dense, *block).abs().amax((1, 3)) / 448)
        return readers.fp8(
            given, _in_steps(dense, scales, *block).clamp(-448, 448).to(torch.float8_e4m3fn), scales, block
        )
    bits = int(scheme.removeprefix("int"))
    group_size = (-1 if bits == 8 else _USUAL_GROUP) if group_size is None else group_size
    return _integers(
        dense, bits, depth if group_size == -1 else min(depth, given.count("group_size", group_size)), symmetric
    )


def _integers(dense: Tensor, bits: int, group: int, symmetric: bool) -> Stored:
    groups, highest = _blocks(dense, 1, group), 2**bits - 1
    low, high = groups.amin((1, 3)).clamp(max=0), groups.amax((1, 3)).clamp(min=0)
    steps = torch.maximum(-low, high) / (highest // 2) if symmetric else high / highest - low / highest
    scales = _not_zero(steps if bits == 8 else steps.to(dense.dtype))
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, highest)
    codes = _in_steps(dense, scales, 1, group).round_() + zeros.repeat_interleave(group, 1)[:, : dense.shape[1]]
    return of_integers(codes.clamp_(0, highest).to(torch.uint8), bits, scales.T, zeros.to(torch.uint8).T, group)


def _blocks(dense: Tensor, rows: int, depth: int) -> Tensor:
    """In f32, with zeros after the ends."""
    padded = torch.nn.functional.pad(dense.float(), (0, -dense.shape[1] % depth, 0, -len(dense) % rows))
    return padded.reshape(cdiv(len(dense), rows), rows, -1, depth)


def _in_steps(dense: Tensor, scales: Tensor, rows: int, depth: int) -> Tensor:
    steps = _blocks(dense, rows, depth) / scales[:, None, :, None]
    return steps.flatten(0, 1).flatten(1)[: len(dense), : dense.shape[1]]


def _not_zero(scales: Tensor) -> Tensor:
    info = torch.finfo(scales.dtype)
    return scales.clamp(min=info.tiny * info.eps)
