"""Plain torch stands in for the compiled parts that a whole vLLM engine needs on the CPU."""

import bare  # noqa: F401

import torch
from vllm import _cpu_ops, _custom_ops
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts

OPTIONS = {"enforce_eager": True, "compilation_config": {"custom_ops": ["none"]}}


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


def choose_experts(weights, ids, _, logits, renormalize, is_padding=None):
    shares, chosen = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(shares / shares.sum(1, keepdim=True) if renormalize else shares)
    ids.copy_(chosen)


_custom_ops.topk_softmax = choose_experts
# vLLM has no experts with LoRA for a CPU. These hold the weights as on a GPU, and only the plug-in can run them.
TritonExperts._supports_current_device = staticmethod(lambda: True)
