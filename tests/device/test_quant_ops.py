"""The four products on weights as they come, and the activation quantizers, beside plain torch."""

import ml_dtypes
import numpy as np
import pytest
import torch

from helpers import assert_exact, integers
from opweave import ArgumentError, quant
from quantized import E2M1_VALUES, assert_rounded, packed, powers

M, K, N = 5, 192, 48
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def on(device, *values):
    return [value.to(device) if isinstance(value, torch.Tensor) else value for value in values]


def codes(low, high, *shape, dtype=torch.int8):
    return torch.randint(low, high + 1, shape).to(dtype)


def oracle(x, w, w_scale, w_offset, x_scale, x_offset, bias):
    def real(values, scale, offset):
        return (values.double() - (0 if offset is None else offset.double())) * (1 if scale is None else scale.double())

    return real(x, x_scale, x_offset) @ real(w, w_scale, w_offset) + (0 if bias is None else bias.double())


def factors(form):
    scalar = torch.tensor
    return {
        "scalars": (scalar(0.5), scalar(3), scalar(2.0), scalar(-7, dtype=torch.int32), None),
        "channels": (
            powers(N),
            codes(-9, 9, N) / 2,
            powers(M, 1),
            codes(-99, 99, M, 1, dtype=torch.int32),
            integers(N),
        ),
        "float x": (powers(N), codes(-9, 9, N).bfloat16(), None, None, integers(N, dtype=torch.float32)),
    }[form]


@pytest.mark.parametrize("form", ["scalars", "channels", "float x"])
@pytest.mark.parametrize("bits", [8, 4])
def test_static_quant_linear(any_form, bits, form):
    x = integers(M, K) if form == "float x" else codes(-128, 127, M, K)
    w, rest = codes(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, K, N), factors(form)
    op = quant.static_quant_linear if bits == 8 else quant.static_quant_linear_int4
    given = w if bits == 8 else packed(w + 8, 4, 0, (1, 0), torch.uint8)
    y = op(*on(any_form, x, given, *rest), None if form == "float x" else torch.float32)
    assert y.dtype == (torch.bfloat16 if form == "float x" else torch.float32)
    assert_rounded(y, oracle(x, w, *rest))


def test_an_int4_byte_has_even_k_in_its_high_half(device):
    x, w = torch.tensor([[1.0, 100.0]]), torch.tensor([[0x0F]], dtype=torch.uint8)
    assert quant.static_quant_linear_int4(*on(device, x, w, torch.tensor(1.0))).item() == -8 + 700


@pytest.mark.parametrize(("rows", "depth"), [(2, 40_000), (130, 4096), (1, 140_000)])
def test_integer_products_are_exact_where_f32_and_i32_sums_are_not(device, rows, depth):
    """Huge terms cancel, so that a lost low bit or a wrapped sum would be most of the result."""
    x, w, one = codes(125, 127, rows, depth), codes(125, 127, depth, 64), torch.tensor(1.0)
    w[depth // 2 :] *= -1
    assert_exact(quant.static_quant_linear(*on(device, x, w, one), out_dtype=torch.int32), x.double() @ w.double())
    w[:], offset = codes(125, 127, depth, 64), torch.tensor(-128)
    y = quant.static_quant_linear(*on(device, x, w, one, offset, one, offset), out_dtype=torch.float32)
    assert_rounded(y, oracle(x, w, one, offset, one, offset, None))


def test_an_offset_near_every_weight_does_not_cancel_badly(device):
    x, w, one, offset = codes(100, 127, 3, 4096), codes(100, 100, 4096, 16), torch.tensor(1.0), torch.tensor(99.999)
    y = quant.static_quant_linear(*on(device, x, w, one, offset, one), out_dtype=torch.float32)
    torch.testing.assert_close(y.cpu().double(), oracle(x, w, one, offset, one, None, None), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("x_dtype", "w_dtype"), [(E4M3, E4M3), (E4M3, E5M2), (torch.bfloat16, E4M3)], ids=str)
def test_fp8_linear(device, x_dtype, w_dtype):
    x, w, bias = codes(-3, 3, M, K, dtype=x_dtype), codes(-6, 6, K, N, dtype=w_dtype), integers(N)
    x_scale, w_scale = powers(M, 1), powers(N) if x_dtype == w_dtype else torch.tensor(0.25)
    y = quant.fp8_linear(*on(device, x, w, x_scale, w_scale, bias))
    assert y.dtype == torch.float16
    assert_rounded(y, oracle(x, w, w_scale, None, x_scale, None, bias))


def mx_operand(lines, depth, is_shared):
    """Bytes [lines, K / 2], their scales, and the values."""
    nibbles, exponents = (
        codes(0, 15, lines, depth),
        codes(126, 128, *[lines] * (not is_shared), -(-depth // 32), dtype=torch.uint8),
    )
    values = E2M1_VALUES[nibbles.long()] * 2.0 ** (exponents.repeat_interleave(32, -1)[..., :depth].double() - 127)
    return packed(nibbles, 4, 1, dtype=torch.uint8), exponents, values


@pytest.mark.parametrize(("depth", "is_shared"), [(K, False), (40, True)])
def test_mxfp4_linear(device, depth, is_shared):
    (x, x_scale, x_values), (w, w_scale, w_values) = (mx_operand(lines, depth, is_shared) for lines in (M, N))
    w, w_scale, bias = w.T.contiguous(), w_scale.view(torch.float8_e8m0fnu), integers(N)
    y = quant.mxfp4_linear(*on(device, x, w, x_scale, w_scale, bias))
    assert y.dtype == torch.float16
    assert_rounded(y, x_values @ w_values.T + bias)
    y = quant.mxfp4_linear(*on(device, x_values.bfloat16(), w, None, w_scale), out_dtype=torch.float32)
    assert_rounded(y, x_values @ w_values.T)


def test_meta_tensors_give_shapes_and_dtypes():
    def meta(*shape, dtype=torch.float32):
        return torch.empty(shape, dtype=dtype, device="meta")

    x8, powers_of_two = meta(M, K, dtype=torch.int8), meta(K // 32, dtype=torch.float8_e8m0fnu)
    results = [
        quant.static_quant_linear(x8, meta(K, N, dtype=torch.int8), meta(N), None, meta(M, 1), None, None, torch.int8),
        quant.static_quant_linear_int4(
            meta(M, K), meta(K // 2, N, dtype=torch.uint8), meta(), None, None, None, None, None
        ),
        quant.fp8_linear(meta(M, K, dtype=E5M2), meta(K, N, dtype=E5M2), meta(), meta(N), meta(N), None),
        quant.mxfp4_linear(
            meta(M, K, dtype=torch.int4), meta(K, N, dtype=torch.int4), powers_of_two, powers_of_two, None, None
        ),
    ]
    assert [y.dtype for y in results] == [torch.int8, torch.float32, torch.float16, torch.float16]
    assert all(y.is_meta and y.shape == (M, N) for y in results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w, s: quant.static_quant_linear(x, w, s), "out_dtype is missing, and x is torch.int8"),
        (lambda x, w, s: quant.static_quant_linear(x, w, s, out_dtype="half"), "out_dtype is 'half'"),
        (lambda x, w, s: quant.static_quant_linear(x, w, s, out_dtype=torch.float64), "out_dtype is torch.float64"),
        (lambda x, w, s: quant.static_quant_linear(x.float(), w, s[:3]), r"w_scale has shape \[3\]"),
        (lambda x, w, s: quant.static_quant_linear(x.float(), w, s, x_offset=s), "x_offset is given without x_scale"),
        (lambda x, w, s: quant.static_quant_linear_int4(x.float(), w, s), rf"w has shape \[{K}, {N}\]"),
        (lambda x, w, s: quant.fp8_linear(x.float(), w.to(torch.float8_e4m3fnuz), None, s), "w has dtype .*fnuz"),
        (lambda x, w, s: quant.mxfp4_linear(x.byte(), w.byte(), None, s.byte()), "x_scale is None"),
        (
            lambda x, w, s: quant.mxfp4_linear(x.float(), w[::2].byte(), None, s[:12].byte()),
            r"w_scale has shape \[1, 12\]",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ArgumentError, match=message):
        call(codes(0, 1, M, K), codes(0, 1, K, N), torch.ones(N))


def test_quantize_int8(device):
    x = torch.randn(7, 300).bfloat16()
    x[0], x[1, :4] = 0, torch.tensor([127, 0.5, 1.5, -2.5])
    got, scales = quant.quantize_int8(x.to(device))
    assert_exact(scales[1:], x[1:].float().abs().amax(1, keepdim=True) / torch.tensor([127.0]))
    assert_exact(got, (x / scales.cpu()).round())
    assert got[1, :4].tolist() == [127, 0, 2, -2]
    got, _ = quant.quantize_int8(*on(device, x, torch.tensor(0.01), torch.tensor(5, dtype=torch.int32)))
    assert_exact(got, ((x.float() / torch.tensor([0.01])).round() + 5).clamp(-128, 127))


@pytest.mark.parametrize("group", [None, 128])
def test_quantize_fp8(device, group):
    x = torch.randn(7, 300).half()
    got, scales = quant.quantize_fp8(x.to(device), group_size=group)
    parts = x.float().split(group or 300, 1)
    assert_exact(scales, torch.stack([part.abs().amax(1) for part in parts], 1) / torch.tensor([448.0]))
    expected = torch.cat([part / scale[:, None] for part, scale in zip(parts, scales.cpu().T)], 1)
    assert_exact(got, expected.clamp(-448, 448).to(E4M3))


def test_quantize_mxfp4(device):
    x = torch.randn(6, 96) * 2.0 ** torch.randint(-20, 20, (6, 1))
    x[0, :32], x[1], x[2, 40] = torch.linspace(-5.5, 5, 32), 0, torch.nan
    pairs, scales = (part.cpu().view(torch.uint8) for part in quant.quantize_mxfp4(x.to(device)))
    assert (scales[0, 0], scales[1, 0], scales[2, 1]) == (127, 0, 255)
    blocks, rows = x.view(6, 3, 32), [0, 3, 4, 5]
    assert torch.equal(scales[rows], (127 + blocks[rows].abs().amax(2).double().log2().floor() - 2).byte())
    steps = (blocks[rows] / 2.0 ** (scales[rows, :, None].double() - 127)).clamp(-6, 6).flatten(1)
    nibbles = torch.from_numpy(steps.numpy().astype(ml_dtypes.float4_e2m1fn).view(np.uint8))
    assert torch.equal(pairs[rows], packed(nibbles, 4, 1, dtype=torch.uint8))
