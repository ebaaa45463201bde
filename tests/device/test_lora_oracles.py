"""Each function against an oracle of its own, on each schedule. The data are small integers, so results are exact."""

import pytest
import torch

from helpers import (
    add_lora_oracle,
    assert_exact,
    expand_oracle,
    indices,
    integers,
    sgemm_a_oracle,
    sgemm_b_oracle,
    shrink_oracle,
)
from opweave import lora

TOKENS, SLOTS = 90, 5
LENGTHS, SEQUENCE_SLOTS = [3, 0, 70, 1, 10, 6], [4, 1, 0, -1, 4, 2]


def sequences(device):
    lengths, slots = indices(LENGTHS, device), indices(SEQUENCE_SLOTS, device, torch.int64)
    return (lengths.cumsum(0) - lengths, lengths, slots, len(LENGTHS), max(LENGTHS), TOKENS), slots.repeat_interleave(
        lengths
    )


@pytest.mark.parametrize("pool", ["plain", "tuples"])
def test_add_lora(scheduled, pool):
    slices, slots = (
        (72, 8, 40) if pool == "plain" else (33, 0, 87),
        torch.randint(-1, SLOTS, (TOKENS,), device=scheduled),
    )
    y, x, a, b = (
        integers(*shape, device=scheduled)
        for shape in ((TOKENS, 120), (TOKENS, 328), (SLOTS, 72, 328), (SLOTS, 120, 24))
    )
    if pool == "plain":
        expected = add_lora_oracle(y, x, a, b, slots, slices)
        lora.add_lora(y, x, a, b, lora.route(slots, SLOTS), slices=slices)
    else:
        ranks, scales = (
            torch.randint(0, 25, (SLOTS, 3), device=scheduled),
            torch.tensor([1, 2, -1, 1, 2.0], device=scheduled),
        )
        expected = add_lora_oracle(y, x, a, b, slots, slices, ranks, scales)
        rank_major = [part.mT.contiguous().mT.unsqueeze(1) for part in b.split(slices, 1)]
        lora.add_lora(y, x, a.split(24, 1), rank_major, slots, ranks=ranks, scales=scales)
    assert_exact(y, expected)


@pytest.mark.parametrize("by", ["token", "sequence"])
def test_shrink(scheduled, by):
    tail, slots = sequences(scheduled)
    x, a = (
        integers(TOKENS, 301, device=scheduled, dtype=torch.float16),
        integers(SLOTS, 20, 301, device=scheduled, dtype=torch.float16),
    )
    out = torch.full((TOKENS, 24), 7.0, device=scheduled)
    expected = shrink_oracle(x, a, out, slots, 0.5)
    if by == "token":
        lora.bgmv_shrink(x, a.unsqueeze(1), out, slots, 0.5)
    else:
        lora.sgmv_shrink(x, a, out, *tail, 0.5)
    assert_exact(out, expected)


@pytest.mark.parametrize("function", ["bgmv_expand", "bgmv_expand_slice", "sgmv_expand", "sgmv_expand_slice"])
def test_expand(scheduled, function):
    tail, slots = sequences(scheduled)
    is_slice, by_token = function.endswith("slice"), function.startswith("bgmv")
    h, b = integers(TOKENS, 16, device=scheduled, dtype=torch.float32), integers(SLOTS, 100, 16, device=scheduled)
    out = integers(TOKENS, 136 if is_slice else 96, device=scheduled)
    expected = expand_oracle(h, b, out, slots, 24 * is_slice, add=by_token)  # each function's default
    getattr(lora, function)(h, b, out, *([slots] if by_token else tail), *(24, 100) * is_slice)
    assert_exact(out, expected)


def test_sgemm_pair(scheduled):
    slots, lengths, ranks = indices([4, 1, 0, 3, 4, 2]), indices([3, 0, 70, 1, 10, 4]), indices([16, 8, 5, 0, 8])
    scales, offsets = torch.tensor([1, 2, -1, 1, 2.0]), indices([0, 40, 43, 100])
    x, a, b, y = (
        integers(*shape, device=scheduled)
        for shape in ((TOKENS, 264), (SLOTS, 48, 264), (SLOTS, 104, 16), (TOKENS, 112))
    )
    h = lora.sgemm_lora_a_fwd(x, a, slots, lengths, ranks, scales, 3)
    assert_exact(h, sgemm_a_oracle(x, a, slots, lengths, ranks, scales, 3))
    expected = sgemm_b_oracle(h, b, slots, lengths, ranks, offsets, y)
    assert lora.sgemm_lora_b_fwd(h, b, slots, lengths, ranks, offsets, y) is y
    assert_exact(y, expected)


def test_sgemm_b_makes_its_output_and_takes_a_narrow_input(device):
    slots, lengths, ranks, offsets = (indices(values, device) for values in ([1, 0], [2, 3], [4, 2, 16], [0, 8, 24]))
    h, b = integers(5, 8, device=device), integers(3, 32, 16, device=device)
    expected = sgemm_b_oracle(h, b, slots, lengths, ranks, offsets, torch.zeros(5, 24))
    assert_exact(lora.sgemm_lora_b_fwd(h, b, slots, lengths, ranks, offsets), expected)


def test_sgemm_with_empty_weights(device):
    x, empty, base = integers(5, 8, device=device), integers(0, 0, 8, device=device), integers(5, 24, device=device)
    metadata, before = [indices(values) for values in ([0], [5], [0])], base.clone()
    assert lora.sgemm_lora_a_fwd(x, empty, *metadata, torch.ones(1)).shape == (5, 0)
    assert lora.sgemm_lora_b_fwd(x, empty, *metadata, indices([0, 24]), base) is base
    assert_exact(base, before)
    assert_exact(lora.sgemm_lora_b_fwd(x, empty, *metadata, indices([0, 24])), torch.zeros(5, 24))


@pytest.mark.parametrize(("rows", "slots"), [(1, [2]), (1, [0, 2, -1, 1]), (4, [1])])
def test_expand_broadcasts_one_row(device, rows, slots):
    h, b, out = integers(rows, 16, device=device), integers(3, 40, 16, device=device), integers(4, 48, device=device)
    slots = indices(slots, device)
    expected = expand_oracle(h.expand(4, 16), b, out, slots.expand(4), 0, add=True)
    lora.bgmv_expand(h, b, out, slots)
    assert_exact(out, expected)


def test_shrink_takes_either_name_for_its_weights(device):
    x, a, slots = integers(2, 16, device=device), integers(1, 8, 16, device=device), indices([0, 0], device)
    for name in ("lora_a_weights", "lora_b_weights"):
        out = integers(2, 8, device=device)
        lora.bgmv_shrink(inputs=x, output_tensor=out, lora_indices_tensor=slots, **{name: a})
        assert_exact(out, shrink_oracle(x, a, out, slots, 1))
