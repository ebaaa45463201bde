"""`experts_implementation="opweave"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ... import moe
from ...errors import ArgumentError


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    first = "gate_up_proj" if _has_gate(module) else "up_proj"
    gate_up, down = (one.mT if module.is_transposed else one for one in (getattr(module, first), module.down_proj))
    biases = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    activation, alpha, limit = _activation(module, gate_up.shape[1])
    if getattr(module, "_is_expert_parallel", False):  # another shard's expert has an id past the last
        top_k_index = torch.where(top_k_index < len(down), top_k_index, -1)
    return moe.experts(
        hidden_states, gate_up, down, top_k_index, top_k_weights,
        activation=activation, gate_up_bias=biases[0], down_bias=biases[1], alpha=alpha, limit=limit,
    )  # fmt: skip


def _has_gate(module: Any) -> bool:
    return getattr(module, "has_gate", True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _activation(module: Any, width: int) -> Any:
    if "_opweave_activation" not in vars(module):
        module._opweave_activation = _recognized(module, width)
    return module._opweave_activation


def _recognized(module: Any, width: int) -> tuple[str, float, float]:
    """A model may give its experts any gate, and no flag names it. So this tries the gate on values of many sizes."""
    name, advice = type(module).__name__, "choose another experts_implementation"
    if getattr(module, "has_post_expert_norm", False):
        raise ArgumentError(f"{name} has a norm after each expert, which opweave lacks; {advice}")
    probe = torch.randn(256, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    probe = (probe * torch.logspace(-1, 2, 256, device="cpu")[:, None]).to(module.down_proj.device)
    theirs = (module._apply_gate if _has_gate(module) else module.act_fn)(probe.clone())
    alpha, limit = (float(getattr(module, key, None) or 1) for key in ("alpha", "limit"))
    for activation, function in _activations(alpha, limit, has_gate=_has_gate(module)).items():
        if (ours := function(probe)).shape == theirs.shape and torch.allclose(ours, theirs, rtol=1e-5, atol=1e-4):
            return activation, alpha, limit
    raise ArgumentError(f"{name}'s activation is none of silu, gelu, gelu_tanh, relu2 and gpt-oss's; {advice}")


def _activations(alpha: float, limit: float, *, has_gate: bool) -> dict[str, Callable[[Tensor], Tensor]]:
    def gated(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        return lambda both: function(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]

    def clamped(both: Tensor) -> Tensor:
        gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
        return gate * (alpha * gate).sigmoid() * (up + 1)

    if not has_gate:
        return {"relu2": lambda up: up.relu().square()}
    return {
        "silu": gated(functional.silu),
        "gelu": gated(functional.gelu),
        "gelu_tanh": gated(lambda gate: functional.gelu(gate, approximate="tanh")),
        "swigluoai": clamped,
    }


ALL_EXPERTS_FUNCTIONS.register("opweave", experts_forward)
