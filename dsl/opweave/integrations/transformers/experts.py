"""transformers' stacked experts as calls of `moe.experts`, and `experts_implementation="opweave"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ... import moe
from ...errors import ArgumentError

Activation = tuple[Any, float, float]  # its name, alpha and limit


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return run_experts(module, _kept_activation(module), hidden_states, top_k_index, top_k_weights)


def run_experts(
    module: Any, activation: Activation, x: Tensor, ids: Tensor, weights: Tensor, lora: moe.ExpertLora | None = None
) -> Tensor:
    (gate_up, down), (name, alpha, limit) = stacks_of(module), activation
    biases = [getattr(module, f"{stack}_bias") if module.has_bias else None for stack in stack_names(module)]
    if _is_sharded(module):  # another shard's expert has an id past the last
        ids = torch.where(ids < down.shape[0], ids, -1)
    return moe.experts(
        x, gate_up, down, ids, weights,
        activation=name, gate_up_bias=biases[0], down_bias=biases[1], lora=lora, alpha=alpha, limit=limit,
    )  # fmt: skip


def has_stacks(module: Any) -> bool:
    """transformers gives these flags to the experts whose implementation can be chosen."""
    is_flagged = hasattr(module, "is_transposed") and hasattr(module, "has_bias")
    return is_flagged and all(
        len(getattr(getattr(module, name, None), "shape", ())) == 3 for name in stack_names(module)
    )


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if _has_gate(module) else "up_proj", "down_proj"


def stacks_of(module: Any) -> list[Any]:
    """Each as [E, outputs, inputs]."""
    stacks = [getattr(module, name) for name in stack_names(module)]
    return [one.mT if module.is_transposed and isinstance(one, Tensor) else one for one in stacks]


def is_whole(module: Any) -> bool:
    """Neither sharded nor in another library's kind of tensor."""
    dense = [one.data for one in stacks_of(module) if isinstance(one, Tensor)]
    return not _is_sharded(module) and all(type(one) is Tensor for one in dense)


def _is_sharded(module: Any) -> bool:
    return getattr(module, "_is_expert_parallel", False)


def _has_gate(module: Any) -> bool:
    return getattr(module, "has_gate", True)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _kept_activation(module: Any) -> Any:
    if "_opweave_activation" not in vars(module):
        module._opweave_activation = activation_of(module, "choose another experts_implementation")
    return module._opweave_activation


def activation_of(module: Any, advice: str) -> Activation:
    """A model may give its experts any gate, and no flag names it. So this tries the gate on values of many sizes."""
    if kept := vars(module).get("_opweave_activation"):
        return cast(Activation, kept)
    name, width = type(module).__name__, stacks_of(module)[0].shape[1]
    if getattr(module, "has_post_expert_norm", False):
        raise ArgumentError(f"{name} has a norm after each expert, which opweave lacks; {advice}")
    probe = torch.randn(256, width, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    probe = probe * torch.logspace(-1, 2, 256, device="cpu")[:, None]
    probe = probe if module.down_proj.device.type == "meta" else probe.to(module.down_proj.device)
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
