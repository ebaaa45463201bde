"""Sums down the columns of rows that the same kernel reduces, as in a norm's backward."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, integers
from opweave import In, grid, span
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for

B, T, N, F = ow.Size(runtime=True), ow.Size(runtime=True), ow.Size(), ow.DType()


@ow.op
def both_ways(x: In = F[B, T, N], y: In = F[B, T, N]):
    scaled, products, sums = ow.empty(ow.f32[B, T, N]), ow.empty(ow.f32[N]), ow.empty(ow.f32[N])
    for b, t, n in grid(B, T, N):
        scaled[b, t, n] = x[b, t, n] * ow.sum(x[b, t, k] * y[b, t, k] for k in span(N))
    for n in span(N):
        products[n] = ow.sum(x[b, t, n] * y[b, t, n] for b, t in grid(B, T))
    for n in span(N):
        sums[n] = 2 * ow.sum(y[b, t, n] for b, t in grid(B, T))
    return scaled, products, sums


def test_one_kernel_reads_the_rows():
    given = torch.empty(2, 4, 2048, 4096, dtype=torch.bfloat16, device="meta")
    first, *others = program_for(both_ways, list(given), TARGETS["sm_90a"]).kernels
    assert len(first.stages) == 3
    assert not {load.payload.name for one in others for store in one.stages for load in store.loads} & {"x", "y"}


@pytest.mark.parametrize("width", [1032, pytest.param(4096, marks=pytest.mark.slow)])
def test_parts_of_any_number_of_rows(gpu_form, width):
    for shape in ((3, 701), (1, 5), (2, 0)) if gpu_form == "cuda" else ((2, 2**20 // width + 3), (2, 0)):
        x, y = integers(2, *shape, width, device=gpu_form)
        scaled, products, sums = both_ways(x, y)
        x, y = x.double(), y.double()
        assert_exact(scaled, x * (x * y).sum(2, keepdim=True))
        assert_exact(products, (x * y).sum((0, 1)))
        assert_exact(sums, 2 * y.sum((0, 1)))
