"""YOSO's three functions and its attention, against dense forms in torch."""

import math

import pytest
import torch

import opweave
from helpers import assert_exact, integers
from opweave import lsh
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice


def ones(*shape, device="cpu"):
    return torch.ones(shape, dtype=torch.int32, device=device)


def hash_oracle(mask, vector, signs, hashes, bits):
    """In fp32, with the butterflies in the authors' order."""
    width = signs.shape[-1]
    y = torch.nn.functional.pad(vector.float(), (0, width - vector.shape[2]))[:, :, None]
    for turn in range(3):
        y = y * (2 * signs[:, None, turn] - 1)
        for step in range(1, width.bit_length()):
            low, high = y.unflatten(3, (-1, 2, width >> step)).unbind(4)
            y = torch.stack([low + high, low - high], 4).flatten(3)
    is_positive = (y[..., : width // bits * bits] > 0).flatten(2).unflatten(2, (-1, bits))[:, :, :hashes]
    return (is_positive.long() << torch.arange(bits, device=y.device)).sum(3) * (mask != 0)[..., None]


def dense(query_mask, query_codes, key_mask, key_codes, value, query_weight=None, key_weight=None):
    hits = sum((query_codes[:, :, None, h] == key_codes[:, None, :, h]).double() for h in range(key_codes.shape[2]))
    hits *= (query_mask != 0)[:, :, None] * (key_mask != 0)[:, None]
    if query_weight is not None:
        hits *= query_weight.double().nan_to_num() @ key_weight.double().nan_to_num().mT
    return hits @ value.double().nan_to_num() / key_codes.shape[2]


@pytest.mark.parametrize(
    ("size", "width", "hashes", "bits", "dtype"),
    [(64, 64, 32, 9, "float32"), (5, 32, 3, 30, "float16"), (200, 256, 70, 7, "bfloat16")],
)
def test_codes_are_those_of_an_fp32_oracle(device, size, width, hashes, bits, dtype):
    query, key = (torch.randn(2, count, size, device=device).to(getattr(torch, dtype)) for count in (9, 70))
    query[0, 0], query[0, 1, 0] = 0, torch.nan
    masks = torch.randint(-1, 2, (2, 9), device=device, dtype=torch.int32), ones(2, 70, device=device)
    torch.manual_seed(1)
    got = lsh.fast_hash(masks[0], query, masks[1], key, hashes, bits, True, 1)
    torch.manual_seed(1)
    signs = torch.randint(0, 2, (2, 3, -(-hashes // (width // bits)), width), device=device, dtype=torch.int32)
    assert [codes.dtype for codes in got] == [torch.int32] * 2
    for codes, mask, vector in zip(got, masks, (query, key)):
        assert_exact(codes, hash_oracle(mask, vector, signs, hashes, bits))


@pytest.mark.parametrize("angle", [0.2, 0.5, 1.0])
def test_collisions_follow_the_angle(device, angle):
    query, across = torch.linalg.qr(torch.randn(2000, 64, 2, device=device)).Q.mT.contiguous().split(1, 1)
    key, mask = math.cos(angle) * query + math.sin(angle) * across, ones(2000, 1, device=device)
    rate = torch.eq(*lsh.fast_hash(mask, query, mask, key, 32, 9)).float().mean()
    assert abs(rate - (1 - angle / math.pi) ** 9) < 0.015


def inputs(device, queries, keys, capacity, hashes=4, size=20, weights=6, dtype=torch.float32):
    """Results are exact, and what is masked holds NaN."""
    masks = [torch.randint(-1, 3, (2, count), device=device, dtype=torch.int32) for count in (queries, keys)]
    used = torch.tensor([0, capacity - 1, capacity // 2, *range(min(capacity, 12))], device=device, dtype=torch.int32)
    codes = [used[torch.randint(len(used), (2, count, hashes))] for count in (queries, keys)]
    value, query_weight, key_weight = (
        integers(*mask.shape, width, device=device, dtype=dtype).masked_fill(mask[..., None] == 0, torch.nan)
        for mask, width in ((masks[1], size), (masks[0], weights), (masks[1], weights))
    )
    return masks[0], codes[0], masks[1], codes[1], value, query_weight, key_weight


def weighted(query_mask, query_codes, key_mask, key_codes, value, query_weight, key_weight, capacity):
    return lsh.lsh_weighted_cumulation(
        query_mask, query_codes, query_weight, key_mask, key_codes, key_weight, value, capacity, True, 4
    )


@pytest.mark.parametrize("body", range(3))
def test_each_body(any_form, body):
    given = inputs(any_form, 5, 37, 16)
    with overriding(choice=Choice(body)):
        assert_exact(lsh.lsh_cumulation(*given[:5], 16, True, 1), dense(*given[:5]))
    with overriding(choice=Choice(body % 2)):
        assert_exact(weighted(*given, 16), dense(*given))


@pytest.mark.parametrize(
    ("capacity", "options"),
    [
        (1, {"hashes": 1, "size": 1, "dtype": torch.float16}),
        pytest.param(2**30, {"hashes": 64, "size": 300, "weights": 33}, marks=pytest.mark.slow),
    ],
)
def test_sizes_past_the_authors_limits(device, capacity, options):
    for queries, keys in ((9, 200), (0, 200), (9, 0)):
        given = inputs(device, queries, keys, capacity, **options)
        assert_exact(lsh.lsh_cumulation(*given[:5], capacity), dense(*given[:5]))
        assert_exact(weighted(*given, capacity), dense(*given))


def test_tail_tokens(device):
    mask, codes = torch.ones(1, 9, dtype=torch.bool, device=device), 0 * ones(1, 9, 4, device=device)
    assert (lsh.lsh_cumulation(mask, codes, mask, codes, torch.ones(1, 9, 20, device=device), 16) == 9).all()


@pytest.mark.parametrize("spread", [1, 3, 16])
def test_crowded_buckets(device, spread):
    """With a spread of 1, every code is in one bucket."""
    given = list(inputs(device, 300, 4096, 16))
    given[1], given[3] = (codes * (codes < spread) for codes in (given[1], given[3]))
    assert_exact(lsh.lsh_cumulation(*given[:5], 16), dense(*given[:5]))
    assert_exact(weighted(*given, 16), dense(*given))


@pytest.mark.parametrize("code", [16, -1, 2**31 - 1])
def test_a_code_outside_the_capacity(device, code):
    given = list(inputs(device, 5, 370, 16))
    given[3][0, 7, 2] = code
    if device == "cpu":
        with pytest.raises(opweave.BadValueError, match="key_codes"):
            lsh.lsh_cumulation(*given[:5], 16)
    else:
        assert_exact(lsh.lsh_cumulation(*given[:5], 16), dense(*given[:5]))


def test_attention_and_its_gradients(device):
    query, key, value, gradient = (torch.randn(2, 3, count, 20, device=device) for count in (30, 50, 50, 30))
    mask, leaves = torch.rand(2, 1, 50, device=device) < 0.8, [x.requires_grad_() for x in (query, key, value)]
    torch.manual_seed(1)
    (out := lsh.attention(query, key, value, key_mask=mask, num_hash=4, hash_code_len=4)).backward(gradient)
    q, k, v, g = (tensor.detach().flatten(0, 1) for tensor in (*leaves, gradient))
    masks = ones(6, 30, device=device), mask.expand(2, 3, 50).flatten(0, 1)
    torch.manual_seed(1)
    queries, keys = zip(masks, lsh.fast_hash(masks[0], q, masks[1], k, 4, 4))
    expected = (
        dense(*queries, *keys, v),
        dense(*queries, *keys, 2 * k, g, v),
        dense(*keys, *queries, 2 * q, v, g),
        dense(*keys, *queries, g),
    )
    for got, wanted in zip((out, *(leaf.grad for leaf in leaves)), expected):
        torch.testing.assert_close(got.flatten(0, 1).double(), wanted, rtol=1e-4, atol=1e-4)


def test_a_yoso_model_trains(device, monkeypatch):
    from transformers import YosoConfig, YosoForMaskedLM
    from transformers.models.yoso import modeling_yoso

    monkeypatch.setattr(modeling_yoso, "lsh_cumulation", None)
    lsh.use_in_transformers()
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = YosoConfig(vocab_size=20, **sizes, use_expectation=False, num_hash=8, hash_code_len=4)
    model, losses = YosoForMaskedLM(config).to(device).train(), []
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(60):  # a masked token is that of its neighbours, so only attention can tell it
        labels = torch.randint(4, 20, (16, 1), device=device).repeat(1, 16)
        is_masked = torch.rand(labels.shape, device=device) < 0.3
        loss = model(labels.masked_fill(is_masked, 3), labels=labels.masked_fill(~is_masked, -100)).loss
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    assert model.yoso.encoder.layer[0].attention.self.query.weight.grad.abs().sum() > 0
    assert max(losses[-5:]) < 0.8 * math.log(16) < losses[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: lsh.fast_hash(m, x, m, x, 0, 9), "num_hash_f is 0, expected a whole number above 0"),
        (lambda m, x: lsh.fast_hash(m, x, m, x, 4, 31), "hash_code_len is 31, expected a whole number from 1 to 30"),
        (
            lambda m, x: lsh.fast_hash(m, x, m, x[..., :8], 4, 9),
            r"key_vector is \[2, 5, 8\], expected \[B, N, D\] with",
        ),
        (lambda m, x: lsh.fast_hash(m[0], x, m, x, 4, 9), r"query_mask is \[5\], expected \[2, 5\]"),
        (lambda m, x: lsh.lsh_cumulation(m, x.int(), m, x.int(), x, 0), "hashtable_capacity is 0"),
        (lambda m, x: lsh.lsh_cumulation(m, x.int(), m, x.int(), x[:, :4], 8), "value"),
        (lambda m, x: lsh.attention(x, x[:1], x), r"key is \[1, 5, 16\]"),
        (lambda m, x: lsh.attention(x, x, x, key_mask=m[:, :4]), r"key_mask is \[2, 4\], expected a tensor that broad"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(opweave.ArgumentError, match=message):
        call(ones(2, 5), torch.ones(2, 5, 16))


def test_scratch_at_the_large_size(cuda):
    given = [torch.cat([tensor] * 2) for tensor in inputs(cuda, 512, 512, 512, hashes=32, size=128, weights=32)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    lsh.lsh_cumulation(*given[:5], 512), weighted(*given, 512)
    assert torch.cuda.max_memory_allocated() - before < 64 * 2**20
