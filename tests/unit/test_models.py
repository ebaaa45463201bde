"""From a model's config.json to the calls to tune."""

import json

import pytest

import opweave as ow
from helpers import ROOT
from opweave.tune import model_cases

LLAMA = json.loads((ROOT / "examples/llama-3-8b.json").read_text())


def shapes(config, **options):
    cases = model_cases(config, tokens=[1], ops=["add_lora"], **options)
    return [(case.settings["K"], case.settings["slices"]) for case in cases]


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        (1, [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,))]),
        (2, [(4096, (2048, 512, 512)), (2048, (4096,)), (4096, (7168, 7168)), (7168, (4096,))]),
        (16, [(4096, (256, 128, 128)), (256, (4096,)), (4096, (896, 896)), (896, (4096,))]),
    ],
)
def test_tensor_parallel_shards(shards, expected):
    assert shapes(LLAMA, tensor_parallel=shards) == expected


def test_head_dim_a_nested_text_config_and_an_ungated_mlp():
    text = LLAMA | {"head_dim": 256, "num_key_value_heads": None, "torch_dtype": None, "model_type": "phi"}
    assert shapes({"dtype": "float16", "text_config": text})[:3] == [
        (4096, (8192,) * 3),
        (8192, (4096,)),
        (4096, (14336,)),
    ]


def test_a_quantized_model_needs_its_ops_named():
    config = json.loads((ROOT / "examples/llama-3-8b.json").read_text()) | {"quantization_config": {"bits": 8}}
    with pytest.raises(ow.ArgumentError, match="quantization_config is set, so name the ops"):
        model_cases(config)
    cases = model_cases(config, ranks=[8, 16], tokens=[4], ops=["linear_int8"], settings={"G": -1})
    assert [(case.sizes["N"], case.sizes["G"]) for case in cases] == [
        (6144, 4096),
        (4096, 4096),
        (28672, 4096),
        (4096, 14336),
    ]


def test_ranks_tokens_and_settings_reach_every_case():
    cases = model_cases(LLAMA, ranks=[8, 64], tokens=[128, 2048], settings={"b": "transposed", "F": "f16"})
    assert {(case.op.__name__, *(case.settings[name] for name in "RTLbF")) for case in cases} == {
        (op, rank, tokens, slots, "transposed", "f16")
        for op in ("add_lora", "lora_linear")
        for rank in (8, 64)
        for tokens, slots in ((128, 8), (128, 32), (2048, 8))
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA, indent=2), encoding, newline="\r\n")
    assert shapes(tmp_path) == shapes(str(tmp_path / "config.json")) == shapes(LLAMA)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"hidden_size": None}, {}, "hidden_size is missing"),
        ({"hidden_size": "4096"}, {}, "hidden_size is '4096', expected a whole number"),
        ({"intermediate_size": -5}, {}, "intermediate_size is -5"),
        ({"model_type": "llama", "intermediate_size": 0}, {}, "intermediate_size is 0"),
        ({"model_type": "llama", "hidden_size": "4096"}, {}, "hidden_size is '4096', expected a whole number"),
        ({"model_type": "llama", "num_key_value_heads": 5}, {}, "num_key_value_heads is 5"),
        ({"model_type": "llama"}, {"tensor_parallel": 3}, "num_attention_heads is 32, which the tensor-parallel"),
        ({"intermediate_size": 1001}, {"tensor_parallel": 2}, "intermediate_size is 1001, which the tensor-parallel"),
        ({"num_attention_heads": 0}, {}, "num_attention_heads is 0"),
        ({"num_attention_heads": 24}, {}, "num_attention_heads is 24, which does not divide hidden_size"),
        ({"num_key_value_heads": 5}, {}, "num_key_value_heads is 5"),
        ({"torch_dtype": "float8"}, {}, "torch_dtype is 'float8'"),
        ({"torch_dtype": None}, {}, "dtype is missing"),
        ({"kv_lora_rank": 512}, {}, "kv_lora_rank is set"),
        ({"peft_type": "LORA"}, {}, "an adapter's config"),
        ({}, {"tensor_parallel": 3}, "num_attention_heads is 32, which the tensor-parallel size 3 does not divide"),
        ({}, {"tensor_parallel": 0}, "tensor_parallel is 0"),
        ({}, {"ranks": [0]}, r"ranks is \[0\]"),
        ({}, {"ranks": [16, -5]}, r"ranks is \[16, -5\]"),
        ({}, {"settings": {"K": 8}}, "K comes from the model's config"),
    ],
)
def test_a_bad_field_is_named(change, options, message):
    with pytest.raises(ow.ArgumentError, match=message):
        shapes(LLAMA | change, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read"),
        ('{"hidden_size": 4', "not JSON"),
        ("[]", "holds a list"),
        pytest.param("[" * 100_000, "nested too deeply", id="too deep to parse"),
        pytest.param('{"dtype": ' * 500 + "1" + "}" * 500, "nested too deeply", id="too deep to copy"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(ow.ArgumentError, match=message) as raised:
        shapes(tmp_path)
    assert "config.json" in str(raised.value)
