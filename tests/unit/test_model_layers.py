"""The shapes that a config gives are those of the model's own layers."""

import json
import sys
from contextlib import nullcontext

import pytest
import torch

import opweave as ow
from helpers import ROOT
from opweave.integrations.serving.models import model_layers
from opweave.integrations.serving.variants import Sharded
from opweave.tune import model_cases

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::UserWarning:opweave")


def sizes(kind, hidden, inner, heads, key_heads, **others):
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    return {"model_type": kind, "num_hidden_layers": 4, **dict(zip(names, (hidden, inner, heads, key_heads))), **others}


LLAMA = json.loads((ROOT / "examples/llama-3-8b.json").read_text())
OF_LLAMA = [(4096, (4096, 1024, 1024)), (4096, (4096,)), (4096, (14336, 14336)), (14336, (4096,))]
QWEN3_MOE = sizes("qwen3_moe", 2048, 6144, 32, 4, head_dim=128, num_experts=128, moe_intermediate_size=768)
QWEN3_NEXT = sizes(
    "qwen3_next", 2048, 5120, 16, 2, head_dim=256, num_experts=512, shared_expert_intermediate_size=512,
    linear_num_key_heads=16, linear_num_value_heads=32,
)  # fmt: skip
PHI3 = sizes("phi3", 5120, 17920, 40, 10)
LATENT = sizes("deepseek_v3", 7168, 18432, 128, 128, q_lora_rank=1536, kv_lora_rank=512, moe_intermediate_size=2048)


def shapes(config, **options):
    cases = model_cases(config, tokens=[1], ops=["add_lora"], settings={"F": "bf16"}, **options)
    return [(case.settings["K"], case.settings["slices"]) for case in cases]


def saved(kind, folder):
    transformers.AutoConfig.for_model(kind).save_pretrained(folder)
    return folder


@pytest.fixture
def without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def test_experts_are_no_mlp():
    attention = [(2048, (4096, 512, 512)), (4096, (2048,))]
    assert shapes(QWEN3_MOE) == attention
    assert shapes(QWEN3_MOE | {"mlp_only_layers": [2]}) == [*attention, (2048, (6144, 6144)), (6144, (2048,))]


def test_gated_and_linear_attention():
    assert shapes(QWEN3_NEXT)[0] == (2048, (8192, 512, 512))
    attention = {(2048, (2048, 256, 256)), (1024, (2048,)), (2048, (3072,)), (2048, (16,))}
    shared_expert = {(2048, (128, 128)), (128, (2048,)), (2048, (1,))}
    assert set(shapes(QWEN3_NEXT, tensor_parallel=4)) == attention | shared_expert


def test_latent_attention_keeps_its_latents_whole():
    attention = {(7168, (1536, 576)), (1536, (3072,)), (512, (4096,)), (2048, (7168,))}
    mlps = {(7168, (2304, 2304)), (2304, (7168,)), (7168, (256, 256)), (256, (7168,))}
    assert set(shapes(LATENT, tensor_parallel=8)) == attention | mlps


def test_layers_that_transformers_holds_whole(tmp_path):
    assert shapes(PHI3, tensor_parallel=2)[::2] == [(5120, (2560, 640, 640)), (5120, (8960, 8960))]
    assert shapes(PHI3, fused=False) == [(5120, (7680,)), (5120, (5120,)), (5120, (35840,)), (17920, (5120,))]
    (tmp_path / "config.json").write_text(json.dumps(PHI3))
    for host, expected in (("vllm", True), ("sglang", False)):
        slices = {layer.slices for layer in model_layers(host, tmp_path, 16, 1, False, {"F": "bf16"})}
        assert (5120, 1280, 1280) in slices and ((7680,) in slices) == expected


def test_fully_sharded_layers_follow_their_own_split(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LATENT))
    layers = model_layers("vllm", tmp_path, 16, 2, True, {"F": "bf16"})
    assert {layer.slices for layer in layers if not isinstance(layer, Sharded)} == {(1536, 576)}
    own_ranks = {layer.width: layer.own_rank for layer in layers if isinstance(layer, Sharded)}
    assert own_ranks == {7168: 8, 1536: 8, 512: 8, 8192: 16, 9216: 16, 1024: 16}


@pytest.mark.parametrize("kind", ["gpt2", "falcon", "arcee", "bert", "t5", "gpt_oss", "qwen2_moe", "falcon_h1", "lfm2"])
def test_unfused_shapes_are_the_blocks_weights(kind, tmp_path):
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind))
    expected = set()
    for name, layer in model.named_modules():
        if type(layer).__name__ in ("Linear", "FalconLinear", "Conv1D") and not name.startswith("pooler"):
            inputs, outputs = layer.weight.shape if kind == "gpt2" else layer.weight.T.shape
            expected.add((inputs, (outputs,)))
    assert set(shapes(saved(kind, tmp_path), fused=False)) == expected


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("mllama", OF_LLAMA),  # its language model has no class of its own
        ("llava", [(4096, (4096,) * 3), (4096, (4096,)), (4096, (11008, 11008)), (11008, (4096,))]),
    ],
)
def test_a_tower_is_left_out(kind, expected, tmp_path):
    assert shapes(saved(kind, tmp_path)) == expected


def test_a_layer_whose_split_is_unknown_is_named(tmp_path):
    with pytest.warns(UserWarning, match="how a server splits in_proj between shards"):
        assert (4096, (2048, 512, 512)) in shapes(saved("falcon_h1", tmp_path), tensor_parallel=2)


@pytest.mark.parametrize("kind", [None, "llama", "mistral", "qwen2"])
def test_a_trimmed_config(kind):
    assert shapes(LLAMA | {"model_type": kind}) == OF_LLAMA


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "like Llama's, since .* no model_type 'own'"),
        ({"model_type": "gemma3"}, "like Llama's, since .* hidden_size outside a text_config"),
        ({"model_type": "qwen2", "hidden_act": "own"}, "like Llama's, since .* cannot build this qwen2 .*'own'"),
    ],
)
def test_a_model_that_is_not_built_is_guessed_aloud(change, message):
    with pytest.warns(UserWarning, match=message):
        assert shapes(LLAMA | change) == OF_LLAMA


@pytest.mark.parametrize(
    ("kind", "missing", "default", "shape"),
    [
        ("llama", "intermediate_size", 11008, (11008, (4096,))),
        ("mistral", "num_key_value_heads", 8, (4096, (4096, 1024, 1024))),
        ("gemma", "head_dim", 256, (8192, (4096,))),
    ],
)
def test_a_default_size_is_taken_aloud(kind, missing, default, shape):
    config = {name: value for name, value in LLAMA.items() if name != missing}
    with pytest.warns(UserWarning, match=f"{missing} is missing, so it is {kind}'s default, {default}"):
        assert shape in shapes(config | {"model_type": kind})


@pytest.mark.parametrize("kind", ["llama", "gemma2", "phi", "phi3", "gpt_neox", "arcee", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"fused": False}], ids=str)
def test_without_transformers_the_shapes_are_the_same(kind, options, tmp_path, request):
    built = shapes(saved(kind, tmp_path), **options)
    request.getfixturevalue("without_transformers")
    with nullcontext() if kind == "llama" else pytest.warns(UserWarning, match="transformers is not installed"):
        assert shapes(tmp_path, **options) == built


@pytest.mark.parametrize("config", [QWEN3_NEXT, LATENT, sizes("lfm2", 2048, 12288, 32, 8)])
def test_without_transformers_other_layouts_are_refused(config, without_transformers):
    with pytest.raises(ow.ArgumentError, match=r"unlike Llama's.*transformers is not installed"):
        shapes(config)
