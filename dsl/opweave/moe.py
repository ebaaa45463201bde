"""A mixture of experts: the router's choice, and the experts' two products with each token's own adapter.

T is tokens, E experts, H and I the hidden and inner widths, L slots of adapters and R their pool's rank.
"""

from collections.abc import Sequence as _Sequence
from dataclasses import dataclass as _dataclass
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any
from typing import Literal as _Literal

from torch import Tensor as _Tensor

from .errors import ArgumentError as _ArgumentError
from .ops import moe as _specs
from .ops import quant_experts as _quantized
from .runtime.op import Op as _Op
from .runtime.routing import Plan as _Plan

if _TYPE_CHECKING:
    from .quant import QuantWeight

__all__ = ["ExpertLora", "experts", "top_k"]


@_dataclass(frozen=True)
class ExpertLora:
    """A pool of adapters on every expert, and each token's slot in it.

    gate_up_a is [L, E, 2R, H], or [L, E, R, H] where gate and up share it, and gate_up_b is [L, E, 2I, R]. With 2R,
    either may be a tuple of the gate's and up's. down_a is [L, E, R, I] and down_b [L, E, H, R]. An E of 1 is a matrix
    that all experts share. `plan` comes from `lora.route`, or is the [T] slots. `ranks` and `scales` are [L].
    """

    gate_up_a: _Tensor | _Sequence[_Tensor]
    gate_up_b: _Tensor | _Sequence[_Tensor]
    down_a: _Tensor
    down_b: _Tensor
    plan: _Plan | _Tensor
    ranks: _Tensor | None = None
    scales: _Tensor | None = None


def top_k(
    logits: _Tensor,
    k: int,
    *,
    scoring: _Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: _Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
) -> tuple[_Tensor, _Tensor]:
    """Return the f32 weights and the int64 ids [T, k] of each token's best experts, from logits [T, E].

    `bias` [E] is added to the scores for the choice, and not for the weights. With `groups`, the experts come from the
    `top_groups` best of so many equal groups.
    """
    if (groups is None) != (top_groups is None):
        raise _ArgumentError("moe.top_k: give both groups and top_groups, or neither")
    counts = (1, 1) if groups is None else (groups, top_groups)
    chosen: tuple[_Tensor, _Tensor] = _specs.choose_experts(logits, k, scoring, renormalize, bias, *counts)
    return chosen


def experts(
    x: _Tensor,
    gate_up: "_Tensor | QuantWeight",
    down: "_Tensor | QuantWeight",
    ids: _Tensor,
    weights: _Tensor,
    *,
    activation: _Literal["silu", "gelu", "gelu_tanh", "relu2", "swigluoai"] = "silu",
    gate_up_bias: _Tensor | None = None,
    down_bias: _Tensor | None = None,
    expert_map: _Tensor | None = None,
    lora: ExpertLora | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    activations: _Literal["fp8"] | None = None,
) -> _Tensor:
    """Return the weighted sum of each token's experts, as [T, H].

    x is [T, H], gate_up [E, 2I, H] with the gate first, down [E, H, I], and ids and weights [T, k]. "relu2" has no
    gate. "swigluoai" is gpt-oss's, with interleaved rows, `alpha` and `limit`. `expert_map` gives each id its place
    among these E experts. An id of -1, or one that it sends to -1, adds nothing.

    Either weight may be a `QuantWeight` of E matrices. Where both are FP8, `activations` quantizes each 128 of a row
    before their products; the adapters take the rows as they are.
    """
    first, count, gate_up_arguments = _stack("gate_up", gate_up)
    second, _, down_arguments = _stack("down", down)
    count = count if expert_map is None else _length(expert_map)
    pool = () if lora is None else _pool(lora, activation)
    last = activation, gate_up_bias, down_bias, expert_map, alpha, limit, _quantizing(activations, first, second)
    op = _op(first, second, lora is not None)
    y: _Tensor = op(x, *gate_up_arguments, *down_arguments, ids, weights, count, *pool, *last)
    return y


def _length(tensor: object) -> int:
    """Anything but a tensor is left for the op to name."""
    return tensor.shape[0] if isinstance(tensor, _Tensor) and tensor.dim() else 0


def _stack(name: str, weight: _Any) -> tuple[str, int, tuple[_Any, ...]]:
    """Its scheme, its number of experts and its arguments."""
    quantized = getattr(weight, "_as_experts", None)
    return ("dense", _length(weight), (weight,)) if quantized is None else quantized(name)


def _op(gate_up: str, down: str, has_lora: bool) -> _Op:
    if gate_up == down == "dense":
        return _specs.experts_with_lora if has_lora else _specs.experts
    return _quantized.EXPERTS[gate_up, down, has_lora]


def _quantizing(activations: str | None, gate_up: str, down: str) -> str:
    if activations is None:
        return "none"
    if activations != "fp8":
        raise _ArgumentError(f"moe.experts: activations is {activations!r}, expected None or 'fp8'")
    if gate_up != "fp8" or down != "fp8":
        raise _ArgumentError(
            f"moe.experts: activations='fp8' takes FP8 QuantWeights, and gate_up is {gate_up} and down is {down}"
        )
    return "fp8_groups"


def _pool(lora: ExpertLora, activation: str) -> tuple[object, ...]:
    if not isinstance(lora, ExpertLora):
        raise _ArgumentError(f"moe.experts: lora is a {type(lora).__name__}, expected an ExpertLora")
    if activation == "swigluoai" and isinstance(lora.gate_up_b, tuple | list) and len(lora.gate_up_b) > 1:
        raise _ArgumentError("moe.experts: swigluoai interleaves gate and up, so gate_up_b is no tuple")
    return lora.gate_up_a, lora.gate_up_b, lora.down_a, lora.down_b, lora.plan, lora.ranks, lora.scales
