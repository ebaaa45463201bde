"""A real model from the hub, on our attention."""

import torch
import transformers

import opweave.integrations.transformers  # noqa: F401
from generating import assert_generates_alike, in_continuous_batches, one_by_one, padded


def test_its_tokens_are_those_of_eager_attention(cpu):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation=one)
        for one in ("eager", "opweave")
    )
    texts = ["Three things to take on a long walk are", "The capital of France"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    assert_generates_alike(theirs, ours, padded(prompts, cpu))
    assert in_continuous_batches(ours, prompts) == one_by_one(theirs, prompts)
