"""Attention on the keys and values of the call itself."""

from __future__ import annotations

from torch import Tensor

from ..ops import plain_attention as specs
from .options import Options, Result, wanted

_OPTIONS = Options("attention")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float = 0,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """Attend over [B, S, heads, D], or over [T, heads, D] where `cu_seqlens` [B + 1] cuts that into sequences.

    Keys and values may have fewer heads, and in a batch another length; the queries are then the last tokens.
    `window` counts the token's own key. `sinks` [heads] are one more score each. The logsumexp is f32.
    """
    options, rows = _OPTIONS, ("B", "S") if cu_seqlens is None else ("T",)
    for name, given in (("query", query), ("key", key), ("value", value)):
        options.tensor(name, given, *rows, "heads", "D")
    options.check_heads(query, "key", key)
    reach = options.scale(scale, query), *options.reach(causal, window)
    last = options.softcap(softcap), options.flag("return_lse", return_lse)
    if cu_seqlens is None:
        return wanted(specs.dense_attention(query, key, value, sinks, *[None] * 4, *reach, 0, *last), return_lse)
    if key.shape[0] != query.shape[0]:
        raise options.error(f"key has {key.shape[0]} tokens, and with cu_seqlens it needs query's {query.shape[0]}")
    return wanted(specs.packed_attention(query, key, value, cu_seqlens, cu_seqlens, sinks, *reach, *last), return_lse)
