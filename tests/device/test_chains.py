"""The `chain` schedule: other specs than attention's, and every shape of config."""

import runpy

import pytest
import torch

from attending import assert_agree, make_call, oracle
from chains import (
    CPU_CONFIGS,
    GIVEN,
    SMALL_WARP_CONFIGS,
    WARP_CONFIGS,
    WARPGROUP_CONFIGS,
    banded,
    listed_keys,
    perceptron,
    quantized_cache,
    scaled_by_token,
)
from helpers import ROOT, assert_exact, indices, integers
from opweave import tune
from opweave.attention import call as adapter
from opweave.ops.built_in import BUILT_IN
from opweave.runtime.op import overriding
from opweave.schedules.choices import Choice
from opweave.testing import Case, check, forcing
from paged_attention import paged_attention
from products import named

ATTENTION = BUILT_IN["cached_attention"]


def on_gpu_forms(device):
    return forcing("chain", gpu_forms=device == "cpu")


@pytest.mark.parametrize("gpu_forms", [False, True])
def test_a_perceptron_is_exact(device, gpu_forms):
    x, up, down, y = (integers(*shape, device=device) for shape in ((37, 40), (150, 40), (150, 24), (37, 24)))
    expected = y.double() + (x.double() @ up.double().T).relu() @ down.double()
    with forcing("chain", gpu_forms=gpu_forms and device == "cpu"):
        perceptron(x, up, down, y)
    assert_exact(y, expected.bfloat16())


@pytest.mark.parametrize("op", [banded, quantized_cache], ids=lambda op: op.__name__)
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_other_softmaxes(any_form, op, dtype):
    check(op, *Case(op, F=dtype, M=19, J=90).arguments(any_form))


@pytest.mark.parametrize(("code", "dtype"), [("i8", "bf16"), pytest.param("e4m3", "f16", marks=pytest.mark.slow)])
def test_a_cache_with_a_scale_for_each_token(any_form, code, dtype):
    check(scaled_by_token, *Case(scaled_by_token, CODE=code, F=dtype, K=48, N=32).arguments(any_form))


@pytest.mark.parametrize(("code", "columns"), [("i8", 64), ("e4m3", 320)])
def test_such_a_cache_on_warpgroups(hopper, code, columns):
    check(scaled_by_token, *Case(scaled_by_token, CODE=code, HEADS=70, K=64, N=columns, SLOTS=30).arguments(hopper))


def test_the_scale_of_an_unused_token_has_no_effect(any_form):
    given = Case(scaled_by_token, B=1, K=48, N=32).arguments(any_form)
    scales, table, lengths = given[3], given[5], given[6]
    table[0], lengths[0], scales[1, 4:] = torch.arange(6), 20, torch.nan
    assert scaled_by_token(*given).isfinite().all()


def test_keys_in_one_list(any_form):
    check(listed_keys, *Case(listed_keys, J=2100).arguments(any_form))


def test_a_value_between_the_rows_keys_has_no_effect(any_form):
    rows = 200 if any_form == "cuda" else 4
    q, keys, values = (torch.randn(shape).half() for shape in ((rows, 40), (300, 40), (300, 24)))
    ends = indices([12, 300, 0, 90] * (rows // 4))
    values[:4] = values[12:30] = values[90:100] = torch.nan
    check(banded, *(tensor.to(any_form) for tensor in (q, keys, values, ends)))


def test_loops_run_a_softmax_too(device):
    with forcing("loops"):
        check(banded, *Case(banded, M=5, J=30).arguments(device))


def test_paged_attention_with_alibi(any_form):
    query, keys, values = (torch.randn(shape).half() for shape in ((2, 3, 6, 16), (9, 8, 2, 16), (9, 8, 2, 16)))
    pages, lengths, slopes = indices([[7, 2, 5, 0], [3, 8, 8, 8]]), [29, 4], 0.5 ** torch.arange(1.0, 7)
    keys[3, 4:] = values[3, 4:] = keys[8] = values[8] = torch.nan
    given = query, keys, values, pages, indices(lengths), slopes
    got = paged_attention(*(tensor.to(any_form) for tensor in given), 0.25)
    for b, length in enumerate(lengths):
        k, v = (cache[pages[b]].flatten(0, 1)[:length].transpose(0, 1).double() for cache in (keys, values))
        distance = torch.arange(length) - torch.arange(length - 3, length)[:, None]
        bias = (slopes.double()[:, None, None] * distance).masked_fill(distance > 0, -torch.inf)
        q = query[b].transpose(0, 1).double()
        expected = torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], bias, enable_gqa=True)
        assert_agree([got[b]], expected.transpose(1, 2))
    assert len((ROOT / "examples/paged_attention.py").read_text().splitlines()) < 40


def assert_right_with(config, device, lengths, tokens, **options):
    call = make_call(lengths, tokens, heads=6, dtype=torch.bfloat16, **options)
    stage = 1003 if options.get("pairs") else 2  # on a GPU a pass moves the queries' rotation into the chain
    with overriding(choice=Choice(0, ((stage, config),))):
        assert_agree(call.run(device, share_buffer=True), oracle(call, share_buffer=True))


@pytest.mark.parametrize("config", CPU_CONFIGS, ids=named)
def test_cpu_configs(cpu, config):
    assert_right_with(config, cpu, [300, 14], 14, size=24, local_window_size=150)


@pytest.mark.parametrize("config", SMALL_WARP_CONFIGS, ids=named)
def test_small_warp_configs(device, config):
    with on_gpu_forms(device):
        assert_right_with(config, device, [130, 7], 7, size=24, local_window_size=100)


@pytest.mark.parametrize("config", [*WARP_CONFIGS, *WARPGROUP_CONFIGS], ids=named)
@pytest.mark.parametrize(
    "options", [{"size": 128, "pairs": 64}, {"size": 80, "softcap": 2.0, "local_window_size": 333}], ids=str
)
def test_gpu_configs(few_processors, config, options):
    assert_right_with(config, few_processors, [1000, 201, 90], 201, **options)


@pytest.mark.parametrize("config", [one for one in WARPGROUP_CONFIGS if one.groups == 2], ids=named)
def test_rows_that_come_line_by_line(few_processors, config):
    assert_right_with(config, few_processors, [1000, 201, 90], 201, size=72, local_window_size=333)


@pytest.mark.parametrize("config", [WARP_CONFIGS[0], WARPGROUP_CONFIGS[0]], ids=named)
def test_gpu_configs_with_keys_in_parts(hopper, config):
    assert_right_with(config, hopper, [3000, 45], 45, size=64, has_sink=True, scale=-0.1)


def test_the_result_follows_an_edit(device, tmp_path, monkeypatch):
    source, old = (ROOT / "dsl/opweave/ops/attention.py").read_text(), "z = scale * sum("
    assert source.count(old) == 1
    (tmp_path / "edited.py").write_text(source.replace(old, "z = -scale * sum(").replace("from .. ", "from opweave "))
    monkeypatch.setattr(adapter.specs, "cached_attention", runpy.run_path(tmp_path / "edited.py")["cached_attention"])
    call = make_call([9, 30], 1)
    got, call.attributes["scale"] = call.run(device, share_buffer=True), -0.25
    assert_agree(got, oracle(call, share_buffer=True))


@pytest.mark.slow
def test_a_sweep(device, tmp_path):
    case = Case(ATTENTION, **GIVEN, B=5, S=6, G=1, D=16, PAIRS=8, C=200, POSITIONS=200, seqlens_k="full")
    (outcome,) = tune.sweep(case, device, folder=tmp_path, width=1).outcomes
    assert outcome.finished and outcome.candidates > 1 and not outcome.dropped
