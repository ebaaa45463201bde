"""Calls on a cache in pages. T is the new tokens of all B sequences, G the KV heads and D their size."""

from __future__ import annotations

import torch
from torch import Tensor

from ..ops import paged_attention as specs
from .options import Options, Result, wanted

Scale = float | Tensor | None
_APPEND, _PAGED, _LATENT = map(Options, ("append_kv", "paged_attention", "latent_attention"))
_BY_HEADS = "pages", "page size", "KV heads", "D"


def append_kv(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Write key and value [T, G, D] to their `slots` [T], which count positions across pages. Slot -1 is skipped.

    What is stored is divided by its scale: a number, or a tensor of one element or one for each head. For a latent
    cache, key is [T, D], and value and value_cache are None.
    """
    options = _APPEND
    if (value is None) != (value_cache is None):
        raise options.error("give both value and value_cache, or neither")
    if value is None and isinstance(key_cache, Tensor) and key_cache.dim() == 3:
        key, key_cache = options.tensor("key", key, "T", "D")[:, None], key_cache[:, :, None]
    options.tensor("key", key, "T", "KV heads", "D")
    options.check_cache("key_cache", options.tensor("key_cache", key_cache, *_BY_HEADS), "key", key)
    size = 0 if value is None else options.tensor("value", value, "T", "KV heads", "D").shape[2]
    tensors, factors = zip(options.cache_scale("k_scale", k_scale), options.cache_scale("v_scale", v_scale))
    specs.append_kv(key, value, key_cache, value_cache, slots, size, *tensors, *factors)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0,
    sinks: Tensor | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    return_lse: bool = False,
) -> Result:
    """Attend from query [T, heads, D] to caches [pages, page size, G, D], through `block_table` [B, pages of one].

    `seq_lens` [B] include the new tokens, which are each sequence's last. `cu_seqlens_q` [B + 1] cuts the queries into
    sequences; without it each has one. A real key or value is the stored one times its scale.
    """
    options = _PAGED
    options.tensor("query", query, "T", "heads", "D")
    options.check_cache("key_cache", options.tensor("key_cache", key_cache, *_BY_HEADS), "query", query)
    options.check_heads(query, "key_cache", key_cache)
    _check_tokens(options, query, seq_lens, cu_seqlens_q)
    (k_scale, k_factor), (v_scale, v_factor) = map(options.cache_scale, ("k_scale", "v_scale"), (k_scale, v_scale))
    results = specs.paged_attention(
        query, key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, sinks, k_scale, v_scale,
        options.scale(scale, query) * k_factor, v_factor, *options.reach(causal, window), options.softcap(softcap),
        options.flag("return_lse", return_lse),
    )  # fmt: skip
    return wanted(results, return_lse)


def latent_attention(
    query: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    value_size: int,
    scale: float,
    kv_scale: Scale = None,
    return_lse: bool = False,
) -> Result:
    """As a causal `paged_attention`, where all heads share the cache [pages, page size, D].

    A row of it is a key, and its first `value_size` elements are the value. Returns [T, heads, value_size].
    """
    options = _LATENT
    size = options.tensor("query", query, "T", "heads", "D").shape[2]
    options.check_cache("cache", options.tensor("cache", cache, "pages", "page size", "D"), "query", query)
    if isinstance(value_size, bool) or not isinstance(value_size, int | torch.SymInt) or not 0 < value_size <= size:
        raise options.error(f"value_size is {value_size!r:.40}, expected a whole number from 1 to D = {size}")
    _check_tokens(options, query, seq_lens, cu_seqlens_q)
    kv_scale, factor = options.cache_scale("kv_scale", kv_scale)
    results = specs.latent_attention(
        query, cache, block_table, seq_lens, cu_seqlens_q, value_size, kv_scale,
        options.number("scale", scale) * factor, factor, options.flag("return_lse", return_lse),
    )  # fmt: skip
    return wanted(results, return_lse)


def _check_tokens(options: Options, query: Tensor, seq_lens: Tensor, cu_seqlens_q: Tensor | None) -> None:
    tokens, sequences = query.shape[0], options.tensor("seq_lens", seq_lens, "B").shape[0]
    if cu_seqlens_q is None and tokens != sequences:
        raise options.error(f"query has {tokens} tokens for the {sequences} of seq_lens, so it needs cu_seqlens_q")
