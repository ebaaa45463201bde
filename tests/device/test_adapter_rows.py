"""Whose rows a layer sees, and layers that a pass leaves out. The oracle is each adapter merged into the model."""

import pytest
import torch
import transformers as tf

import multimodal
from adapting import assert_same_logits, built, check_rows, prompts, tiny, with_two_adapters
from multimodal import CLIP, SIZES, SOUND, TOWERS
from opweave import ArgumentError

SLOW = pytest.mark.slow
FAMILIES = [
    "llava", "llava_next", "llava_video", "gemma3", "idefics3", "mistral3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl",
    "voxtral",
]  # fmt: skip


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        yield


def family(name, counts, device):
    model, batch = getattr(multimodal, name)(counts)
    return model.to(device), {key: value.to(device) for key, value in batch.items()}


def scores(**options):
    def run(model, batch):
        output = model.generate(
            **batch, **options, max_new_tokens=3, min_new_tokens=3, return_dict_in_generate=True, output_logits=True
        )
        return torch.stack(output.logits, 1)

    return run


@pytest.mark.parametrize("counts", [(1, 1), (2, 0), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_tower_takes_the_adapter_of_each_items_row(device, name, counts, tmp_path):
    model, batch = family(name, counts, device)
    check_rows(model, tmp_path, TOWERS, batch, ["a", "b"] if len(counts) == 2 else [None, "a", "b"])


@pytest.mark.parametrize(("name", "counts"), [("llava", (1, 1)), ("qwen2_vl", (2, 0)), ("qwen3_vl", (1, 1))], ids=str)
def test_generate_with_a_tower_and_beams(device, name, counts, tmp_path):
    model, batch = family(name, counts, device)
    check_rows(model, tmp_path, ".", batch, run=scores(num_beams=2))


def test_one_image_in_each_row_runs_the_tower_once(device, tmp_path):
    (model, batch), runs = family("llava", (1, 1), device), []
    adapters, _ = with_two_adapters(model, tmp_path, TOWERS)
    model.model.vision_tower.register_forward_hook(lambda *_: runs.append(1))
    with adapters.use(["a", "b"]):
        model(**batch)
    assert len(runs) == 1


def test_a_wrapper_with_its_own_arguments_and_head(device, tmp_path):
    class Scorer(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model, self.score = model, torch.nn.Linear(32, 32)

        def forward(self, batch):
            return self.score(self.model(**batch)[0])

    model, batch = family("llava", (2, 0), device)
    check_rows(Scorer(model.model).to(device), tmp_path, ".", batch, run=lambda model, batch: model(batch))


def test_the_inner_model_maps_images_too(device, tmp_path):
    model, batch = family("llava", (2, 0), device)
    check_rows(model, tmp_path, ".", batch, run=lambda model, batch: model.model(**batch)[0])


@pytest.mark.parametrize(("counts", "names"), [((1, 1), "ab"), ((3, 0), "aa"), ((2, 0), None)], ids=str)
def test_a_tower_that_is_not_mapped_needs_one_item_a_row_or_one_adapter(device, counts, names, tmp_path):
    model, batch = family("qwen2_audio", counts, device)
    if names:
        check_rows(model, tmp_path, TOWERS, batch, names)
    else:
        with pytest.raises(ArgumentError, match=r"audio_tower.*whose images or audio"):
            check_rows(model, tmp_path, TOWERS, batch)


def test_images_without_the_prompts_tokens_are_refused(device, tmp_path):
    model, batch = family("llava", (2, 0), device)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids"))
    with pytest.raises(ArgumentError, match=r"vision_tower.*whose images"):
        check_rows(model, tmp_path, TOWERS, batch)


def test_a_towers_result_without_placeholders_is_refused_when_used(device, tmp_path):
    model, batch = family("llava", (3, 0), device)
    adapters, _ = with_two_adapters(model, tmp_path, TOWERS)
    batch["input_ids"][1, 0] = multimodal.IMAGE
    with pytest.raises(ArgumentError, match="do not tell whose features"), adapters.use(["a", "b"]):
        model(**batch)


def test_text_alone_needs_no_tower(device, tmp_path):
    model, batch = family("llava", (1, 1), device)
    adapters, merged = with_two_adapters(model, tmp_path, TOWERS)
    with adapters.use(["a", "b"]):
        assert_same_logits(model(batch["input_ids"]).logits, merged[None](batch["input_ids"]).logits)


def test_towers_whose_items_are_the_rows(device, tmp_path):
    config = tf.CLIPConfig(text_config=SIZES | {"vocab_size": 96}, vision_config=CLIP, projection_dim=32)
    batch = {"input_ids": prompts(2), "pixel_values": torch.randn(2, 3, 16, 16)}
    model = built(tf.CLIPModel, config, device)
    check_rows(model, tmp_path, ".", batch, run=lambda model, batch: model(**batch).image_embeds)


def test_an_encoder_in_windows_and_cached_cross_attention(device, tmp_path):
    encoder = tf.DonutSwinConfig(image_size=16, patch_size=4, embed_dim=32, depths=[1], num_heads=[2], window_size=2)
    decoder = tf.BertConfig(**SIZES, vocab_size=64, is_decoder=True, add_cross_attention=True)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder, decoder_start_token_id=1)
    model, batch = built(tf.VisionEncoderDecoderModel, config, device), {"pixel_values": torch.randn(2, 3, 16, 16)}
    check_rows(model, tmp_path, r"^encoder.*attention|crossattention.*(key|value)", batch, run=scores(num_beams=2))


def test_whisper(device, tmp_path):
    decoder = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "vocab_size": 64}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = tf.WhisperConfig(**SOUND, **decoder, **tokens, max_source_positions=8, begin_suppress_tokens=None)
    model, batch = built(tf.WhisperForConditionalGeneration, config, device), {"input_features": torch.randn(2, 8, 16)}
    check_rows(model, tmp_path, "encoder.*[kv]_proj", batch, run=scores())


TIME_FIRST = {
    "longformer": (SIZES | {"attention_window": 4}, "query$"),
    "xlnet": ({"d_model": 32, "d_inner": 32, "n_layer": 1, "n_head": 2}, "layer_1"),
}


@pytest.mark.parametrize("kind", TIME_FIRST)
def test_time_is_not_taken_for_rows_of_the_same_number(device, kind, tmp_path):
    sizes, pattern = TIME_FIRST[kind]
    model = built(tf.AutoModel.from_config, tf.AutoConfig.for_model(kind, vocab_size=96, **sizes), device)
    check_rows(model, tmp_path, pattern, {"input_ids": prompts(4, length=4)}, "aaaa")
    with pytest.raises(ArgumentError, match=r"4 names, and .* the axes \[4, 4\]"):
        check_rows(model, tmp_path, pattern, {"input_ids": prompts(4, length=4)}, "abab")


def test_as_many_rows_as_tokens(device, tmp_path):
    check_rows(tiny(device=device), tmp_path, ".", {"input_ids": prompts(4, length=4)}, "abba")


def test_generate_repeats_rows_only_for_beams_and_sequences(device, tmp_path):
    """Guidance, as in MusicGen, puts a second batch after the first."""
    model, ids = tiny(device=device), prompts(2, device)
    adapters, _ = with_two_adapters(model, tmp_path, "q_proj")

    def guide(so_far, logits):
        return logits + model(so_far.repeat(2, 1)).logits[:2, -1]

    with pytest.raises(ArgumentError, match=r"2 names, and .* the axes \[4, 5\]"), adapters.use(["a", "b"]):
        model.generate(ids, max_new_tokens=1, logits_processor=[guide])


def wavlm():
    convolutions = {"conv_dim": [32], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embeddings": 4}
    config = tf.WavLMConfig(**SIZES, **convolutions, num_conv_pos_embedding_groups=2)
    return built(tf.WavLMModel, config), {"input_values": torch.randn(2, 32)}, "q_proj|output_dense"


def mamba():
    config = tf.MambaConfig(vocab_size=96, hidden_size=32, num_hidden_layers=1)
    return built(tf.MambaForCausalLM, config), {"input_ids": prompts(2)}, "dt_proj|in_proj"


def bloom():
    config = tf.BloomConfig(vocab_size=96, hidden_size=32, n_layer=1, n_head=2, pretraining_tp=2, slow_but_exact=True)
    return built(tf.BloomForCausalLM, config), {"input_ids": prompts(2)}, "self_attention.dense"


def mobilebert():
    sizes = {"embedding_size": 16, "intra_bottleneck_size": 32, "num_feedforward_networks": 1}
    config = tf.MobileBertConfig(**SIZES, **sizes, vocab_size=96)
    return built(tf.MobileBertForMaskedLM, config), {"input_ids": prompts(2)}, "predictions.dense"


@pytest.mark.parametrize("make", [wavlm, mamba, bloom, mobilebert])
@pytest.mark.parametrize("names", ["a", ["a", None]], ids=str)
def test_a_weight_that_its_parent_reads_is_an_error(device, make, names, tmp_path):
    model, batch, pattern = make()
    adapters, _ = with_two_adapters(model.to(device), tmp_path, pattern)
    batch = {key: value.to(device) for key, value in batch.items()}
    with pytest.raises(ArgumentError, match=r"adapter 'a' was skipped on .*reads its weight"), adapters.use(names):
        model(**batch)
    with adapters.use([None, None]):
        model(**batch)


def test_such_a_models_other_layers_take_adapters(device, tmp_path):
    model, batch, _ = mamba()
    check_rows(model.to(device), tmp_path, "in_proj", batch)


def test_a_layer_that_was_replaced_or_is_never_called_is_an_error(device, tmp_path):
    model, ids = tiny(device=device), prompts(2, device)
    model.spare = torch.nn.Linear(32, 32, device=device)
    adapters, _ = with_two_adapters(model, tmp_path, "spare")
    with pytest.raises(ArgumentError, match="skipped on spare: the model called none"), adapters, adapters.use("a"):
        model(ids)
    adapters, _ = with_two_adapters(model, tmp_path, "lm_head|q_proj")
    model.lm_head = torch.nn.Linear(32, 96, device=device)
    with pytest.raises(ArgumentError, match="skipped on lm_head: it was replaced"), adapters.use("a"):
        model(ids)


def test_a_linear_layer_that_returns_more_than_its_product(device, tmp_path):
    sizes = multimodal.TEXT | {"intermediate_size_mlp": 32, "num_local_experts": 2, "vocab_size": 96}
    model, batch = built(tf.Llama4ForCausalLM, tf.Llama4TextConfig(**sizes), device), {"input_ids": prompts(2)}
    for stack in model.model.layers[0].feed_forward.experts.parameters():
        stack.normal_(std=0.2)
    check_rows(model, tmp_path, "shared_expert", batch)
    with pytest.raises(ArgumentError, match="that Llama4Router returns more"):
        check_rows(model, tmp_path, "router", batch)


@SLOW
def test_torch_compile_neither_guesses_nor_skips(device, tmp_path):
    def compiled(model, batch):
        is_adapted = "forward" in vars(model)
        return (torch.compile(model, backend="eager") if is_adapted else model)(**batch, use_cache=False)[0]

    model, batch = family("llava", (2, 0), device)
    check_rows(model, tmp_path, TOWERS, batch, run=compiled)
    check_rows(model, tmp_path, "language_model", batch, run=compiled)
    model, batch, pattern = bloom()
    with pytest.raises(ArgumentError, match="reads its weight"):
        check_rows(model.to(device), tmp_path, pattern, batch, run=compiled)
