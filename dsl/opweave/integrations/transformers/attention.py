"""`attn_implementation="opweave"`."""

from __future__ import annotations

import functools
import importlib
import inspect
from importlib.util import find_spec
from typing import Any, cast

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from ...attention import append_kv, paged_attention
from ...attention.masked import masked_attention
from ...attention.options import Options
from ...ops.plain_attention import packed_attention

NAME = "opweave"
_OPTIONS = Options(f'attn_implementation="{NAME}"')
_CONTINUOUS = "transformers.generation.continuous_batching"
_BLOCK_TABLE_CHECKS = "ensure_block_table_is_available", "ensure_decode_fast_path_is_available"  # by release
_SPARSE = "indices", "block_indices"  # a model gives these in place of a mask, to every implementation but its own two


def attention_forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **given: Any
) -> tuple[Tensor, None]:
    """Takes [B, heads, S, D], and gives [B, S, heads, D]."""
    _refuse_what_we_lack(module, given)
    causal = bool(getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"])
    common = {
        "sinks": given.get("sinks") if given.get("s_aux") is None else given["s_aux"],
        "scale": _OPTIONS.scale(given.get("scaling"), query),
        "softcap": _OPTIONS.softcap(given.get("softcap")),
    }
    is_continuous = given.get("write_index") is not None
    if is_continuous and given.get("cache") is not None:  # some releases leave the cache to the attention function
        key, value = _cached(module, key, value, given)
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    if given.get("k_cache") is not None:
        return _decoded_in_pages(query[0], key[0], value[0], given, common)[None], None
    if is_continuous or (attention_mask is None and given.get("cu_seq_lens_q") is not None):
        return _packed(query, key, value, causal or is_continuous, given, common)[None], None
    mask, bias = _mask_and_bias(attention_mask, given.get("position_bias"), key.shape[1])
    # Without a mask, transformers means torch's `is_causal`: the first query sees the first key.
    is_triangle = attention_mask is None and causal and query.shape[1] > 1
    reach = {"after": 0 if is_triangle else -1, "shift": query.shape[1] - key.shape[1]}
    return masked_attention(query, key, value, mask=mask, bias=bias, **reach, **common), None


def _refuse_what_we_lack(module: Any, given: dict[str, Any]) -> None:
    name = type(module).__name__
    if given.get("dropout"):
        raise _OPTIONS.error(f"{name} asks for a dropout of {given['dropout']}, and there is none; call model.eval()")
    if given.get("output_attentions"):
        raise _OPTIONS.error('it keeps no weights, so output_attentions needs "eager"')
    for argument in _SPARSE:
        if given.get(argument) is not None:
            raise _OPTIONS.error(f'{name} chooses its keys by {argument}, which needs "sdpa" or "eager"')


def _hands_over_pages(cache: Any) -> bool:
    """Whether its `update` adds the pages and their table to an attention function's arguments."""
    return "kwargs" in inspect.signature(cache.update).parameters


def _cached(module: Any, key: Tensor, value: Tensor, given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    cache, new = given["cache"], {"key_states": key, "value_states": value, "layer_idx": module.layer_idx}
    if _hands_over_pages(cache):
        key, value = cache.update(**new, kwargs=given)
        return key, value
    key, value = cache.update(**new, read_index=given["read_index"], write_index=given["write_index"])
    return key.transpose(0, 1)[None], value.transpose(0, 1)[None]


def _mask_and_bias(given: Tensor | None, bias: Tensor | None, keys: int) -> tuple[Tensor | None, Tensor | None]:
    if given is None:
        return None, bias
    given = _OPTIONS.tensor("attention_mask", given, "B", "heads", "S", "keys")[..., :keys]
    given = given.expand(-1, -1, -1, keys) if given.shape[3] == 1 else given
    if given.dtype == torch.bool:
        return given, bias
    return None, given if bias is None else given + bias


def _packed(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, given: dict[str, Any], common: dict[str, Any]
) -> Tensor:
    if query.shape[0] != 1 or given.get("position_bias") is not None:
        raise _OPTIONS.error("with cu_seq_lens_q it takes a batch of one row, and no position_bias")
    key, value, ends = key[0], value[0], given["cu_seq_lens_k"]
    window = given.get("sliding_window") or None
    if isinstance(ends, dict):
        ends = ends["sliding_attention" if window else "full_attention"]
    before, after = _OPTIONS.reach(causal, window)
    out: Tensor = packed_attention(
        query[0], key, value, given["cu_seq_lens_q"], ends, before=before, after=after, **common
    )[0]
    return out


def _decoded_in_pages(
    query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any], common: dict[str, Any]
) -> Tensor:
    """A step of continuous batching with one token for each request. Those that pad it have no keys."""
    caches, table, lengths = (given["k_cache"], given["v_cache"]), given["block_table"], given["cu_seq_lens_k"].diff()
    last, page = (lengths - 1).clamp(min=0).long(), caches[0].shape[1]
    slots = table.gather(1, (last // page)[:, None])[:, 0] * page + last % page
    slots = slots.where(lengths > 0, -1)
    for new, cache in zip((key, value), caches):  # one at a time, since the two are overlapping views of one tensor
        append_kv(new, None, cache, None, slots)
    return cast(Tensor, paged_attention(query, *caches, table, lengths, **common))


def _keep_block_tables() -> None:
    """Continuous batching gives them to FlashAttention alone. For the others it gathers every key at every step."""
    if not (find_spec(_CONTINUOUS) and find_spec(f"{_CONTINUOUS}.initialization")):
        return
    module: Any = importlib.import_module(f"{_CONTINUOUS}.initialization")
    name = next((name for name in _BLOCK_TABLE_CHECKS if hasattr(module, name)), None)
    if not (name and _hands_over_pages(importlib.import_module(_CONTINUOUS).PagedAttentionCache)):
        return
    ensure = getattr(module, name)

    @functools.wraps(ensure)
    def unless_ours(config: Any, *arguments: Any, **keywords: Any) -> None:
        allocators = (module.ATTN_TYPE_TO_ALLOCATOR[kind] for kind in module.group_layers_by_attn_type(config))
        if config._attn_implementation != NAME or not all(one.supports_block_table for one in allocators):
            ensure(config, *arguments, **keywords)

    setattr(module, name, unless_ours)


def _keep_in_continuous_batching() -> None:
    """Its manager replaces or refuses an implementation that it does not know, and has no hook for one."""
    if not find_spec(_CONTINUOUS):
        return
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    if not (switch := getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)):
        return

    @functools.wraps(switch)
    def unless_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *arguments, **keywords)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = unless_ours  # type: ignore[method-assign,assignment]


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, sdpa_mask)
_keep_in_continuous_batching()
_keep_block_tables()
