"""Adapts a call to the specs. B is sequences, S new tokens, H query heads, G KV heads and D their size."""

from collections.abc import Sequence
from typing import Any, cast

import numpy
import torch
from torch import Tensor

from ..ops import attention as specs
from .attributes import check_attributes, error


def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: int | Tensor,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    share_buffer: bool = False,
    scale: float | None = None,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    causal: int = 1,
    **others: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate, append to the cache and attend. Returns the output [B, S, H * D], present_key and present_value.

    Without key and value, query is [B, S, (H + 2G) * D]. The caches are [B, G, capacity, D], and `share_buffer` updates
    them in place. `seqlens_k` is each sequence's length with its new tokens, less one.
    """
    check_attributes(
        num_heads=num_heads, kv_num_heads=kv_num_heads, scale=scale, softcap=softcap, causal=causal,
        local_window_size=local_window_size, do_rotary=do_rotary, rotary_interleaved=rotary_interleaved,
        smooth_softmax=smooth_softmax, **others,
    )  # fmt: skip
    query, key, value = _by_heads(query, key, value, num_heads, kv_num_heads)
    batch, tokens, _, size = query.shape
    total = _total(total_sequence_length, tokens)
    _check("seqlens_k", seqlens_k, [batch], [batch, 1])
    pasts = _pasts(past_key, past_value, query, kv_num_heads, share_buffer)
    capacity = pasts[0].shape[2] if share_buffer else max(pasts[0].shape[2], total)
    limits = {"past_key": capacity}  # a key past any of these is a bad length

    positions = pairs = 0
    if do_rotary:
        positions, pairs = _check("cos_cache", cos_cache, ["positions", "pairs"]).shape
        _check("sin_cache", sin_cache, [positions, pairs], like=cos_cache)
        if 2 * pairs > size:
            raise error(f"cos_cache has {pairs} columns, which rotate {2 * pairs} elements of a head of {size}")
        if position_ids is None:
            limits["cos_cache"] = positions
        elif tokens and tokens == total:  # on a first prompt, onnxruntime reads only the first
            start = _check("position_ids", position_ids, ["B", "S"])[:1, :1]
            position_ids = (start + torch.arange(tokens, dtype=start.dtype, device=start.device)).expand(batch, tokens)
    else:
        cos_cache = sin_cache = position_ids = None
    if attention_bias is not None:
        shapes: list[list[int | str]] = [
            [rows, heads, tokens, "total"] for rows in (batch, 1) for heads in (num_heads, 1)
        ]
        limits["attention_bias"] = _check("attention_bias", attention_bias, *shapes).shape[3]
    for name, length in limits.items():
        if length < total:
            raise error(f"total_sequence_length is {total}, and {name} has room for {length} positions")

    presents = pasts if share_buffer else [specs.grown_cache(past, seqlens_k, tokens, capacity) for past in pasts]
    limit = min(limits.values())
    caches = presents if limit == capacity else [present[:, :, :limit] for present in presents]
    output = specs.cached_attention(
        query, key, value, *caches, seqlens_k, cos_cache, sin_cache, position_ids,
        None if attention_bias is None else attention_bias[..., :limit], head_sink, positions, pairs,
        scale or size**-0.5, local_window_size, max(float(softcap), 0.0), bool(causal),
        bool(do_rotary and rotary_interleaved), smooth_softmax == 1,
    )  # fmt: skip
    return output.flatten(2), presents[0], presents[1]


def _check(name: str, tensor: object, *shapes: Sequence[int | str], like: Tensor | None = None) -> Tensor:
    """It must have one of the shapes, in which a name stands for any size."""
    if not isinstance(tensor, Tensor):
        raise error(f"{name} is {'missing' if tensor is None else f'a {type(tensor).__name__}'}, expected a tensor")
    if like is not None and (tensor.dtype, tensor.device) != (like.dtype, like.device):
        raise error(f"{name} is {tensor.dtype} on {tensor.device}, expected {like.dtype} on {like.device}")
    for shape in shapes:
        if len(shape) == tensor.dim() and all(isinstance(a, str) or a == b for a, b in zip(shape, tensor.shape)):
            return tensor
    wanted = " or ".join(dict.fromkeys(f"[{', '.join(map(str, shape))}]" for shape in shapes))
    raise error(f"{name} has shape {list(tensor.shape)}, expected {wanted}")


def _by_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, heads: int, groups: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of shape [B, S, heads, D]."""
    is_packed = key is None and value is None
    batch, tokens, width = _check("query", query, ["B", "S", "width"]).shape
    count = heads + 2 * groups * is_packed
    if width % count or not width:
        which = "num_heads + 2 * kv_num_heads, without key and value" if is_packed else "num_heads"
        raise error(f"query is {width} wide, expected a multiple of {count}, which is {which}")
    size = width // count
    query = query.unflatten(2, (count, size))
    if is_packed:
        return query[:, :, :heads], query[:, :, heads : heads + groups], query[:, :, heads + groups :]
    key, value = (
        _check(name, tensor, [batch, tokens, groups * size], like=query).unflatten(2, (groups, size))
        for name, tensor in (("key", key), ("value", value))
    )
    return query, key, value


def _total(total: Any, tokens: int) -> int:
    if isinstance(total, Tensor):
        if not total.is_cpu or total.numel() != 1 or total.is_floating_point():
            came = f"{total.dtype} {list(total.shape)} on {total.device}"
            raise error(f"total_sequence_length is {came}, expected an int, or one integer on the CPU")
        total = int(total)
    if not isinstance(total, int | torch.SymInt | numpy.integer) or total < tokens:
        raise error(f"total_sequence_length is {total!r:.40}, expected a whole number of at least S = {tokens}")
    return int(total) if isinstance(total, numpy.integer) else cast(int, total)


def _pasts(
    past_key: Tensor | None, past_value: Tensor | None, query: Tensor, groups: int, share_buffer: bool
) -> list[Tensor]:
    batch, _, _, size = query.shape
    if past_key is None and past_value is None and not share_buffer:
        return [query.new_empty(batch, groups, 0, size)] * 2
    past_key = _check("past_key", past_key, [batch, groups, "capacity", size], like=query)
    return [past_key, _check("past_value", past_value, past_key.shape, like=query)]
