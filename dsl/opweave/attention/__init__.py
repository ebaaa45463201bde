"""Softmax attention: on a batch, on a paged cache, and as onnxruntime's GroupQueryAttention."""

from .call import group_query_attention
from .paged import append_kv, latent_attention, paged_attention
from .plain import attention

__all__ = ["append_kv", "attention", "group_query_attention", "latent_attention", "paged_attention"]
