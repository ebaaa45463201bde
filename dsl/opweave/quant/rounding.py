"""Rounds a dense weight to the nearest codes. It runs once for a weight, so torch does all but MXFP4."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..ops import quant_weights, quantizers
from . import nf4, readers
from .given import FLOATS, Given, cdiv
from .stored import Stored, of_integers, of_mxfp4, of_nvfp4

_USUAL_GROUPS = {"int2": 128, "int4": 128, "int8": -1, "nf4": nf4.USUAL_BLOCK}
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def quantized(given: Given, dense: Any, scheme: Any, group_size: Any, block_size: Any, symmetric: Any) -> Stored:
    given.choice("scheme", scheme, list(quant_weights.VIEWS))
    dense = given.tensor("dense", dense, FLOATS, ["N", "K"])
    is_integer, depth = scheme.startswith("int"), dense.shape[1]
    unused = {
        "group_size": group_size is not None and scheme not in _USUAL_GROUPS,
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
    if scheme == "nvfp4":
        return _nvfp4(dense)
    group_size = _USUAL_GROUPS[scheme] if group_size is None else group_size
    group = depth if group_size == -1 else min(depth, given.count("group_size", group_size))
    if scheme == "nf4":
        return _nf4(dense, group)
    return _integers(dense, int(scheme.removeprefix("int")), group, symmetric)


def _nf4(dense: Tensor, group: int) -> Stored:
    scales = _not_zero(_blocks(dense, 1, group).abs().amax((1, 3)).to(dense.dtype))
    levels = torch.tensor(nf4.LEVELS, dtype=torch.float32, device=dense.device)
    return nf4.of_levels(_nearest(_in_steps(dense, scales, 1, group), levels), scales, levels, group)


def _nvfp4(dense: Tensor) -> Stored:
    """The matrix's own scale brings the largest of its groups' scales to the top of E4M3."""
    group, sizes = quant_weights.NV_GROUP, torch.tensor(_E2M1, dtype=torch.float32, device=dense.device)
    steps = _blocks(dense, 1, group).abs().amax((1, 3)) / _E2M1[-1]
    whole = 1 / (448 / steps.max().clamp(min=2**-100))  # a file's reciprocal then gives it back
    scales = (steps / whole).clamp(2**-9, 448).to(torch.float8_e4m3fn)
    codes = _nearest(_in_steps(dense, scales.float() * whole, 1, group).abs_(), sizes)
    return of_nvfp4(codes + 8 * (dense < 0).to(torch.uint8), scales, whole)


def _nearest(values: Tensor, levels: Tensor) -> Tensor:
    return torch.bucketize(values.contiguous(), (levels[1:] + levels[:-1]) / 2, out_int32=True).to(torch.uint8)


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
