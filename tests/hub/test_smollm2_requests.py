"""Adapters with added tokens and heads of their own on a real model, beside PEFT with one at a time."""

import pytest
import torch
import transformers

from adapting import in_peft, saved_adapter
from opweave.integrations.transformers import Adapters
from owning import resized

MODEL, NEW = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
LORA = {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 2}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def test_each_request_gives_pefts_tokens(device, tokenizer, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    added, prompt = (
        model.config.vocab_size,
        tokenizer("The three largest cities of Italy, by population, are").input_ids,
    )
    requests = {
        None: (prompt, None, None),
        "plain": (prompt, model, {}),
        "norm": (prompt, model, {"modules_to_save": ["norm"]}),
        "added": ([*prompt, added], resized(model, added + 2), {"trainable_token_indices": [added, added + 1]}),
    }
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1, pad_token_id=0)
    expected = []
    for name, (ids, base, config) in requests.items():
        theirs = in_peft(base, saved_adapter(base, tmp_path / name, **LORA | config)) if name else model
        ids = torch.tensor([ids], device=device)
        expected.append(theirs.generate(ids, generation_config=generation)[0, -NEW:].tolist())
    assert len(set(map(tuple, expected))) > 2
    adapters = Adapters(model, targets=LORA["target_modules"])
    for name in filter(None, requests):
        adapters.load(name, tmp_path / name)
    batching = transformers.ContinuousBatchingConfig(num_blocks=64, page_size=4, max_batch_tokens=16)
    with adapters.use(list(requests)):
        results = model.generate_batch([ids for ids, _, _ in requests.values()], generation, batching)
    assert [one.generated_tokens for one in results.values()] == expected


def test_reward_models_share_a_batch(device, tokenizer, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(MODEL, num_labels=1, dtype=torch.float32).to(device)
    batch = tokenizer(["A kind and helpful answer.", "No."], padding=True, return_tensors="pt").to(device)
    folders = {name: saved_adapter(model, tmp_path / name, task_type="SEQ_CLS", **LORA) for name in "ab"}
    expected = [in_peft(model, folder)(**batch).logits[row] for row, folder in enumerate(folders.values())]
    adapters = Adapters(model, targets=LORA["target_modules"])
    for name, folder in folders.items():
        adapters.load(name, folder)
    with adapters.use(["a", "b"]), torch.no_grad():
        torch.testing.assert_close(model(**batch).logits, torch.stack(expected), rtol=1e-3, atol=1e-3)
