"""Adapts the authors' three functions to the specs. The tensors' device decides, so `use_cuda` and `version` do not."""

from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..ops import lsh as specs

_NARROWEST_TRANSFORM, _MOST_BITS = 32, 30


def _count(caller: str, name: str, value: Any, most: float = float("inf")) -> int:
    if not isinstance(value, int) or not 1 <= value <= most:
        limit = f"from 1 to {most}" if isinstance(most, int) else "above 0"
        raise ArgumentError(f"{caller}: {name} is {value!r:.40}, expected a whole number {limit}")
    return value


def _as_integers(mask: Any) -> Any:
    return mask.int() if isinstance(mask, Tensor) and mask.dtype == torch.bool else mask


def fast_hash(
    query_mask: Tensor, query_vector: Tensor, key_mask: Tensor, key_vector: Tensor, num_hash_f: int,
    hash_code_len: int, use_cuda: bool = True, version: int = 1,
) -> list[Tensor]:  # fmt: skip
    """The int32 codes [B, N, num_hash_f] of queries and keys [B, N, D], under one fresh draw of random signs.

    Masks are [B, N], and a masked vector gets code 0.
    """
    hashes = _count("fast_hash", "num_hash_f", num_hash_f)
    bits = _count("fast_hash", "hash_code_len", hash_code_len, _MOST_BITS)
    sides = {"query": (query_mask, query_vector), "key": (key_mask, key_vector)}
    for name, (mask, vector) in sides.items():
        if not (isinstance(vector, Tensor) and vector.dim() == 3 and vector.shape[::2] == query_vector.shape[::2]):
            wanted = "[B, N, D]" + " with the query's B and D" * (name == "key")
            raise ArgumentError(f"fast_hash: {name}_vector is {shown(vector)}, expected {wanted}")
        if not (isinstance(mask, Tensor) and mask.shape == vector.shape[:2]):
            raise ArgumentError(f"fast_hash: {name}_mask is {shown(mask)}, expected {list(vector.shape[:2])}")
    batch, _, size = query_vector.shape
    width = max(_NARROWEST_TRANSFORM, 1 << (int(size) - 1).bit_length())  # zeros keep the angles
    shape = batch, specs.ROUNDS, -(-hashes // (width // bits)), width
    signs = torch.randint(2, shape, dtype=torch.int32, device=query_vector.device)  # the authors' own draw
    return [
        specs.hash_codes(_as_integers(mask), vector.detach(), signs, hashes, bits, width)
        for mask, vector in sides.values()
    ]


def shown(value: Any) -> str:
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def lsh_cumulation(
    query_mask: Tensor, query_hash_code: Tensor, key_mask: Tensor, key_hash_code: Tensor, value: Tensor,
    hashtable_capacity: int, use_cuda: bool = True, version: int = 1,
) -> Tensor:  # fmt: skip
    """For each query, the values [B, Nk, D] of the keys with its code, summed, and averaged over the hashes."""
    capacity = _count("lsh_cumulation", "hashtable_capacity", hashtable_capacity, 2**_MOST_BITS)
    out: Tensor = specs.bucket_sums(
        _as_integers(query_mask), query_hash_code, _as_integers(key_mask), key_hash_code, value, capacity
    )
    return out


def lsh_weighted_cumulation(
    query_mask: Tensor, query_hash_code: Tensor, query_weight: Tensor, key_mask: Tensor, key_hash_code: Tensor,
    key_weight: Tensor, value: Tensor, hashtable_capacity: int, use_cuda: bool = True, version: int = 1,
    *, scale: float = 1.0,
) -> Tensor:  # fmt: skip
    """As `lsh_cumulation`, with each value times `scale` and the dot product of its query's and its key's weights."""
    capacity = _count("lsh_weighted_cumulation", "hashtable_capacity", hashtable_capacity, 2**_MOST_BITS)
    out: Tensor = specs.weighted_bucket_sums(
        _as_integers(query_mask), query_hash_code, query_weight, _as_integers(key_mask), key_hash_code, key_weight,
        value, capacity, scale,
    )  # fmt: skip
    return out
