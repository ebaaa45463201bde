"""The sm_90a form of `tiled`: every shape of config, and every way for an operand to reach it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from helpers import assert_exact, every_option, indices, integers, linear_inputs, lora_linear_oracle
from opweave import lora
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice
from opweave.testing import Case, check, fuzz
from products import (
    ADDING_CONFIGS,
    CONFIGS,
    NARROW_CALLS,
    NARROW_CONFIGS,
    PLAIN_CONFIGS,
    batched,
    gated,
    matmul,
    named,
    with_last_config,
)


@pytest.mark.parametrize("config", CONFIGS, ids=named)
@pytest.mark.parametrize("with_options", [False, True])
def test_a_side_sum(few_processors, config, with_options):
    slices, rank = ((328, 200, 56), 16) if with_options else ((320, 264), 72)
    x, weight, a, b, slots = linear_inputs(few_processors, 2 * config.rows + 37, 1096, slices, rank, slots=6)
    options = every_option(few_processors, slices, 6) if with_options else {"bias": integers(584, device=x.device)}
    plan = lora.route(slots, 6)
    with overriding(choice=Choice(0, ((1, config),))):
        y = lora.lora_linear(x, weight, a, b, plan, slices=slices, **options)
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, slices, **options))


@pytest.mark.parametrize("config", PLAIN_CONFIGS, ids=named)
@pytest.mark.parametrize("layout", ["columns contiguous", "depth contiguous", "unaligned"])
def test_a_plain_product(few_processors, config, layout):
    a, b = integers(300, 584, device=few_processors), integers(584, 400, device=few_processors)
    given = {"depth contiguous": b.T.contiguous().T, "unaligned": torch.cat([b, b], 1)[:, 1:401]}.get(layout, b)
    config = replace(config, stack=1) if layout == "unaligned" else config  # only a tensor copy is shared
    with overriding(choice=Choice(0, ((0, config),))):
        assert_exact(matmul(a, given), a.double() @ given.double())


def test_a_prologue_and_an_epilogue(hopper):
    gate, up, weight, y = (
        integers(*shape, device=hopper) for shape in ((300, 200), (300, 200), (136, 200), (300, 136))
    )
    expected = y.double() + 2 * (gate.double().relu() * up.double()) @ weight.double().T
    gated(y, gate, up, weight)
    assert_exact(y, expected)


def test_a_batch_axis_with_nan_in_the_padding(hopper):
    a, b = (torch.full((3, 150, 88), torch.nan, dtype=torch.float16, device=hopper) for _ in range(2))
    a, b = (tensor[:, :rows, :72].copy_(integers(3, rows, 72)) for tensor, rows in ((a, 130), (b, 140)))
    assert_exact(batched(a, b), a.double() @ b.double().mT)


def test_a_row_that_is_broadcast(hopper):
    a, b = integers(1, 128, device=hopper).expand(100, 128), integers(128, 64, device=hopper)
    assert_exact(matmul(a, b), a.double() @ b.double())


def test_rows_past_32_bit_offsets(hopper):
    a = torch.empty(2**31 + 2**28 + 64, dtype=torch.bfloat16, device=hopper).as_strided((10, 64), (2**28, 1))
    a.copy_(integers(10, 64))
    b = integers(64, 64, device=hopper)
    assert_exact(matmul(a, b), a.double() @ b.double())


def test_a_bad_index_touches_only_its_row(hopper):
    x, weight, a, b, slots = linear_inputs(hopper, 100)
    expected = lora_linear_oracle(x, weight, a, b, slots, (72, 56))
    slots[[5, 70]] = torch.tensor([4, -7], device=hopper)
    with overriding(choice=Choice(0)):
        y = lora.lora_linear(x, weight, a, b, slots, slices=(72, 56))
    is_good = (slots >= -1) & (slots < 4)
    assert_exact(y[is_good], expected[is_good.cpu()])


@pytest.mark.parametrize("op", [matmul, gated, batched], ids=lambda op: op.__name__)
def test_fuzzed(hopper, op):
    assert fuzz(op, hopper, variants=6, schedule="tiled", shrink=False) >= 6


@pytest.mark.parametrize("config", ADDING_CONFIGS, ids=named)
@pytest.mark.parametrize(("rank", "layout"), [(16, "plain"), (40, "rank-major"), (8, "ranks"), (72, "ranks")])
def test_runs_of_rows_whose_side_sum_the_warpgroups_add(few_processors, config, rank, layout):
    """Tiles with one key, with none, with a few, with a NaN adapter beside others, and with too many."""
    runs = [(0, 512), (-1, 256), (1, 45), (11, 3), (2, 208), (3, 100), (-1, 20), (4, 136)]
    slots = torch.cat(
        [*(torch.full((count,), slot) for slot, count in runs), torch.arange(256) % 11, torch.full((77,), 5)]
    )
    x, weight, a, b, _ = linear_inputs(few_processors, len(slots), 200, slices := (192, 136), rank, slots=12)
    options = {"bias": integers(328, device=x.device)}
    if layout == "ranks":
        options["ranks"] = indices([[rank // 2, 3], [0, 5], *[[7, 2]] * 3, [rank, 1], *[[4, 4]] * 6], x.device)
    expected = lora_linear_oracle(x, weight, a, b, slots, slices, **options)
    for slot, own in enumerate(options["ranks"].tolist() if layout == "ranks" else []):
        for used, part in zip(own, b[slot].split(slices)):
            part[:, used:] = torch.nan
    b, plan = b.mT.contiguous().mT if layout == "rank-major" else b, lora.route(slots.to(x.device), 12)
    with overriding(choice=Choice(0, ((1, config),))):
        assert_exact(lora.lora_linear(x, weight, a, b, plan, slices=slices, **options), expected)


@pytest.mark.parametrize("config", NARROW_CONFIGS, ids=named)
@pytest.mark.parametrize("call", NARROW_CALLS)
def test_narrow_operands(few_processors, call, config):
    name, settings = NARROW_CALLS[call]
    depth, columns = (768, 512) if config.rows in (8, 64) else (1216, 448)  # the second overhangs most tiles
    case = Case(BUILT_IN[name], T=config.rows + 19, K=depth, N=columns, **settings)
    with overriding(choice=with_last_config(case, config)):
        for are_integers in (True, False):
            check(case.op, *case.arguments(few_processors, integers=are_integers))


def test_a_new_threads_first_call_encodes_its_tensor_maps(hopper):
    x, other, weight = (integers(512, 512, device=hopper).bfloat16() for _ in range(3))
    results = [matmul(x, weight) for _ in range(2)]
    results.pop()  # so that the thread's result needs no new memory, which would give it a context
    with ThreadPoolExecutor(1) as thread:
        got = thread.submit(matmul, other, weight).result()
    assert torch.equal(got, matmul(other, weight))
