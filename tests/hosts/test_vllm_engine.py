from bare import ON_GPU

import pytest
import torch

from checks import child, output_of, report_in

MODEL, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Three things to take on a long walk are", 10
ADAPTERS = {
    "attention": {"r": 8, "target_modules": ["q_proj", "v_proj"]},
    "everything": {"r": 16, "target_modules": "all-linear"},
    "stabilized": {"r": 4, "target_modules": "all-linear", "use_rslora": True},
}


def greedy(model, prompt):
    tokens = prompt
    for _ in range(TOKENS):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(2)], 1)
    return tokens[0, -TOKENS:].tolist()


@pytest.mark.skipif(ON_GPU, reason="the engine runs on the CPU, and this environment is for a GPU")
def test_three_adapters_through_two_slots_give_pefts_tokens(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").input_ids
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    expected = [greedy(base, prompt)]
    for name, fields in ADAPTERS.items():
        model = get_peft_model(base, LoraConfig(lora_alpha=16, **fields)).eval()
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                weight.normal_(0, 0.04)
        model.save_pretrained(tmp_path / name)
        expected.append(greedy(model, prompt))
        base = model.unload()
    assert len(set(map(tuple, expected))) == 4

    folders = [tmp_path / name for name in ADAPTERS]
    output = output_of(child("vllm_engine.py", MODEL, PROMPT, TOKENS, *folders, VLLM_USE_OPWEAVE="1"))
    report = report_in(output)
    assert report["tokens"] == expected
    assert report["calls"]["lora_linear"] >= 120 * 2 * TOKENS  # the third adapter waits for a slot
    assert output.count("runs the LoRA of 120 linear layers: 120 inside the base product") == 1
