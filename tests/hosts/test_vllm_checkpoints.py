"""vLLM reads what `save_pretrained` writes."""

from bare import ON_GPU

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from checks import child, output_of, report_in
from opweave.integrations.transformers import quantize, save_pretrained

pytestmark = pytest.mark.skipif(ON_GPU, reason="the engine runs on the CPU, and this environment is for a GPU")
TOKENS = list(range(3, 43))
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}


def logprobs(model):
    tokens = torch.tensor(TOKENS)
    return model(tokens[None]).logits[0, :-1].float().log_softmax(1).gather(1, tokens[1:, None]).flatten()


@pytest.mark.parametrize(
    ("scheme", "options"),
    [("int4", {}), ("int4", {"group_size": 32, "symmetric": False}), ("int8", {}), ("fp8", {})],
    ids=str,
)
def test_a_saved_model_gives_its_logprobs_in_vllm(scheme, options, tmp_path):
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=1, vocab_size=64, initializer_range=0.05))
    quantize(model.bfloat16(), scheme, skip=["o_proj"], **options)
    save_pretrained(model, tmp_path)
    got = torch.tensor(report_in(output_of(child("vllm_checkpoint.py", TOKENS, tmp_path))))
    torch.testing.assert_close(got, logprobs(model), atol=0.05, rtol=0)  # both are in bf16
