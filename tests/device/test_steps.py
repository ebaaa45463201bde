"""`steps`: in order, as a scan and in parts, against torch and plain Python."""

import functools
import itertools

import pytest
import torch

import opweave as ow
import recurring
from helpers import assert_exact, indices, integers
from opweave.bench.gallery_workload import specs
from opweave.runtime.op import current_overrides, overriding, program_for, target_on
from opweave.schedules.choices import Choice
from opweave.schedules.steps.config import StepsConfig
from opweave.testing import Case, check, fuzz

# Threads, team, width, steps ahead and parts.
SCANS = [(32, 1, 4, 1, 4), (32, 4, 2, 1, 1), (32, 32, 8, 1, 1), (128, 128, 4, 1, 1), (64, 64, 2, 1, 8)]


def configured(op, arguments, *fields):
    program = program_for(op, arguments, target_on(arguments[0].device, current_overrides()), current_overrides())
    (number,) = (kernel.number for kernel in program.kernels if kernel.schedule == "steps" and kernel.options)
    return overriding(choice=Choice(0, ((number, StepsConfig(*fields)),)))


def arguments_of(op, device, **sizes):
    names = {symbol.name for symbol in op._spec.sizes} | {variable.name for variable in op._spec.dtype_variables}
    return Case(op, **{name: size for name, size in ({"F": "f32"} | sizes).items() if name in names}).arguments(device)


def assert_like_torch(op, given):
    wanted = recurring.IN_TORCH[op](*(one.cpu().double() if one.is_floating_point() else one.cpu() for one in given))
    got = op(*given)
    got = given[0] if got is None else got[0] if isinstance(got, tuple) else got
    torch.testing.assert_close(got.cpu().double(), wanted.double(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("op", recurring.IN_TORCH, ids=lambda op: op.__name__)
def test_a_recurrence_computes_what_torch_does(any_form, op):
    assert_like_torch(op, arguments_of(op, any_form))


@pytest.mark.parametrize("op", recurring.IN_TORCH, ids=lambda op: op.__name__)
def test_the_evaluator_runs_it_too(cpu, op):
    check(op, *arguments_of(op, cpu, S=20))


@pytest.mark.parametrize("length", [1, 4, 65, 129, 100_000])
def test_a_linear_recurrence_with_a_zero_among_its_factors(any_form, length):
    a, x = 1 - torch.rand(2, length) / 8, torch.randn(2, length)
    a[:, length // 2] = 0
    got = recurring.linear(a.to(any_form), x.to(any_form))
    torch.testing.assert_close(got.cpu().double(), recurring.linear_in_python(a, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("config", SCANS, ids=str)
@pytest.mark.parametrize(
    "op",
    [recurring.first_apart, recurring.in_place, recurring.returns, recurring.exclusive],
    ids=lambda op: op.__name__,
)
def test_scans_and_parts(gpu_form, op, config):
    given = arguments_of(op, gpu_form, S=1101)
    with configured(op, given, *config):
        assert_like_torch(op, given)


@pytest.mark.parametrize(
    "config", [(32, 1, 4, 2, 1), (32, 4, 2, 4, 4), (32, 16, 1, 8, 2), (128, 4, 2, 2, 1, 1, 32)], ids=str
)
def test_a_team_shares_a_vector_of_states(gpu_form, config):
    given = arguments_of(recurring.every_state, gpu_form, N=13, S=37)
    with configured(recurring.every_state, given, *config):
        assert_like_torch(recurring.every_state, given)


@pytest.mark.parametrize("config", [(32, 4, 2, 2, 1, 2), (32, 8, 2, 1, 1, 4), (32, 1, 4, 1, 2, 4)], ids=str)
def test_a_team_takes_several_points(gpu_form, config):
    given = arguments_of(recurring.every_state, gpu_form, D=12, N=13, S=37)
    with configured(recurring.every_state, given, *config):
        assert_like_torch(recurring.every_state, given)


@pytest.mark.parametrize("config", SCANS[::2], ids=str)
def test_factors_whose_product_overflows_leave_a_zero_state_alone(gpu_form, config):
    a, x = torch.full((2, 1000), 4.0, device=gpu_form), torch.zeros(2, 1000, device=gpu_form)
    a[1, 1], x[1, 0], x[0, 990], a[0, 995] = 0, 1, 1, torch.nan
    with configured(recurring.linear, (a, x), *config):
        assert_exact(recurring.linear(a, x), recurring.linear_in_python(a, x))


@pytest.mark.parametrize("config", SCANS[::2], ids=str)
def test_a_reset_forgets_a_nan(gpu_form, config):
    reward, done = torch.zeros(1, 700, device=gpu_form), torch.zeros(1, 700, dtype=torch.bool, device=gpu_form)
    reward[0, 650], done[0, 600] = torch.nan, True
    with configured(recurring.returns, (reward, done), *config):
        assert recurring.returns(reward, done)[0].isnan().nonzero().flatten().tolist() == [*range(601, 651)]


def test_a_scan_gives_the_same_bits_every_run(gpu_form):
    x = torch.randn(1, 40_000, device=gpu_form)
    first = recurring.steps_outside(x)
    assert all(torch.equal(recurring.steps_outside(x), first) for _ in range(3))


def test_a_rows_bits_do_not_depend_on_its_batch(gpu_form):
    x = torch.randn(300 if gpu_form == "cuda" else 9, 9001, device=gpu_form)
    with ow.batch_invariant():
        assert torch.equal(recurring.first_apart(x)[7:8], recurring.first_apart(x[7:8].clone()))


def test_an_empty_loop_leaves_its_states(any_form):
    starts, total = recurring.exclusive(indices([], any_form))
    assert starts.shape == (0,) and total.tolist() == [0]
    given = Case(specs()["gated_delta_rule"], B=2, S=0, H=2, K=16, V=8).arguments(any_form)
    before = given[-1].clone()
    assert specs()["gated_delta_rule"](*given).shape == (2, 0, 2, 8) and torch.equal(given[-1], before)


def test_nested_steps(any_form):
    @functools.cache
    def distance(a, b):
        if not (a and b):
            return len(a) + len(b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    a, b = torch.randint(3, (40, 5), dtype=torch.int32), torch.randint(3, (40, 7), dtype=torch.int32)
    got = recurring.edit_distance(a.to(any_form), b.to(any_form))
    assert got.tolist() == [distance(tuple(one), tuple(other)) for one, other in zip(a.tolist(), b.tolist())]


def test_sequences_of_different_lengths_with_their_states_in_a_pool(any_form):
    starts, slots = [0, 9, 9, 12, 20], [3, 0, -1, 1]
    x, pool = integers(21, 5, dtype=torch.float32), integers(4, 5, dtype=torch.float32)
    wanted, after = torch.zeros(21, 5), pool.clone()
    for slot, ends in zip(slots, itertools.pairwise(starts)):
        for s in range(*ends) if slot >= 0 else ():
            wanted[s] = after[slot] = after[slot] / 2 + x[s]
    pool = pool.to(any_form)
    assert_exact(recurring.pooled(x.to(any_form), indices(starts, any_form), indices(slots, any_form), pool), wanted)
    assert_exact(pool, after)


def test_of_points_that_store_to_one_element_the_last_wins(any_form):
    @ow.op
    def overwritten(at: ow.In = ow.index(recurring.N)[recurring.T, recurring.S], y: ow.InOut = ow.i32[recurring.N]):
        for t in ow.span(recurring.T):
            for s in ow.steps(recurring.S):
                y[at[t, s]] = 10 * t + s

    y = indices([-1] * 4, any_form)
    overwritten(indices([[0, 1, 2], [2, 2, 0]], any_form), y)
    assert y.tolist() == [12, 1, 11, -1]


@pytest.mark.parametrize("name", ["selective_scan", "gated_delta_rule"])
def test_the_examples_at_awkward_sizes(gpu_form, name):
    sizes = {"D": 10, "N": 12} if name == "selective_scan" else {"H": 2, "K": 40, "V": 6}
    given = Case(specs()[name], B=2, S=5, F="f16", **sizes).arguments(gpu_form)
    check(specs()[name], *(one / 4 for one in given))


def test_states_that_lie_along_the_points_in_decode(gpu_form):
    given = Case(specs()["gated_delta_rule"], B=3, S=2, H=1, K=128, V=20).arguments(gpu_form)
    with configured(specs()["gated_delta_rule"], given, 128, 4, 8, 1, 1, 1, 32):
        check(specs()["gated_delta_rule"], *(one / 4 for one in given))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cumsum", "selective_scan", "gated_delta_rule", "router", "sample"])
def test_the_fuzzer_draws_the_examples(device, name):
    fuzz(specs()[name], device, variants=2, gpu_forms=device == "cpu", shrink=False)
