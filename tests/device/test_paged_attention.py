"""`append_kv`, `paged_attention` and `latent_attention`, beside attention on each sequence in float64."""

import pytest
import torch

import opweave as ow
from helpers import assert_exact, indices
from opweave import ArgumentError, BadValueError
from opweave.attention import append_kv, latent_attention, paged_attention
from opweave.reference import evaluator
from paging import FP8, Paged, assert_attends

DECODE, MIXED = ([1, 1, 1], [70, 1, 300]), ([1, 0, 37, 1, 5], [130, 9, 50, 1, 5])
BATCHES = pytest.mark.parametrize("batch", [DECODE, MIXED], ids=["decode", "mixed"])


def assert_right(batch, **options):
    assert_attends(paged_attention(*batch.arguments, return_lse=True, **options), batch.expected(**options))


@BATCHES
def test_unused_pages_and_slots_have_no_effect(any_form, batch):
    assert_right(Paged(any_form, *batch))


@pytest.mark.parametrize("batch", [DECODE, pytest.param(MIXED, marks=pytest.mark.slow)], ids=["decode", "mixed"])
def test_an_fp8_cache_is_its_codes_times_their_scales(any_form, batch):
    batch = Paged(any_form, *batch, size=48, stored=FP8)
    assert_right(batch, k_scale=0.5, v_scale=4)


@pytest.mark.slow
def test_scales_in_tensors(device):
    batch = Paged(device, *MIXED, stored=FP8, dtype=torch.float16)
    assert_right(batch, k_scale=torch.tensor(0.5, device=device), v_scale=torch.tensor([4.0, 0.25], device=device))


@pytest.mark.slow
@pytest.mark.parametrize("page", [1, 5, 256])
def test_any_page_size(device, page):
    assert_right(Paged(device, *MIXED, page=page, dtype=torch.float32 if page == 5 else torch.bfloat16))


def test_windows_need_no_new_kernel(device):
    batch = Paged(device, *MIXED)
    for options in ({"window": 1}, {"window": 20, "scale": -0.3}, {"causal": False}, {"causal": False, "window": 7}):
        assert_right(batch, **options)


@pytest.mark.slow
def test_a_softcap_and_sinks(any_form):
    sinks = torch.tensor([0, 3, -2, -torch.inf, 30, 1], device=any_form)
    assert_right(Paged(any_form, [3, 9, 2], [40, 9, 0]), softcap=2.0, sinks=sinks, window=30)


def test_a_cache_with_its_heads_first(device):
    batch = Paged(device, *DECODE)
    batch.caches = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in batch.caches]
    assert_right(batch)


@pytest.mark.slow
def test_more_sequences_than_a_warp_has_lanes(gpu_form):
    new = [1, 2, 0] * 12 + [20]
    assert_right(Paged(gpu_form, new, [count + b % 5 for b, count in enumerate(new)], heads=1, groups=1))


@pytest.mark.parametrize(
    ("page", "options"),
    [
        (16, {}), (16, {"window": 333}), (8, {"window": 100}), (24, {"softcap": 5.0}), (256, {"window": 200}), (1, {}),
    ],
    ids=str,
)  # fmt: skip
def test_prefill_on_tensor_cores(cuda, page, options):
    assert_right(Paged(cuda, [300, 1, 0, 129, 1], [1000, 2500, 7, 129, 1], page, 8, 2, 128), **options)


def test_blocks_that_take_many_tiles(few_processors):
    assert_right(Paged(few_processors, [300, 1, 0, 129] * 2, [700, 900, 7, 129] * 2, 16, 8, 2, 64), window=500)


@pytest.mark.parametrize(("new", "size"), [([1, 1], 128), ([200, 3], 128), ([200, 3], 80), ([200, 3], 256)], ids=str)
def test_fp8_on_tensor_cores(cuda, new, size):
    assert_right(Paged(cuda, new, [9000, 77], 16, 8, 2, size, stored=FP8), k_scale=0.5, v_scale=4)


def test_keys_before_a_window_have_no_effect(device):
    batch = Paged(device, [70], [300], heads=2, groups=1, size=64)
    expected, first = batch.expected(window=20), 300 - 70 - 19
    for cache in batch.caches:
        cache[batch.table[0, first // 16].long(), : first % 16] = torch.nan
    batch.table[0, : first // 16] = -1
    assert_attends(paged_attention(*batch.arguments, window=20, return_lse=True), expected)


def assert_latent_right(batch, value_size, kv_scale=None):
    got = latent_attention(*batch.arguments, value_size=value_size, scale=0.07, kv_scale=kv_scale, return_lse=True)
    scales = {} if kv_scale is None else {"k_scale": kv_scale, "v_scale": kv_scale}
    assert_attends(got, batch.expected(value_size=value_size, scale=0.07, **scales))


def test_latent_attention(any_form):
    assert_latent_right(Paged(any_form, [1, 1], [40, 3], groups=0, size=96), 64)


@pytest.mark.slow
@pytest.mark.parametrize("stored", [None, FP8], ids=str)
def test_deepseeks_sizes(any_form, stored):
    assert_latent_right(Paged(any_form, [2, 1], [37, 3], 64, 5, 0, 576, stored=stored), 512, stored and 0.5)


@pytest.mark.parametrize("stored", [None, FP8], ids=str)
@pytest.mark.parametrize(("heads", "new"), [(16, [1, 1, 1]), (128, [1, 1, 1]), (16, [70, 1, 2])], ids=str)
def test_latent_attention_on_tensor_cores(cuda, heads, new, stored):
    with ow.strict():
        assert_latent_right(Paged(cuda, new, [3000, 1, 200], 64, heads, 0, 576, stored=stored), 512, stored and 0.5)


@pytest.mark.parametrize("stored", [torch.bfloat16, FP8], ids=str)
def test_appending(device, stored):
    key, value = torch.randn(5, 2, 24).bfloat16() * 300, torch.randn(5, 2, 16).bfloat16()
    caches = [torch.ones(3, 4, 2, size).to(device, stored) for size in (24, 16)]
    slots, v_scale = indices([7, -1, 0, 11, -1], device), torch.tensor([4, 0.25])
    append_kv(key.to(device), value.to(device), *caches, slots, k_scale=0.5, v_scale=v_scale.to(device))
    for cache, new in zip(caches, (key * 2, value / v_scale[:, None])):
        expected = torch.ones(12, *new.shape[1:])
        expected[[7, 0, 11]] = (new.clamp(-448, 448) if stored == FP8 else new)[[0, 2, 3]].to(stored).float()
        assert_exact(cache.float().flatten(0, 1), expected)


def test_appending_to_a_latent_cache(device):
    cache, rows = torch.zeros(2, 3, 8, device=device), torch.randn(2, 8, device=device)
    append_kv(rows, None, cache, None, indices([4, 2], device))
    assert_exact(cache.flatten(0, 1)[[4, 2]], rows)
    assert int(cache.count_nonzero()) == 16


def test_a_bad_page_or_length_is_named(cpu):
    batch = Paged(cpu, *DECODE)
    batch.table[2, 18] = 2**30
    with pytest.raises(BadValueError, match=r"block_table\[2, 18\] is 1073741824"):
        paged_attention(*batch.arguments)
    batch.seq_lens[1] = 10**6
    with pytest.raises(BadValueError, match=r"seq_lens\[1\] is 1000000"):
        paged_attention(*batch.arguments)


def test_checking_a_padded_table_takes_little_memory(cpu, monkeypatch):
    made, compute = [], evaluator.Evaluator._compute
    monkeypatch.setattr(evaluator, "_CHUNK_ELEMENTS", 4000)
    monkeypatch.setattr(evaluator.Evaluator, "_compute", lambda *given: made.append(compute(*given)) or made[-1])
    assert_right(Paged(cpu, *MIXED))
    assert 0 < max(one.value.numel() for one in made) <= 4000


@pytest.mark.parametrize("new", [[1, 1, 1, 1], [40, 50, 60, 70]], ids=str)
def test_bad_pages_lengths_and_offsets_spare_the_other_sequences(cuda, new):
    batch = Paged(cuda, new, [100, 200, 300, 400], size=64)
    expected = [one[: new[0]] for one in batch.expected()]
    batch.table[1, :4], batch.seq_lens[2] = indices([-5, 2**30, 2**31 - 1, len(batch.caches[0])], cuda), 2**31 - 1
    if batch.starts is not None:
        batch.starts[-1] = 10**9
    assert_attends(tuple(one[: new[0]] for one in paged_attention(*batch.arguments, return_lse=True)), expected)


def test_a_captured_graph_serves_other_lengths(cuda):
    first, second = (Paged(cuda, *one, size=64) for one in (([100, 1, 3], [500, 16, 32]), ([1, 71, 32], [1, 500, 32])))
    paged_attention(*first.arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(*first.arguments)
    for own, other in zip(first.arguments, second.arguments):
        own.copy_(other)
    graph.replay()
    assert_attends(out, second.expected())


@pytest.mark.slow
def test_a_sequence_keeps_its_bits_in_any_batch(device):
    batch = Paged(device, [3, 40, 1], [200, 90, 5], size=64)
    with ow.batch_invariant():
        together = paged_attention(*batch.arguments)
        alone = paged_attention(batch.query[:3], *batch.caches, batch.table[:1], batch.seq_lens[:1], batch.starts[:2])
    assert_exact(alone, together[:3])


@pytest.mark.slow
def test_under_torch_compile(device):
    batch = Paged(device, *MIXED)
    run = torch.compile(lambda *given: paged_attention(*given, window=9), fullgraph=True, backend="aot_eager")
    assert_attends(run(*batch.arguments), batch.expected(window=9))


def test_no_sequences(device):
    batch = Paged(device, *DECODE)
    assert paged_attention(batch.query[:0], *batch.caches, batch.table[:0], batch.seq_lens[:0]).shape == (0, 6, 32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": torch.zeros(3, 5, 32).bfloat16()}, "query has 5 heads, expected a multiple of the 2 that key_cache"),
        ({"query": torch.zeros(3, 192)}, r"query has shape \[3, 192\], expected \[T, heads, D\]"),
        ({"query": torch.zeros(4, 6, 32).bfloat16()}, "4 tokens for the 3 of seq_lens, so it needs cu_seqlens_q"),
        ({"query": torch.zeros(3, 6, 32)}, "key_cache is torch.bfloat16, expected query's torch.float32 or"),
        ({"query": torch.zeros(3, 6, 16).bfloat16()}, "key_cache has shape"),
        ({"value_cache": torch.zeros(1, 16, 2, 32).bfloat16()}, "value_cache has shape"),
        ({"block_table": torch.zeros(3, 20)}, "block_table"),
        ({"cu_seqlens_q": indices([0, 1, 3])}, "cu_seqlens_q has shape"),
        ({"sinks": torch.zeros(2)}, "sinks has shape"),
        ({"k_scale": torch.ones(3)}, "k_scale has shape"),
        ({"v_scale": 0}, "v_scale is 0, expected a number above 0"),
        ({"window": 0}, "window is 0, expected None, or 1 or more"),
        ({"softcap": -1}, "softcap is -1"),
        ({"scale": float("nan")}, "scale is nan, expected a finite number"),
        ({"causal": "no"}, "causal is 'no', expected True or False"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named(change, message):
    names = "query", "key_cache", "value_cache", "block_table", "seq_lens", "cu_seqlens_q"
    with pytest.raises(ArgumentError, match=f"paged_attention: .*{message}"):
        paged_attention(**dict(zip(names, Paged("cpu", *DECODE).arguments)) | change)


def test_wrong_arguments_of_the_other_two():
    batch, rows = Paged("cpu", *DECODE, groups=0), torch.zeros(1, 2, 32).bfloat16()
    with pytest.raises(ArgumentError, match="value_size is 33, expected a whole number from 1 to D = 32"):
        latent_attention(*batch.arguments, value_size=33, scale=1)
    caches = torch.ones(2, 3, 4, 2, 32).bfloat16()
    with pytest.raises(ArgumentError, match="give both value and value_cache, or neither"):
        append_kv(rows, rows, caches[0], None, indices([0]))
    with pytest.raises(ArgumentError, match=r"slots\[0\] is 12"):
        append_kv(rows, rows, *caches, indices([12]))
    assert caches.eq(1).all()
