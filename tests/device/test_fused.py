"""Twin products, stores that follow a product, reductions of its columns, and a softmax's statistics."""

import pytest
import torch

import fused
from opweave.codegen.target import TARGETS
from opweave.runtime.op import overriding, program_for
from opweave.schedules.choices import Choice
from opweave.schedules.contraction.tiled import TiledConfig
from opweave.schedules.contraction.warpgroup_block import WarpgroupConfig
from opweave.testing import Case, check
from products import named

# Between them: the staged epilogue with one panel and two, strips, a split depth, and both kinds of multicast.
CONFIGS = [
    WarpgroupConfig(rows=256, warpgroups=2, panels=1, depth=64, stages=3, split=1, share=2),
    WarpgroupConfig(rows=64, warpgroups=2, panels=2, depth=128, stages=2, split=1, share=1, stack=2),
    WarpgroupConfig(rows=8, warpgroups=2, panels=1, depth=128, stages=3, split=1, share=1),
    WarpgroupConfig(rows=32, warpgroups=2, panels=2, depth=64, stages=4, split=2, share=2),
]


def case_of(op, **sizes):
    names = {symbol.name for symbol in op._spec.sizes}
    return Case(op, F="f16", **{name: size for name, size in sizes.items() if name in names})


def assert_like_torch(case, device, oracle, tolerance=1e-3):
    given = case.arguments(device, integers=True)
    wanted, got = oracle(*(one.double() if one.is_floating_point() else one for one in given)), case.op(*given)
    for one, expected in zip(*(both if isinstance(both, tuple) else [both] for both in (got, wanted)), strict=True):
        torch.testing.assert_close(one.double(), expected, rtol=tolerance, atol=tolerance)


def first_kernel_with(case, config):
    number = program_for(case.op, case.arguments("meta"), TARGETS["sm_90a"]).kernels[0].number
    return overriding(choice=Choice(0, ((number, config),)))


@pytest.mark.parametrize("op", fused.IN_TORCH, ids=lambda op: op.__name__)
def test_a_product_computes_what_torch_does(any_form, op):
    assert_like_torch(case_of(op, T=37, B=2, L=2, K=320, N=136, E=3, D=64), any_form, fused.IN_TORCH[op])


@pytest.mark.parametrize("config", CONFIGS, ids=named)
@pytest.mark.parametrize(
    "op",
    [fused.two_weights, fused.stored_halves, fused.coded_halves, fused.loss, fused.padded],
    ids=lambda op: op.__name__,
)
def test_each_epilogue_of_warpgroups(few_processors, op, config):
    changes = {fused.padded: {"share": 1}}.get(op, {})
    if op is fused.coded_halves and config.rows >= 64:  # decoding takes registers
        changes = {"rows": config.rows // 2, "stack": 1}
    case = case_of(op, T=config.rows + 45, K=512, N=328, D=128)
    with first_kernel_with(case, WarpgroupConfig(**vars(config) | changes)):
        assert_like_torch(case, few_processors, fused.IN_TORCH[op])


@pytest.mark.parametrize("op", [fused.loss, fused.padded], ids=lambda op: op.__name__)
def test_tiles_on_warps(cuda, op):
    case = case_of(op, T=100, K=512, N=328, D=128)
    with first_kernel_with(case, TiledConfig(64, 128, 32, 3, 2, 4, 1)):
        assert_like_torch(case, cuda, fused.IN_TORCH[op])


@pytest.mark.parametrize("spelling", fused.ATTENTION)
def test_attention_and_its_logsumexp(any_form, spelling):
    tokens = 300 if any_form == "cuda" else 21
    assert_like_torch(case_of(fused.ATTENTION[spelling], T=tokens, H=1, D=64), any_form, fused.attention_in_torch, 4e-3)


@pytest.mark.parametrize("spelling", ["inside", "masked"])
def test_a_logsumexp_is_within_its_bound(device, spelling):
    case = case_of(fused.ATTENTION[spelling], T=150, H=1, D=64)
    for integers in (False, True):
        check(case.op, *case.arguments(device, integers=integers))


def test_a_logsumexp_of_keys_in_parts(cuda):
    assert_like_torch(case_of(fused.ATTENTION["inside"], T=2100, H=1, D=64), cuda, fused.attention_in_torch, 4e-3)
