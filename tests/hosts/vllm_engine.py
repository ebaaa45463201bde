"""A whole vLLM engine on the CPU. Usage: vllm_engine.py MODEL PROMPT TOKENS ADAPTER_FOLDER..."""

import json
import os
import sys
from collections import Counter

os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1")

import bare  # noqa: F401

from vllm import LLM, SamplingParams
from vllm.lora.request import LoRARequest

import vllm_on_cpu
from opweave.runtime.op import Op

model, prompt, tokens, *folders = sys.argv[1:]
engine = LLM(
    model, dtype="float32", gpu_memory_utilization=0.1, **vllm_on_cpu.OPTIONS,
    max_model_len=64, max_num_seqs=4, max_num_batched_tokens=64,
    enable_lora=True, max_loras=2, max_cpu_loras=4, max_lora_rank=16,
)  # fmt: skip
calls, run = Counter(), Op._run
Op._run = lambda op, *arguments, **keywords: calls.update([op.__name__]) or run(op, *arguments, **keywords)
requests = [None, *(LoRARequest(folder, number, folder) for number, folder in enumerate(folders, 1))]
greedy = SamplingParams(temperature=0, max_tokens=int(tokens), ignore_eos=True)
answers = engine.generate([prompt] * len(requests), greedy, lora_request=requests, use_tqdm=False)
print("report", json.dumps({"tokens": [list(answer.outputs[0].token_ids) for answer in answers], "calls": calls}))
