"""Adapters that were saved before transformers renamed their layers. Loading runs no kernel."""

import re

import pytest
import torch
import transformers as tf

import multimodal
from adapting import built, edit_config, merged_adapter
from multimodal import CLIP, PICTURES, SIZES
from opweave import ArgumentError
from opweave.integrations.transformers import Adapters


def model_of(family):
    if family == "vit":
        return built(tf.ViTForImageClassification, tf.ViTConfig(**PICTURES | {"num_hidden_layers": 2}))
    return getattr(multimodal, family)((1, 1))[0]


def as_in_transformers_4(name):
    for new, old in (
        (r"^lm_head", "language_model.lm_head"),
        (r"^model\.language_model", "language_model.model"),
        (r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model."),
        (r"^model\.(?=multi_modal)", ""),
    ):
        name = re.sub(new, old, name)
    return name


def qwen_in_transformers_4(name):
    return name.replace("model.visual", "visual").replace("model.language_model", "model")


def vit_in_transformers_4(name):
    return name.replace("vit.layers", "vit.encoder.layer").replace("attention.q_proj", "attention.attention.query")


def loaded_deltas(model, folder):
    with Adapters(model) as adapters:
        adapters.load("old", folder)
        slots = {name: adapters._layers[name].slots for name in adapters._pool.adapters["old"].targets}
        return {name: own.scales[0] * own.b[0, :, :4] @ own.a[0, :4] for name, own in slots.items()}


@pytest.mark.parametrize(
    ("family", "pattern", "rename"),
    [
        ("llava", ".", as_in_transformers_4),
        ("gemma3", "_proj", as_in_transformers_4),
        ("mistral3", "language_model|linear_1", as_in_transformers_4),
        ("qwen2_vl", "model", qwen_in_transformers_4),
        ("qwen2_5_vl", "model", qwen_in_transformers_4),
        ("vit", "q_proj|query", vit_in_transformers_4),
    ],
)
def test_old_names_reach_todays_layers(family, pattern, rename, tmp_path):
    model = model_of(family)
    merged = merged_adapter(model, tmp_path, pattern, rename)
    layers = {name: one for name, one in model.named_modules() if isinstance(one, torch.nn.Linear)}
    changes = {name: merged.get_submodule(name).weight - one.weight for name, one in layers.items()}
    torch.testing.assert_close(
        loaded_deltas(model, tmp_path), {name: one for name, one in changes.items() if one.any()}
    )


def test_the_configs_patterns_are_about_the_old_names(tmp_path):
    model = model_of("llava")
    merged_adapter(model, tmp_path, "language_model.*q_proj", as_in_transformers_4)
    (before,) = loaded_deltas(model, tmp_path).values()
    edit_config(tmp_path, alpha_pattern={r"^language_model\.model\..*q_proj": 16})
    (after,) = loaded_deltas(model, tmp_path).values()
    torch.testing.assert_close(after, 2 * before)


def test_an_old_adapter_that_lacks_a_layer_is_refused(tmp_path):
    config = tf.LlavaConfig(text_config=multimodal.LLAMA | SIZES | {"num_hidden_layers": 2}, vision_config=CLIP)
    model = built(tf.LlavaForConditionalGeneration, config)
    merged_adapter(model, tmp_path, r"0\.mlp\.up_proj", as_in_transformers_4)
    with pytest.raises(ArgumentError, match=r"takes in model\.language_model\.layers\.1\.mlp\.up_proj"):
        loaded_deltas(model, edit_config(tmp_path, target_modules=["up_proj"]))


def test_a_layer_that_was_since_split_is_refused(tmp_path):
    model = built(tf.NomicBertModel, tf.NomicBertConfig(**SIZES))
    merged_adapter(model, tmp_path, "q_proj", lambda _: "encoder.layers.0.attn.Wqkv")
    with pytest.raises(ArgumentError, match=r"attn\.Wqkv, which transformers has since fused, split"):
        loaded_deltas(model, tmp_path)
