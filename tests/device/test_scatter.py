"""Accumulation at an index from the data, and the sort under it."""

import pytest
import torch

import opweave as ow
from embedding_gradient import embedding_gradient
from helpers import assert_exact, integers
from opweave import tune
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice
from opweave.schedules.gather.forms import GatherConfig
from opweave.testing import Case, check, forcing
from products import named

B, N, C, D = ow.Size(runtime=True), ow.Size(runtime=True), ow.Size(), ow.Size()


@ow.op
def sorted_by(keys: ow.In = ow.i32[B, N], capacity: ow.Int = C):
    order, starts = ow.bucket_sort(lambda b, n: keys[b, n], (B, N), C)
    places, ends = ow.empty(ow.i32[B, N]), ow.empty(ow.i32[B, C + 1])
    for b, n in ow.grid(B, N):
        places[b, n] = order[b, n]
    for b, c in ow.grid(B, C + 1):
        ends[b, c] = starts[b, c]
    return places, ends


@ow.op
def histogram(bins: ow.InOut = ow.f32[C], x: ow.In = ow.f32[N]):
    for n in ow.span(N):
        with ow.when((x[n] >= 0) & ((at := ow.cast(ow.i32, x[n] * 4)) < C)):
            bins[at] -= x[n]


@pytest.mark.parametrize("capacity", [7, 1024, 70_000])
def test_the_sort_is_stable(any_form, capacity):
    keys = torch.randint(-1, capacity + 2, (2, 333 if any_form == "cpu" else 9001), dtype=torch.int32)
    keys[1, 20:200] = capacity - 1
    order, starts = sorted_by(keys.to(any_form), capacity)
    expected = keys.where((keys >= 0) & (keys < capacity), capacity).sort(stable=True)
    assert_exact(order, expected.indices)
    assert_exact(starts, torch.searchsorted(expected.values, torch.arange(capacity + 1).repeat(2, 1)))


def gradient_oracle(gradient, tokens, vocabulary):
    table = gradient.new_zeros(vocabulary, gradient.shape[2], dtype=torch.float64)
    return table.index_add_(0, tokens[tokens >= 0], gradient[tokens >= 0].double())


def test_an_embedding_gradient(any_form):
    gradient, tokens = integers(3, 50, 37, device=any_form), torch.randint(-1, 30, (3, 50), device=any_form)
    tokens[0], gradient[tokens < 0] = 29, torch.nan
    gradient[0] = 1
    with overriding(schedule="scatter"):
        assert_exact(embedding_gradient(gradient, tokens, 40), gradient_oracle(gradient, tokens, 40))


def test_the_same_bits_every_run(device):
    gradient, tokens = torch.randn(3, 2000, 37, device=device).bfloat16(), torch.randint(5, (3, 2000), device=device)
    first = embedding_gradient(gradient, tokens, 40)
    assert all(torch.equal(first, embedding_gradient(gradient, tokens, 40)) for _ in range(20))


def test_into_a_table_with_no_columns(any_form):
    with overriding(schedule="scatter"):
        check(histogram, *Case(histogram, N=100, C=6).arguments(any_form))


@pytest.mark.parametrize(
    "config", [GatherConfig(1, 2, 1, 1), GatherConfig(32, 1, 8, 1), GatherConfig(4, 4, 2, 1)], ids=named
)
def test_gpu_configs(device, config):
    gradient, tokens = integers(1, 70, 72, device=device), torch.randint(2, (1, 70), device=device)
    with forcing(gpu_forms=device == "cpu"), overriding(choice=Choice(0, ((1, config),))):
        assert_exact(embedding_gradient(gradient, tokens, 3), gradient_oracle(gradient, tokens, 3))


@pytest.mark.slow
def test_a_sweep_over_bodies(device, tmp_path):
    case = Case(BUILT_IN["bucket_sums"], Q=200, K=200, H=4, C=64, D=16)
    (outcome,) = tune.sweep(case, device, folder=tmp_path, width=1).outcomes
    assert outcome.finished and outcome.candidates > 1 and not outcome.dropped
