"""Writes matrices in the compressed-tensors format, without loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops.quant_weights import interleaved
from .given import Given, cdiv
from .stored import Stored, in_words, unpacked

_FORMATS = {"fp8": "naive-quantized", "mxfp4": "mxfp4-pack-quantized", "nvfp4": "nvfp4-pack-quantized"}


class Layout(NamedTuple):
    """What the layers of one of the config's groups share."""

    scheme: str
    strategy: str
    group: int | None = None
    block: int | None = None
    is_symmetric: bool = True

    @property
    def bits(self) -> int:
        return int(self.scheme[-1])

    @property
    def format(self) -> str:
        return _FORMATS.get(self.scheme, "pack-quantized")


def layouts(matrices: Mapping[str, Stored]) -> dict[str, Layout]:
    """Servers fuse layers only if they are alike, so what one matrix needs is given to all of its kind.

    That is zero points, and shorter groups: the format's groups must divide K, though its blocks need not.
    """
    own = {layer: _layout(Given(layer), stored) for layer, stored in matrices.items()}
    shared = {layout: layout for layout in own.values()}
    for layer, layout in own.items():
        if "zeros" in matrices[layer].tensors:
            shared[layout] = shared[layout]._replace(is_symmetric=False)
        if layout.strategy == "group":
            shared[layout] = shared[layout]._replace(group=gcd(shared[layout].group or 0, matrices[layer].depth))
    return {layer: shared[layout] for layer, layout in own.items()}


def _layout(given: Given, stored: Stored) -> Layout:
    scheme, group, depth = stored.scheme, stored.group, stored.depth
    lacking = {
        "NF4": scheme == "nf4",
        "act-order": "order" in stored.tensors,
        "zero points that are floats": "offsets" in stored.tensors,
        "E5M2": stored.tensors["codes"].dtype == torch.float8_e5m2,
        f"{scheme} for K = {depth}, which is no multiple of {group}": scheme.endswith("fp4") and depth % group,
        "NVFP4 with a scale for each row": scheme == "nvfp4" and len(stored.tensors["row_scales"].unique()) > 1,
    }
    for name in (name for name, is_needed in lacking.items() if is_needed):
        raise given.error(f"the compressed-tensors format has no {name}")
    if scheme.endswith("fp4"):
        return Layout(scheme, "tensor_group" if scheme == "nvfp4" else "group", group)
    if group >= depth and stored.block in (1, stored.columns):
        return Layout(scheme, "channel" if stored.block == 1 else "tensor")
    return Layout(scheme, "block", group, stored.block) if stored.block > 1 else Layout(scheme, "group", group)


def tensors(stored: Stored, layout: Layout) -> dict[str, Tensor]:
    codes, scales, bits = stored.tensors["codes"], stored.tensors["weight_scales"], layout.bits
    if layout.scheme.endswith("fp4"):
        pairs = in_words(unpacked(codes, 4, stored.depth, interleaved(4)), 4, range(8)).view(torch.uint8)
        if layout.scheme == "mxfp4":
            return {"weight_packed": pairs, "weight_scale": scales.view(torch.uint8).T}
        whole = 1 / stored.tensors["row_scales"][:1]
        return {"weight_packed": pairs, "weight_scale": scales.T, "weight_global_scale": whole}
    group = layout.group or stored.depth
    groups = torch.arange(cdiv(stored.depth, group), device=codes.device) * group // stored.group
    scales = scales[groups].T
    if layout.scheme == "fp8":
        return {"weight": codes, "weight_scale": scales.flatten() if layout.strategy == "tensor" else scales}

    def unsigned(words: Tensor, length: int) -> Tensor:
        return unpacked(words, bits, length, interleaved(bits)) if bits < 8 else words.view(torch.uint8) ^ 128

    in_order = range(32 // bits)
    packed = in_words(unsigned(codes, stored.depth), bits, in_order)
    written = {
        "weight_packed": packed,
        "weight_scale": scales,
        "weight_shape": torch.tensor([stored.columns, stored.depth]),
    }
    if not layout.is_symmetric:
        points = scales.new_full(scales.T.shape, 2 ** (bits - 1), dtype=torch.uint8)
        if "zeros" in stored.tensors:
            points = unsigned(stored.tensors["zeros"], stored.columns)[groups]
        written["weight_zero_point"] = in_words(points, bits, in_order).T
    return written


def config(layers: Mapping[str, Layout], dense: Iterable[str]) -> dict[str, Any]:
    """The commonest layout takes all linear layers that are not named."""
    ranked = [layout for layout, _ in Counter(layers.values()).most_common()]
    groups = {
        f"group_{at}": _group(layout, [name for name, own in layers.items() if own == layout] if at else ["Linear"])
        for at, layout in enumerate(ranked)
    }
    formats = {layout.format for layout in ranked}
    return {
        "quant_method": "compressed-tensors", "quantization_status": "compressed", "config_groups": groups,
        "format": formats.pop() if len(formats) == 1 else "mixed-precision", "ignore": list(dict.fromkeys(dense)),
    }  # fmt: skip


def _group(layout: Layout, targets: list[str]) -> dict[str, Any]:
    weights: dict[str, Any] = {
        "type": "int" if layout.scheme.startswith("int") else "float", "num_bits": layout.bits,
        "symmetric": layout.is_symmetric, "strategy": layout.strategy, "dynamic": False,
    }  # fmt: skip
    if layout.block:
        weights["block_structure"] = [layout.block, layout.group]
    elif layout.group:
        weights["group_size"] = layout.group
    if layout.scheme.endswith("fp4"):
        weights["scale_dtype"] = str(torch.uint8 if layout.scheme == "mxfp4" else torch.float8_e4m3fn)
    return {"targets": targets, "format": layout.format, "weights": weights, "input_activations": None}
