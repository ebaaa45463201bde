"""Ops with several bodies, products left to a library, and stages with two sums."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, integers
from opweave.codegen.target import TARGETS
from opweave.runtime.op import program_for
from opweave.schedules.choices import NO_OVERRIDES, Overrides
from opweave.testing import Case, MismatchError, check, evaluate

T, E, L = ow.Size(runtime=True, example=20), ow.Size(example=3), ow.Size(example=2)
K, N, R, F = ow.Size(example=96), ow.Size(example=40), ow.Size(example=8), ow.DType()


def schedules(op, arch="sm_90a", overrides=NO_OVERRIDES, **settings):
    program = program_for(op, Case(op, **settings).arguments("meta"), TARGETS[arch], overrides)
    return [kernel.schedule for kernel in program.kernels]


def declare_row_sums():
    @ow.op
    def row_sums(x: ow.In = ow.f32[T, K]):
        out = ow.empty(ow.f32[T, 40])
        for t, n in ow.grid(T, 40):
            out[t, n] = ow.sum(x[t, (k + n) % K] for k in ow.span(K))
        return out

    return row_sums


def summed_once(x):
    total, wide = ow.temp(ow.f32[T]), ow.empty(ow.f32[T, 40])
    for t in ow.span(T):
        total[t] = ow.sum(x[t, k] for k in ow.span(K))
    for t, n in ow.grid(T, 40):
        wide[t, n] = total[t]
    return wide


def test_the_cost_model_takes_the_cheaper_body(device):
    (op := declare_row_sums()).body(summed_once)
    x = integers(3000, 512, device=device, dtype=torch.float32)
    assert program_for(op, [x], TARGETS["sm_90a"]).body == 1
    assert_exact(op(x), x.sum(1, keepdim=True).expand(-1, 40))


def test_bodies_that_disagree_are_caught():
    op = declare_row_sums()

    @op.body
    def drops_a_term(x):
        out = ow.empty(ow.f32[T, 40])
        for t, n in ow.grid(T, 40):
            out[t, n] = ow.sum(x[t, k] for k in ow.span(K - 1))
        return out

    with pytest.raises(MismatchError, match="out of body 1"):
        evaluate(op, torch.ones(2, 8))


def test_a_body_must_have_the_ops_parameters_and_results():
    op = declare_row_sums()
    with pytest.raises(ow.SpecError, match="takes its parameters: x"):
        op.body(lambda y: None)
    with pytest.raises(ow.SpecError, match="tensors of the same types"):
        op.body(lambda x: ow.zeros(ow.f32[T, K]))
    assert len(op._spec.sample_bodies) == 1


@ow.op
def by_library(y: ow.InOut = F[T, N], x: ow.In = F[K, T], w: ow.In = F[K, N]):
    for n, t in ow.grid(N, T):
        y[t, n] += ow.library(ow.sum(w[k, n] * x[k, t] for k in ow.span(K)))


@pytest.mark.parametrize("layout", ["", "transposed", "odd+offset"])
def test_a_library_product(device, layout):
    y, x, w = Case(by_library, y=layout, x=layout).arguments(device, integers=True)
    expected = y.double() + x.double().T @ w.double()
    check(by_library, y, x, w)
    assert_exact(y, expected)


def test_the_library_is_only_for_16_bits_on_cuda():
    assert schedules(by_library) == ["library"]
    assert schedules(by_library, F="f32") == schedules(by_library, "cpu") == ["stream"]
    assert schedules(by_library, overrides=Overrides(batch_invariant=True)) != ["library"]


def test_the_library_takes_only_a_plain_product():
    with pytest.raises(ow.SpecError, match="two whole In matrices"):

        @ow.op
        def with_epilogue(y: ow.InOut = F[T, N], x: ow.In = F[T, K], w: ow.In = F[N, K]):
            for t, n in ow.grid(T, N):
                y[t, n] = 2 * ow.library(ow.sum(x[t, k] * w[n, k] for k in ow.span(K)))


@ow.op
def gated_by_a_bottleneck(x: ow.In = F[T, K], w: ow.In = F[N, K], down: ow.In = F[R, K], up: ow.In = F[R, N]):
    """Two dependent statements that have no adapters, and whose sums are multiplied."""
    low, y = ow.temp(F[T, R]), ow.empty(ow.f32[T, N])
    for t, r in ow.grid(T, R):
        low[t, r] = ow.sum(x[t, k] * down[r, k] for k in ow.span(K))
    for t, n in ow.grid(T, N):
        gate = ow.maximum(ow.sum(low[t, r] * up[r, n] for r in ow.span(R)), 0)
        y[t, n] = gate * ow.sum(x[t, k] * w[n, k] for k in ow.span(K))
    return y


@ow.op
def experts_with_adapters(
    x: ow.In = F[T, K],
    w: ow.In = F[E, N, K],
    h: ow.In = F[T, R],
    b: ow.In = F[L, N, R],
    expert: ow.In = ow.index(E)[T],
    slot: ow.In = ow.index(L)[T],
):
    """Each sum has a key of its own."""
    y = ow.empty(ow.f32[T, N])
    for t, n in ow.grid(T, N):
        side = ow.sum(h[t, r] * b[slot[t], n, r] for r in ow.span(R))
        y[t, n] = ow.sum(x[t, k] * w[expert[t], n, k] for k in ow.span(K)) - side
    return y


def test_a_side_sum_without_a_key(scheduled):
    x, w, down, up = (integers(*shape, device=scheduled) for shape in ((20, 96), (40, 96), (8, 96), (8, 40)))
    expected = (x.double() @ down.double().T @ up.double()).relu() * (x.double() @ w.double().T)
    assert_exact(gated_by_a_bottleneck(x, w, down, up), expected)


def test_two_sums_with_different_keys(scheduled):
    x, w, h, b, expert, slot = Case(experts_with_adapters).arguments(scheduled, integers=True)
    expected = w.double()[expert] @ x.double()[..., None] - b.double()[slot] @ h.double()[..., None]
    assert_exact(experts_with_adapters(x, w, h, b, expert, slot), expected[..., 0])
