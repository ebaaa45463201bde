"""SmolLM2 is quantized, saved and loaded again."""

import pytest
import torch
import transformers

from opweave import ArgumentError
from opweave.integrations.transformers import from_pretrained, quantize, save_pretrained

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def test_it_gives_the_same_tokens_here_and_in_transformers_alone(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(["The capital of France is"], return_tensors="pt").to(DEVICE)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, device_map=DEVICE)
    quantize(model, "int4")
    save_pretrained(model, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 180e6  # 113 MB of it are the embedding in f32
    expected = model.generate(**batch, max_new_tokens=16, do_sample=False)
    for load in from_pretrained, transformers.AutoModelForCausalLM.from_pretrained:
        assert torch.equal(
            load(tmp_path, device_map=DEVICE).generate(**batch, max_new_tokens=16, do_sample=False), expected
        )


def test_the_dense_model_is_refused():
    with pytest.raises(ArgumentError, match="has no quantization_config; load a dense model with transformers"):
        from_pretrained(NAME)
