"""The tutorials' own code. `tests/hub/` has those with a model on the real one."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tutorials import follow

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def empty_folder(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OPWEAVE_TUNING_DIR", str(tmp_path / "tables"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")


@pytest.fixture
def tiny_model(empty_folder):
    """transformers takes a folder before a hub id of that name. Its layers have one shape, and so share kernels."""
    folder = "HuggingFaceTB/SmolLM2-135M-Instruct"
    words = ["<other>", "<end>", "Q", "A", ":", "?", "!", "What", "is", "the", "Arr", "matey", '{"', "answer", '"}']
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<other>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"eos_token": "<end>", "pad_token": "<end>", "model_input_names": ["input_ids", "attention_mask"]}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=len(words), initializer_range=0.2, eos_token_id=None)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_writing_a_kernel(device, capsys):
    names = follow("write-a-kernel", device, capsys)
    assert names["y"].device.type == device
    (table,) = Path("tables").glob("*.json")
    assert json.loads(table.read_text())["op"] == "fast_norm_linear"


def test_training_adapters(device, tiny_model, capsys):
    names = follow("train-adapters", device, capsys, has_its_model=False)
    assert names["losses"][-1] < 0.7 * names["losses"][0]
    assert [answer.split()[0] for answer in names["answers"][:2]] == ["Arr", '{"']
    assert [json.loads(Path(f"adapters/{name}/adapter_config.json").read_text())["r"] for name in names["styles"]] == [
        8,
        16,
    ]


def test_serving_adapters(device, tiny_model, capsys):
    names = follow("serve-adapters", device, capsys, has_its_model=False)
    assert any(key.endswith("weight_packed") for key in load_file("smollm2-int4/model.safetensors"))
    assert len(set(names["answers"])) == 3
    assert names["adapters"].names == ("pirate", "sailor")
