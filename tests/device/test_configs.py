"""Every shape of config that the cost model can choose is right, also when a block takes many tiles."""

from dataclasses import replace

import pytest
import torch

from helpers import add_lora_oracle, assert_exact, every_option, integers, linear_inputs, lora_linear_oracle
from opweave import lora
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice
from opweave.schedules.contraction.stream import StreamConfig
from opweave.schedules.contraction.tiled import TiledConfig
from products import named

CONFIGS = [
    StreamConfig(run=8, unroll=2, blocks=1, groups=1, column_warps=1, depth_warps=16, split=8),
    StreamConfig(run=8, unroll=1, blocks=4, groups=2, column_warps=2, depth_warps=4, split=2),
    StreamConfig(run=4, unroll=2, blocks=2, groups=1, column_warps=1, depth_warps=1, split=1),
    TiledConfig(rows=64, columns=16, depth=32, stages=4, row_warps=4, column_warps=1, split=8),
    TiledConfig(rows=128, columns=128, depth=64, stages=3, row_warps=2, column_warps=4, split=2),
    TiledConfig(rows=64, columns=256, depth=16, stages=2, row_warps=2, column_warps=4, split=1),
]


@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_config(few_processors, config):
    cuda = few_processors
    slices, tokens, slots = (200, 56), 150, 5
    y, x, a, b = (
        integers(*shape, device=cuda) for shape in ((tokens, 256), (tokens, 584), (slots, 80, 584), (slots, 256, 40))
    )
    rows = torch.randint(-1, 2 * slots, (tokens,), device=cuda).clamp(max=slots - 1)
    expected = add_lora_oracle(y, x, a, b, rows, slices)
    with overriding(choice=Choice(0, ((0, config), (1, config)))):
        lora.add_lora(y, x, a, b.mT.contiguous().mT, rows, slices=slices)
    assert_exact(y, expected)


@pytest.mark.parametrize("config", CONFIGS, ids=named)
def test_config_with_a_side_sum(few_processors, config):
    x, weight, a, b, slots = linear_inputs(few_processors, 150, 584, slices := (200, 56))
    options = every_option(few_processors, slices)
    with overriding(choice=Choice(0, ((1, config),))):
        y = lora.lora_linear(x, weight, a, b, slots, slices=slices, **options)
    assert_exact(y, lora_linear_oracle(x, weight, a, b, slots, slices, **options))


@pytest.mark.parametrize("reach", [64, 256])
@pytest.mark.parametrize("config", CONFIGS[:3:2], ids=named)
def test_blocks_that_reach_past_a_short_extent(few_processors, config, reach):
    x, _, a, b, slots = linear_inputs(few_processors, 70, 264, slices := (40, 24), rank=200, slots=5)
    ranks = torch.tensor([[200, 3], [0, 65], [33, 130], [8, 0], [200, 200]], device=x.device)
    y = integers(70, sum(slices), device=x.device)
    expected = add_lora_oracle(y, x, a, b, slots, slices, ranks)
    with overriding(choice=Choice(0, ((0, replace(config, reach=reach)),))):
        lora.add_lora(y, x, a, b, slots, slices=slices, ranks=ranks)
    assert_exact(y, expected)


@pytest.mark.parametrize(("depth_warps", "split"), [(1, 1), (4, 2)])
def test_loads_that_roll(few_processors, depth_warps, split):
    y, x, a, b = (
        integers(*shape, device=few_processors) for shape in ((20, 64), (20, 1352), (5, 40, 1352), (5, 64, 40))
    )
    rows = torch.randint(-1, 5, (20,), device=few_processors)
    expected = add_lora_oracle(y, x, a, b, rows)
    with overriding(choice=Choice(0, ((0, StreamConfig(8, 2, 2, 1, 1, depth_warps, split, rolls=True)),))):
        lora.add_lora(y, x, a, b, rows)
    assert_exact(y, expected)
