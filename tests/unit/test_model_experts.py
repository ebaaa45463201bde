"""The calls of `moe.experts` that a config gives are those that the servers and `Adapters` make."""

import json
import sys

import pytest
import torch

import opweave as ow
from adapting import prompts, saved_adapter
from mixtures import ON_STACKS, mixture
from opweave import moe
from opweave.cli import warm
from opweave.cli.tuning import _cases
from opweave.codegen.target import TARGETS
from opweave.integrations.serving.expert_models import expert_layers
from opweave.integrations.serving.variants import sources
from opweave.integrations.transformers import Adapters, quantize
from opweave.quant import QuantWeight
from opweave.runtime.binding import bind
from opweave.runtime.op import program_for
from opweave.schedules.choices import NO_OVERRIDES, TYPICAL_ROWS, bucket_of
from opweave.testing import Case
from opweave.tune import model_cases
from opweave.tune.cells import cells_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning:opweave")
HOPPER = TARGETS["sm_90a"]


def config(kind, hidden, inner, heads, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": 8}
    return {"model_type": kind, "dtype": "bfloat16", "num_hidden_layers": 4, "head_dim": 64, **sizes, **others}


QWEN = config("qwen3_moe", 2048, 6144, 32, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
MIXTRAL = config("mixtral", 4096, 14336, 32, num_local_experts=8, num_experts_per_tok=2)
DEEPSEEK = config(
    "deepseek_v3", 7168, 18432, 128, n_routed_experts=256, num_experts_per_tok=8, moe_intermediate_size=2048,
    quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
)  # fmt: skip
GPT_OSS = config("gpt_oss", 2880, 2880, 64, num_local_experts=32, num_experts_per_tok=4)


def first(model, op="experts", **options):
    return model_cases(model, ops=[op], tokens=[1], **options)[0]


def key_of(op, arguments, target=HOPPER):
    return op._variants.get(bind(op._spec, arguments), target, NO_OVERRIDES).key


@pytest.mark.parametrize("has_transformers", [True, False])
@pytest.mark.parametrize(
    ("model", "shards", "expected"),
    [
        (QWEN, (1, 1), (128, 8, 2048, 768, "silu", "absent")),
        (MIXTRAL, (2, 1), (8, 2, 4096, 7168, "silu", "absent")),
        (DEEPSEEK, (8, 2), (128, 8, 7168, 512, "silu", "absent")),
        (GPT_OSS, (4, 4), (8, 4, 2880, 2880, "swigluoai", "given")),
    ],
)
def test_a_shards_experts(model, shards, expected, has_transformers, monkeypatch):
    options = dict(zip(("tensor_parallel", "expert_parallel"), shards))
    if has_transformers:
        case = first(model, **options)
    else:
        monkeypatch.setitem(sys.modules, "transformers", None)
        with pytest.warns(UserWarning, match="experts are taken to be like .* transformers is not installed"):
            case = first(model, **options)
    assert tuple(case.settings[name] for name in ("E", "TOP", "H", "INNER", "activation", "down_bias")) == expected


def test_settings_go_to_the_ops_that_have_them():
    cases = model_cases(QWEN, ranks=[8, 64], tokens=[4], settings={"b": "transposed", "S": 1, "F": "f16"})
    assert {(case.op.__name__, *map(case.settings.get, ("R", "b", "S", "F"))) for case in cases} == {
        ("experts", None, None, None, "f16"),
        *(("experts_with_lora", rank, None, 1, "f16") for rank in (8, 64)),
        *((op, rank, "transposed", None, "f16") for op in ("add_lora", "lora_linear") for rank in (8, 64)),
    }


@pytest.mark.parametrize("top", [1, 6, 8])
def test_each_bucket_of_pairs_has_one_count_of_tokens(top):
    expected = [bucket_of(rows) for rows in TYPICAL_ROWS if (bucket_of(rows)[1] or top) >= top]
    for cases in (
        model_cases(QWEN | {"num_experts_per_tok": top}, ops=["experts"]),
        _cases("experts", {"TOP": top}, HOPPER),
    ):
        assert [cell.bucket for cell in cells_of(cases, HOPPER)] == expected and len(cases) == len(expected)


@pytest.mark.parametrize(
    ("told", "op", "settings"),
    [
        ({"quant_method": "mxfp4"}, "experts_mxfp4", {}),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "experts_fp8", {"down_B": 64, "gate_up_G": 128}),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "experts_int4", {"gate_up_G": 2048, "down_G": 768}),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "experts_int4", {"down_zeros": "given", "down_G": 64}),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"all": {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}},
            },
            "experts_int4",
            {"down_zeros": "absent", "down_G": 32, "down_W_SCALE": "bf16"},
        ),
    ],
)
def test_the_configs_format(told, op, settings):
    with pytest.warns(UserWarning, match="name the ops, as in linear_int4 .* for more than the experts"):
        plain, with_lora = model_cases(QWEN | {"quantization_config": told}, tokens=[1])
    assert (plain.op.__name__, with_lora.op.__name__) == (op, op.replace("experts", "experts_with_lora"))
    assert settings.items() <= plain.settings.items()
    bind(plain.op._spec, plain.arguments("meta"))


def test_fp8_in_blocks_is_tuned_on_a_checkpoints_own_tensors(monkeypatch):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "n_routed_experts": 2, "num_experts_per_tok": 2}
    case = first(DEEPSEEK | sizes | {"n_group": 1, "topk_group": 1})
    stacks = [
        QuantWeight.from_fp8(
            torch.zeros(2, 512, depth, dtype=torch.float8_e4m3fn), torch.ones(2, 4, depth // 128), (128, 128)
        )
        for depth in (512, 256)
    ]
    monkeypatch.setattr(moe, "_op", lambda *_: lambda *given: key_of(case.op, given))
    x, ids = torch.zeros(1, 512, dtype=torch.bfloat16), torch.zeros(1, 2, dtype=torch.int32)
    assert moe.experts(x, *stacks, ids, ids.float(), activations="fp8") == key_of(case.op, case.arguments("meta"))


@pytest.mark.parametrize(
    ("op", "told", "scheme", "dtype"),
    [
        ("experts", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "nf4", torch.float32),
        ("experts_nf4", None, "nf4", torch.bfloat16),
        ("experts", {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", torch.bfloat16),
    ],
)
def test_four_bit_floats_are_tuned_as_their_stacks_are_called(op, told, scheme, dtype, monkeypatch):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 16, "quantization_config": told}
    case = first(QWEN | sizes, op, settings={"weight_scales": "transposed"})  # as a CPU holds them
    stacks = [QuantWeight.quantize(torch.ones(16, 512, depth, dtype=dtype), scheme) for depth in (512, 256)]
    monkeypatch.setattr(moe, "_op", lambda *_: lambda *given: key_of(case.op, given))
    x, ids = torch.zeros(1, 512, dtype=torch.bfloat16), torch.zeros(1, 8, dtype=torch.int32)
    assert moe.experts(x, *stacks, ids, ids.float()) == key_of(case.op, case.arguments("meta"))


def test_a_named_format_comes_before_the_configs():
    case = first(DEEPSEEK, "experts_int4", settings={"G": 64, "down_G": 32})
    assert (case.op.__name__, case.sizes["gate_up_G"], case.sizes["down_G"]) == ("experts_int4", 64, 32)


@pytest.mark.parametrize("expert_map", ["given", "absent"])
def test_a_shard_gets_its_share_of_the_pairs(expert_map):
    tiny = {"dtype": "float32", "hidden_size": 8, "intermediate_size": 8, "num_experts": 16, "num_experts_per_tok": 4}
    options = {"tensor_parallel": 4, "expert_parallel": 4, "settings": {"expert_map": expert_map}}
    (case,) = model_cases(tiny, ops=["experts"], tokens=[400], **options)
    given = dict(zip((one.name for one in case.op._spec.parameters), case.arguments()))
    places = given["expert_map"][given["ids"]] if expert_map == "given" else given["ids"]
    assert (places[places >= 0].bincount() - 100).abs().max() < 30 and places.max() == 3


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"tensor_parallel": 5}, "inner width is 768, which the tensor-parallel size 5 does not divide"),
        ({}, {"tensor_parallel": 3, "expert_parallel": 3}, "size 3 does not divide 128 experts"),
        ({}, {"expert_parallel": 2}, "size 2 does not divide the tensor-parallel size 1"),
        ({}, {"expert_parallel": 0}, "expert_parallel is 0"),
        ({}, {"settings": {"E": 4}}, "E comes from the model's config"),
        ({}, {"settings": {"G": 64}}, "experts has no G"),
        ({"num_experts": None, "num_experts_per_tok": None}, {}, "has no experts that experts can run"),
        ({"num_experts_per_tok": 200}, {}, "a token takes 200 experts, and there are 128"),
        ({"model_type": None, "num_experts_per_tok": None}, {}, "num_experts_per_tok is missing"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, {}, "so name the op, as in experts_int4"),
        ({"model_type": None, "quantization_config": "fp8"}, {}, "so name the op"),
    ],
)
def test_bad_input_is_named(change, options, message):
    with pytest.raises(ow.ArgumentError, match=message):
        first({name: value for name, value in (QWEN | change).items() if value is not None}, **options)


def test_experts_that_we_cannot_run_are_left_out_aloud():
    with pytest.warns(UserWarning, match="experts are left out: .*activation is none of"):
        cases = model_cases(QWEN | {"hidden_act": "tanh"}, tokens=[1])
    assert {case.op.__name__ for case in cases} == {"add_lora", "lora_linear"}


def test_experts_that_stay_the_servers_are_not_warmed(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}))
    with pytest.warns(UserWarning, match="vllm keeps those with a quantization other than FP8"):
        assert not expert_layers("vllm", tmp_path, torch.bfloat16, 16, 1, 1, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "model", "shards"),
    [("vllm", QWEN, (4, 4)), ("sglang", QWEN, (4, 2)), ("sglang", DEEPSEEK, (8, 1)), ("vllm", GPT_OSS, (1, 1))],
)
def test_a_tuned_call_is_the_servers(host, model, shards, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(model))
    options = dict(zip(("tensor_parallel", "expert_parallel"), shards))
    cases = model_cases(tmp_path, ops=["experts", "experts_with_lora"], tokens=[8], **options)
    tuned = {(case.op, key_of(case.op, case.arguments("meta")).main) for case in cases}
    layer = expert_layers(host, tmp_path, torch.bfloat16, 16, *shards, False)[0]
    assert {(op, key_of(op, arguments).main) for op, arguments in layer.calls(8, 8)} <= tuned


@pytest.mark.slow
def test_a_servers_longest_prefill_is_compiled_ahead(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN))
    (layer,) = expert_layers("sglang", tmp_path, torch.bfloat16, 16, 1, 1, False)
    warmed = set(sources([layer], HOPPER, False, 16384, [8]))
    for op, arguments in layer.calls(16384, 8):
        assert set(program_for(op, arguments, HOPPER).units) <= warmed


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "scheme"), [("mixtral", "int4"), ("gpt_oss", "")])
def test_adapters_calls_are_tuned_and_warmed(kind, scheme, tmp_path, monkeypatch):
    model, calls, cpu = mixture(kind), [], TARGETS["cpu"]
    folder = saved_adapter(model, tmp_path / "adapter", r=8, **ON_STACKS)
    model.bfloat16().config.save_pretrained(tmp_path)
    if scheme:
        quantize(model, scheme, skip=["q_proj", "k_proj", "v_proj", "o_proj", "gate"])
    op_for = moe._op
    monkeypatch.setattr(moe, "_op", lambda *how: lambda *given: calls.append((op_for(*how), given)) or given[0])
    adapters = Adapters(model, targets=["experts"], rank=8)
    adapters.load("own", folder)
    with torch.no_grad(), adapters.use(["own", None, "own"]):
        model(prompts(3, "cpu"))
    ((op, given),) = calls
    settings = {"F": "bf16"} | ({"weight_scales": "transposed"} if scheme else {})  # as on a CPU
    case = first(tmp_path, op.__name__, ranks=[8], fused=False, settings=settings)
    assert key_of(op, case.arguments("meta"), cpu) == key_of(op, given, cpu)
    warmed = warm._sources(op, warm._for_any_batch(case, settings), lambda case: [case], cpu, NO_OVERRIDES)
    assert set(program_for(op, given, cpu).units) <= set(warmed)


@pytest.mark.slow
def test_warm_covers_prefills_whose_pairs_are_far_past_the_last_bucket():
    case = first(MIXTRAL)
    settings = warm._for_any_batch(case, {})
    warmed = set(warm._sources(case.op, settings, lambda case: [case], HOPPER, NO_OVERRIDES))
    for tokens in (3, 600, 9000, 40000, 10**6):
        arguments = Case(case.op, T=tokens, **settings).arguments("meta")
        assert set(program_for(case.op, arguments, HOPPER).units) <= warmed


def test_warm_skips_a_form_that_the_spec_refuses():
    size = ow.Size()

    @ow.op
    def halved(x: ow.In = ow.f32[size], is_paired: ow.Static = ow.one_of("yes", "no")) -> ow.Out:
        ow.require(size % (2 if is_paired == "yes" else 1) == 0)
        y = ow.empty(ow.f32[size])
        for n in ow.span(size):
            y[n] = x[n] / 2
        return y

    (name,) = (one.name for one in halved._spec.sizes)
    assert list(warm._sources(halved, {name: 3}, lambda case: [case], HOPPER, NO_OVERRIDES))
    with pytest.raises(ow.ArgumentError):
        list(warm._sources(halved, {name: 3, "is_paired": "yes"}, lambda case: [case], HOPPER, NO_OVERRIDES))
