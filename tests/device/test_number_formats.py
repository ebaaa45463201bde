"""Every code of every narrow type, beside ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
import torch

import opweave as ow
from helpers import assert_exact
from opweave.testing import check, forcing
from quantized import packed

T, N, K, F = ow.Size(runtime=True), ow.Size(), ow.Size(), ow.DType()
FLOATS = {
    "e4m3": (ow.e4m3, ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn),
    "e5m2": (ow.e5m2, ml_dtypes.float8_e5m2, torch.float8_e5m2),
    "e8m0": (ow.e8m0, ml_dtypes.float8_e8m0fnu, torch.float8_e8m0fnu),
    "e2m1": (ow.e2m1, ml_dtypes.float4_e2m1fn, None),
}
TYPES = FLOATS | {
    "i8": (ow.i8, np.int8, torch.int8),
    "u8": (ow.u8, np.uint8, torch.uint8),
    "i4": (ow.i4, ml_dtypes.int4, None),
    "u4": (ow.u4, ml_dtypes.uint4, None),
    "u2": (ow.u2, ml_dtypes.uint2, None),
}


def width(name):
    return 8 if TYPES[name][2] else 2 if name == "u2" else 4


def values_of(codes, name):
    return torch.from_numpy(codes.numpy().astype(np.uint8).view(TYPES[name][1]).astype(np.float64))


def stored(codes, name, device):
    dtype = TYPES[name][2]
    return (codes.to(torch.uint8).view(dtype) if dtype else packed(codes, width(name), 1, dtype=torch.uint8)).to(device)


def matrix(name):
    element, _, dtype = TYPES[name]
    return element[N, K] if dtype else ow.packed(element[N, K], axis=1)


def test_every_code_alone(device):
    @ow.op
    def widened(
        a: ow.In = matrix("e4m3"), b: ow.In = matrix("e5m2"), c: ow.In = matrix("e8m0"), d: ow.In = matrix("e2m1"),
        e: ow.In = matrix("i8"), f: ow.In = matrix("u8"), g: ow.In = matrix("i4"), h: ow.In = matrix("u4"),
        i: ow.In = matrix("u2"),
    ):  # fmt: skip
        out = ow.empty(ow.f32[9, N, K])
        for at, codes in enumerate((a, b, c, d, e, f, g, h, i)):
            for n, k in ow.grid(N, K):
                out[at, n, k] = codes[n, k]
        return out

    codes = {name: torch.arange(256).view(4, 64) % 2 ** width(name) for name in TYPES}
    arguments = [stored(codes[name], name, device) for name in TYPES]
    check(widened, *arguments)
    got, expected = widened(*arguments), torch.stack([values_of(codes[name], name) for name in TYPES])
    assert_exact(got, expected)
    assert torch.equal(got.cpu().signbit()[expected == 0], expected.signbit()[expected == 0])
    assert (got[0, 0, 1].item(), got[2, 0, 0].item()) == (0.001953125, 2.0**-127)


def every_code_in_a_product(device, name, dtype, layout=lambda tensor: tensor):
    """Each column of the weight has one code, at each place in turn, among zeros."""

    @ow.op
    def product(x: ow.In = F[T, K], w: ow.In = matrix(name)):
        y = ow.empty(ow.f32[T, N])
        for t, n in ow.grid(T, N):
            y[t, n] = ow.sum(x[t, k] * w[n, k] for k in ow.span(K))
        return y

    numbers, depth = torch.arange(512), 128
    codes = torch.zeros(512, depth, dtype=torch.int64)
    codes[numbers, (numbers + numbers // 16 + numbers // 256 * 3) % depth] = numbers % 2 ** width(name)
    x = (2.0 ** (torch.arange(depth) % 11 - 5)).expand(3, depth).to(device, dtype)
    expected = (x.cpu().double()[:, None] * values_of(codes, name)).sum(2)
    assert_exact(product(x.contiguous(), layout(stored(codes, name, device))), expected)


@pytest.mark.parametrize("name", [name for name in TYPES if name != "e8m0"])
def test_every_code_in_a_product(any_form, name):
    every_code_in_a_product(any_form, name, torch.bfloat16)


@pytest.mark.parametrize("schedule", ["stream", "tiled"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [lambda w: w, lambda w: w.T.contiguous().T], ids=["by column", "by depth"])
@pytest.mark.parametrize("name", [name for name in TYPES if name != "e8m0"])
def test_every_code_in_pairs(cuda, name, dtype, layout, schedule):
    with forcing(schedule):
        every_code_in_a_product(cuda, name, dtype, layout)


@pytest.mark.parametrize("name", ["e4m3", "e5m2", "e2m1"])
def test_rounding_goes_to_even_and_saturates(device, name):
    element, other, _ = FLOATS[name]

    @ow.op
    def encode(x: ow.In = ow.f32[N]):
        codes, values = ow.empty(ow.i32[N]), ow.empty(ow.f32[N])
        for n in ow.span(N):
            codes[n], values[n] = ow.bits(element, x[n]), ow.cast(element, x[n])
        return codes, values

    steps = values_of(torch.arange(2 ** (width(name) - 1)), name).float()
    steps = steps[steps.isfinite()]
    ties = (steps[1:] + steps[:-1]) / 2
    near = [ties.nextafter(torch.tensor(side)) for side in (0.0, torch.inf)]
    sizes = torch.cat([steps, ties, *near, steps[-1] * torch.tensor([1.04, 1.1, 3, torch.inf]), torch.tensor([1e-40])])
    x = torch.cat([sizes, -sizes])
    expected = x.clamp(-steps[-1], steps[-1]).numpy().astype(other)
    check(encode, x.to(device))
    codes, values = encode(x.to(device))
    assert codes.tolist() == expected.view(np.uint8).tolist()
    assert values.tolist() == expected.astype(np.float32).tolist()
    assert encode(torch.full_like(x, torch.nan).to(device))[1].isnan().all() == (name != "e2m1")
