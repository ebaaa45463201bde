"""A whole vLLM engine on a quantized folder, on the CPU. Usage: vllm_checkpoint.py TOKENS_AS_JSON FOLDER"""

import json
import os
import sys

os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1")

import bare  # noqa: F401

import torch
from vllm import LLM, SamplingParams
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16 as integers

import vllm_on_cpu


def no_kernel(_):
    raise ValueError("the kernels for integers are compiled")


def without_kernels(scheme, *arguments, start=integers.CompressedTensorsWNA16.__init__, **keywords):
    """vLLM then decodes the weights in torch, as it does for batch invariance."""
    start(scheme, *arguments, **keywords)
    scheme.use_batch_invariant = True


integers.choose_mp_linear_kernel, integers.matmul_batch_invariant = no_kernel, torch.matmul
integers.CompressedTensorsWNA16.__init__ = without_kernels

tokens, folder = json.loads(sys.argv[1]), sys.argv[2]
engine = LLM(
    folder, skip_tokenizer_init=True, gpu_memory_utilization=0.1, **vllm_on_cpu.OPTIONS,
    max_model_len=64, max_num_seqs=4, max_num_batched_tokens=64,
)  # fmt: skip
(answer,) = engine.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1, prompt_logprobs=0))
print("report", json.dumps([own[token].logprob for own, token in zip(answer.prompt_logprobs[1:], tokens[1:])]))
