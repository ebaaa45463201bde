"""ONNX's own Attention node, of opsets 23 to 25, as a call of the spec."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from math import inf
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from ...attention.masked import masked_attention
from ...attention.options import Options
from ...errors import ArgumentError

INPUTS = "Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"
_OPTIONS = Options("Attention")


@dataclass(frozen=True)
class StandardAttention:
    """Its fields are the node's attributes."""

    is_causal: int = 0
    scale: float | None = None
    softcap: float = 0.0
    q_num_heads: int | None = None
    kv_num_heads: int | None = None
    left_window_size: int = -1
    right_window_size: int = -1
    softmax_precision: int = ir.DataType.FLOAT
    qk_matmul_output_mode: int = 0  # of an output that we refuse

    @staticmethod
    def of(attributes: Mapping[str, Any], roles: Sequence[str]) -> StandardAttention:
        """`roles` are the inputs that the node has."""
        for name in attributes.keys() - {field.name for field in fields(StandardAttention)}:
            raise ArgumentError(f"Attention has no attribute {name} that opweave knows")
        node = StandardAttention(**attributes)
        if node.softmax_precision == ir.DataType.DOUBLE:
            raise ArgumentError("softmax_precision is DOUBLE, and opweave computes in f32")
        for name in ("left_window_size", "right_window_size"):
            if getattr(node, name) < -1:
                raise ArgumentError(f"{name} is {getattr(node, name)}, expected -1 or more")
        if ("past_key" in roles) != ("past_value" in roles) or {"past_key", "nonpad_kv_seqlen"} <= set(roles):
            raise ArgumentError("past_key and past_value go together, and not with nonpad_kv_seqlen")
        return node

    def __call__(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        heads = self.q_num_heads, self.kv_num_heads, self.kv_num_heads
        query, *new = (_by_heads(name, inputs.get(name), count) for name, count in zip("QKV", heads))
        key, value = (_after(name, inputs.get(name), one) for name, one in zip(("past_key", "past_value"), new))
        lengths, given = inputs.get("nonpad_kv_seqlen"), inputs.get("attn_mask")
        given = None if given is None else _for_all_keys(given, key.shape[2])
        is_mask = given is not None and given.dtype == torch.bool
        query, *rows = (one.transpose(1, 2) for one in (query, key, value))
        _OPTIONS.check_heads(query, "K", rows[0])
        out = masked_attention(
            query, *rows, mask=given if is_mask else None, bias=None if is_mask else given, lengths=lengths,
            scale=_OPTIONS.scale(self.scale, query), softcap=max(self.softcap, 0.0),
            before=self.left_window_size, after=0 if self.is_causal else self.right_window_size,
            shift=query.shape[1] - new[0].shape[2] if lengths is None else 0,  # the first query follows the past
        )  # fmt: skip
        return [out.flatten(2) if inputs["Q"].dim() == 3 else out.transpose(1, 2), key, value]


def _by_heads(name: str, given: Any, heads: int | None) -> Tensor:
    """As [B, heads, S, D]."""
    if not isinstance(given, Tensor) or given.dim() != 3:
        return _OPTIONS.tensor(name, given, "B", "heads", "S", "D")
    if not heads or heads < 0 or given.shape[2] % heads:
        attribute = "q_num_heads" if name == "Q" else "kv_num_heads"
        raise _OPTIONS.error(f"{name} has shape {list(given.shape)}, and {attribute} is {heads}, expected a divisor")
    return torch.unflatten(given, 2, (heads, given.shape[2] // heads)).transpose(1, 2)


def _after(name: str, past: Any, new: Tensor) -> Tensor:
    if past is None:
        return new
    past, (batch, heads, _, size) = _OPTIONS.tensor(name, past, "B", "heads", "past", "D"), new.shape
    if (past.shape[:2], past.shape[3], past.dtype, past.device) != ((batch, heads), size, new.dtype, new.device):
        came = f"{past.dtype} {list(past.shape)} on {past.device}"
        raise _OPTIONS.error(f"{name} is {came}, expected {new.dtype} [{batch}, {heads}, past, {size}] on {new.device}")
    return torch.cat([past, new], 2)


def _for_all_keys(mask: Any, keys: int) -> Tensor:
    """With four axes. The keys past a short mask do not count."""
    if not isinstance(mask, Tensor) or not 1 <= mask.dim() <= 4 or mask.shape[-1] > keys:
        came = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise _OPTIONS.error(f"attn_mask is {came}, expected one to four axes, with at most {keys} keys in the last")
    if missing := keys - mask.shape[-1]:
        mask = torch.nn.functional.pad(mask, (0, missing), value=0 if mask.dtype == torch.bool else -inf)
    whole: Tensor = mask[(None,) * (4 - mask.dim())]
    return whole
