"""The ways of running a quantized projection that are compared. Each makes its own weight from a dense one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import In, Out, Size, amax, bf16, e4m3, empty, f32, grid, i32, maximum, op, quant, span

GROUP = 128
HUMMING_CONFIGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "int4": ({"dtype": "uint4", "group_size": GROUP}, {}),
    "mxfp4": ({"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, {}),
    "int8": ({"dtype": "uint8"}, {"dtype": "int8"}),
    "fp8": ({"dtype": "float8e4m3"}, {"dtype": "float8e4m3"}),
}
SCHEMES = tuple(HUMMING_CONFIGS)
BITS = {"int4": 4 + 16 / GROUP, "mxfp4": 4 + 8 / 32, "int8": 8, "fp8": 8}
M, N = Size(runtime=True), Size()


@dataclass(frozen=True)
class Product:
    run: Callable[[Any], Tensor]
    most_error: float  # from the dense product, as a fraction of its norm
    prepare: Callable[[Tensor], Any] = lambda x: x  # outside the timed region


Maker = Callable[[Tensor], Product]


def most_error(scheme: str) -> float:
    return 0.2 if "4" in scheme else 0.06


def dense(weight: Tensor) -> Product:
    return Product(lambda x: x @ weight.T, 0.01)


def ours(scheme: Any, weight: Tensor) -> Product:
    """The 8-bit schemes quantize their input, as their peers do."""
    packed = quant.QuantWeight.quantize(weight, scheme)
    return Product(partial(quant.linear, w=packed, activations=None if "4" in scheme else scheme), most_error(scheme))


def humming_layer(layer_type: Any, weight: Tensor, weights: dict[str, Any], inputs: dict[str, Any]) -> Any:
    """Of one matrix, or of a stack of experts."""
    *stacked, columns, depth = weight.shape
    layer = layer_type(
        shape_n=columns, shape_k=depth, weight_config=dict(weights), input_config=dict(inputs),
        num_experts=stacked[0] if stacked else None, torch_dtype=weight.dtype,
    )  # fmt: skip
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return layer


def humming(layer_type: Any, scheme: str, weight: Tensor) -> Product:
    return Product(humming_layer(layer_type, weight, *HUMMING_CONFIGS[scheme]), most_error(scheme))


def _int4_codes(weight: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Stored plus 8, and the scales [N, K / group]."""
    groups = weight.unflatten(1, (-1, group))
    scales = groups.abs().amax(2) / 7
    return (groups / scales[..., None]).round_().clamp_(-8, 7).add_(8).flatten(1).to(torch.uint8), scales


def torch_int4(weight: Tensor) -> Product:
    codes, scales = _int4_codes(weight, GROUP)
    scales_and_zeros = torch.stack([scales.T, torch.zeros_like(scales.T)], 2).contiguous()
    if weight.is_cpu:
        packed, multiply = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1), torch._weight_int4pack_mm_for_cpu
    else:
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        multiply = torch._weight_int4pack_mm
    return Product(lambda x: multiply(x, packed, GROUP, scales_and_zeros), most_error("int4"))


def torch_fp8(weight: Tensor) -> Product:
    codes, scales = quant.quantize_fp8(weight)

    def run(x: Tensor) -> Tensor:
        rows, row_scales = quant.quantize_fp8(x)
        return torch._scaled_mm(rows, codes.T, row_scales, scales.view(1, -1), out_dtype=x.dtype)

    return Product(run, most_error("fp8"))


def ours_in_blocks(weight: Tensor, activations: Any = "fp8") -> Product:
    packed = quant.QuantWeight.quantize(weight, "fp8", block_size=(GROUP, GROUP))
    return Product(partial(quant.linear, w=packed, activations=activations), most_error("fp8"))


@op
def _quantized_for_cublas(x: In = bf16[M, N]) -> Out:
    """As `quantize_fp8` in groups, with the scales transposed."""
    codes, scales = empty(e4m3[M, N]), empty(f32[N // GROUP, M])
    for m, g in grid(M, N // GROUP):
        scales[g, m] = scale = maximum(amax(abs(x[m, g * GROUP + n]) for n in span(GROUP)), 1e-4) / 448
        for n in span(GROUP):
            codes[m, g * GROUP + n] = x[m, g * GROUP + n] / scale
    return codes, scales


def torch_in_blocks(weight: Tensor) -> Product:
    """cuBLAS takes rows in fours, so they are padded outside the timed region."""
    blocks = weight.float().unflatten(0, (-1, GROUP)).unflatten(2, (-1, GROUP))
    scales = blocks.abs().amax((1, 3)) / 448
    codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn).view(weight.shape)

    def run(given: tuple[Tensor, int]) -> Tensor:
        rows, row_scales = _quantized_for_cublas(given[0])
        return torch._scaled_mm(rows, codes.T, row_scales.T, scales.T, out_dtype=weight.dtype)[: given[1]]

    return Product(run, most_error("fp8"), lambda x: (torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 4)), len(x)))


def after_a_kernel(product: Product, spacer: Tensor) -> Product:
    """As in a model, where no product overlaps the one before it."""
    return replace(product, run=lambda x: (spacer.neg_(), product.run(x))[1])


@op
def _scaled(sums: In = i32[M, N], row_scales: In = f32[M, 1], column_scales: In = f32[N, 1]) -> Out:
    y = empty(bf16[M, N])
    for m, n in grid(M, N):
        y[m, n] = sums[m, n] * row_scales[m, 0] * column_scales[n, 0]
    return y


def torch_int8(weight: Tensor) -> Product:
    """It has no epilogue, so one more kernel scales its sums."""
    codes, scales = quant.quantize_int8(weight)

    def run(x: Tensor) -> Tensor:
        rows, row_scales = quant.quantize_int8(x)
        y: Tensor = _scaled(torch._int_mm(rows, codes.T), row_scales, scales)
        return y

    return Product(run, most_error("int8"))


def static_int8(weight: Tensor, has_offsets: bool = False) -> Product:
    codes, scales = quant.quantize_int8(weight)
    w, w_scale = codes.T.contiguous(), scales.flatten()
    w_offset = torch.zeros_like(w_scale) if has_offsets else None

    def prepare(x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        rows, row_scales = quant.quantize_int8(x)
        return rows, row_scales, torch.zeros_like(row_scales, dtype=torch.int32) if has_offsets else None

    def run(x: Any) -> Tensor:
        return quant.static_quant_linear(x[0], w, w_scale, w_offset, x[1], x[2], None, weight.dtype)

    return Product(run, most_error("int8"), prepare)


def static_int4(weight: Tensor) -> Product:
    codes, scales = _int4_codes(weight, weight.shape[1])
    w = (codes[:, ::2] << 4 | codes[:, 1::2]).T.contiguous()
    return Product(lambda x: quant.static_quant_linear_int4(x, w, scales[:, 0]), most_error("int4"))


def static_fp8(weight: Tensor) -> Product:
    codes, scales = quant.quantize_fp8(weight)
    w, w_scale = codes.T.contiguous(), scales.flatten()
    return Product(
        lambda x: quant.fp8_linear(x[0], w, x[1], w_scale, None, weight.dtype), most_error("fp8"), quant.quantize_fp8
    )


def static_mxfp4(weight: Tensor) -> Product:
    pairs, scales = quant.quantize_mxfp4(weight)
    w = pairs.T.contiguous()
    return Product(lambda x: quant.mxfp4_linear(x[0], w, x[1], scales, None, weight.dtype), 0.25, quant.quantize_mxfp4)
