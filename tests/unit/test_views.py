"""Packed types, dtype arguments and views, through the evaluator alone."""

import pytest
import torch

import opweave as ow
from opweave.testing import evaluate

ROWS, COLUMNS, F = ow.Size(), ow.Size(), ow.DType()
EITHER = ow.DType(ow.i8, ow.f32)


@ow.view(F[ROWS, COLUMNS])
def mirrored(half: ow.In = F[ROWS, COLUMNS]):
    ow.require(COLUMNS > 1)
    return lambda i, j: ow.cast(F, half[i, COLUMNS - 1 - j] / 2)


@ow.op
def turned(table: ow.In = F[COLUMNS, ROWS]):
    out = ow.empty(F[ROWS, COLUMNS])
    for i, j in ow.grid(ROWS, COLUMNS):
        out[i, j] = table[COLUMNS - 1 - j, i]
    return out


def test_a_view_takes_the_sizes_of_its_place_even_if_they_are_its_own_swapped():
    op, half = turned.with_views("both", table=mirrored), torch.arange(6.0).view(3, 2)
    assert evaluate(op, half)["out"].value.tolist() == (half.flip(0, 1).T / 2).tolist()
    assert evaluate(turned, half)["out"].value.tolist() == half.flip(0).T.tolist()
    with pytest.raises(ow.ArgumentError, match="both: half must meet"):
        evaluate(op, half[:, :1])


def test_two_views_with_a_name_in_common_are_named_after_their_tensors():
    @ow.view(F[ROWS, COLUMNS])
    def doubled(half: ow.In = F[ROWS, COLUMNS]):
        return lambda i, j: 2 * half[i, j]

    @ow.op
    def added(a: ow.In = F[ROWS, COLUMNS], b: ow.In = F[ROWS, COLUMNS]):
        out = ow.empty(F[ROWS, COLUMNS])
        for i, j in ow.grid(ROWS, COLUMNS):
            out[i, j] = a[i, j] + b[i, j]
        return out

    op, half = added.with_views("added_views", a=mirrored, b=doubled), torch.tensor([[2.0, 4.0]])
    assert evaluate(op, a_half=half, b_half=10 * half)["out"].value.tolist() == [[42, 81]]


def test_a_spec_is_traced_for_the_kinds_that_come():
    result = ow.DType(ow.f32, ow.i32)

    @ow.op
    def halved(x: ow.In = EITHER[ROWS], dtype: ow.Static = result):
        out = ow.empty(result[ROWS])
        for i in ow.span(ROWS):
            out[i] = ow.cast(dtype, x[i] / 2 if x.is_float else x[i] // 2)
        return out

    x = torch.tensor([-3, 3])
    found = [
        evaluate(halved, x.to(given), wanted)["out"].value.tolist()
        for given in (torch.float32, torch.int8)
        for wanted in (torch.float32, torch.int32)
    ]
    assert found == [[-1.5, 1.5], [-1, 1], [-2, 1], [-2, 1]]


def declared(kind):
    def spec(y: ow.InOut = F[ROWS], x: ow.In = kind):
        y[0] = 1

    return ow.op(spec)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: declared(ow.u4[ROWS]), "torch has no u4 tensor"),
        (lambda: ow.packed(ow.i8[ROWS], axis=0), "takes a plain tensor type of u2, u4, i4 or e2m1"),
        (lambda: ow.packed(ow.u4[ROWS], axis=1), "axis 1 is outside"),
        (lambda: ow.packed(ow.u4[ROWS], axis=0, word=ow.f16), "u8 or i32"),
        (lambda: ow.packed(ow.u4[ROWS], axis=0, word=ow.i32, order=(1, 0)), "each number from 0 to 7 once"),
        (lambda: ow.DType(ow.u4, ow.i8), "none is smaller than a byte"),
        (lambda: ow.bits(ow.f16, 1), "takes e2m1, e4m3, e5m2 or e8m0"),
        (lambda: ow.view(F[ROWS, ROWS]), "a Size\\(\\) of its own for each axis"),
        (lambda: turned.with_views("new", other=mirrored), "turned has no In tensor other"),
        (lambda: turned.with_views("new", table=turned), "expected a function under @view"),
        (lambda: declared(F[ROWS]).with_views("new", x=mirrored), "stands only for a plain tensor of 2 axes"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ow.SpecError, match=message):
        mistake()
