"""`attn_implementation="opweave"`."""

from __future__ import annotations

import functools
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

from ...attention.masked import masked_attention
from ...attention.options import Options
from ...ops.plain_attention import packed_attention

NAME = "opweave"
_OPTIONS = Options(f'attn_implementation="{NAME}"')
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
    query, key, value = (one.transpose(1, 2) for one in (query, key, value))
    is_continuous = given.get("write_index") is not None
    if is_continuous or (attention_mask is None and given.get("cu_seq_lens_q") is not None):
        return _packed(module, query, key, value, causal or is_continuous, given, common)[None], None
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


def _mask_and_bias(given: Tensor | None, bias: Tensor | None, keys: int) -> tuple[Tensor | None, Tensor | None]:
    if given is None:
        return None, bias
    given = _OPTIONS.tensor("attention_mask", given, "B", "heads", "S", "keys")[..., :keys]
    given = given.expand(-1, -1, -1, keys) if given.shape[3] == 1 else given
    if given.dtype == torch.bool:
        return given, bias
    return None, given if bias is None else given + bias


def _packed(
    module: Any, query: Tensor, key: Tensor, value: Tensor, causal: bool, given: dict[str, Any], common: dict[str, Any]
) -> Tensor:
    if query.shape[0] != 1 or given.get("position_bias") is not None:
        raise _OPTIONS.error("with cu_seq_lens_q it takes a batch of one row, and no position_bias")
    key, value, ends = key[0], value[0], given["cu_seq_lens_k"]
    if given.get("cache") is not None:  # older releases leave the cache to the attention function
        key, value = given["cache"].update(
            key_states=key.transpose(0, 1)[None], value_states=value.transpose(0, 1)[None], layer_idx=module.layer_idx,
            read_index=given["read_index"], write_index=given["write_index"],
        )  # fmt: skip
    window = given.get("sliding_window") or None
    if isinstance(ends, dict):
        ends = ends["sliding_attention" if window else "full_attention"]
    before, after = _OPTIONS.reach(causal, window)
    out: Tensor = packed_attention(
        query[0], key, value, given["cu_seq_lens_q"], ends, before=before, after=after, **common
    )[0]
    return out


def _keep_in_continuous_batching() -> None:
    """Its manager replaces or refuses an implementation that it does not know, and has no hook for one."""
    if not find_spec("transformers.generation.continuous_batching"):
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
