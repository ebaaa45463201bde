"""Calls on a `QuantWeight`, and the activation quantizers."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

from ..errors import ArgumentError
from ..ops import quant_weights, quantizers
from .unpacked import as_vector
from .weight import QuantWeight


def linear(
    x: Tensor, w: QuantWeight, bias: Tensor | None = None, *, activations: Literal["int8", "fp8"] | None = None
) -> Tensor:
    """x W^T + bias in the dtype of x, for x [..., K] and a weight [N, K].

    `activations` quantizes x first: by the checkpoint's input scale if it has one for that type, or else row by row.
    """
    if not isinstance(w, QuantWeight):
        raise ArgumentError(f"linear: w is a {type(w).__name__}, expected a QuantWeight")
    if activations not in (None, "int8", "fp8"):
        raise ArgumentError(f"linear: activations is {activations!r}, expected None, 'int8' or 'fp8'")
    w._check_depth("linear", x)
    stored, (input_scale, kind) = w._stored, w._quantizing(activations)
    rows = x if x.dim() == 2 else x[None] if x.dim() == 1 else x.flatten(0, -2)
    op = quant_weights.LINEAR[stored.scheme]
    y: Tensor = op(rows, *stored.arguments, stored.tensors.get("order"), bias, input_scale, kind)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], stored.columns)


def quantize_int8(x: Tensor, scale: Tensor | None = None, offset: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """clamp(round(x / scale) + offset) for x [M, K], ties to even, and the f32 scales [M, 1].

    `scale` and `offset` are scalars or [M, 1]. By default a row's scale is its largest magnitude over 127.
    """
    if scale is None and offset is not None:
        raise ArgumentError("quantize_int8: offset is given without scale, expected both")
    codes, scales = quantizers.quantize_int8(x, as_vector(scale), as_vector(offset))
    return codes, scales


def quantize_fp8(x: Tensor, scale: Tensor | None = None, *, group_size: int | None = None) -> tuple[Tensor, Tensor]:
    """x / scale in E4M3, which saturates, and the f32 scales: [M, 1], or one for each group of a row.

    By default a scale is the largest magnitude over 448.
    """
    if group_size is not None and scale is not None:
        raise ArgumentError("quantize_fp8: scale and group_size are both given, expected one at most")
    codes, scales = (
        quantizers.quantize_fp8(x, as_vector(scale))
        if group_size is None
        else quantizers.quantize_fp8_groups(x, group_size)
    )
    return codes, scales


def quantize_mxfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Bytes [M, K / 2] and E8M0 scales [M, K / 32], as `mxfp4_linear` takes x."""
    pairs, scales = quantizers.quantize_mxfp4(x)
    return pairs, scales
