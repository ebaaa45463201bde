"""Four products that take their weights [K, N] as they come, with no repacking."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..ops import quant_linear as specs
from ..runtime.op import Op
from .given import cdiv


def static_quant_linear(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """((x - x_offset) * x_scale) @ ((w - w_offset) * w_scale) + bias, for x [M, K] and 8-bit w [K, N].

    x is 8-bit or float. Its scale and offset are scalars or [M, 1], and those of w are scalars or [N].
    """
    return _with_integers(specs.static_quant_linear, x, w, w_scale, w_offset, x_scale, x_offset, bias, out_dtype)


def static_quant_linear_int4(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """As `static_quant_linear`, with w as bytes [K / 2, N]. Each holds two values plus 8, even k in its high half."""
    w = _viewed(w, torch.int8, torch.uint8)
    return _with_integers(specs.static_quant_linear_int4, x, w, w_scale, w_offset, x_scale, x_offset, bias, out_dtype)


def fp8_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """(x * x_scale) @ (w * w_scale) + bias, by default in float16. w is E4M3 or E5M2, and x is either or a float."""
    y: Tensor = specs.fp8_linear(x, w, as_vector(x_scale), as_vector(w_scale), bias, out_dtype or torch.float16)
    return y


def mxfp4_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x @ w + bias, by default in float16, for bytes x [M, K / 2] and w [K / 2, N] with even k in the low half.

    Each 32 k have an E8M0 scale: [Kg] or [M, Kg], and [Kg] or [N, Kg]. x may also be a float [M, K] with no scale.
    """
    x, w, out_dtype = _pairs(x, 1), _pairs(w, 0), out_dtype or torch.float16
    is_packed = isinstance(x, Tensor) and x.dtype == torch.uint8
    if isinstance(x, Tensor) and is_packed == (x_scale is None):
        wanted = "a tensor for packed x" if is_packed else f"None, since x is {x.dtype} and not packed"
        raise ArgumentError(f"mxfp4_linear: x_scale is {'None' if is_packed else 'given'}, expected {wanted}")
    y: Tensor = (
        specs.mxfp4_linear(x, w, _mx_scales(x_scale), _mx_scales(w_scale), bias, out_dtype)
        if is_packed
        else specs.mxfp4_weight_linear(x, w, _mx_scales(w_scale), bias, out_dtype)
    )
    return y


def _with_integers(op: Op, x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    *factors, bias, out_dtype = rest
    if factors[2] is None and factors[3] is not None:
        raise ArgumentError(f"{op.__name__}: x_offset is given without x_scale, expected both or neither")
    if out_dtype is None and isinstance(x, Tensor):
        if not x.is_floating_point():
            raise ArgumentError(
                f"{op.__name__}: out_dtype is missing, and x is {x.dtype}, which would not hold the result"
            )
        out_dtype = x.dtype
    y: Tensor = op(x, w, *[as_vector(factor) for factor in factors], bias, out_dtype)
    return y


def as_vector(factor: Tensor | None) -> Tensor | None:
    """Anything but a tensor is left for the op to name."""
    return factor[None] if isinstance(factor, Tensor) and factor.dim() == 0 else factor


def _viewed(tensor: Any, given: torch.dtype, wanted: torch.dtype) -> Any:
    return tensor.view(wanted) if isinstance(tensor, Tensor) and tensor.dtype == given else tensor


def _mx_scales(scales: Tensor | None) -> Tensor | None:
    scales = _viewed(scales, torch.uint8, torch.float8_e8m0fnu)
    return scales[None] if isinstance(scales, Tensor) and scales.dim() == 1 else scales


def _pairs(tensor: Tensor, axis: int) -> Any:
    if isinstance(tensor, Tensor) and tensor.is_meta and str(tensor.dtype) == "torch.int4":  # it only carries a shape
        shape = [cdiv(size, 2) if at == axis else size for at, size in enumerate(tensor.shape)]
        return torch.empty(shape, dtype=torch.uint8, device="meta")
    return _viewed(tensor, torch.float4_e2m1fn_x2, torch.uint8)
