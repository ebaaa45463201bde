"""bitsandbytes' 4-bit weights: codes that pick one of 16 levels, and a scale for each block of the flattened matrix."""

from __future__ import annotations

from math import gcd
from typing import Any

import torch
from torch import Tensor

from ..runtime.files import parse_json
from .given import FLOATS, Given, cdiv
from .stored import Stored, in_words, owned, unpacked

USUAL_BLOCK = 64
# Quantiles of a normal distribution, from the QLoRA paper (arXiv 2305.14314, appendix E).
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")


def of_levels(codes: Tensor, scales: Tensor, levels: Tensor, group: int) -> Stored:
    """From codes [N, K] and scales [N, G]."""
    tensors = {"codes": in_words(codes, 4), "weight_scales": owned(scales.T), "levels": owned(levels.float())}
    columns, depth = codes.shape
    return Stored("nf4", columns, depth, min(group, depth), 1, tensors)


def read(given: Given, weight: Any, absmax: Any, shape: Any, block_size: Any, quant_map: Any) -> Stored:
    (columns, depth), block = given.block("shape", shape), given.count("block_size", block_size)
    if isinstance(weight, Tensor) and weight.dtype in FLOATS:  # `quant_storage` only names the bytes
        weight = weight.detach().flatten().view(torch.uint8)
    count = cdiv(columns * depth, 2)
    pairs = given.tensor("weight", weight, [torch.uint8], [count], [count, 1], [1, count]).flatten()
    scales = given.tensor("absmax", absmax, FLOATS, [cdiv(columns * depth, block)])
    levels = torch.tensor(LEVELS, dtype=torch.float32, device=pairs.device) if quant_map is None else quant_map
    codes = unpacked(pairs, 4, columns * depth, (1, 0)).view(columns, depth)
    if (group := gcd(block, depth)) < block:  # blocks run on from one row into the next
        scales = scales.repeat_interleave(block // group)[: columns * depth // group]
    return of_levels(codes, scales.reshape(columns, -1), given.tensor("quant_map", levels, FLOATS, [16]), group)


def from_saved(given: Given, tensors: dict[str, Tensor]) -> Stored:
    """Takes what it reads out of a layer's tensors."""
    name = next((name for name in STATES if name in tensors), STATES[0])
    text = given.tensor(name, tensors.pop(name, None), [torch.uint8], ["bytes"])
    try:
        state = given.mapping(name, parse_json(text.cpu().numpy().tobytes()))
    except ValueError as error:
        raise given.error(f"{name} is not JSON: {error}") from None
    weight, absmax, levels = (tensors.pop(one, None) for one in ("weight", "weight.absmax", "weight.quant_map"))
    if "nested_offset" in state:
        absmax = _nested_scales(given, state, absmax, tensors)
    levels = given.tensor("quant_map", levels, FLOATS, [16])
    return read(given, weight, absmax, state.get("shape"), state.get("blocksize"), levels)


def _nested_scales(given: Given, state: Any, absmax: Any, tensors: dict[str, Tensor]) -> Tensor:
    """Double quantization stores the scales as bytes, with a table and scales of their own."""
    codes = given.tensor("absmax", absmax, [torch.uint8], ["blocks"])
    block, offset = given.count("nested_blocksize", state.get("nested_blocksize")), state["nested_offset"]
    if type(offset) not in (int, float):
        raise given.error(f"nested_offset is {offset!r:.40}, expected a number")
    table = given.tensor("nested_quant_map", tensors.pop("weight.nested_quant_map", None), FLOATS, [256])
    outer = given.tensor("nested_absmax", tensors.pop("weight.nested_absmax", None), FLOATS, [cdiv(len(codes), block)])
    scales: Tensor = table.float()[codes.int()] * outer.float().repeat_interleave(block)[: len(codes)] + offset
    return scales
