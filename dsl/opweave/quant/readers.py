"""Other projects' tensor layouts, repacked without loss."""

from __future__ import annotations

import warnings
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..ops.quant_weights import NV_GROUP
from .given import FLOATS, FP8, INDICES, Given, cdiv
from .stored import Stored, of_integers, of_mxfp4, of_nvfp4, owned, unpacked

BITS = (2, 4, 8)
FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)
_WORDS, _BYTES = [torch.int32], [torch.uint8]
_POWERS = (torch.uint8, torch.float8_e8m0fnu)
_FP8_SCALES = (*FLOATS, *_POWERS)


class QuantWarning(UserWarning):
    """A checkpoint holds something that its readers disagree on, or a model's weight is not run quantized."""


def gptq(
    given: Given, qweight: Any, qzeros: Any, scales: Any, g_idx: Any, bits: Any, version: Any, group_size: Any
) -> Stored:
    given.choice("bits", bits, BITS)
    given.choice("version", version, (1, 2))
    qweight, per_word = given.tensor("qweight", qweight, _WORDS, [f"K / {32 // bits}", "N"]), 32 // bits
    depth, columns = len(qweight) * per_word, qweight.shape[1]
    if isinstance(g_idx, Tensor) and g_idx.dim() == 1 and cdiv(len(g_idx), per_word) == len(qweight):
        depth = len(g_idx)
    scales = given.tensor("scales", scales, FLOATS, ["G", columns])
    zeros = unpacked(given.tensor("qzeros", qzeros, _WORDS, [len(scales), cdiv(columns, per_word)]), bits, columns)
    group, order = given.sorted_groups("g_idx", g_idx, depth, len(scales), group_size)
    if version == 1:
        highest, middle = 2**bits - 1, 2 ** (bits - 1)
        if (zeros == highest).any():
            _warn(given, f"qzeros holds {highest}, which version 1 cannot mean; it is read as a zero point of 0")
        if (zeros == middle).all():
            _warn(given, f"qzeros is all {middle}, as in a symmetric file of version 2; it is read as version 1")
        zeros = zeros + 1 & highest
    return of_integers(unpacked(qweight.T, bits, depth), bits, scales, zeros, group, order)


def _warn(given: Given, message: str) -> None:
    warnings.warn(f"{given.source}: {message}", QuantWarning, stacklevel=4)


def awq(given: Given, qweight: Any, qzeros: Any, scales: Any, group_size: Any) -> Stored:
    depth, words = given.tensor("qweight", qweight, _WORDS, ["K", "N / 8"]).shape
    scales = given.tensor("scales", scales, FLOATS, ["G", 8 * words])
    qzeros = given.tensor("qzeros", qzeros, _WORDS, [len(scales), words])
    codes, zeros = (unpacked(tensor, 4, 8 * words, _AWQ_ORDER) for tensor in (qweight, qzeros))
    return of_integers(codes.T, 4, scales, zeros, given.group(group_size, depth, len(scales)))


def mxfp4(given: Given, blocks: Any, scales: Any) -> Stored:
    columns, groups, _ = given.tensor("blocks", blocks, _BYTES, ["N", "K / 32", 16]).shape
    return of_mxfp4(blocks.flatten(1), given.tensor("scales", scales, _POWERS, [columns, groups]), 32 * groups)


def mxfp4_pairs(given: Given, weight: Any, scale: Any, name: str) -> Stored:
    columns, pairs = given.tensor("weight", weight, FP4_PAIRS, ["N", "K / 2"]).shape
    powers = given.tensor(name, scale, _POWERS, [columns, cdiv(2 * pairs, 32)])
    return of_mxfp4(weight.view(torch.uint8), powers, 2 * pairs)


def nvfp4(given: Given, weight: Any, scale: Any, global_scale: Any, name: str = "global_scale") -> Stored:
    """compressed-tensors' `weight_global_scale` divides, and any other multiplies."""
    columns, pairs = given.tensor("weight", weight, FP4_PAIRS, ["N", "K / 2"]).shape
    scales = given.tensor("weight_scale", scale, [torch.float8_e4m3fn], [columns, cdiv(2 * pairs, NV_GROUP)])
    whole = given.tensor(name, global_scale, FLOATS, *_whole_rows(columns)).float()
    codes = unpacked(weight.view(torch.uint8), 4, 2 * pairs)
    return of_nvfp4(codes, scales, 1 / whole if name == "weight_global_scale" else whole)


def has_blocks(weight: Any, scale: Any) -> bool:
    """As opposed to one scale in all, or one a row."""
    are_tensors = isinstance(weight, Tensor) and isinstance(scale, Tensor)
    return are_tensors and scale.dim() == 2 and scale.shape not in ((1, 1), (*weight.shape[:1], 1))


def fp8(given: Given, weight: Any, scale: Any, block_size: Any, name: str = "scale") -> Stored:
    columns, depth = given.tensor("weight", weight, FP8, ["N", "K"]).shape
    if block_size is None:
        if has_blocks(weight, scale):
            raise _without_block_size(given, name, scale)
        scale = given.tensor(name, scale, _FP8_SCALES, *_whole_rows(columns)).reshape(-1, 1)
        block, group = columns // len(scale), depth
    else:
        block, group = given.block("block_size", block_size)
        scale = given.tensor(name, scale, _FP8_SCALES, [cdiv(columns, block), cdiv(depth, group)])
    tensors = {"codes": owned(weight), "weight_scales": owned(_as_floats(scale).T)}
    return Stored("fp8", columns, depth, min(group, depth), min(block, columns), tensors)


def fp8_stack(given: Given, weight: Any, scale: Any, block_size: Any) -> Stored:
    """It borrows the codes, and the scales unless each row has several, which TMA must bring in our own layout."""
    codes = given.tensor("weight", weight, FP8, ["E", "N", "K"])
    experts, columns, depth = codes.shape
    if block_size is None:
        if isinstance(scale, Tensor) and scale.dim() == 3 and len(scale) and has_blocks(codes[0], scale[0]):
            raise _without_block_size(given, "scale", scale)
        shapes = ([experts, *shape] for shape in _whole_rows(columns))
        scale = given.tensor("scale", scale, _FP8_SCALES, *shapes).reshape(experts, -1, 1)
        block, group = columns // scale.shape[1], depth
    else:
        block, group = given.block("block_size", block_size)
        scale = given.tensor("scale", scale, _FP8_SCALES, [experts, cdiv(columns, block), cdiv(depth, group)])
    tensors = {"codes": codes if codes.stride(2) == 1 else owned(codes), "weight_scales": _as_floats(scale).mT}
    is_borrowed = block > 1 or group >= depth
    return Stored("fp8", columns, depth, min(group, depth), min(block, columns), tensors, experts, is_borrowed)


def _whole_rows(columns: int) -> list[list[int]]:
    """The shapes of one scale in all, and of one a row."""
    return [[], [1], [1, 1], [columns], [columns, 1]]


def _without_block_size(given: Given, name: str, scale: Tensor) -> ArgumentError:
    shape = list(scale.shape)
    return given.error(f"{name} has shape {shape}, and blocks' scales do not tell their size; give block_size")


def _as_floats(scale: Tensor) -> Tensor:
    return scale if scale.dtype in FLOATS else scale.view(torch.float8_e8m0fnu).bfloat16()


def with_input_scale(given: Given, stored: Stored, input_scale: Any, name: str = "input_scale") -> Stored:
    if input_scale is None:
        return stored
    if stored.experts is not None:
        raise given.error(f"a stack takes no {name}, since moe.experts finds the scales of x itself")
    scale = owned(given.tensor(name, input_scale, FLOATS, [], [1]).float().reshape(1))
    return replace(stored, tensors={**stored.tensors, "input_scale": scale})


def compressed_tensors(
    given: Given,
    weight: Any,
    scale: Any,
    zero_point: Any,
    shape: Any,
    g_idx: Any,
    global_scale: Any,
    bits: Any,
    group_size: Any,
    block_size: Any,
) -> Stored:
    """The dtypes of the weight and of its scales tell the format."""
    weight = given.tensor("weight", weight, (torch.int32, torch.int8, torch.uint8, *FP8), ["N", "K"])
    is_nvfp4 = weight.dtype == torch.uint8 and getattr(scale, "dtype", None) == torch.float8_e4m3fn
    if global_scale is not None and not is_nvfp4:
        raise given.error("opweave reads weight_global_scale only of NVFP4 weights, whose scales are E4M3")
    if isinstance(g_idx, Tensor) and (g_idx == -1).all():  # as it is before a calibration sets it
        g_idx = None
    if weight.dtype in (torch.int32, torch.int8):
        if block_size is not None:
            raise given.error("block_size is given, and opweave reads blocks only of FP8 weights")
        return _compressed_integers(given, weight, scale, zero_point, shape, g_idx, bits, group_size)
    if g_idx is not None or (
        zero_point is not None and not (isinstance(zero_point, Tensor) and not zero_point.float().any())
    ):
        raise given.error("opweave reads weight_zero_point and weight_g_idx only of integer weights")
    if is_nvfp4:
        return nvfp4(given, weight, scale, global_scale, "weight_global_scale")
    if weight.dtype == torch.uint8:
        return mxfp4_pairs(given, weight, scale, "weight_scale")
    has_groups = block_size is None and group_size not in (None, -1)
    return fp8(given, weight, scale, (1, group_size) if has_groups else block_size, "weight_scale")


def _compressed_integers(
    given: Given, weight: Tensor, scale: Any, zero_point: Any, shape: Any, g_idx: Any, bits: Any, group_size: Any
) -> Stored:
    is_packed, (columns, depth) = weight.dtype == torch.int32, weight.shape
    bits = (4 if is_packed else 8) if bits is None else bits
    given.choice("bits", bits, BITS)
    if is_packed:
        if shape is None:
            raise given.error("weight_shape is missing, and a packed weight needs it")
        sizes = shape.tolist() if isinstance(shape, Tensor) and shape.dtype in INDICES else shape
        columns, depth = given.block("weight_shape", sizes)
        codes = unpacked(
            given.tensor(f"weight of {bits} bits", weight, _WORDS, [columns, cdiv(depth * bits, 32)]), bits, depth
        )
    else:
        codes = _unsigned(given, "weight", weight, bits)
    scale = given.tensor("weight_scale", scale, FLOATS, [], [1], [columns, "G"])
    groups = scale.shape[1] if scale.dim() == 2 else 1
    zeros = None
    if isinstance(zero_point, Tensor) and zero_point.dtype == torch.int32:
        words = given.tensor("weight_zero_point", zero_point, _WORDS, [cdiv(columns * bits, 32), groups])
        zeros = unpacked(words.T, bits, columns)
    elif zero_point is not None:
        signed = given.tensor("weight_zero_point", zero_point, [torch.int8], list(scale.shape))
        zeros = _unsigned(given, "weight_zero_point", signed, bits).expand(columns, groups).T
    group, order = given.sorted_groups("weight_g_idx", g_idx, depth, groups, group_size)
    return of_integers(codes, bits, scale.expand(columns, groups).T, zeros, group, order)


def _unsigned(given: Given, name: str, signed: Tensor, bits: int) -> Tensor:
    middle = 2 ** (bits - 1)
    if int(signed.min()) < -middle or int(signed.max()) >= middle:
        raise given.error(
            f"{name} holds values from {int(signed.min())} to {int(signed.max())}, which do not fit {bits} bits"
        )
    return torch.add(signed.view(torch.uint8), middle)


def matmul_nbits(
    given: Given,
    b: Any,
    scales: Any,
    zero_points: Any,
    g_idx: Any,
    depth: Any,
    columns: Any,
    bits: Any,
    block_size: Any,
) -> Stored:
    given.choice("bits", bits, BITS)
    depth, columns, block = given.count("K", depth), given.count("N", columns), given.count("block_size", block_size)
    if block < 16 or block.bit_count() != 1:
        raise given.error(f"block_size is {block}, expected a power of two from 16 on")
    groups = cdiv(depth, block)

    def by_row(name: str, tensor: Any, dtypes: Any, *inner: int) -> Any:
        """Older files hold these flat."""
        length = prod(inner)
        return given.tensor(name, tensor, dtypes, [columns, *inner], [columns, length], [columns * length]).reshape(
            columns, -1
        )

    codes, zeros = unpacked(by_row("B", b, _BYTES, groups, block * bits // 8), bits, depth), None
    if isinstance(zero_points, Tensor) and zero_points.is_floating_point():
        zeros = by_row("zero_points", zero_points, FLOATS, groups).T
    elif zero_points is not None:
        zeros = unpacked(by_row("zero_points", zero_points, _BYTES, cdiv(groups * bits, 8)), bits, groups).T
    group, order = given.sorted_groups("g_idx", g_idx, depth, groups, block)
    return of_integers(codes, bits, by_row("scales", scales, FLOATS, groups).T, zeros, group, order)
