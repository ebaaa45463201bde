"""One of a host's expert layers with its pool of adapters, on our kernels. The tensors stay the host's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ... import moe
from .batch import Batch
from .handles import handle_for, owner_of

_DENSE = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Activation:
    name: Literal["silu", "gelu", "gelu_tanh", "relu2", "swigluoai"]
    alpha: float = 1.702
    limit: float = 7.0


class Weights(NamedTuple):
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    expert_map: Tensor | None = None


class ExpertPool(NamedTuple):
    """As `moe.ExpertLora` takes them. Both hosts fold an adapter's scale into its Bs."""

    gate_up_a: Tensor | tuple[Tensor, ...]
    gate_up_b: Tensor | tuple[Tensor, ...]
    down_a: Tensor
    down_b: Tensor
    ranks: Tensor


def misfit(weights: Weights, activation: Activation, shape: tuple[int, int, int], dtype: torch.dtype) -> str | None:
    """Why these are not plain stacks for adapters of this dtype, and of these experts, hidden and inner widths."""
    experts, hidden, inner = shape
    up = inner if activation.name == "relu2" else 2 * inner
    if (weights.gate_up.shape, weights.down.shape) != ((experts, up, hidden), (experts, hidden, inner)):
        return "repacked weights"
    if weights.gate_up.dtype != dtype or dtype not in _DENSE:
        return "adapters of another dtype than the weights"
    return None


class Experts:
    """`weights` is asked at each call, since an offloader moves them and a reload replaces them."""

    def __init__(
        self,
        weights: Callable[[], Weights],
        pool: ExpertPool,
        activation: Activation,
        batch: Batch,
        has_adapters: Callable[[], bool],
    ) -> None:
        self.weights, self.pool, self.activation = weights, pool, activation
        self._batch, self._has_adapters = batch, has_adapters
        self._handle = handle_for(self)

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _opaque_experts(x, ids, shares, self._handle)  # type: ignore[no-any-return]
        return self._run(x, ids, shares)

    def _run(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        weights, activation, batch = self.weights(), self.activation, self._batch
        *matrices, ranks = self.pool
        # With batch invariance, a base row must get the same bits beside adapters as without them.
        has_lora = batch.is_invariant or self._has_adapters()
        with batch.mode():
            # Routers differ in their dtypes and strides, and each would be a variant that the start did not compile.
            return moe.experts(
                x.contiguous(), _plain(weights.gate_up), _plain(weights.down),
                ids.int().contiguous(), shares.float().contiguous(),
                activation=activation.name, alpha=activation.alpha, limit=activation.limit,
                gate_up_bias=_bias(weights.gate_up_bias, x), down_bias=_bias(weights.down_bias, x),
                expert_map=weights.expert_map,
                lora=moe.ExpertLora(*matrices, batch.rows, ranks) if has_lora else None,
            )  # fmt: skip


def _plain(weight: Any) -> Tensor:
    """A subclass would go through torch's dispatcher."""
    return Tensor.as_subclass(weight, Tensor)


def _bias(bias: Tensor | None, x: Tensor) -> Tensor | None:
    """SGLang holds them in f32."""
    return None if bias is None else _plain(bias).to(x.dtype)


@torch.library.custom_op("opweave_serving::experts", mutates_args=())
def _opaque_experts(x: Tensor, ids: Tensor, shares: Tensor, handle: Tensor) -> Tensor:
    experts: Experts = owner_of(handle)
    return experts._run(x, ids, shares)


@_opaque_experts.register_fake
def _fake_experts(x: Tensor, ids: Tensor, shares: Tensor, handle: Tensor) -> Tensor:
    return x.new_empty(x.shape)
