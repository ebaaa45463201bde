"""`create` beside PEFT's `get_peft_model`, and `save`."""

import copy
import errno
import json
import os
import pickle
import warnings

import peft
import pytest
import safetensors.torch
import torch

from adapting import edit_config, saved_adapter, tiny
from mixtures import ON_STACKS, mixture, old_stacks_adapter, pairs_adapter
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters
from training import pefts_weights, trainable_in_peft


def scales(model):
    return {name: one.scaling for name, one in model.named_modules() if isinstance(one, peft.tuners.lora.LoraLayer)}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"target_modules": "all-linear", "lora_dropout": 0.1, "bias": "none", "task_type": "CAUSAL_LM"}),
        ("llama", {"target_modules": "all-linear", "exclude_modules": ["up_proj"], "init_lora_weights": "gaussian"}),
        ("llama", {"target_modules": {"embed_tokens", "lm_head"}, "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "q_proj"], "init_lora_weights": False}),
        (
            "llama",
            {"target_modules": r".*1\..*[qv]_proj", "rank_pattern": {"q_proj": 9}, "alpha_pattern": {"v_proj": 1}},
        ),
        ("llama", {"target_modules": ["q_proj"], "layers_to_transform": [0], "target_parameters": ["v_proj.weight"]}),
        ("gpt2", {"target_modules": "all-linear"}),
        *((kind, {"target_modules": "all-linear"}) for kind in ("qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss")),
        ("qwen3_moe", {"target_modules": ["q_proj", "down_proj"]}),
        ("gpt_oss", {"target_parameters": ["mlp.experts.gate_up_proj"], "init_lora_weights": "gaussian"}),
    ],
)
def test_it_is_the_adapter_that_peft_makes(kind, fields, tmp_path):
    model, fields = tiny(kind) if kind in ("llama", "gpt2") else mixture(kind), {"r": 16, "lora_alpha": 6} | fields
    with warnings.catch_warnings(action="ignore"):
        theirs = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**copy.deepcopy(fields)))
    (adapters := Adapters(model)).create("new", **fields)
    ours, expected = adapters.state_dict("new"), pefts_weights(theirs)
    assert {key: one.shape for key, one in ours.items()} == {key: one.shape for key, one in expected.items()}
    for key, one in ours.items():
        for measure in (torch.std, lambda values: values.abs().median()):
            torch.testing.assert_close(measure(one), measure(expected[key]), rtol=0.3, atol=0)
    for one in adapters.parameters():
        one.data.normal_()
    adapters.save("new", tmp_path)
    again = trainable_in_peft(model, tmp_path)
    torch.testing.assert_close(pefts_weights(again), adapters.state_dict("new"), rtol=0, atol=0)
    assert scales(again) == scales(theirs)
    assert again.peft_config["default"].lora_dropout == fields.get("lora_dropout", 0)
    adapters.load("again", tmp_path, trainable=True)
    torch.testing.assert_close(adapters.parameters("again"), adapters.parameters("new"), rtol=0, atol=0)


def test_the_servers_get_plain_names(tmp_path):
    (adapters := Adapters(tiny())).create("new", target_modules=r".*\.[qv]_proj")
    adapters.save("new", tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == ["q_proj", "v_proj"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 0}, "create: r is 0"),
        ({"lora_dropout": 1}, "lora_dropout is 1"),
        ({"lora_dropout": "0.1"}, "lora_dropout is '0.1'"),
        ({"target_modules": None}, "target_modules is None"),
        ({"target_modules": ["q_proj", "v_prj"]}, "holds 'v_prj'"),
        ({"target_modules": "q_proj"}, "take in no layer"),
        ({"target_modules": ["input_layernorm"]}, "RMSNorm is no linear layer"),
        ({"target_modules": ["up_proj"]}, "leaves out .*gate_proj, which is fused"),
        ({"target_modules": "all-linear", "lora_dropout": 0.1}, "experts and target_parameters take none"),
        ({"target_parameters": ["norm.weight"]}, "holds 'norm.weight'"),
        ({"use_dora": True}, "use_dora=True"),
        ({"modules_to_save": ["lm_haed"]}, "modules_to_save holds 'lm_haed'"),
        ({"modules_to_save": ["layers"], "target_modules": ["lm_head"]}, "a ModuleList is never called"),
        ({"trainable_token_indices": [96]}, "holds 96, and model.embed_tokens has 96 tokens"),
        ({"trainable_token_indices": [3, 3]}, "without repeats"),
        ({"trainable_token_indices": [3], "modules_to_save": ["embed_tokens"]}, "and so does modules_to_save"),
        ({"rank": 4}, "rank=4"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"task_type": "SEQ_CLS"}, "task_type trains a head, and this model has no"),
        ({"r": 32}, "rank 32, and the pool has rank 16"),
    ],
)
def test_a_refusal_names_the_field_and_changes_nothing(fields, message):
    adapters = Adapters(model := mixture().requires_grad_(), rank=16)
    keys = list(model.state_dict())
    with pytest.raises(ArgumentError, match=message):
        adapters.create("new", **{"target_modules": ["q_proj"]} | fields)
    assert not adapters.names and list(model.state_dict()) == keys
    assert all(one.requires_grad for one in model.parameters())


def test_what_cannot_be_trained_is_refused(tmp_path):
    adapters = Adapters(model := mixture())
    with pytest.raises(ArgumentError, match="no adapter is trainable"):
        adapters.parameters()
    pairs_adapter(model, tmp_path / "pairs")
    saved_adapter(model, tmp_path / "dora", target_modules=["q_proj"], use_dora=True)
    edit_config(saved_adapter(model, tmp_path / "rate", target_modules=["q_proj"]), lora_dropout=-1)
    for name, message in (("pairs", "only whole stacks"), ("dora", "use_dora is true"), ("rate", "lora_dropout is -1")):
        adapters.load(name, tmp_path / name)
        with pytest.raises(ArgumentError, match=message):
            adapters.load(name, tmp_path / name, trainable=True)
    with pytest.raises(ArgumentError, match="'dora' is frozen"):
        adapters.save("dora", tmp_path)
    with pytest.raises(ArgumentError, match="named 'dora' already"):
        adapters.create("dora", **ON_STACKS)


def test_stacks_of_an_old_release_are_saved_as_peft_reads_them_now(tmp_path):
    merged = old_stacks_adapter(model := mixture(moe_intermediate_size=32), tmp_path, ["down_proj"])
    (adapters := Adapters(model)).load("old", tmp_path, trainable=True)
    adapters.save("old", tmp_path)
    adapters.load("new", tmp_path, trainable=True)
    torch.testing.assert_close(adapters.parameters("new"), adapters.parameters("old"))
    torch.testing.assert_close(trainable_in_peft(model, tmp_path).merge_and_unload().state_dict(), merged.state_dict())


def test_the_model_has_the_parameters_for_as_long_as_one_is_trainable():
    model = tiny().requires_grad_()
    model.model.norm.requires_grad_(False)
    before = {name: one.requires_grad for name, one in model.named_parameters()}
    with Adapters(model) as adapters:
        for name in ("a.b", "a/b"):
            adapters.create(name, target_modules="all-linear", rank_pattern={r"0\..*q_proj": 2})
        assert [id(one) for one in model.parameters() if one.requires_grad] == list(map(id, adapters.parameters()))
        assert len(adapters.parameters("a.b")) == 2 * 8
        assert {one.dtype for one in model.half().opweave_adapters.parameters()} == {torch.float32}
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert list(dict(other.named_parameters())) == list(before)
        adapters.unload("a.b")
        assert len(list(model.parameters())) == len(before) + 2 * 8
    assert {name: one.requires_grad for name, one in model.named_parameters()} == before


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("failing", [("fsync", 1), ("fsync", 2), *(("replace", call) for call in range(1, 5))])
@pytest.mark.parametrize("target", ["old", "new/inner"])
def test_a_save_that_fails_leaves_the_folder_whole(failing, target, tmp_path, monkeypatch):
    adapters = Adapters(model := tiny())
    (saved_adapter(model, tmp_path / "old") / "notes.txt").write_text("mine")
    adapters.create("new", target_modules=["q_proj"])
    before, (name, count), calls = contents(tmp_path), failing, []

    def full(*arguments, works=getattr(os, name)):
        calls.append(1)
        if len(calls) == count:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return works(*arguments)

    monkeypatch.setattr(os, name, full)
    with pytest.raises(ArgumentError, match=r"cannot save to .*No space left"):
        adapters.save("new", tmp_path / target)
    assert contents(tmp_path) == before
    adapters.save("new", tmp_path / "old")
    assert contents(tmp_path).keys() == before.keys() and (tmp_path / "old/notes.txt").read_text() == "mine"
    saved = safetensors.torch.load_file(tmp_path / "old/adapter_model.safetensors")
    torch.testing.assert_close(saved, adapters.state_dict("new"))


def test_an_adapter_that_has_diverged_does_not_replace_a_good_one(tmp_path):
    (adapters := Adapters(tiny())).create("new", target_modules=["q_proj"])
    adapters.save("new", tmp_path)
    before, adapters.parameters()[1].data[1, 0, 0] = contents(tmp_path), torch.nan
    with pytest.raises(ArgumentError, match=r"layers\.1\.self_attn\.q_proj\.lora_B\.weight of 'new' holds NaN"):
        adapters.save("new", tmp_path)
    assert contents(tmp_path) == before
