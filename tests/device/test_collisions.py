"""Iterations that meet at one element give what the same loops give in plain Python."""

import pytest
import torch

import opweave as ow
from opweave.testing import check

T, K, N, G = ow.Size(runtime=True), ow.Size(), ow.Size(), ow.Size()
f32 = ow.f32


@ow.op
def group_sums(x: ow.In = f32[T, K], group: ow.Static = G) -> ow.Out:
    out = ow.zeros(f32[T, ow.cdiv(K, G)])
    for t, k in ow.grid(T, K):
        out[t, k // G] += x[t, k]
    return out


@pytest.mark.parametrize(("group", "sums"), [(8, [36]), (9, [36]), (4, [10, 26]), (1, list(range(1, 9)))])
def test_an_index_that_specialization_folds(any_form, group, sums):
    assert group_sums(torch.arange(1.0, 9, device=any_form)[None], group).tolist() == [sums]


def test_a_folded_index_whose_term_reads_the_element(any_form):
    @ow.op
    def doubling(x: ow.In = f32[T, K], out: ow.InOut = f32[T, ow.cdiv(K, G)], group: ow.Static = G):
        for t, k in ow.grid(T, K):
            out[t, k // G] += out[t, k // G] + x[t, k]

    doubling(torch.ones(1, 4, device=any_form), out := torch.zeros(1, 1, device=any_form), 4)
    assert out.tolist() == [[15]]


def test_an_update_after_temps_that_a_thread_keeps(any_form):
    @ow.op
    def pool(x: ow.In = f32[T, K], out: ow.InOut = f32[T, K // 2]):
        a, b, c = (ow.temp(f32[T, K]) for _ in range(3))
        for t in ow.span(T):
            for source, target in (x, a), (a, b), (b, c):
                for k in ow.span(K):
                    target[t, k] = source[t, k]
            for k in ow.span(K):
                out[t, k // 2] += c[t, k]

    pool(torch.arange(1.0, 9, device=any_form)[None], out := torch.zeros(1, 4, device=any_form))
    assert out.tolist() == [[3, 7, 11, 15]]


def test_a_guard_that_reads_its_target(any_form):
    @ow.op
    def capped(slot: ow.In = ow.index(N)[T], load: ow.InOut = f32[N]):
        for t in ow.span(T):
            with ow.when(load[slot[t]] < 2):
                load[slot[t]] += 1

    check(capped, torch.tensor([0, 0, 1, 0, 0], device=any_form), load := torch.zeros(3, device=any_form))
    assert load.tolist() == [2, 1, 0]


def test_a_term_that_reads_a_fill(any_form):
    @ow.op
    def blend(g: ow.In = f32[T], at: ow.In = ow.index(N)[T], y: ow.InOut = f32[N]):
        for n in ow.span(N):
            y[n] = 0
        for t in ow.span(T):
            y[at[t]] += (g[t] - y[at[t]]) / 2

    y = torch.full((3,), 100.0, device=any_form)
    check(blend, torch.full((3,), 4.0, device=any_form), torch.tensor([2, 0, 2], device=any_form), y)
    assert y.tolist() == [2, 0, 3]


@pytest.mark.parametrize(("is_read_inside", "result"), [(True, 8), (False, 4)])
def test_it_matters_where_python_reads_the_element(any_form, is_read_inside, result):
    @ow.op
    def grow(x: ow.In = f32[T, K], y: ow.InOut = f32[T]):
        for t in ow.span(T):
            before = y[t]
            for k in ow.span(K):
                y[t] += x[t, k] * (y[t] if is_read_inside else before)

    check(grow, torch.ones(1, 3, device=any_form), y := torch.ones(1, device=any_form))
    assert y.tolist() == [result]


def test_two_sums_into_one_element(any_form):
    @ow.op
    def both(x: ow.In = f32[T, K], y: ow.InOut = f32[T]):
        for t, k in ow.grid(T, K):
            y[t] += x[t, k]
            y[t] -= k

    both(torch.full((1, 3), 5.0, device=any_form), y := torch.zeros(1, device=any_form))
    assert y.tolist() == [12]


def test_a_long_reduction_that_reads_the_element(any_form):
    @ow.op
    def approach(x: ow.In = f32[T, K], y: ow.InOut = f32[T]):
        for t, _ in ow.grid(T, 3):
            y[t] += ow.amax(x[t, k] - y[t] for k in ow.span(K)) / 2

    approach(torch.full((2, 64), 8.0, device=any_form), y := torch.zeros(2, device=any_form))
    assert y.tolist() == [7, 7]
