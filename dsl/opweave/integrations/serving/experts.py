"""One of a host's expert layers with its pool of adapters, on our kernels. The tensors stay the host's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ... import moe
from ...quant import QuantWeight
from .batch import Batch
from .handles import handle_for, owner_of
from .opaque import opaque

FP8_BLOCK = 128
OTHER_QUANTIZATION = f"a quantization other than FP8 in blocks of {FP8_BLOCK}"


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
    scales: tuple[Tensor, Tensor] | None = None  # of FP8 codes, one for each block


class ExpertPool(NamedTuple):
    """As `moe.ExpertLora` takes them. Both hosts fold an adapter's scale into its Bs."""

    gate_up_a: Tensor | tuple[Tensor, ...]
    gate_up_b: Tensor | tuple[Tensor, ...]
    down_a: Tensor
    down_b: Tensor
    ranks: Tensor


def misfit(weights: Weights, activation: Activation, shape: tuple[int, int, int]) -> str | None:
    """Why these are not stacks as a checkpoint has them, of these experts, hidden and inner widths."""
    experts, hidden, inner = shape
    up, stacks = inner if activation.name == "relu2" else 2 * inner, (weights.gate_up, weights.down)
    if [stack.shape for stack in stacks] != [(experts, up, hidden), (experts, hidden, inner)]:
        return "repacked weights"
    for stack, scales in zip(stacks, weights.scales or ()):
        blocks = experts, stack.shape[1] / FP8_BLOCK, stack.shape[2] / FP8_BLOCK
        if (stack.dtype, scales.dtype, scales.shape) != (torch.float8_e4m3fn, torch.float32, blocks):
            return OTHER_QUANTIZATION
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
        self._fp8: tuple[list[int], list[QuantWeight]] = [], []

    def __call__(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return _opaque_experts(x, ids, shares, self._handle)  # type: ignore[no-any-return]
        return self._run(x, ids, shares)

    def _run(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        weights, activation, batch = self.weights(), self.activation, self._batch
        gate_up, down = self._stacks(weights)
        gate_up_a, gate_up_b, down_a, down_b, ranks = self.pool
        lora = moe.ExpertLora(gate_up_a, gate_up_b, down_a, down_b, batch.rows, ranks)  # type: ignore[arg-type]
        # With batch invariance, a base row must get the same bits beside adapters as without them.
        has_lora = batch.is_invariant or self._has_adapters()
        with batch.mode():
            # Routers differ in their dtypes and strides, and each would be a variant that the start did not compile.
            return moe.experts(
                x.contiguous(), gate_up, down, ids.int().contiguous(), shares.float().contiguous(),
                activation=activation.name, alpha=activation.alpha, limit=activation.limit,
                gate_up_bias=_bias(weights.gate_up_bias, x), down_bias=_bias(weights.down_bias, x),
                expert_map=weights.expert_map, activations="fp8" if weights.scales else None,
                lora=lora if has_lora else None,
            )  # fmt: skip

    def _stacks(self, weights: Weights) -> Sequence[Tensor | QuantWeight]:
        stacks = _plain(weights.gate_up), _plain(weights.down)
        if weights.scales is None:
            return stacks
        # A QuantWeight borrows its tensors, but making one launches a kernel.
        if (addresses := [tensor.data_ptr() for tensor in (*stacks, *weights.scales)]) != self._fp8[0]:
            self._fp8 = addresses, list(map(_in_blocks, stacks, map(_plain, weights.scales)))
        return self._fp8[1]


def _in_blocks(codes: Tensor, scales: Tensor) -> QuantWeight:
    return QuantWeight.from_fp8(codes, scales, (FP8_BLOCK, FP8_BLOCK))


def _plain(weight: Any) -> Tensor:
    """A subclass would go through torch's dispatcher."""
    return Tensor.as_subclass(weight, Tensor)


def _bias(bias: Tensor | None, x: Tensor) -> Tensor | None:
    """SGLang holds them in f32."""
    return None if bias is None else _plain(bias).to(x.dtype)


@opaque("experts", fake=lambda x, *_: x.new_empty(x.shape))
def _opaque_experts(x: Tensor, ids: Tensor, shares: Tensor, handle: Tensor) -> Tensor:
    experts: Experts = owner_of(handle)
    return experts._run(x, ids, shares)
