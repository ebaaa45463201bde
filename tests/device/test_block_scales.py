"""Scales that depend on `k // group` scale partial sums of FP8 products."""

import pytest
import torch

import blocks
import opweave as ow
from helpers import linear_inputs
from opweave import lora, quant
from opweave.codegen.target import TARGETS
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import overriding, program_for
from opweave.schedules.choices import Choice
from opweave.schedules.contraction.warpgroup_block import WarpgroupConfig
from opweave.testing import Case
from products import named

H100 = TARGETS["sm_90a"]
CONFIGS = [
    WarpgroupConfig(8, 1, 1, 256, 4, 2, 1),
    WarpgroupConfig(32, 2, 1, 128, 3, 1, 2),
    WarpgroupConfig(64, 2, 2, 256, 2, 1, 1),
    WarpgroupConfig(128, 2, 1, 256, 2, 1, 1, 2),
    WarpgroupConfig(128, 2, 2, 128, 3, 1, 2),
    WarpgroupConfig(128, 2, 1, 128, 4, 2, 1),
]


@pytest.mark.parametrize("op", blocks.SPELLINGS, ids=lambda op: op.__name__)
def test_a_spelling_is_exact(device, op):
    given = blocks.inputs(device, 37, 384, 200)
    assert torch.equal(op(*given), blocks.oracle(*given))


@pytest.mark.parametrize("config", CONFIGS, ids=named)
@pytest.mark.parametrize(
    "shape",
    [(4240, 648, 128, 128), (1280, 520, 256, 1, torch.bfloat16), (608, 392, 32, 16), (320, 264, 64, 256)],
    ids=str,
)
def test_a_config_with_tails_and_many_tiles(hopper, few_processors, config, shape):
    given = blocks.inputs(hopper, 2 * config.rows + 19, *shape)
    ((number, _),) = program_for(blocks.flat, given, H100).choice.configs
    with overriding(choice=Choice(0, ((number, config),))):
        assert torch.equal(blocks.flat(*given), blocks.oracle(*given))


def test_tall_tiles_take_their_rows_first(hopper, few_processors):
    given = blocks.inputs(hopper, 700, 1040, 328)
    ((number, _),) = program_for(blocks.flat, given, H100).choice.configs
    with overriding(choice=Choice(0, ((number, WarpgroupConfig(256, 2, 1, 128, 3, 1, 1)),))):
        assert torch.equal(blocks.flat(*given), blocks.oracle(*given))


@pytest.mark.parametrize(("depth", "split"), [(64, 1), (128, 2), (256, 1)])
@pytest.mark.parametrize(("group", "block"), [(128, 128), (256, 64), (32, 128)])
def test_scales_that_make_no_box_for_a_16_bit_input(hopper, few_processors, depth, split, group, block):
    codes, scales, *weight = blocks.inputs(hopper, 150, 1280, 328, group, block)
    given = codes.bfloat16(), *weight
    ((number, _),) = program_for(blocks.weights_only, given, H100).choice.configs
    with overriding(choice=Choice(0, ((number, WarpgroupConfig(64, 2, 1, depth, 3, split, 1)),))):
        assert torch.equal(blocks.weights_only(*given), blocks.oracle(codes, torch.ones_like(scales), *weight))


@pytest.mark.parametrize("tokens", [64, 4096])
def test_every_spelling_takes_the_kernel_of_quant_linear(tokens):
    def last(op, **settings):
        with ow.strict():
            return program_for(op, Case(op, T=tokens, N=4096, **settings).arguments("meta"), H100).kernels[-1]

    built_in = last(BUILT_IN["linear_fp8"], B=128, W_SCALE="f32", activations="fp8_groups")
    for kernel in [built_in, *map(last, blocks.SPELLINGS)]:
        assert "it multiplies e4m3 codes, and scales the sum of each 128" in kernel.details
        assert kernel.config == built_in.config


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [(128, 128), None])
@pytest.mark.parametrize("tokens", [9, 300])
def test_lora_linear_with_quantized_activations(device, block_size, tokens):
    x, weight, a, b, slots = linear_inputs(device, tokens, 640, slices := (256, 128))
    x, packed = x * torch.rand_like(x), quant.QuantWeight.quantize(weight, "fp8", block_size=block_size)
    codes, scales = quant.quantize_fp8(x, group_size=block_size and 128)
    rounded = codes.double() * scales.double().repeat_interleave(640 // scales.shape[1], 1)
    base, delta = rounded @ packed.dequantize().double().T, x.new_zeros(tokens, 384)
    lora.add_lora(delta, x, a, b, slots, slices=slices)
    got = lora.lora_linear(x, packed, a, b, slots, slices=slices, activations="fp8").double()
    assert (got - base - delta).norm() < 0.005 * (base + delta).norm()
    unadapted = slots < 0
    assert (got - base)[unadapted].norm() < 0.005 * base[unadapted].norm()


def test_activations_need_an_fp8_weight(cpu):
    x, weight, a, b, slots = linear_inputs(cpu, 3, 64, (32,))
    with pytest.raises(ow.ArgumentError, match="takes an FP8 QuantWeight, and weight is dense"):
        lora.lora_linear(x, weight, a, b, slots, activations="fp8")
    with pytest.raises(ow.ArgumentError, match="expected None or 'fp8'"):
        lora.lora_linear(x, weight, a, b, slots, activations="int8")
