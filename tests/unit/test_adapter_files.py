"""Adapters as people have them, and those that must be refused. Loading runs no kernel."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from adapting import edit_config, in_peft, saved_adapter, tiny
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, quantize

Q = "model.layers.0.self_attn.q_proj"
A = f"base_model.model.{Q}.lora_A.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    targets = ["q_proj", "embed_tokens"]
    return saved_adapter(tiny(), tmp_path_factory.mktemp("adapter"), r=16, lora_alpha=16, target_modules=targets)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


def loaded(source, model=None, **options):
    """The scale, A and B of one layer."""
    adapters = Adapters(model or tiny())
    adapters.load("one", source, **options)
    slots = adapters._layers[Q].slots
    return slots.scales[0].item(), slots.a[0].tolist(), slots.b[0].tolist()


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load(path.read_bytes())), path)


def test_rslora_divides_by_the_root(folder):
    assert (loaded(folder)[0], loaded(edit_config(folder, use_rslora=True))[0]) == (1, 4)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_another_editor_or_release(original, folder, encoding):
    path = folder / "adapter_config.json"
    given = json.loads(path.read_text())
    old = {name: given[name] for name in ("peft_type", "r", "lora_alpha", "target_modules")}
    path.write_text(
        json.dumps(old | {"enable_lora": None, "merge_weights": False, "later": []}, indent=1), encoding, newline="\r\n"
    )
    edit_tensors(
        folder, lambda tensors: {key.replace("A.weight", "A.default.weight"): one for key, one in tensors.items()}
    )
    assert loaded(str(folder)) == loaded(original)


def test_a_hub_id(original, tmp_path):
    repository, commit = tmp_path / "models--someone--adapter", "a" * 40
    shutil.copytree(original, repository / "snapshots" / commit / "inner")
    options = {"cache_dir": tmp_path, "revision": commit, "local_files_only": True}
    assert loaded("someone/adapter", subfolder="inner", **options) == loaded(original)
    with pytest.raises(ArgumentError, match=r"someone/other is not a folder, and the hub gave no adapter_config\.json"):
        loaded("someone/other", **options)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("r", 0), ("r", -5), ("r", "16"), ("r", None), ("r", True), ("lora_alpha", float("nan")),
        ("use_rslora", "false"), ("use_dora", True), ("lora_bias", True), ("peft_type", "IA3"), ("bias", "all"),
        ("rank_pattern", {"q_proj": 0}), ("alpha_pattern", {"(": 1}), ("modules_to_save", ["lm_head"]),
        ("init_lora_weights", "pissa_niter_4"), ("init_lora_weights", "olora"), ("alora_invocation_tokens", [1]),
        ("layer_replication", [[0, 2]]), ("trainable_token_indices", [0]), ("target_parameters", ["gate"]),
        ("use_qalora", True), ("ensure_weight_tying", 1), ("a_later_field", 0), ("target_modules", None),
        ("target_modules", ["q_proj"]), ("target_modules", ["q_proj", "embed_tokens", "v_proj"]),
    ],
    ids=str,
)  # fmt: skip
def test_a_field_is_refused_by_name(folder, field, value):
    with pytest.raises(ArgumentError, match=rf"adapter_config\.json: {field} "):
        loaded(edit_config(folder, **{field: value}))


@pytest.mark.parametrize(
    "changes", [{"hidden_size": 64}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"vocab_size": 90}], ids=str
)
def test_an_adapter_for_a_model_of_other_sizes(original, changes):
    with pytest.raises(ArgumentError, match="made for another model"):
        loaded(original, tiny(**changes))


def test_an_adapter_that_names_another_model(folder):
    def named(name):
        model = tiny()
        model.name_or_path = name
        return model

    edit_config(folder, base_model_name_or_path="someone/Tiny-Instruct")
    with pytest.raises(ArgumentError, match="is someone/Tiny-Instruct, and this model is someone/Tiny;"):
        loaded(folder, named("someone/Tiny"))
    expected = loaded(folder, named("someone/Tiny"), any_base=True)
    assert loaded(folder, named("mirror/tiny-instruct")) == loaded(folder, named("/models/mine")) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: {}, "holds no LoRA weights"),
        (lambda tensors: {key: one for key, one in tensors.items() if key != A}, f"lacks {Q}.lora_A"),
        (lambda tensors: tensors | {A: tensors[A] * torch.nan}, f"{Q} hold NaN"),
        (lambda tensors: tensors | {A: tensors[A].int()}, "expected floats"),
        (lambda tensors: tensors | {A: tensors[A][:8]}, "r or rank_pattern gives it rank 16"),
        (lambda tensors: tensors | {"model.norm.lora_A.weight": torch.ones(1)}, "that LlamaRMSNorm is no linear"),
        (lambda tensors: tensors | {"score.weight": torch.ones(1)}, "score.weight, which is neither LoRA nor"),
        (lambda tensors: tensors | {"lm_head.weight": torch.ones(96, 32)}, "lm_head.weight differs from the model's"),
    ],
)
def test_wrong_tensors(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(ArgumentError, match=message):
        loaded(folder)


def test_damaged_and_missing_files(folder):
    weights, marker = folder / "adapter_model.safetensors", folder / "was run"

    class Hostile:
        def __reduce__(self):
            return marker.touch, ()

    def refused(message, source=folder):
        with pytest.raises(ArgumentError, match=message):
            loaded(source)

    weights.write_bytes(weights.read_bytes()[:-9])
    refused("is not a whole safetensors file")
    weights.unlink()
    refused("has no adapter_model.safetensors or adapter_model.bin")
    torch.save({A: Hostile()}, folder / "adapter_model.bin")
    refused("is not a torch file of tensors alone")
    assert not marker.exists()
    refused("but its folder adapter has", folder.parent)
    refused("is not a folder", folder / "adapter_config.json")
    (folder / "adapter_config.json").write_text('{"r": 8,}')
    refused("is not JSON")
    (folder / "adapter_config.json").write_text('{"r": ' + "[" * 100_000 + "]" * 100_000 + "}")
    refused(r"adapter_config\.json.*(nest|recursion)")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 8}, r"rank 16, and the pool has rank 8\. Adapters\(rank="),
        ({"targets": ["q_proj"]}, "embed_tokens, which the pool leaves out"),
        ({"targets": ["query"]}, "targets holds 'query'"),
        ({"slots": 0}, "slots is 0"),
    ],
)
def test_a_pool_keeps_the_shape_that_it_was_given(original, options, message):
    with pytest.raises(ArgumentError, match=message):
        Adapters(tiny(), **options).load("one", original)


def test_a_model_with_pefts_layers_is_refused(original):
    for function in (Adapters, quantize):
        with pytest.raises(ArgumentError, match="base"):
            function(in_peft(tiny(), original))


def test_quantize_changes_all_layers_or_none():
    model = tiny()
    model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.nan
    before = repr(model)
    with pytest.raises(ArgumentError, match=r"layers\.1\.mlp\.up_proj"):
        quantize(model)
    assert repr(model) == before
