"""Adapted and quantized models as modules: copied, saved, loaded, and read by their parents."""

import copy
import io
import pickle
import warnings

import accelerate.hooks
import pytest
import torch
import transformers as tf

from adapting import assert_same_logits, built, check_rows, prompts, tiny, with_two_adapters
from multimodal import TEXT
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters, quantize
from opweave.quant import QuantWarning


def through_a_file(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def attributes(model):
    return [{name: type(value) for name, value in vars(module).items()} for module in model.modules()]


@pytest.mark.parametrize("copied", [copy.deepcopy, through_a_file, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("scheme", [None, "fp8"])
@torch.no_grad()
def test_a_copy_is_the_base_model_and_takes_adapters_of_its_own(device, copied, scheme, tmp_path):
    model, ids = tiny(device=device), prompts(2, device)
    with_two_adapters(model, tmp_path, "q_proj")[0].remove()
    if scheme:
        quantize(model, scheme)
    base, before = model(ids).logits, attributes(model)
    adapters = Adapters(model)
    adapters.load("a", tmp_path / "a")
    with adapters.use("a"):
        other, adapted = copied(model), model(ids).logits
        assert attributes(other) == before
        assert torch.equal(other(ids).logits, base)
    with Adapters(other) as others:
        others.load("a", tmp_path / "a")
        with others.use("a"):
            assert torch.equal(other(ids).logits, adapted)
    assert not torch.equal(adapted, base)


def test_a_copy_of_hooked_and_parametrized_layers_has_its_own_weights():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(3)))
    torch.nn.utils.parametrizations.weight_norm(model[0])
    accelerate.hooks.add_hook_to_module(model[1], accelerate.hooks.ModelHook())
    Adapters(model)
    accelerate.hooks.add_hook_to_module(model[2], accelerate.hooks.ModelHook())
    other = copy.deepcopy(model).requires_grad_(False)
    for layer, original in zip(other, model):
        next(layer.parameters()).zero_()
        assert not layer(torch.ones(8)).any()
        assert original(torch.ones(8)).any()


@pytest.mark.parametrize(("kind", "scheme"), [("llama", "int4"), ("gpt2", "int8"), ("falcon", "int8")])
def test_a_quantized_models_state(device, kind, scheme, tmp_path):
    model, other, ids = tiny(kind, device), tiny(kind, device, initializer_range=0.1), prompts(2, device)
    for one in (model, other):
        quantize(one, scheme, group_size=32)
    logits, state = model(ids).logits, model.state_dict()
    model.load_state_dict(state)
    assert torch.equal(model(ids).logits, logits)
    other.load_state_dict(state)
    assert_same_logits(other(ids).logits, logits)
    with Adapters(model):
        model.save_pretrained(tmp_path)
    assert_same_logits(tf.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)(ids).logits, logits)
    key = next(name for name in state if "mlp" in name and name.endswith("weight"))
    for wrong, message in (({key: state[key][1:]}, "not a tensor of shape"), ({key: state[key] / 0}, "holds NaN")):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state | wrong)
    del state[key]
    assert model.load_state_dict(state, strict=False) == ([key], [])


PARENTS = {
    "mamba": {"num_hidden_layers": 1, "hidden_size": 32, "time_step_rank": 32},
    "bloom": {"n_layer": 1, "hidden_size": 32, "n_head": 2, "pretraining_tp": 2, "slow_but_exact": True},
    "longcat_flash": {
        "num_layers": 1, "hidden_size": 32, "ffn_hidden_size": 32, "expert_ffn_hidden_size": 32, "n_routed_experts": 4,
        "zero_expert_num": 4, "moe_topk": 2, "num_attention_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32,
    },
}  # fmt: skip


@pytest.mark.parametrize("kind", PARENTS)
def test_a_quantized_weight_that_its_parent_reads(device, kind):
    config = tf.AutoConfig.for_model(kind, vocab_size=96, **PARENTS[kind])
    model, ids = built(tf.AutoModelForCausalLM.from_config, config, device), prompts(2, device)
    dense = copy.deepcopy(model)
    with warnings.catch_warnings(action="ignore"):
        quantize(model, "int8")
    dense.load_state_dict(model.state_dict())
    with pytest.warns(QuantWarning, match="decoded at each read"):
        assert_same_logits(model(ids).logits, dense(ids).logits)


def test_such_a_weight_takes_no_adapter_and_no_change(device, tmp_path):
    model = built(tf.MambaForCausalLM, tf.MambaConfig(vocab_size=96, **PARENTS["mamba"]), device)
    with_two_adapters(model, tmp_path, "dt_proj|x_proj")[0].remove()
    with warnings.catch_warnings(action="ignore"):
        quantize(model, "int8")
        adapters = Adapters(model)
        adapters.load("a", tmp_path / "a")
        with pytest.raises(ArgumentError, match=r"skipped on .*dt_proj"), adapters.use("a"):
            model(prompts(2, device))
    weight = model.backbone.layers[0].mixer.dt_proj.weight
    for change in (lambda: weight.div_(2), lambda: weight.data.zero_(), lambda: torch.nn.init.normal_(weight)):
        with pytest.raises(ArgumentError, match=r"dt_proj is quantized, and .* would change it"):
            change()


def test_quantize_names_what_it_left_dense(device):
    config = tf.MixtralConfig(**TEXT | {"num_hidden_layers": 2}, num_local_experts=2)
    with pytest.warns(QuantWarning, match=r"are: model\.layers\.\*\.mlp\.gate\.weight$"):
        quantize(built(tf.MixtralForCausalLM, config, device), "int8")
    with warnings.catch_warnings(action="error"):
        quantize(built(tf.MixtralForCausalLM, config, device), "int8", skip=["gate", "experts"])
        assert len(quantize(tiny("falcon", device), "int8", skip=["dense"])) == 3


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
def test_a_compressed_tensors_model(cpu, preset, tmp_path):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = tiny(hidden_size=128, intermediate_size=128, head_dim=64, num_hidden_layers=1)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"]))
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data.fill_(0.125 if name.endswith("_scale") else 0)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(str(tmp_path))
    packed = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ArgumentError, match=r"q_proj is packed by compressed-tensors.*dequantize=True"):
        Adapters(packed)
    with pytest.raises(ArgumentError, match="no dense linear layers"):
        quantize(packed)
    ids = prompts(2)
    with torch.no_grad():
        expected = packed(ids).logits  # this unpacks it, and its layers go on rounding their inputs
        with Adapters(packed) as adapters, adapters.use([None, None]):
            assert_same_logits(packed(ids).logits, expected)
    if preset == "W4A16":  # where inputs are rounded, a merged model is no oracle
        config = tf.CompressedTensorsConfig(dequantize=True)
        dense = tf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        check_rows(dense, tmp_path, "down_proj", {"input_ids": ids})
