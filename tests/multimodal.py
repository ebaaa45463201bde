"""Tiny models with towers. Each comes with a batch whose rows have the given numbers of images or clips."""

import torch
import transformers as tf

from adapting import built

IMAGE, VIDEO, START, END = 63, 62, 61, 60
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0, "eos_token_id": None}
LLAMA = TEXT | {"model_type": "llama"}
PICTURES = SIZES | {"image_size": 16, "patch_size": 8}
CLIP = PICTURES | {"model_type": "clip_vision_model"}
SIGLIP = PICTURES | {"model_type": "siglip_vision_model", "vision_use_head": False}
SOUND = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "num_mel_bins": 8}
TOWERS = r"^(?!.*(language_model|text_model|lm_head))"


def prompts(rows, length=12):
    """They start with each row's special tokens."""
    ids = torch.randint(3, 59, (len(rows), max(length, 2 + max(map(len, rows)))))
    for row, tokens in zip(ids, rows):
        row[: len(tokens)] = torch.tensor(tokens)
    return ids


def pictures(counts, tokens, *shape):
    ids = prompts([[IMAGE] * tokens * count for count in counts])
    return {"input_ids": ids, "pixel_values": torch.randn(sum(counts), *shape, 3, 16, 16)}


def llava(counts):
    config = tf.LlavaConfig(image_token_index=IMAGE, vision_feature_layer=-1, text_config=LLAMA, vision_config=CLIP)
    return built(tf.LlavaForConditionalGeneration, config), pictures(counts, 4)


def llava_next(counts):
    parts = {"text_config": LLAMA, "vision_config": CLIP, "image_grid_pinpoints": [[16, 32]]}
    config = tf.LlavaNextConfig(image_token_index=IMAGE, vision_feature_layer=-1, **parts)
    batch = pictures(counts, 14, 3) | {"image_sizes": torch.tensor([[16, 32]] * sum(counts))}
    return built(tf.LlavaNextForConditionalGeneration, config), batch


def llava_video(counts):
    parts = {"text_config": LLAMA, "vision_config": CLIP, "vision_feature_layer": -1}
    config = tf.LlavaNextVideoConfig(image_token_index=IMAGE, video_token_index=VIDEO, **parts)
    ids = prompts([[VIDEO] * 2 * count for count in counts])
    batch = {"input_ids": ids, "pixel_values_videos": torch.randn(sum(counts), 2, 3, 16, 16)}
    return built(tf.LlavaNextVideoForConditionalGeneration, config), batch


def gemma3(counts):
    config = tf.Gemma3Config(text_config=TEXT, vision_config=SIGLIP, mm_tokens_per_image=4, image_token_index=IMAGE)
    model, batch = built(tf.Gemma3ForConditionalGeneration, config), pictures(counts, 4)
    model.model.multi_modal_projector.mm_input_projection_weight.normal_(std=0.2)
    return model, batch | {"token_type_ids": (batch["input_ids"] == IMAGE).long()}


def idefics3(counts):
    """It pads each row's images with blank ones, and drops those."""
    config = tf.Idefics3Config(
        text_config=LLAMA, vision_config=PICTURES, scale_factor=1, image_token_id=IMAGE, pad_token_id=0
    )
    batch = pictures(counts, 4)
    batch["pixel_values"] = torch.nn.utils.rnn.pad_sequence(batch["pixel_values"].split(counts), batch_first=True)
    return built(tf.Idefics3ForConditionalGeneration, config), batch


def mistral3(counts):
    """Its tower joins all images into one row."""
    parts = {"text_config": LLAMA, "vision_config": PICTURES | {"model_type": "pixtral", "head_dim": 16}}
    config = tf.Mistral3Config(image_token_index=IMAGE, spatial_merge_size=1, **parts)
    batch = pictures(counts, 4) | {"image_sizes": torch.tensor([[16, 16]] * sum(counts))}
    return built(tf.Mistral3ForConditionalGeneration, config), batch


def _qwen(kind, counts, **vision):
    """Images have 16 or 8 patches, so two have as many as two rows have tokens. The last row has a video too."""
    text = TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision |= {"depth": 1, "hidden_size": 32, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1}
    tokens = {"image_token_id": IMAGE, "video_token_id": VIDEO}
    tokens |= {"vision_start_token_id": START, "vision_end_token_id": END}
    model = built(kind, kind.config_class(text_config=text, vision_config=vision, **tokens))
    heights = torch.tensor([4, 2] * sum(counts))[: sum(counts)]
    rows = [[one for height in own for one in (START, *[IMAGE] * height, END)] for own in heights.split(counts)]
    ids = prompts([*rows[:-1], [*rows[-1], START, VIDEO, VIDEO, END]])
    return model, {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE) + 2 * (ids == VIDEO),
        "pixel_values": torch.randn(4 * int(heights.sum()), 12),
        "image_grid_thw": torch.tensor([[1, height, 4] for height in heights]),
        "pixel_values_videos": torch.randn(8, 12),
        "video_grid_thw": torch.tensor([[1, 2, 4]]),
    }


def qwen2_vl(counts):
    return _qwen(tf.Qwen2VLForConditionalGeneration, counts, embed_dim=32, mlp_ratio=1)


def qwen2_5_vl(counts):
    """It reorders patches by windows."""
    sizes = {"intermediate_size": 32, "out_hidden_size": 32, "window_size": 4}
    return _qwen(tf.Qwen2_5_VLForConditionalGeneration, counts, fullatt_block_indexes=[], **sizes)


def qwen3_vl(counts):
    """Its tower feeds the text's layers too."""
    sizes = {"intermediate_size": 32, "out_hidden_size": 32, "num_position_embeddings": 16}
    return _qwen(tf.Qwen3VLForConditionalGeneration, counts, deepstack_visual_indexes=[0], **sizes)


def _clips(counts, tokens):
    ids = prompts([[IMAGE] * tokens * count for count in counts])
    return {"input_ids": ids, "attention_mask": ids >= 0, "input_features": torch.randn(sum(counts), 8, 16)}


def voxtral(counts):
    audio = SIZES | {"model_type": "voxtral_encoder", "num_mel_bins": 8, "max_source_positions": 8}
    config = tf.VoxtralConfig(audio_config=audio, text_config=LLAMA, audio_token_id=IMAGE)
    return built(tf.VoxtralForConditionalGeneration, config), _clips(counts, 8)


def qwen2_audio(counts):
    """Its `forward` runs the tower itself."""
    audio = SOUND | {"max_source_positions": 8}
    config = tf.Qwen2AudioConfig(audio_config=audio, text_config=LLAMA, audio_token_index=IMAGE)
    batch = _clips(counts, 4) | {"feature_attention_mask": torch.ones(sum(counts), 16, dtype=torch.long)}
    return built(tf.Qwen2AudioForConditionalGeneration, config), batch
