"""Checks GroupQueryAttention's attributes, and refuses by name what we do not implement."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..errors import ArgumentError

# What we do not implement, with the values that turn each off.
_OFF: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"), ()),
    **dict.fromkeys(("qk_output", "sliding_window_cache", "kv_cache_bit_width"), (0,)),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
}
_FOR_NORM_WEIGHTS = ("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon")


def error(message: str) -> ArgumentError:
    return ArgumentError(f"group_query_attention: {message}")


def check_attributes(**given: Any) -> None:
    for name, value in given.items():
        if expected := _expected_of(name, value, given):
            shown = "given" if isinstance(value, Tensor) else f"{value!r:.40}"
            raise error(f"{name} is {shown}, {expected}")


def _expected_of(name: str, value: Any, given: Mapping[str, Any]) -> str:
    """Empty if the value is right."""
    if name in _OFF:
        is_off = value is None or (isinstance(value, int | str) and value in _OFF[name])
        return "" if is_off else "and opweave does not implement it"
    if name in ("scale", "softcap", *_FOR_NORM_WEIGHTS):
        is_number = isinstance(value, int | float) and -math.inf < value < math.inf
        return "" if is_number or (value is None and name != "softcap") else "expected a finite number"
    if name in ("causal", "do_rotary", "rotary_interleaved"):
        return "" if isinstance(value, int) and value in (0, 1) else "expected 0 or 1"
    if name not in ("num_heads", "kv_num_heads", "local_window_size", "smooth_softmax"):
        return "and GroupQueryAttention has no such attribute"
    if not isinstance(value, int) or (name.endswith("heads") and value < 1):
        return f"expected a whole number{' above 0' * name.endswith('heads')}"
    if name == "kv_num_heads" and given["num_heads"] % value:
        return f"which does not divide num_heads = {given['num_heads']}"
    return (
        "expected -1 with causal = 0"
        if name == "local_window_size" and value >= 0 and not given.get("causal", 1)
        else ""
    )
