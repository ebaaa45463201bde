"""Inputs that have broken other LoRA kernels."""

import threading

import pytest
import torch

from helpers import (
    add_lora_oracle,
    assert_exact,
    expand_oracle,
    indices,
    integers,
    lora_inputs,
    sgemm_a_oracle,
    sgemm_b_oracle,
    shrink_oracle,
)
from opweave import lora


def checked_add_lora(y, x, a, b, slots, **options):
    expected = add_lora_oracle(y, x, a, b, slots, **options)
    lora.add_lora(y, x, a, b, lora.route(slots, len(a)), **options)
    assert_exact(y, expected)


@pytest.mark.parametrize("far", range(4), ids=["y", "x", "a", "b"])
def test_offsets_past_32_bits(device, far):
    tensors = lora_inputs(device, tokens=3, slots=3)
    tensor = tensors[far]
    # Pages that are never touched take no memory on the CPU.
    storage = tensor.new_empty(2**31 + tensor[0].numel())
    tensors[far] = storage.as_strided(tensor.shape, (2**30, *tensor.stride()[1:])).copy_(tensor)
    checked_add_lora(*tensors, indices([2, 0, 1], device))


@pytest.mark.parametrize("add_inputs", [True, False])
def test_rows_without_an_adapter_keep_their_bits(any_form, add_inputs):
    h, b, slots = (
        integers(4, 16, device=any_form),
        integers(1, 256, 16, device=any_form),
        indices([0, -1, 0, -1], any_form),
    )
    y = integers(4, 256, device=any_form)
    y[1], y[3], h[1] = -0.0, torch.nan, torch.nan
    before, expected = y.clone(), expand_oracle(h, b, y, slots, 0, add_inputs)
    lora.bgmv_expand(h, b, y, slots, add_inputs)
    assert_exact(y, expected)
    assert torch.equal(y[1::2].view(torch.int16), before[1::2].view(torch.int16))


@pytest.mark.parametrize("lengths", [[3, 0, 2], [0, 0, 0]])
def test_rank_zero(any_form, lengths):
    y, x, a, b = lora_inputs(any_form, tokens=sum(lengths), slots=2)
    a[0], b[0], a[1, 8:], b[1, :, 8:] = torch.nan, torch.nan, torch.nan, torch.nan
    slots, lengths, ranks, offsets = (indices(values, any_form) for values in ([0, 1, 1], lengths, [0, 8], [0, 256]))
    scales = torch.tensor([torch.nan, 1], device=any_form)
    h = lora.sgemm_lora_a_fwd(x, a, slots, lengths, ranks, scales)
    assert_exact(h, sgemm_a_oracle(x, a, slots, lengths, ranks, scales, 1))
    expected = sgemm_b_oracle(h, b, slots, lengths, ranks, offsets, y)
    assert_exact(lora.sgemm_lora_b_fwd(h, b, slots, lengths, ranks, offsets, y.clone()), expected)
    checked_add_lora(y, x, a, b, slots.repeat_interleave(lengths), ranks=ranks, scales=scales)
    assert_exact(y, expected)


@pytest.mark.slow
@pytest.mark.parametrize("width", [2, 7, 2049, 3424])
def test_the_last_column_of_an_odd_width_counts(any_form, width):
    x, a = torch.zeros(3, width, device=any_form).bfloat16(), torch.ones(4, 16, width, device=any_form).bfloat16()
    x[:, -1], out = 3, x.new_zeros(3, 16)
    lora.bgmv_shrink(x, a, out, indices([3, 0, 3], any_form))
    assert_exact(out, torch.full((3, 16), 3))


def test_the_same_call_gives_the_same_bits(device):
    x, a, b = (torch.randn(shape, device=device).bfloat16() for shape in ((1, 8192), (1, 32, 8192), (1, 256, 32)))
    plan, results = lora.route(indices([0], device), 1), x.new_zeros(200, 1, 256)
    for y in results:
        lora.add_lora(y, x, a, b, plan)
    assert results[0].abs().sum() > 0
    assert torch.equal(results, results[:1].expand_as(results))


def test_views_and_their_guards(any_form):
    y, x, a, b = lora_inputs(any_form)
    wide_x, wide_y = x.new_full((8, 512), torch.nan), y.new_full((16, 600), torch.nan)
    view = wide_y[::2, 5:517:2].copy_(y)
    checked_add_lora(view, wide_x[:, 1:257].copy_(x), a, b, indices([0, 1, 2, 3, -1, 0, 1, 2], any_form))
    assert int(wide_y.isnan().sum()) == wide_y.numel() - view.numel()


def test_a_nan_stays_in_its_row(any_form):
    y, x, a, b = lora_inputs(any_form)
    x[2], a[3] = torch.nan, torch.nan
    checked_add_lora(y, x, a, b, indices([0, 0, 0, 3, 1, 1, 0, 2], any_form))
    assert y.isnan().any(1).tolist() == [row in (2, 3) for row in range(8)]


@pytest.mark.slow
def test_dtype_alignment_and_offset_each_get_their_own_kernel(device):
    slots = indices([0, 1], device)
    for dtype, start, offset in (
        (torch.bfloat16, 0, 0),
        (torch.float16, 0, 0),
        (torch.float16, 1, 0),
        (torch.float16, 1, 16),
    ):
        h, b = integers(2, 16, device=device, dtype=dtype), integers(2, 32, 16, device=device, dtype=dtype)
        y = integers(2 * 64 + 1, device=device, dtype=dtype)[start : start + 128].view(2, 64)
        expected = expand_oracle(h, b, y, slots, offset, add=True)
        lora.bgmv_expand_slice(h, b, y, slots, offset, 32)
        assert_exact(y, expected)


def test_a_slot_is_reused_by_a_smaller_adapter(device):
    slices, slots = (128, 64, 64), indices([1] * 8, device)
    y, x, _, b = lora_inputs(device)
    a, ranks = integers(4, 48, 256, device=device), torch.full((4, 3), 16, device=device)
    checked_add_lora(y.clone(), x, a, b, slots, slices=slices, ranks=ranks)
    ranks[1], before = indices([4, 0, 0]), y.clone()
    checked_add_lora(y, x, a, b, slots, slices=slices, ranks=ranks)
    assert torch.equal(y[:, 128:], before[:, 128:])


@pytest.mark.parametrize("lengths", [[1, 132], [0, 1, 4096], [1] * 70])
def test_uneven_segments(device, lengths):
    lengths, slots = indices(lengths, device), torch.arange(len(lengths), device=device) % 4
    x, a = integers(int(lengths.sum()), 4096, device=device), integers(4, 16, 4096, device=device)
    out = x.new_full((len(x), 16), torch.nan)
    lora.sgmv_shrink(x, a, out, None, lengths, slots, len(lengths), 4096, len(x), 1.0)
    assert_exact(out, shrink_oracle(x, a, out, slots.repeat_interleave(lengths), 1))


@pytest.mark.slow
def test_shards_by_rank_add_up_to_the_whole(device):
    y, x, a, b = lora_inputs(device)
    a[:, 8:], b[:, :, 8:] = 0, 0
    slots, h = indices([0, 1, 2, 3, -1, 0, 1, 2], device), torch.empty(8, 16, device=device)
    expected = add_lora_oracle(y, x, a, b, slots)
    for shard in (slice(0, 8), slice(8, 16)):
        lora.bgmv_shrink(x, a[:, shard], h[:, shard], slots)
    for start in (0, 128):
        lora.bgmv_expand_slice(h, b[:, start : start + 128], y, slots, start, 128)
    assert_exact(y, expected)


def test_more_than_65535_rows_and_hundreds_of_slots(device):
    checked_add_lora(*lora_inputs(device, tokens=70_000, slots=600), torch.randint(-1, 600, (70_000,), device=device))


@pytest.mark.parametrize("empty", ["tokens", "slots", "width", "rank"])
def test_a_size_of_zero(device, empty):
    y, x, a, b = lora_inputs(device, **{empty: 0})
    checked_add_lora(y, x, a, b, torch.full((len(x),), len(a) - 1, device=device))


def test_threads_share_no_scratch(device):
    jobs, failures = [(*lora_inputs(device), torch.randint(-1, 4, (8,), device=device)) for _ in range(4)], []

    def work(y, *rest):
        try:
            with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
                for _ in range(30):
                    checked_add_lora(y.clone(), *rest)
        except Exception as error:
            failures.append(error)

    if device == "cuda":
        torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
