"""The calls of `moe.experts` that a model's layers make."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

import torch

from ..ops.built_in import BUILT_IN
from ..ops.quant_experts import NAMED_SCHEMES
from ..quant.nf4 import USUAL_BLOCK
from ..runtime.op import Op
from ..testing import Case
from .cells import MOST_DECODE_TOKENS, counts_for_each_bucket
from .mixtures import Mixture
from .model_config import Fields
from .quantization import FP8_IN_BLOCKS, Format, format_of

PLAIN_OPS = ("experts", "experts_with_lora")
OPS = {
    f"{plain}_{scheme}" if scheme else plain: (plain, scheme)
    for scheme in (None, *NAMED_SCHEMES)
    for plain in PLAIN_OPS
}
_STACKS = ("gate_up", "down")
OF_A_STACK = ("G", "B", "W_SCALE", "W_OFFSET", "FP8", "weight_scales", "zeros", "offsets")  # settings that go to both
_ADAPTERS = 8


class ExpertCase(Case):
    """Its tokens choose among the experts of all `shards` as a router does, so this one has its share of work."""

    def __init__(self, op: Op, /, shards: int = 1, **settings: Any) -> None:
        super().__init__(op, **settings)
        self.settings = settings | ({"shards": shards} if shards > 1 else {})

    def arguments(self, device: torch.device | str = "cpu", *, seed: int = 0, **how: bool) -> list[Any]:
        made = super().arguments(device, seed=seed, **how)
        named, sizes = {one.name: value for one, value in zip(self.op._spec.parameters, made)}, self.sizes
        if named["x"].is_meta:
            return made
        experts = torch.arange(sizes["E"] * self.settings.get("shards", 1))
        places = experts.where(experts < sizes["E"], -1)
        scores = torch.rand(sizes["T"], len(experts), generator=torch.Generator().manual_seed(seed))
        scores[0, 0] = 1  # a batch that misses this shard has nothing to time
        chosen = scores.topk(sizes["TOP"]).indices
        if named["expert_map"] is None:
            named["ids"].copy_(places[chosen])
        else:
            named["ids"].copy_(chosen)
            named["expert_map"].copy_(places)
        if not how.get("integers"):
            named["x"].mul_(sizes["H"] ** -0.5)  # or two products in a row overflow f16
        return made


def op_for(name: str, fields: Fields) -> tuple[Op, Format]:
    """A plain name follows the config's format, and one with a scheme is that op."""
    (plain, scheme), told = OPS[name], format_of(fields)
    if told and scheme in (None, told.scheme):
        found = told
    elif scheme:
        found = Format(scheme, FP8_IN_BLOCKS if scheme == "fp8" else {})
    else:
        raise fields.error("quantization_config", f"is not read for experts, so name the op, as in {plain}_int4 G=128")
    return BUILT_IN[plain if found.scheme == "dense" else f"{plain}_{found.scheme}"], found


def expert_cases(
    op: Op, stored: Format, layer: Mixture, ranks: Sequence[int], tokens: Sequence[int] | None, is_served: bool,
    settings: Mapping[str, Any],
) -> Iterator[Case]:  # fmt: skip
    """The layouts are the servers' where it `is_served`, and else those of transformers' model and `Adapters`."""
    has_lora = "with_lora" in op.__name__
    own = _of_layer(layer, is_served, settings["F"]) | _of_stacks(stored, layer, is_served, settings)
    own |= {name: value for name, value in settings.items() if name not in OF_A_STACK or stored.scheme == "dense"}
    # vLLM keeps the router's ids and maps them. The others make them local before the call.
    maps = (
        [own.pop("expert_map")]
        if "expert_map" in own
        else ["absent", "given+i32"][: 1 + (is_served and layer.shards > 1)]
    )
    counts = tokens or counts_for_each_bucket(layer.top)
    for rank, expert_map, count in product(ranks if has_lora else ranks[:1], maps, counts):
        ids = {"expert_map": expert_map, "ALL": layer.experts * (1 if "absent" in expert_map else layer.shards)}
        pool = _of_pool(layer, rank, count, is_served) if has_lora else {}
        yield ExpertCase(op, layer.shards, T=count, **pool | ids | own)


def _of_layer(layer: Mixture, is_served: bool, dtype: str) -> dict[str, Any]:
    sizes = {"E": layer.experts, "TOP": layer.top, "H": layer.hidden, "INNER": layer.inner, "UP": layer.gate_up_width}
    routing = {"ids": "i32" if is_served else "i64", "SHARE": "f32" if is_served or layer.has_f32_router else dtype}
    biases = {f"{stack}_bias": "given" if layer.has_bias else "absent" for stack in _STACKS}
    return {**sizes, **routing, **biases, "activation": layer.activation, "activations": "none"}


def _of_stacks(stored: Format, layer: Mixture, is_served: bool, settings: Mapping[str, Any]) -> dict[str, Any]:
    if stored.scheme == "dense":
        return dict.fromkeys(_STACKS, "transposed") if layer.is_transposed and not is_served else {}
    usual: dict[str, dict[str, Any]] = {
        "int4": {"G": 128, "W_SCALE": settings["F"], "zeros": "absent", "offsets": "absent"},
        "nf4": {"G": USUAL_BLOCK, "W_SCALE": settings["F"]},
    }
    each = (
        usual.get(stored.scheme, {})
        | dict(stored.settings)
        | {name: settings[name] for name in OF_A_STACK if name in settings}
    )
    found: dict[str, Any] = {}
    if is_served and stored.scheme == "fp8" and each["G"] == FP8_IN_BLOCKS["G"]:  # on the server's own tensors
        each, found = {"weight_scales": "transposed"} | each, {"activations": "fp8_groups"}
    for stack, depth in zip(_STACKS, (layer.hidden, layer.inner)):
        group = {"G": depth if each["G"] == -1 else min(each["G"], depth)} if type(each.get("G")) is int else {}
        found |= {f"{stack}_{name}": value for name, value in (each | group).items()}
    return found


def _of_pool(layer: Mixture, rank: int, tokens: int, is_served: bool) -> dict[str, Any]:
    """PEFT's adapters for whole stacks give gate and up one A, and so does vLLM's pool for gpt-oss."""
    parts = 2 if is_served and layer.activation not in ("relu2", "swigluoai") else 1
    pool = {"R": rank, "S": parts, "ranks": "given+i32+full", "scales": "absent" if is_served else "given"}
    return pool | {"L": _ADAPTERS, "plan": "runs" if tokens > MOST_DECODE_TOKENS else "even"}
