import pytest
import torch

import opweave as ow
from helpers import add_lora_oracle, indices, lora_inputs
from opweave.ops.built_in import BUILT_IN
from opweave.testing import Case, MismatchError, evaluate


def test_a_librarys_product_may_be_rounded_before_it_is_added():
    size = ow.Size()

    @ow.op
    def added(y: ow.InOut = ow.bf16[1, 1], x: ow.In = ow.bf16[1, size], w: ow.In = ow.bf16[1, size]):
        for t, n in ow.grid(1, 1):
            y[t, n] += ow.library(ow.sum(x[t, k] * w[n, k] for k in ow.span(size)))

    y, x, w = (torch.tensor([values]).bfloat16() for values in ([-256], [256, 1], [1, 1]))
    expected = evaluate(added, y, x, w)["y"]
    expected.assert_matches(torch.zeros(1, 1))  # 257 rounds to 256
    with pytest.raises(MismatchError):
        expected.assert_matches(torch.full((1, 1), -1.0))


def test_small_integers_have_no_slack():
    y, x, a, b = lora_inputs("cpu")
    slots = indices([0, -1, 3, 3, 1, 2, -1, 0])
    before = y.clone()
    expected = evaluate(BUILT_IN["add_lora"], y, x, a, b, slots, (256,))["y"]
    assert torch.equal(expected.value, add_lora_oracle(y, x, a, b, slots))
    assert not expected.bound.any()
    assert torch.equal(y, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_bound_admits_rounding_but_not_a_dropped_element(dtype):
    x, a = torch.rand(4, 2049).to(dtype), torch.rand(1, 32, 2049).to(dtype)
    (expected,) = evaluate(BUILT_IN["bgmv_shrink"], x, a, torch.zeros(4, 32), indices([0] * 4)).values()
    assert expected.assert_matches(x.float() @ a[0].float().T) <= 1
    with pytest.raises(MismatchError, match="elements are wrong"):
        expected.assert_matches(x[:, :-1].float() @ a[0, :, :-1].float().T)


def test_nan_matches_only_nan():
    x, a = torch.tensor([[torch.nan], [1.0]]), torch.ones(1, 1, 1)
    (expected,) = evaluate(BUILT_IN["bgmv_shrink"], x, a, torch.zeros(2, 1), indices([0, 0])).values()
    expected.assert_matches(x)
    for wrong in (torch.ones(2, 1), torch.full((2, 1), torch.nan)):
        with pytest.raises(MismatchError):
            expected.assert_matches(wrong)


def test_an_overflow_on_the_way_widens_the_bound():
    size = ow.Size()

    @ow.op
    def silu(x: ow.In = ow.f32[size]) -> ow.Out:
        out = ow.empty(ow.f32[size])
        for n in ow.span(size):
            out[n] = x[n] * ow.sigmoid(x[n])
        return out

    x = torch.tensor([-90.0, 1.0])
    expected = evaluate(silu, x)["out"]
    expected.assert_matches(x * (1 / (1 + torch.exp(-x))))
    assert expected.bound[1] < 1e-5


def test_poison_goes_only_where_the_spec_does_not_read():
    _, x, a, _, slots, _, ranks, _ = Case(BUILT_IN["add_lora"], T=3, K=8, N=6, plan="bare", ranks="given").arguments(
        poison=True
    )
    used = torch.zeros(8, 3, 16, dtype=torch.bool)
    for slot in set(slots.tolist()) - {-1}:
        used[slot] = torch.arange(16) < ranks[slot, :, None]
    assert torch.equal(a.isnan(), ~used.view(8, 48, 1).expand_as(a))
    assert torch.equal(x.isnan().all(1), (slots == -1) | (ranks[slots].sum(1) == 0))


def test_zero_times_what_may_have_overflowed_has_no_bound():
    @ow.op
    def cubed(x: ow.In = ow.f32[2], scale: ow.In = ow.f32[2]):
        y = ow.empty(ow.f32[2])
        for i in ow.span(2):
            y[i] = x[i] * x[i] * x[i] * scale[i]
        return y

    assert evaluate(cubed, torch.tensor([1e20, 3]), torch.zeros(2))["y"].bound.tolist() == [torch.inf, 0]
