"""`loops` on rows: teams of every size, rows that stay in registers or pass by, odd widths, and fused neighbours."""

import pytest
import torch

import opweave as ow
import rows
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice
from opweave.schedules.loops.config import LoopsConfig
from opweave.testing import Case, check, forcing


def assert_like_torch(op, device, **sizes):
    names = {symbol.name for symbol in op._spec.sizes} | {variable.name for variable in op._spec.dtype_variables}
    given = Case(op, **{name: size for name, size in ({"F": "f16"} | sizes).items() if name in names}).arguments(device)
    is_float = [torch.is_tensor(one) and one.is_floating_point() for one in given]
    wanted = rows.IN_TORCH[op](*(one.double() if wide else one for one, wide in zip(given, is_float)))
    got = op(*given)
    torch.testing.assert_close((given[0] if got is None else got).double(), wanted.double(), rtol=4e-3, atol=4e-3)


def with_config(*fields):
    return overriding(choice=Choice(0, ((0, LoopsConfig(*fields)),)))


@pytest.mark.parametrize("op", rows.IN_TORCH, ids=lambda op: op.__name__)
def test_a_kernel_computes_what_torch_does(any_form, op):
    assert_like_torch(op, any_form, T=11, N=136, H=3, SLOTS=16)


@pytest.mark.parametrize("op", [rows.log_softmax, rows.add_and_norm, rows.biased], ids=lambda op: op.__name__)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_odd_widths(gpu_form, op, dtype):
    assert_like_torch(op, gpu_form, T=9, N=131, F=dtype)


@pytest.mark.parametrize(
    ("width", "config"), [(200, (64, 4, 8)), (1000, (32, 8, 2)), (1001, (32, 8, 8)), (4104, (64, 64, 8))], ids=str
)
def test_teams_and_rounds(gpu_form, width, config):
    with with_config(*config):
        assert_like_torch(rows.log_softmax, gpu_form, T=19, N=width)


@pytest.mark.parametrize("op", [rows.log_softmax, rows.add_and_norm, rows.centre_in_place], ids=lambda op: op.__name__)
@pytest.mark.parametrize(("width", "config"), [(5001, (128, 128, 8, 2)), (40000, (32, 32, 8, 8))], ids=str)
def test_a_cluster_shares_a_row(few_processors, op, width, config):
    with with_config(*config):
        assert_like_torch(op, few_processors, T=1100 if width < 10000 else 5, N=width)


@pytest.mark.parametrize("op", [rows.log_softmax, rows.logsumexp], ids=lambda op: op.__name__)
@pytest.mark.parametrize("tokens", [3, 300])
def test_rows_of_words(cuda, op, tokens):
    assert_like_torch(op, cuda, T=tokens, N=128256)


@pytest.mark.parametrize("op", [rows.smoothed, rows.rotate_pairs], ids=lambda op: op.__name__)
def test_a_thread_takes_several_rows(gpu_form, op):
    with with_config(64, 1, 8, 1, 4):
        assert_like_torch(op, gpu_form, T=11, N=104, H=3)


def test_an_online_sum_meets_infinities_and_nan(gpu_form):
    x = torch.randn(5, 1000, device=gpu_form)
    x[0, :900], x[1], x[2, 700], x[3, 5] = -torch.inf, -torch.inf, torch.nan, torch.inf
    with with_config(32, 8, 2):
        got = rows.logsumexp(x)
    top = x.amax(1)
    torch.testing.assert_close(got, top + (x - top[:, None]).exp().sum(1).log(), equal_nan=True)


def test_a_rows_bits_do_not_depend_on_its_batch(cuda):
    x = torch.randn(600, 9001, device=cuda)
    with overriding(batch_invariant=True):
        assert torch.equal(rows.log_softmax(x)[597:], rows.log_softmax(x[597:].clone()))


def test_a_broken_promise_gives_one_of_the_rows(cuda):
    x, cache = torch.arange(1.0, 4, device=cuda)[:, None].repeat(1, 64), torch.zeros(3, 64, device=cuda)
    rows.placed(cache, x, torch.tensor([1, 1, 7], device=cuda))
    assert not cache[::2].any() and set(cache[1].tolist()) <= {1, 2}


def test_the_evaluator_knows_the_copies_of_an_update_in_place(cpu):
    with forcing(gpu_forms=True):
        check(rows.rotate_halves, *Case(rows.rotate_halves, T=3, H=2).arguments(cpu))


def test_a_division_by_a_constant_is_rounded_correctly(device):
    divisors = 3.0, 127.0, 448.0, -0.1, 2 - 2**-23

    @ow.op
    def quotients(x: ow.In = ow.f32[rows.T]):
        y = ow.empty(ow.f32[len(divisors), rows.T])
        for at, divisor in enumerate(divisors):
            for t in ow.span(rows.T):
                y[at, t] = x[t] / divisor
        return y

    x = torch.cat([torch.randn(2**18) * 1e3, torch.tensor([0, -0.0, torch.inf, -torch.inf, 3e38, 1e-25, 448])])
    wanted = (x.double() / torch.tensor(divisors).double()[:, None]).float()
    assert torch.equal(quotients(x.to(device)).cpu().view(torch.int32), wanted.view(torch.int32))
