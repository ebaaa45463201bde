"""`from_pretrained` and `save_pretrained`, beside the dense models that the formats' makers give."""

import copy
import errno
import json
import os
import resource

import huggingface_hub
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.errors import EntryNotFoundError
from torch.utils._python_dispatch import TorchDispatchMode

from checkpoints import (
    FIXTURES,
    TOKENS,
    assert_same_model,
    by_compressed_tensors,
    by_transformers_alone,
    copied,
    edit_config,
    edit_tensors,
    experts,
    gpt_oss_in_mxfp4,
    llama,
    logits,
    packed_by_hand,
)
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, from_pretrained, quantize, save_pretrained
from opweave.quant import QuantWarning, QuantWeight

UP = "model.layers.0.mlp.up_proj"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def loaded(folder, device="cpu", **keywords):
    """With nothing that transformers would report as missing or unexpected."""
    model, report = from_pretrained(
        folder, device_map=device, output_loading_info=True, **{"dtype": "float32"} | keywords
    )
    assert not any(report.values())
    return model


def listing(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in folder.iterdir()}


@pytest.mark.parametrize(
    "name", ["nf4", "awq", "modelopt-nvfp4", *map(slow, ["gptq", "nf4-nested", "bitsandbytes-fp4", "modelopt-fp8"])]
)
def test_a_checkpoint_that_its_makers_wrote(device, name):
    model = loaded(FIXTURES / name, device)
    assert isinstance(model.get_submodule(UP).weight, QuantWeight)
    assert_same_model(model, safetensors.torch.load_file(FIXTURES / f"{name}.logits")["logits"])


@pytest.mark.parametrize("kind", ["awq", slow("fp8")])
def test_a_checkpoint_of_known_values(device, kind, tmp_path):
    dense = packed_by_hand(llama(attention_bias=True, tie_word_embeddings=True), tmp_path / "model", kind)
    assert_same_model(model := loaded(tmp_path / "model", device), dense)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC", "NVFP4", "MXFP4A16"])
def test_a_checkpoint_that_compressed_tensors_wrote(cpu, preset, tmp_path):
    by_compressed_tensors(tmp_path, preset, llama())
    model, theirs = loaded(tmp_path), by_transformers_alone(tmp_path)
    for name, weight in model.state_dict().items():  # it decodes FP4 in bf16
        torch.testing.assert_close(
            weight, theirs.get_parameter(name).float(), atol=0, rtol=2**-7 * ("FP4" in preset) + 1e-6
        )
    if "FP4" not in preset:
        assert_same_model(model, theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "method"), [("qwen3_moe", "awq"), ("mixtral", "awq"), ("deepseek_v3", "fp8")])
def test_experts_in_a_layer_each(device, kind, method, tmp_path):
    dense = packed_by_hand(experts(kind), tmp_path / "model", method, lambda layer: ".experts." in layer)
    assert_same_model(model := loaded(tmp_path / "model", device), dense)
    assert isinstance(model.model.layers[0].mlp.experts.down_proj, QuantWeight)


@pytest.mark.slow
def test_gpt_oss_as_it_is_published(device, tmp_path):
    dense = gpt_oss_in_mxfp4(tmp_path)
    assert_same_model(loaded(tmp_path, device), dense)


@pytest.mark.slow
def test_a_quantized_router_is_decoded_with_a_warning(cpu, tmp_path):
    model = experts("mixtral")
    dense = packed_by_hand(model, tmp_path / "model", "gptq", lambda layer: layer.endswith("moe.gate"))
    with pytest.warns(QuantWarning, match=r"decoded to dense: model.layers.\*.mlp.gate.weight"):
        assert_same_model(loaded(tmp_path / "model"), dense)


def test_a_quantized_head_and_gpt2s_transposed_layers(cpu, tmp_path):
    dense = packed_by_hand(llama(vocab_size=64), tmp_path / "head", "awq", lambda layer: layer == "lm_head")
    assert_same_model(loaded(tmp_path / "head"), dense)
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=64, n_layer=1, n_head=2))
    dense = packed_by_hand(gpt2, tmp_path / "gpt2", "awq", lambda layer: layer.endswith("attn.c_proj"))
    assert_same_model(loaded(tmp_path / "gpt2"), dense)


def test_no_weight_is_dense_while_it_loads(tmp_path):
    packed_by_hand(llama(hidden_size=128, intermediate_size=256, vocab_size=16), tmp_path / "model", "gptq")
    sizes = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if torch.is_tensor(result) and result.is_floating_point() and not result.is_meta:
                sizes.append(result.numel())
            return result

    with Watching():
        model = loaded(tmp_path / "model")
    assert 0 < max(sizes) <= 16 * 128
    assert not any("room" in name for name, _ in model.named_buffers())


def test_it_is_then_like_a_model_that_quantize_made(cpu, tmp_path):
    model = from_pretrained(FIXTURES / "nf4", attn_implementation="eager", max_position_embeddings=77)
    assert (model.dtype, model.config._attn_implementation) == (torch.bfloat16, "eager")
    assert (model.config.max_position_embeddings, model.name_or_path) == (77, str(FIXTURES / "nf4"))
    expected = logits(model.float())
    assert_same_model(copy.deepcopy(model), expected)
    model.save_pretrained(tmp_path)
    assert_same_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), expected)
    model.load_state_dict(state := model.state_dict())
    with pytest.raises(RuntimeError, match=r"up_proj.weight: it differs from the checkpoint's"):
        model.load_state_dict(state | {f"{UP}.weight": torch.ones(64, 64)})


@pytest.mark.slow
def test_adapters_train_on_nf4_as_on_its_dense_values(device):
    model = loaded(FIXTURES / "nf4-nested", device)
    dense = type(model)(model.config).to(device).eval()
    dense.load_state_dict(model.state_dict())
    gradients = []
    for one in model, dense:
        torch.manual_seed(0)
        adapters = Adapters(one.requires_grad_(False))
        adapters.create("new", r=4, target_modules=["up_proj", "down_proj"])
        with adapters.use(["new", None]):
            one(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        gradients.append([parameter.grad for parameter in adapters.parameters()])
    assert any(gradient.any() for gradient in gradients[1])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_another_head_may_be_missing_and_nothing_else(tmp_path):
    model = from_pretrained(FIXTURES / "nf4", model_class=transformers.AutoModelForSequenceClassification, num_labels=3)
    assert model.score.weight.shape == (3, 64)
    edit_tensors(folder := copied("nf4", tmp_path), lambda tensors: tensors.pop("model.norm.weight"))
    for model_class in None, transformers.AutoModelForSequenceClassification:
        with pytest.raises(ArgumentError, match=r"has no model.norm.weight, which a Llama"):
            from_pretrained(folder, model_class=model_class)


def test_folders_as_older_tools_wrote_them(cpu, tmp_path):
    dense = packed_by_hand(llama(), folder := tmp_path / "model", "gptq")
    edit_config(folder, quantization_config=None)
    (folder / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}', encoding="utf-8-sig")
    extras = {f"{UP}.bias": torch.zeros(64), "model.layers.0.self_attn.k_scale": torch.ones(())}
    edit_tensors(folder, lambda tensors: tensors.update(extras))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-32g.safetensors")
    assert_same_model(loaded(folder), dense)

    edit_config(folder := copied("modelopt-nvfp4", tmp_path), quantization_config=None)
    (folder / "consolidated.safetensors").write_bytes((folder / "model.safetensors").read_bytes())
    assert loaded(folder).get_submodule(UP).weight.scheme == "nvfp4"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (None, "has no quantization_config; load a dense model with transformers"),
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, r"not LLM.int8\(\)"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (
            {
                "quant_method": "compressed-tensors",
                "format": "marlin-24",
                "config_groups": {"a": {"weights": {"num_bits": 4}}},
            },
            "format is 'marlin-24'",
        ),
    ],
)
def test_another_format_is_refused_before_a_weight_is_fetched(config, cause, tmp_path, monkeypatch):
    edit_config(folder := copied("nf4", tmp_path), quantization_config=config)

    def download(repository, name, **options):
        assert name.endswith("config.json")
        if not (folder / name).exists():
            raise EntryNotFoundError(name)
        return folder / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ArgumentError, match=cause):
        from_pretrained("someone/model")


def test_what_cannot_load_is_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for source, keywords in (tmp_path, {}), (tmp_path / "model-Q4_K_M.gguf", {}), ("a/b", {"gguf_file": "b.gguf"}):
        with pytest.raises(ArgumentError, match="does not read GGUF"):
            from_pretrained(source, **keywords)
    with pytest.raises(ArgumentError, match="offloads a part"):
        from_pretrained(FIXTURES / "nf4", device_map={"model": "cpu", "lm_head": "disk"})
    edit_config(folder := copied("nf4", tmp_path), intermediate_size=96)
    with pytest.raises(
        ArgumentError, match=r"down_proj in .* has shape \[64, 64\], and by the config it has \[64, 96\]"
    ):
        from_pretrained(folder)
    edit_tensors(
        folder := copied("modelopt-fp8", tmp_path), lambda tensors: tensors.update({f"{UP}.bias": torch.ones(64)})
    )
    with pytest.raises(ArgumentError, match=r"up_proj.bias, and by its config that layer has no bias"):
        from_pretrained(folder)
    edit_tensors(
        folder, lambda tensors: [tensors.pop(f"{UP}.{name}") for name in ("bias", "weight_scale", "input_scale")]
    )
    with pytest.raises(ArgumentError, match=r"up_proj in .* is torch.float8_e4m3fn, with no scales"):
        from_pretrained(folder)


@pytest.fixture
def sharded(tmp_path):
    quantize(model := llama(), "int4", group_size=32)
    save_pretrained(model, tmp_path / "model", max_shard_bytes=20_000)
    return model, tmp_path / "model"


def test_a_missing_or_truncated_shard_is_named(cpu, sharded):
    model, folder = sharded
    assert_same_model(loaded(folder), model)
    shard = sorted(folder.glob("model-*"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ArgumentError, match=f"{shard.name} is truncated"):
        from_pretrained(folder)
    shard.unlink()
    with pytest.raises(ArgumentError, match=f"cannot read .*{shard.name}"):
        from_pretrained(folder)


def test_a_full_disk_leaves_what_was_there(sharded, tmp_path):
    model, folder = sharded
    before, limits = listing(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        for place in folder, tmp_path / "new" / "model":
            with pytest.raises(ArgumentError, match=f"cannot write .*{place}/model.safetensors: .*too large"):
                save_pretrained(model, place)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert listing(folder) == before
    assert not (tmp_path / "new").exists()


def test_a_save_replaces_the_model_alone_and_undoes_a_failed_move(sharded, monkeypatch):
    model, folder = sharded
    (folder / "tokenizer.json").write_text("{}")
    before, move = listing(folder), os.replace

    def failing(source, target):
        if (source.parent.name, source.name) == ("new", "config.json"):
            raise OSError(errno.EIO, "broken")
        move(source, target)

    with monkeypatch.context() as patch, pytest.raises(ArgumentError, match="broken"):
        patch.setattr(os, "replace", failing)
        save_pretrained(model, folder)
    assert listing(folder) == before
    save_pretrained(model, folder)
    assert set(listing(folder)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}


SCHEMES = {
    "int4": {"group_size": 32},
    "int4 with zero points and a short last group": {"group_size": 48, "symmetric": False},
    "int2": {"group_size": 32},
    "int8": {"symmetric": False},
    "fp8": {},
    "fp8 in blocks": {"block_size": (32, 32)},
    "mxfp4": {},
    "nvfp4": {},
}


@pytest.mark.parametrize("kind", ["int4", *map(slow, list(SCHEMES)[1:])])
def test_a_saved_model_loads_here_and_in_transformers_alone(cpu, kind, tmp_path):
    quantize(model := llama(tie_word_embeddings=True), kind.split()[0], skip=["o_proj"], **SCHEMES[kind])
    save_pretrained(model, tmp_path)
    again, theirs = loaded(tmp_path).state_dict(), by_transformers_alone(tmp_path)
    for name, weight in model.state_dict().items():
        assert torch.equal(again[name], weight)
        torch.testing.assert_close(
            theirs.get_parameter(name).float(), weight, atol=0, rtol=2**-7 * ("fp4" in kind) + 1e-6
        )
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "model.safetensors")


def test_a_model_is_saved_from_its_device(device, tmp_path):
    quantize(model := llama().to(device), "int4", group_size=32, skip=["down_proj"])
    quantize(model, "nvfp4")
    save_pretrained(model, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["quantization_config"]["format"] == "mixed-precision"
    assert torch.equal(logits(loaded(tmp_path, device)), logits(model))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "scheme", "group"), [("qwen3_moe", "int4", 32), ("mixtral", "fp8", None)])
def test_saved_experts_load_here_and_in_transformers_alone(cpu, kind, scheme, group, tmp_path):
    quantize(model := experts(kind), scheme, group_size=group, skip=["gate"])
    save_pretrained(model, tmp_path)
    again, theirs = loaded(tmp_path).state_dict(), by_transformers_alone(tmp_path)
    for name, weight in model.state_dict().items():
        assert torch.equal(again[name], weight)
        torch.testing.assert_close(theirs.get_parameter(name).float(), weight, atol=0, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("rounding", [{"scheme": "nvfp4"}, {"group_size": 32, "symmetric": False}])
def test_experts_that_transformers_would_misread_are_saved_with_a_warning(cpu, rounding, tmp_path):
    quantize(model := experts("qwen3_moe"), skip=["gate"], **rounding)
    with pytest.warns(QuantWarning, match="load this folder with opweave's from_pretrained"):
        save_pretrained(model, tmp_path)
    torch.testing.assert_close(loaded(tmp_path).state_dict(), model.state_dict(), atol=0, rtol=0)


def test_what_the_format_cannot_hold_is_refused_and_nothing_is_written(tmp_path):
    packed_by_hand(llama(), tmp_path / "ordered", "gptq act-order")
    gpt_oss_in_mxfp4(tmp_path / "stacks")
    Adapters(adapted := from_pretrained(FIXTURES / "modelopt-fp8"))
    models = {
        "no layer is quantized": llama(),
        "format has no NF4": from_pretrained(FIXTURES / "nf4"),
        "format has no act-order": from_pretrained(tmp_path / "ordered"),
        "files stack the experts": from_pretrained(tmp_path / "stacks"),
        "has adapters": adapted,
    }
    for cause, model in models.items():
        with pytest.raises(ArgumentError, match=cause):
            save_pretrained(model, tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
