"""A model's linear layers as the servers run them: some fused into one product, and split between shards."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..errors import ArgumentError
from .built_layers import NotBuilt, built_layers
from .linears import Siblings
from .llama_layers import has_experts, llama_layers
from .model_config import Fields

Split = Literal["columns", "rows", "none"]
Names = tuple[str, ...]

_QKV: list[Names] = [
    ("q_proj", "k_proj", "v_proj"), ("query", "key", "value"), ("q", "k", "v"), ("q_lin", "k_lin", "v_lin"),
    ("qkv_proj",), ("query_key_value",), ("c_attn",), ("Wqkv",),
]  # fmt: skip
_GATE_UP: list[Names] = [("gate_proj", "up_proj"), ("w1", "w3"), ("wi_0", "wi_1"), ("gate_up_proj",), ("input_linear",)]
_LATENTS = "q_a_proj", "kv_a_proj_with_mqa"
_DELTA_QKVZ, _DELTA_BA = ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")  # of Qwen3.5's gated delta net
_FUSED = [*_QKV, *_GATE_UP, _LATENTS, _DELTA_QKVZ, _DELTA_BA]

# By a product's first layer, alone or after its module's name.
_SPLITS: dict[Split, set[str]] = {
    "columns": {
        *(names[0] for names in (*_QKV, *_GATE_UP, _DELTA_QKVZ, _DELTA_BA)), "q_b_proj", "kv_b_proj", "in_proj_qkvz",
        "in_proj_ba", "up_proj", "fc1", "c_fc", "fc_in", "dense_h_to_4h", "wi", "lin1", "intermediate.dense",
    },
    "rows": {
        "o_proj", "out_proj", "dense", "o", "out_lin", "Wo", "down_proj", "fc2", "c_proj", "fc_out", "dense_4h_to_h",
        "w2", "wo", "lin2", "output_linear",
    },
    "none": {*_LATENTS, "gate", "router", "shared_expert_gate"},
}  # fmt: skip


@dataclass(frozen=True)
class Projection:
    """One shard's part of a product."""

    width: int
    slices: tuple[int, ...]  # the columns that each have an adapter of their own in a server
    layers: tuple[int, ...]  # the same columns, by transformers' layers
    split: Split


def projections(fields: Fields, shards: int) -> list[Projection]:
    """Each shape once, with attention's first."""
    found: list[Projection] = []
    unknown: set[str] = set()
    for siblings in sorted(_layers(fields), key=lambda one: not any(_has(one, names) for names in _QKV)):
        for names in sorted(_products(siblings), key=lambda names: _split(siblings, names) == "rows"):
            if (split := _split(siblings, names)) or shards == 1:
                found.append(_shard(fields, siblings, names, split or "none", shards))
            else:
                unknown.update(names)
    left_out = f"opweave does not know how a server splits {', '.join(sorted(unknown))} between shards"
    if not found:
        raise ArgumentError(f"{fields.source}: {left_out if unknown else 'its blocks have no linear layers'}")
    if unknown:
        warnings.warn(f"{fields.source}: {left_out}, so they are left out", stacklevel=1)
    return list(dict.fromkeys(found))


def _layers(fields: Fields) -> list[Siblings]:
    if fields.values.get("intermediate_size") == 0 and not has_experts(fields):  # transformers would build it
        raise fields.error("intermediate_size", "is 0, expected a whole number above 0")
    try:
        return built_layers(fields)
    except NotBuilt as error:
        reason = str(error)
    try:
        found = llama_layers(fields)
    except ArgumentError as error:
        raise ArgumentError(f"{error}. It was read as a Llama's config, since {reason}") from None
    if fields.values.get("model_type") not in (None, "llama") or has_experts(fields):
        warnings.warn(f"{fields.source}: its layers are taken to be like Llama's, since {reason}", stacklevel=1)
    return found


def _has(siblings: Siblings, names: Names) -> bool:
    """Whether all are there, and read rows of one width."""
    return set(names) <= siblings.linears.keys() and len({siblings.linears[name].inputs for name in names}) == 1


def _products(siblings: Siblings) -> Iterator[Names]:
    fused = [names for names in _FUSED if _has(siblings, names)]
    yield from fused
    yield from ((name,) for name in siblings.linears if not any(name in names for names in fused))


def _split(siblings: Siblings, names: Names) -> Split | None:
    keys = f"{siblings.module}.{names[0]}", names[0]
    return next((split for key in keys for split, known in _SPLITS.items() if key in known), None)


def _slices(siblings: Siblings, names: Names) -> tuple[int, ...]:
    """The servers take apart some layers that transformers holds as one."""
    first, *others = (siblings.linears[name].outputs for name in names)
    if names in _QKV and not others:
        outputs = (one for name, one in siblings.linears.items() if name in _SPLITS["rows"])
        query = next((one.inputs for one in outputs), first)
        if query < first:
            return query, (first - query) // 2, (first - query) // 2
    if names in _GATE_UP and not others:
        return first // 2, first // 2
    if names == _DELTA_QKVZ:
        (value,) = others
        return (first - value) // 2, (first - value) // 2, value, value
    return first, *others


def _shard(fields: Fields, siblings: Siblings, names: Names, split: Split, shards: int) -> Projection:
    def share(size: int) -> int:
        is_field = size == fields.values.get("intermediate_size")
        return fields.share("intermediate_size" if is_field else f"the width of {names[0]}", size, shards)

    width, whole = siblings.linears[names[0]].inputs, _slices(siblings, names)
    if siblings.heads and (names in _QKV or names == ("q_b_proj",)):
        fields.share("num_attention_heads", siblings.heads, shards)
    if split != "columns":
        slices = whole
    elif names in _QKV and len(whole) == 3 and siblings.heads:
        query, key, value = whole
        key_heads = max(1, key // (siblings.head_size or max(1, query // siblings.heads)))
        # With more shards than key heads, each shard has a copy of one.
        own = 1 if shards % key_heads == 0 else fields.share("num_key_value_heads", key_heads, shards)
        slices = share(query), key * own // key_heads, value * own // key_heads
    else:
        slices = tuple(map(share, whole))
    # Only the first layer may hold several slices.
    of_first = len(slices) - len(names) + 1
    return Projection(
        share(width) if split == "rows" else width, slices, (sum(slices[:of_first]), *slices[of_first:]), split
    )
