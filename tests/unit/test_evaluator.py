import pytest
import torch

from helpers import add_lora_oracle, indices, lora_inputs
from opweave.ops import BUILT_IN
from opweave.testing import MismatchError, evaluate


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
