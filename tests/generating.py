"""Ways to run a model in transformers, for comparing two."""

import torch
import transformers

NEW = 6


def padded(prompts, device, side="left"):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, padding_side=side).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generated(model, inputs, **options):
    return model.generate(
        **inputs, max_new_tokens=NEW, do_sample=False, output_logits=True, return_dict_in_generate=True, **options
    )


def assert_generates_alike(theirs, ours, inputs, **options):
    expected, got = generated(theirs, inputs), generated(ours, inputs, **options)
    assert got.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-3, atol=1e-3)


def in_continuous_batches(model, prompts, **sizes):
    """Small batches, so that prompts come in chunks among decoded tokens."""
    generation = transformers.GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=6, **sizes)
    results = model.generate_batch(prompts, generation, continuous_batching_config=batching, progress_bar=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt.get(tuple(prompt)) for prompt in prompts]


def one_by_one(model, prompts):
    return [generated(model, padded([prompt], model.device)).sequences[0, -NEW:].tolist() for prompt in prompts]
