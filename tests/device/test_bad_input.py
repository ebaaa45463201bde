"""Bad input raises before anything is written; on a GPU, a bad value's work is skipped."""

import pytest
import torch

from helpers import add_lora_oracle, assert_exact, indices, integers, lora_inputs, sgemm_b_oracle, shrink_oracle
from opweave import ArgumentError, BadValueError, lora
from opweave.runtime.call import Call

GOOD = {"weight_indices": [0, 1], "seg_len_tensor": [3, 5], "lora_ranks": [8, 4, 16, 0], "slice_offsets": [0, 128, 256]}
BAD = [
    ("weight_indices", [0, 4], r"weight_indices\[1\] is 4, expected a value from -1 to 3", {"seg_len_tensor": [3, 0]}),
    ("weight_indices", [-2, 1], r"weight_indices\[0\] is -2", {"lora_ranks": [0, 4, 0, 0]}),
    ("weight_indices", [0, 2**32], r"weight_indices\[1\] is 4294967296", {"seg_len_tensor": [3, 0]}),
    ("weight_indices", [0, 2], r"inputs: the index .* reaches 16, and axis 1 has size 16", None),
    ("seg_len_tensor", [3, 6], "seg_len_tensor sums to 9, expected at most 8", {"seg_len_tensor": [3, 0]}),
    ("seg_len_tensor", [3, -1], r"seg_len_tensor\[1\] is -1", {"seg_len_tensor": [3, 0]}),
    (
        "lora_ranks",
        [8, 17, 0, 0],
        r"lora_ranks\[1\] is 17, expected a value from 0 to 16",
        {"lora_ranks": [8, 0, 0, 0]},
    ),
    ("slice_offsets", [0, 128, 64], "slice_offsets falls from 128 to 64", {"slice_offsets": [0, 128]}),
    ("slice_offsets", [0, 128, 257], r"slice_offsets\[2\] is 257", {"slice_offsets": [0, 128]}),
]


def metadata(device, **changes):
    return {name: indices(values, device, torch.int64) for name, values in (GOOD | changes).items()}


@pytest.fixture
def unchecked(monkeypatch):
    """Lets bad values reach the kernels on the CPU, as they do on a GPU."""
    monkeypatch.setattr(Call, "_check_data", lambda *_: None)


@pytest.mark.parametrize(("name", "values", "message", "_"), BAD)
def test_a_bad_value_raises(device, monkeypatch, name, values, message, _):
    if device == "cuda":
        monkeypatch.setenv("OPWEAVE_CHECK", "1")
    y, _, _, b = lora_inputs(device)
    before = y.clone()
    with pytest.raises(BadValueError, match=f"sgemm_lora_b_fwd: {message}"):
        lora.sgemm_lora_b_fwd(integers(8, 16, device=device), b, **metadata(device, **{name: values}), base_output=y)
    assert torch.equal(y, before)


def test_a_kernel_skips_the_work_of_a_bad_value(scheduled, unchecked):
    y, _, _, b = lora_inputs(scheduled)
    h = integers(8, 16, device=scheduled)
    for name, values, _, remaining in BAD:
        if remaining:
            expected = sgemm_b_oracle(h, b, *metadata("cpu", **remaining).values(), y)
        else:  # only the second slice of the second segment lies outside the inputs
            expected = sgemm_b_oracle(h, b, *metadata("cpu", seg_len_tensor=[3, 0]).values(), y)
            expected[3:, :128] += h[3:].cpu().double() @ b[2, :128].cpu().double().T
        got = lora.sgemm_lora_b_fwd(h, b, **metadata(scheduled, **{name: values}), base_output=y.clone())
        assert_exact(got, expected)


@pytest.mark.parametrize("routed", [False, True])
def test_a_kernel_skips_a_row_with_a_bad_index(any_form, unchecked, routed):
    y, x, a, b = lora_inputs(any_form)
    slots = indices([0, 4, -1, -7, 2**31 - 1, 3, -2, 1], any_form)
    is_bad, plan = (slots < -1) | (slots > 3), lora.route(slots, 4) if routed else slots
    expected = add_lora_oracle(y, x, a, b, slots.where(~is_bad, -1))
    lora.add_lora(y, x, a, b, plan)
    assert_exact(y, expected)
    h = x.new_full((8, 16), 5)
    lora.bgmv_shrink(x, a, h, plan)
    assert_exact(h, shrink_oracle(x, a, h, slots.where(~is_bad, -1), 1).where(~is_bad.cpu()[:, None], 5))


def test_a_failed_update_leaves_the_plan_as_it_was(cpu):
    y, x, a, b = lora_inputs(cpu)
    slots = indices([0, 1, 2, 3] * 2)
    plan, expected = lora.route(slots, 4), add_lora_oracle(y, x, a, b, slots)
    with pytest.raises(BadValueError, match=r"indices\[1\] is 4"):
        plan.update(indices([0, 4]))
    lora.add_lora(y, x, a, b, plan)
    assert_exact(y, expected)


def test_a_stale_plan(device):
    y, x, a, b = lora_inputs(device, tokens=3)
    plan, before = lora.route(indices([0] * 3, device), 4, 830), y.clone()
    lora.add_lora(y.clone(), x, a, b, plan)
    plan.update(indices([0] * 830, device))
    with pytest.raises(ArgumentError, match="plan holds 830 rows, expected T = 3"):
        lora.add_lora(y, x, a, b, plan)
    assert torch.equal(y, before)


def test_overlap_is_refused_and_mere_neighbours_are_not(device):
    _, _, a, b = lora_inputs(device)
    both, slots = integers(8, 512, device=device), indices([0, 1, 2, 3] * 2, device)
    expected = add_lora_oracle(both[:, 256:], both[:, :256], a, b, slots)
    lora.add_lora(both[:, 256:], both[:, :256], a, b, slots)
    assert_exact(both[:, 256:], expected)
    before = both.clone()
    with pytest.raises(ArgumentError, match="y is written and overlaps x"):
        lora.add_lora(both[:, 248:504], both[:, :256], a, b, slots)
    with pytest.raises(ArgumentError, match=r"y is written and has strides \(0, 1\)"):
        lora.add_lora(both[:1, 256:].expand(8, 256), both[:, :256], a, b, slots)
    assert torch.equal(both, before)


def test_tensors_on_two_devices(cuda):
    y, x, a, b = lora_inputs(cuda)
    with pytest.raises(ArgumentError, match=r"plan is on cpu, expected cuda:0 \(from y\)"):
        lora.add_lora(y, x, a, b, indices([0] * 8))


def test_a_negated_view_is_refused_even_after_a_plain_one(device):
    pairs = torch.ones(2, 8, dtype=torch.complex64, device=device)
    rest = torch.ones(1, 4, 8, device=device), torch.zeros(2, 4, device=device), indices([0, 0], device)
    lora.bgmv_shrink(pairs.imag, *rest)
    with pytest.raises(ArgumentError, match=r"inputs is .*a negated view"):
        lora.bgmv_shrink(pairs.conj().imag, *rest)
