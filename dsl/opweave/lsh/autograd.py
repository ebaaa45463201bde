"""LSH attention with its authors' backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..errors import ArgumentError
from .calls import fast_hash, lsh_cumulation, lsh_weighted_cumulation, shown


def attention(
    query: Tensor, key: Tensor, value: Tensor, query_mask: Tensor | None = None, key_mask: Tensor | None = None, *,
    num_hash: int = 64, hash_code_len: int = 9,
) -> Tensor:  # fmt: skip
    """An estimate of sum_j (1 - angle(query_i, key_j) / pi) ** hash_code_len * value_j, for tensors [..., N, D].

    A mask broadcasts to [..., N], and 0 drops a token. The gradients of query and key are the authors' surrogates,
    which assume vectors of unit length.
    """
    for name, tensor in {"query": query, "key": key, "value": value}.items():
        if not isinstance(tensor, Tensor) or tensor.dim() < 2 or tensor.shape[:-2] != query.shape[:-2]:
            raise ArgumentError(
                f"attention: {name} is {shown(tensor)}, expected [..., N, D] with the query's first axes"
            )
    masks = _flat_mask("query_mask", query_mask, query), _flat_mask("key_mask", key_mask, key)
    flat = [tensor.reshape(tensor.shape[:-2].numel(), *tensor.shape[-2:]) for tensor in (query, key, value)]
    codes = fast_hash(masks[0], flat[0], masks[1], flat[1], num_hash, hash_code_len)
    out: Tensor = _Cumulation.apply(*flat, *masks, *codes, hash_code_len)  # type: ignore[no-untyped-call]
    return out.view(*query.shape[:-1], value.shape[-1])


def _flat_mask(name: str, mask: Tensor | None, vectors: Tensor) -> Tensor:
    shape = vectors.shape[:-1]
    if mask is None:
        return vectors.new_ones((), dtype=torch.int32).expand(shape[:-1].numel(), shape[-1])
    fits = isinstance(mask, Tensor) and mask.dim() <= len(shape)
    if not (fits and all(size in (1, other) for size, other in zip(mask.shape[::-1], shape[::-1]))):
        raise ArgumentError(f"attention: {name} is {shown(mask)}, expected a tensor that broadcasts to {list(shape)}")
    return (mask != 0).int().expand(shape).reshape(shape[:-1].numel(), shape[-1])


class _Cumulation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        _, _, value, query_mask, key_mask, query_codes, key_codes, ctx.bits = given
        ctx.save_for_backward(*given[:-1])
        return lsh_cumulation(query_mask, query_codes, key_mask, key_codes, value, 2**ctx.bits)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, query_mask, key_mask, query_codes, key_codes = ctx.saved_tensors
        queries, keys, capacity, scale = (query_mask, query_codes), (key_mask, key_codes), 2**ctx.bits, ctx.bits / 2
        makers: tuple[Callable[[], Tensor], ...] = (
            lambda: lsh_weighted_cumulation(*queries, gradient, *keys, value, key, capacity, scale=scale),
            lambda: lsh_weighted_cumulation(*keys, value, *queries, gradient, query, capacity, scale=scale),
            lambda: lsh_cumulation(*keys, *queries, gradient, capacity),
        )
        return *(make() if is_needed else None for make, is_needed in zip(makers, ctx.needs_input_grad)), *[None] * 5
