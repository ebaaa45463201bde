"""A model's layers of routed experts, and one shard's part of them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from .built_layers import NotBuilt, built_model
from .llama_layers import has_experts
from .model_config import Fields

_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOPS = ("num_experts_per_tok", "top_k_experts", "experts_per_token", "moe_topk", "moe_k")
_GATED = {"silu": "silu", "swish": "silu", "gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class Mixture:
    experts: int
    top: int
    hidden: int
    inner: int
    activation: Any  # as `moe.experts` names it
    has_bias: bool = False
    # These two are of transformers' own layer.
    is_transposed: bool = False
    has_f32_router: bool = True
    shards: int = 1  # that the experts are dealt to; `experts` are those of one

    @property
    def gate_up_width(self) -> int:
        return self.inner if self.activation == "relu2" else 2 * self.inner


def mixtures(fields: Fields, tensor_parallel: int, expert_parallel: int) -> list[Mixture]:
    """Each kind once. As in the servers, `expert_parallel` counts shards among the `tensor_parallel` ones."""
    if tensor_parallel % expert_parallel:
        raise ArgumentError(
            f"the expert-parallel size {expert_parallel} does not divide the tensor-parallel size {tensor_parallel}"
        )
    if not has_experts(fields):
        if expert_parallel > 1:
            raise ArgumentError(f"{fields.source} has no experts for the expert-parallel size {expert_parallel}")
        return []
    found, splits = [], tensor_parallel // expert_parallel
    for whole in dict.fromkeys(_whole(fields)):
        if whole.top > whole.experts:
            raise ArgumentError(f"{fields.source}: a token takes {whole.top} experts, and there are {whole.experts}")
        if whole.experts % expert_parallel:
            raise ArgumentError(
                f"{fields.source}: the expert-parallel size {expert_parallel} does not divide {whole.experts} experts"
            )
        inner = fields.share("the experts' inner width", whole.inner, splits)
        found.append(replace(whole, experts=whole.experts // expert_parallel, inner=inner, shards=expert_parallel))
    return found


def _whole(fields: Fields) -> Iterator[Mixture]:
    try:
        try:
            yield from _built(fields, built_model(fields)[0])
        except NotBuilt as reason:
            yield _from_fields(fields)
            if "model_type" in fields.values:
                warnings.warn(
                    f"{fields.source}: its experts are taken to be like Mixtral's, since {reason}", stacklevel=1
                )
    except _Unlike as reason:
        warnings.warn(f"{fields.source}: its experts are left out: {reason}", stacklevel=1)


class _Unlike(Exception):
    """Why `moe.experts` cannot be told to run them."""


def _built(fields: Fields, model: nn.Module) -> Iterator[Mixture]:
    from ..integrations.transformers.experts import activation_of, has_stacks, stacks_of

    layers = {
        (type(module), module.down_proj.shape): (model.get_submodule(name.rpartition(".")[0]), module)
        for name, module in model.named_modules()
        if has_stacks(module)
    }
    if not layers:
        raise _Unlike("transformers does not hold them as stacks")
    for block, module in layers.values():
        experts, hidden, inner = stacks_of(module)[1].shape
        weights = _routers_weights(block, module, hidden)
        # The activation is tried on the weights' device.
        module.down_proj = nn.Parameter(torch.zeros((), device="cpu").expand(module.down_proj.shape))
        try:
            activation = activation_of(module, "they stay with their host")[0]
        except ArgumentError as error:
            raise _Unlike(error) from None
        top = _first_size(fields, _TOPS) if weights is None else weights.shape[-1]
        has_f32_router = weights is None or weights.dtype == torch.float32
        yield Mixture(experts, top, hidden, inner, activation, module.has_bias, module.is_transposed, has_f32_router)


def _routers_weights(block: nn.Module, experts: nn.Module, hidden: int) -> Tensor | None:
    """As the block gives them to its experts in bf16. Each family has its own names and casts, so this runs it."""
    seen: list[Tensor] = []

    def stop(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen.append([*arguments, *keywords.values()][2])
        raise StopIteration

    # A block that needs more than its rows fails before that.
    with experts.register_forward_pre_hook(stop, with_kwargs=True), suppress(Exception):
        block.to(torch.bfloat16)(torch.empty(1, 2, hidden, dtype=torch.bfloat16, device="meta"))
    return seen[0] if seen else None


def _from_fields(fields: Fields) -> Mixture:
    sizes = (_COUNTS, _TOPS, ("hidden_size",), ("moe_intermediate_size", "intermediate_size"))
    experts, top, hidden, inner = (_first_size(fields, names) for names in sizes)
    if fields.values.get("model_type") == "gpt_oss":
        return Mixture(
            experts, top, hidden, inner, "swigluoai", has_bias=True, is_transposed=True, has_f32_router=False
        )
    if (name := str(fields.values.get("hidden_act", "silu"))) not in _GATED:
        raise _Unlike(f"hidden_act is {name!r:.40}")
    return Mixture(experts, top, hidden, inner, _GATED[name])


def _first_size(fields: Fields, names: tuple[str, ...]) -> int:
    return fields.size(next((name for name in names if fields.values.get(name) is not None), names[0]))
