"""A whole vLLM engine on the CPU. Usage: vllm_engine.py MODEL PROMPT TOKENS ADAPTER_FOLDER...

Its compiled attention is absent, so plain torch stands in.
"""

import json
import os
import sys
from collections import Counter

os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_CPU_KVCACHE_SPACE="1")

import bare  # noqa: F401

import torch
from vllm import LLM, SamplingParams, _cpu_ops
from vllm.lora.request import LoRARequest

from opweave.runtime.op import Op


def store(keys, values, key_pages, value_pages, places, *_, **__):
    """Pages are [page, head, position, size]."""
    rows, length = (places >= 0).nonzero().flatten(), key_pages.shape[2]
    for new, pages in ((keys, key_pages), (values, value_pages)):
        pages.transpose(1, 2)[places[rows] // length, places[rows] % length] = new[rows]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **_):
    group, length = query.shape[1] // key_cache.shape[1], key_cache.shape[2]
    for start, end, total, pages in zip(query_start_loc, query_start_loc[1:], seq_lens, block_table):
        positions = torch.arange(total)
        keys, values = (
            cache[pages[positions // length], :, positions % length].repeat_interleave(group, 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[start:end], keys) * scale
        scores[:, positions > positions[total - (end - start) :, None]] = -torch.inf
        output[start:end] = torch.einsum("hqk,khd->qhd", scores.softmax(2), values)


_cpu_ops.cpu_attn_reshape_and_cache, _cpu_ops.cpu_attention_with_kv_cache = store, attend
_cpu_ops.cpu_attn_get_scheduler_metadata = torch.ops._C.init_cpu_memory_env = lambda *_, **__: None

model, prompt, tokens, *folders = sys.argv[1:]
engine = LLM(
    model, dtype="float32", enforce_eager=True, compilation_config={"custom_ops": ["none"]}, gpu_memory_utilization=0.1,
    max_model_len=64, max_num_seqs=4, max_num_batched_tokens=64,
    enable_lora=True, max_loras=2, max_cpu_loras=4, max_lora_rank=16,
)  # fmt: skip
calls, run = Counter(), Op._run
Op._run = lambda op, *arguments, **keywords: calls.update([op.__name__]) or run(op, *arguments, **keywords)
requests = [None, *(LoRARequest(folder, number, folder) for number, folder in enumerate(folders, 1))]
greedy = SamplingParams(temperature=0, max_tokens=int(tokens), ignore_eos=True)
answers = engine.generate([prompt] * len(requests), greedy, lora_request=requests, use_tqdm=False)
print("report", json.dumps({"tokens": [list(answer.outputs[0].token_ids) for answer in answers], "calls": calls}))
