"""Grouped-query attention over a KV cache, with the inputs and attributes of onnxruntime's GroupQueryAttention."""

from .call import group_query_attention

__all__ = ["group_query_attention"]
