"""Chains whose tiles have very different numbers of keys, so that blocks take parts of them."""

import random

import pytest
import torch

from attending import assert_agree, make_call, oracle
from helpers import assert_exact
from opweave.attention import latent_attention, paged_attention
from paging import FP8, Paged, assert_attends


def with_a_long_table(batch):
    """As a server has it. Short tables go in waves."""
    batch.table = torch.nn.functional.pad(batch.table, (0, 4096 // batch.page), value=-1)
    return batch


def assert_right(batch, **options):
    got = paged_attention(*with_a_long_table(batch).arguments, return_lse=True, **options)
    assert_attends(got, batch.expected(**options))
    return got


@pytest.mark.parametrize(
    "lengths", [[700, 1, 0, 45, 130], [96] * 4, [0, 0], [3, 200, *[1] * 40, 90]], ids=lambda one: str(one[:3])
)
def test_decode(gpu_form, lengths):
    assert_right(Paged(gpu_form, [1] * len(lengths), lengths, heads=4))


@pytest.mark.slow
def test_a_long_sequence_among_prompts(gpu_form):
    sinks = torch.tensor([0, 3, -torch.inf, 1], device=gpu_form)
    assert_right(Paged(gpu_form, [1, 40, 0, 20, 1], [600, 40, 9, 900, 2], heads=4), sinks=sinks, window=800)


@pytest.mark.slow
def test_each_part_of_a_sequence_finds_the_appended_key(gpu_form):
    call = make_call([2100, 3, 300], 1, dtype=torch.bfloat16)
    assert_agree(call.run(gpu_form, share_buffer=True), oracle(call, share_buffer=True))


def drawn(seed, most_new):
    """Lengths over three orders of magnitude, of which a few have several new tokens."""
    draw = random.Random(seed)
    lengths = [int(10 ** draw.uniform(0, 3.9)) for _ in range((7, 40, 2)[seed % 3])]
    return [min(length, draw.choice([1, 1, 1, draw.randint(0, most_new)])) for length in lengths], lengths


@pytest.mark.parametrize("most_new", [1, 4, 400])
@pytest.mark.parametrize(("page", "stored"), [(16, None), (1, None), (16, FP8)], ids=str)
def test_drawn_batches_give_the_same_bits_each_time(cuda, page, stored, most_new):
    for seed in range(3):
        batch = Paged(cuda, *drawn(seed, most_new), page, 8, 4, 64, stored=stored)
        first = assert_right(batch)
        for got, again in zip(first, paged_attention(*batch.arguments, return_lse=True)):
            assert_exact(got, again)


@pytest.mark.parametrize("most_new", [1, 3])
@pytest.mark.parametrize(("heads", "page"), [(16, 64), (128, 64), (80, 16), (128, 1)])
def test_drawn_latent_batches(cuda, heads, page, most_new):
    for seed in range(2):
        batch = with_a_long_table(Paged(cuda, *drawn(seed, most_new), page, heads, 0, 576))
        got = latent_attention(*batch.arguments, value_size=512, scale=0.05, return_lse=True)
        assert_attends(got, batch.expected(value_size=512, scale=0.05))


def test_blocks_that_draw_many_tickets(few_processors):
    assert_right(Paged(few_processors, *drawn(1, 400), 16, 8, 4, 64))


def test_a_captured_graph_shares_other_lengths(cuda):
    first, second = (with_a_long_table(Paged(cuda, [1] * 3, one)) for one in ([4000, 16, 80], [48, 48, 4000]))
    paged_attention(*first.arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(*first.arguments)
    for own, other in zip(first.arguments[:-1], second.arguments):
        own.copy_(other)
    graph.replay()
    assert_attends(out, second.expected())
