"""Quantized linear layers: int2, int4, int8, FP8, MXFP4, NVFP4 and NF4."""

from .calls import linear, quantize_fp8, quantize_int8, quantize_mxfp4
from .readers import QuantWarning
from .unpacked import fp8_linear, mxfp4_linear, static_quant_linear, static_quant_linear_int4
from .weight import QuantWeight

__all__ = [
    "QuantWarning", "QuantWeight", "fp8_linear", "linear", "mxfp4_linear", "quantize_fp8", "quantize_int8",
    "quantize_mxfp4", "static_quant_linear", "static_quant_linear_int4",
]  # fmt: skip
