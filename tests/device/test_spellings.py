"""What the passes make of a spec computes what torch does, and a slow call warns."""

import warnings

import pytest
import torch

import opweave as ow
import spellings
from helpers import integers
from opweave.bench.gallery_workload import specs
from opweave.testing import Case

SIZES = {"B": 3, "S": 5, "T": 37, "K": 272, "N": 24, "H": 3, "D": 64, "G": 48}


@pytest.mark.parametrize("op", spellings.IN_TORCH, ids=lambda op: op.__name__)
def test_a_spelling_computes_what_torch_does(any_form, op):
    sizes = {symbol.name: SIZES[symbol.name] for symbol in op._spec.sizes}
    arguments = Case(op, F="f16", **sizes).arguments(any_form, integers=True)
    got = op(*arguments)
    wanted = spellings.IN_TORCH[op](*(one.double() if torch.is_tensor(one) else one for one in arguments))
    assert torch.equal((torch.stack(got) if isinstance(got, tuple) else got).double(), wanted)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, -1:],
        lambda x: x[:1],
        lambda x: x[:, 1:4],
        lambda x: x.transpose(0, 1),
        lambda x: x[:1].expand(2, -1, -1),
    ],
    ids=["last token", "one sequence", "some tokens", "time first", "expanded"],
)
def test_sequences_at_any_strides(device, view):
    x, w = view(integers(3, 5, 64, device=device)), integers(24, 64, device=device)
    assert torch.equal(spellings.on_sequences(x, w).double(), x.double() @ w.double().T)


@pytest.mark.parametrize("slots", [[4, -1, 0, 2, 1], [4, 1, -1, 4, 4], []], ids=["apart", "repeated", "none"])
def test_rows_that_meet_go_in_order(any_form, slots):
    x, at = integers(len(slots), 32, device=any_form).float(), torch.tensor(slots, device=any_form).long()
    last, mean, wanted_last, wanted_mean = torch.ones(4, 6, 32, device=any_form)
    spellings.append(x, at, last)
    spellings.moving_average(x, at, mean)
    for row, slot in zip(x, slots):
        if slot >= 0:
            wanted_last[slot], wanted_mean[slot] = row, (wanted_mean[slot] + row) / 2
    assert torch.equal(last, wanted_last)
    assert torch.equal(mean, wanted_mean)


@pytest.mark.parametrize("shape", [(64, 96), (37, 40), (1, 33)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_transpose_of_any_shape(any_form, shape, dtype):
    x = torch.randn(shape, device=any_form).to(dtype)
    assert torch.equal(specs()["transpose"](x), x.T)


def test_a_bad_slot_costs_no_other_row_its_store(cuda):
    x, cache = torch.arange(1.0, 5, device=cuda)[:, None].repeat(1, 32), torch.zeros(3, 32, device=cuda)
    spellings.append(x, torch.tensor([2, 0, 99, -7], device=cuda), cache)
    assert cache[:, 0].tolist() == [2, 0, 1]


def test_a_slow_call_warns_once_and_strict_refuses_it(device, monkeypatch):
    T, K = ow.Size(runtime=True), ow.Size()

    @ow.op
    def in_place(x: ow.In = ow.f32[T, K], at: ow.In = ow.i64[T], y: ow.InOut = ow.f32[T, K]):
        for t, k in ow.grid(T, K):
            y[t, k] = ow.amax(x[t, j] for j in ow.span(K)) + ow.amax(x[at[u], k] for u in ow.span(T))

    def call(tokens):
        x, y = torch.ones(2, tokens, 512, device=device)
        in_place(x, torch.zeros(tokens, device=device).long(), y)
        return y

    with warnings.catch_warnings(action="error"), ow.strict():
        call(4)
    with pytest.warns(ow.SlowKernelWarning, match="(?s)in_place is slow.*again for each t.*ow.amax"):
        assert call(600).eq(2).all()
    with warnings.catch_warnings(action="error"):
        call(601)
    with ow.strict(), pytest.raises(ow.ScheduleError, match="in_place is slow"):
        call(600)
    monkeypatch.setenv("OPWEAVE_STRICT", "1")
    with pytest.raises(ow.ScheduleError, match="in_place is slow"):
        call(602)
