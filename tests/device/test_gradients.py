"""Gradients derived from specs, beside torch's autograd in float64."""

import pytest
import torch

import opweave as ow
from differentiated import (
    IN_TORCH,
    F,
    K,
    N,
    T,
    adapted,
    adapted_in_torch,
    assert_same_gradients,
    attention,
    cross_entropy,
    drawn,
    layer_norm,
    leaves,
    scaled_in_place,
    swiglu,
)
from helpers import assert_exact, indices, slow_unless
from opweave import ArgumentError, SpecError, grid, span

pytestmark = pytest.mark.filterwarnings("ignore::opweave.SlowKernelWarning")


QUICK = layer_norm, swiglu, cross_entropy, attention


@pytest.mark.parametrize("op", [slow_unless(op in QUICK, op) for op in IN_TORCH], ids=lambda op: op.__name__)
def test_a_spec_gets_torchs_gradients(device, op):
    assert_same_gradients(op, IN_TORCH[op], drawn(op, device))


@pytest.mark.slow
@pytest.mark.parametrize("op", QUICK, ids=lambda op: op.__name__)
def test_in_bf16_and_in_the_gpu_forms(gpu_form, op):
    assert_same_gradients(op, IN_TORCH[op], drawn(op, gpu_form, torch.bfloat16), 2e-2)


def test_a_sum_into_an_argument_with_an_adapter_for_each_row(device):
    def ours(y, *rest):
        adapted(y := y * 2, *rest)
        return y

    given = drawn(adapted, device)
    given[4] = indices([2, -1, 0, 2, 2, -1, 0], device)
    assert_same_gradients(ours, lambda y, *rest: adapted_in_torch(y * 2, *rest), given)


@pytest.mark.parametrize("passed", [lambda y: y, lambda y: y[:]], ids=["whole", "a view"])
def test_an_update_in_place_that_needs_the_values_it_overwrites(device, passed):
    assert_same_gradients(
        lambda y, x: (scaled_in_place(passed(y := y * 1), x), y),
        lambda y, x: ((y := y.sin() * x).square().sum(1), y),
        drawn(scaled_in_place, device),
    )


def test_a_leaf_is_not_written(cpu):
    y, x = drawn(scaled_in_place, cpu)
    before = y.detach().clone()
    for passed in y, y[:]:
        with pytest.raises(ArgumentError, match="y is written, and is a leaf"):
            scaled_in_place(passed, x)
    assert_exact(y.detach(), before)


def test_only_what_needs_a_gradient_gets_one(device):
    x, gain, bias = drawn(layer_norm, device)
    layer_norm(x.detach(), gain.detach(), bias).sum().backward()
    assert x.grad is None and gain.grad is None
    assert_exact(bias.grad, torch.full((20,), 7.0))


def test_a_transposed_gradient_is_as_a_contiguous_one(device):
    given, upstream = drawn(layer_norm, device), torch.randn(20, 7, device=device).T
    both = (torch.autograd.grad(layer_norm(*given), given, one) for one in (upstream, upstream.contiguous()))
    for one, other in zip(*both):
        assert_exact(one, other)


def test_each_row_has_its_own_weight_and_an_ignored_one_has_none(device):
    logits, label = torch.randn(4, 20, device=device), indices([3, 0, -100, 19], device)
    expected = (logits.softmax(1) - torch.eye(20, device=device)[label.clamp(min=0)]).cpu()
    logits[2] = torch.nan
    cross_entropy(logits.requires_grad_(), label).backward(torch.arange(4.0, device=device))
    torch.testing.assert_close(logits.grad.cpu(), expected * torch.tensor([0, 1, 0, 3])[:, None])


@ow.op
def guarded(x: ow.In = F[T]):
    y = ow.empty(F[T])
    for t in span(T):
        y[t] = ow.where(x[t] > 0, ow.log(x[t]), 0) + ow.sigmoid(x[t] * 200)
    return y


def test_the_other_branch_and_a_far_sigmoid_give_no_nan(device):
    x = torch.tensor([0.0, -1, 2], device=device, requires_grad=True)
    guarded(x).sum().backward()
    assert_exact(x.grad, torch.tensor([50, 0, 0.5]))


def test_arguments_that_are_broadcast_or_split_get_their_own_shapes(device):
    @ow.op
    def scaled(
        x: ow.In = ow.split(F[T, 2 * N], axis=1, parts=2), row: ow.In = ow.broadcast(F[T, 2 * N], axis=0),
        gain: ow.In = ow.fill(F[T, 2 * N], 1), shift: ow.In = ow.unit_axis(F[T], axis=1),
    ):  # fmt: skip
        y = ow.empty(F[T, 2 * N])
        for t, n in grid(T, 2 * N):
            y[t, n] = x[t, n] * row[t, n] * gain[t, n] + shift[t]
        return y

    given = [torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 4), (5, 4), (1, 8), 5, (5, 1))]
    assert_same_gradients(
        lambda a, b, *rest: scaled((a, b), *rest),
        lambda a, b, row, gain, shift: torch.cat([a, b], 1) * row * gain[:, None] + shift,
        given,
    )


def test_an_argument_that_has_changed_since_is_noticed(cpu):
    x, gain, bias = drawn(layer_norm, cpu)
    y = layer_norm(x := x * 1, gain, bias)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_refused(cpu):
    given = drawn(layer_norm, cpu)
    with pytest.raises(ArgumentError, match="layer_norm: a second derivative"):
        torch.autograd.grad(layer_norm(*given).sum(), given, create_graph=True)


@ow.op
def last_wins(y: ow.InOut = F[T, K], x: ow.In = F[T, K], slot: ow.In = ow.index(T)[T]):
    for t, k in grid(T, K):
        y[slot[t], k] = x[t, k] * x[t, k]


def test_only_the_last_of_the_rows_for_one_slot_gets_a_gradient(any_form):
    def ours(y, x, slot):
        last_wins(y := y * 1, x, slot)
        return y

    def theirs(y, x, slot):
        return torch.stack([x[3] ** 2, y[1], x[4] ** 2, y[3], x[1] ** 2])

    given = [*leaves(any_form, (5, 24), (5, 24)), indices([2, 4, 2, 0, 2], any_form)]
    assert_same_gradients(ours, theirs, given)


@ow.op
def compounded(y: ow.InOut = F[T, K], x: ow.In = F[T, K], slot: ow.In = ow.index(T)[T]):
    for t, k in grid(T, K):
        y[slot[t], k] += y[slot[t], k] * x[t, k]


def test_what_cannot_be_derived_is_refused_with_its_line_before_anything_is_written(cpu):
    y, x, slot = drawn(compounded, cpu)
    before = y.detach().clone()
    with pytest.raises(SpecError, match=r"read and replace an element\n.*\n +y\[slot"):
        compounded(y.detach(), x, slot)
    assert_exact(y.detach(), before)
