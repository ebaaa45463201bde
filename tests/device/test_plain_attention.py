"""`attention`, beside attention on each sequence in float64."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact
from opweave import ArgumentError
from opweave.attention import attention
from opweave.attention.masked import masked_attention
from paging import assert_attends, attended, starts_of

OPTIONS = {}, {"causal": True}, {"causal": True, "window": 5, "scale": 0.4}, {"window": 3}


def operands(device, *rows, keys=None, sizes=(32, 32), dtype=torch.bfloat16):
    of_keys = (*rows[:-1], rows[-1] if keys is None else keys)
    shapes = (*rows, 6, sizes[0]), (*of_keys, 2, sizes[0]), (*of_keys, 2, sizes[1])
    return [torch.randn(shape).to(device, dtype) for shape in shapes]


def in_a_batch(given, **options):
    return [torch.stack(parts) for parts in zip(*(attended(*one, **options) for one in zip(*given)))]


def in_sequences(given, counts, **options):
    each = (attended(*one, **options) for one in zip(*(tensor.split(counts) for tensor in given)))
    return [torch.cat(parts) for parts in zip(*each)]


@pytest.mark.parametrize("keys", [19, 40, 7])
def test_a_batch(device, keys):
    given = operands(device, 2, 19, keys=keys, sizes=(32, 24))
    for options in OPTIONS:
        assert_attends(attention(*given, return_lse=True, **options), in_a_batch(given, **options))


def test_a_window_counts_the_tokens_own_key(device):
    value = torch.arange(4.0, device=device)[None, :, None, None].expand(1, 4, 1, 16)
    out = attention(*[torch.zeros_like(value)] * 2, value, causal=True, window=2)
    assert_exact(out[0, :, 0, 0], torch.tensor([0, 0.5, 1.5, 2.5]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("tokens", "sizes"), [(1, (64, 64)), (150, (64, 64)), (30, (320, 320))], ids=str)
def test_scores_that_creep_up_or_leap_from_slab_to_slab(cuda, tokens, sizes, dtype):
    query, key, value = operands(cuda, 3, tokens, keys=1500, sizes=sizes, dtype=dtype)
    query[..., 0], at = torch.tensor([1, -1, 0.25, 0, 2, 1], device=cuda), torch.arange(1500, device=cuda)[:, None]
    key[0, ..., 0], key[1, ..., 0], key[2, ..., 0] = at / 4, at // 300 * 1500 - 3000, (at == 1200) * 60
    got, expected = (
        attention(query, key, value, scale=0.125, return_lse=True),
        in_a_batch((query, key, value), scale=0.125),
    )
    assert_attends(got[0], expected)
    torch.testing.assert_close(got[1].cpu().double(), expected[1], rtol=1e-4, atol=1e-3)


def test_a_nan_key_spoils_only_the_rows_that_see_it(cuda):
    query, key, value = operands(cuda, 1, 600, sizes=(64, 64))
    expected = attention(query, key, value, causal=True)
    key[0, 300, 0, 5] = torch.nan
    got = attention(query, key, value, causal=True)
    assert got[0, 300:, :3].isnan().all()
    torch.testing.assert_close(got[0, :300], expected[0, :300])
    assert_exact(got[0, :, 3:].isnan(), torch.zeros(600, 3, 64, dtype=torch.bool))


@pytest.mark.parametrize("sizes", [(512, 512), (192, 264), (576, 384)], ids=str)
def test_values_wider_than_a_warpgroup_holds(cuda, sizes):
    given = operands(cuda, 2, 70, keys=333, sizes=sizes)
    assert_attends(
        attention(*given, causal=True, window=250, return_lse=True), in_a_batch(given, causal=True, window=250)
    )


def test_sequences_end_to_end(device):
    given, counts = operands(device, 60), [1, 0, 37, 22]
    for options in OPTIONS:
        got = attention(*given, cu_seqlens=starts_of(counts, device), return_lse=True, **options)
        assert_attends(got, in_sequences(given, counts, **options))


def test_a_nan_stays_in_its_sequence(device):
    given, counts = operands(device, 60), [20, 10, 30]
    expected = in_sequences(given, counts)
    given[2][20:30] = torch.nan
    others = [*range(20), *range(30, 60)]
    got = attention(*given, cu_seqlens=starts_of(counts, device), return_lse=True)
    assert_attends(tuple(one[others] for one in got), [one[others] for one in expected])


@pytest.mark.slow
def test_a_softcap_and_sinks(device):
    given, options = operands(device, 2, 9, dtype=torch.float32), {"softcap": 1.5, "sinks": torch.randn(6).to(device)}
    assert_attends(attention(*given, return_lse=True, **options), in_a_batch(given, **options))


@pytest.mark.parametrize("sizes", [(64, 64), (192, 128), (320, 320)], ids=str)
def test_on_tensor_cores(cuda, sizes):
    given, counts = operands(cuda, 900, sizes=sizes), [300, 1, 0, 470, 129]
    with ow.strict():
        got = attention(*given, cu_seqlens=starts_of(counts, cuda), causal=True, return_lse=True)
    assert_attends(got, in_sequences(given, counts, causal=True))


@pytest.mark.parametrize("has_holes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_long_mask_is_dropped_only_without_holes(device, has_holes):
    given, mask = operands(device, 2, 260), torch.ones(2, 1, 260, 260, dtype=torch.bool).tril()
    mask[1, ..., :9] = False
    mask[0, 0, 200, 1:199] = not has_holes
    query, key, value = (one.cpu().double().transpose(1, 2) for one in given)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=0.2, enable_gqa=True)
    got = masked_attention(*given, mask=mask.to(device), bias=None, scale=0.2, after=-1)
    assert_attends(got, [expected.transpose(1, 2).nan_to_num(0)])


def test_wrong_arguments_are_named():
    query, key, value = operands("cpu", 2, 5)
    for given, options, message in [
        ((query[0], key, value), {}, r"query has shape \[5, 6, 32\], expected \[B, S, heads, D\]"),
        ((query, key, value), {"cu_seqlens": starts_of([5])}, r"expected \[T, heads, D\]"),
        ((query[0], key[0, :4], value[0, :4]), {"cu_seqlens": starts_of([5])}, "key has 4 tokens"),
        ((query[0], key[0], value[0]), {"cu_seqlens": starts_of([6])}, r"cu_seqlens\[1\] is 6"),
        ((query, key, value[:, :4]), {}, "value has shape"),
        ((query, key.float(), value), {}, "key has dtype"),
        ((query, key, None), {}, "value is a NoneType, expected a tensor"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            attention(*given, **options)
