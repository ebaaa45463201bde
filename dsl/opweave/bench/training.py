"""Forward and backward of a layer's projections with LoRA, and of a layer of experts."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import lora, moe
from .moe import MIXTRAL, OLMOE, QWEN
from .moe_workload import Layer, Model, Step
from .report import Report
from .timing import Work, median_us, require_close

# The widths in and out of a layer's seven projections.
LLAMA = [(4096, 4096), (4096, 1024), (4096, 1024), (4096, 4096), (4096, 14336), (4096, 14336), (14336, 4096)]
QWEN_2 = [(3584, 3584), (3584, 512), (3584, 512), (3584, 3584), (3584, 18944), (3584, 18944), (18944, 3584)]
_CELLS = [(8192, 1, 16), (8192, 8, 16), (8192, 1, 64), (8192, 8, 64), (2048, 1, 16), (2048, 8, 16)]
_SCALE = 2.0


def trained(forward: Callable[[], Tensor], inputs: Sequence[Tensor], upstream: Tensor | None) -> Sequence[Tensor]:
    with torch.enable_grad():
        return torch.autograd.grad(forward(), inputs, upstream)


def require_same_gradients(ways: Mapping[str, Callable[[], Sequence[Tensor]]], most_error: float = 2e-2) -> None:
    """As the first's."""
    (_, first), *others = ways.items()
    expected = [one.float() for one in first()]
    for name, way in others:
        for got, wanted in zip(way(), expected, strict=True):
            require_close(name, got.float(), wanted, most_error)


def grid(device: torch.device) -> Report:
    report = Report("A layer's seven projections with frozen weights, forward and backward, in us")
    cells = [("Llama-3-8B", LLAMA, *cell) for cell in _CELLS] + [("Qwen2.5-7B", QWEN_2, 8192, 4, 32)]
    for name, widths, tokens, adapters, rank in cells if device.type != "cpu" else [("Tiny", [(64, 96)], 32, 2, 16)]:
        layer = [_Projection(tokens, adapters, rank, *pair, device) for pair in widths]
        for one in layer:
            require_same_gradients({way: one.ways[way] for way in ("PEFT's way", "Best in torch", "opweave")})
        work: dict[str, Work] = {way: partial(_each, [one.ways[way] for one in layer]) for way in layer[0].ways}
        times = median_us(work, device)
        cell = {"Model": name, "Tokens": tokens, "Adapters": adapters, "Rank": rank}
        report.rows.append({**cell, **times, "Over no LoRA": times["opweave"] / times["No LoRA"]})
    return report


def _each(calls: Sequence[Work]) -> None:
    for call in calls:
        call()


class _Projection:
    def __init__(self, tokens: int, adapters: int, rank: int, inputs: int, outputs: int, device: torch.device) -> None:
        def random(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=shape[-1] ** -0.5)

        self.weight, self.upstream = random(outputs, inputs), random(tokens, outputs)
        self.x, self.a, self.b = (
            random(*shape).requires_grad_()
            for shape in ((tokens, inputs), (adapters, rank, inputs), (adapters, outputs, rank))
        )
        self.ends = torch.arange(1, adapters + 1, dtype=torch.int32, device=device) * (tokens // adapters)
        self.scales = torch.full((adapters,), _SCALE, device=device)
        self.plan = lora.route(torch.arange(tokens, device=device) // (tokens // adapters), adapters)

    @property
    def ways(self) -> dict[str, Callable[[], Sequence[Tensor]]]:
        adapted = {"PEFT's way": self._in_turn, "Best in torch": self._fused, "opweave": self._ours}
        return {
            "No LoRA": partial(trained, self._base, [self.x], self.upstream),
            **{name: partial(trained, way, [self.x, self.a, self.b], self.upstream) for name, way in adapted.items()},
        }

    def _base(self) -> Tensor:
        return functional.linear(self.x, self.weight)

    def _in_turn(self) -> Tensor:
        parts = zip(self.x.chunk(len(self.a)), self.a.unbind(), self.b.unbind())
        deltas = [functional.linear(functional.linear(rows, a), b) * _SCALE for rows, a, b in parts]
        return self._base() + (torch.cat(deltas) if len(deltas) > 1 else deltas[0])

    def _fused(self) -> Tensor:
        if len(self.a) == 1:
            return torch.addmm(self._base(), functional.linear(self.x, self.a[0]), self.b[0].T, alpha=_SCALE)
        shrunk = torch._grouped_mm(self.x, self.a.mT, self.ends) * _SCALE
        return self._base() + torch._grouped_mm(shrunk, self.b.mT, self.ends)

    def _ours(self) -> Tensor:
        return lora.lora_linear(self.x, self.weight, self.a, self.b, self.plan, scales=self.scales)


def experts(device: torch.device) -> Report:
    tokens = 16 if device.type == "cpu" else 4096
    report = Report(f"A layer of experts at {tokens} tokens, forward and backward with all its gradients, in us")
    for model in (QWEN, MIXTRAL, OLMOE) if device.type != "cpu" else [Model("Tiny", 4, 2, 64, 32)]:
        layer = Layer(model, device)
        step = layer.steps(tokens, "Even")[0]
        inputs = [one.requires_grad_() for one in (step.x, layer.gate_up, layer.down, step.weights)]
        forwards: dict[str, Callable[[], Tensor]] = {
            "grouped_mm": _in_torch(layer, step, lambda function: function),
            **({"Compiled around it": _in_torch(layer, step, torch.compile)} if device.type != "cpu" else {}),
            "opweave": partial(moe.experts, step.x, layer.gate_up, layer.down, step.ids, step.weights),
        }
        upstream = torch.randn_like(step.x)
        ways = {name: partial(trained, forward, inputs, upstream) for name, forward in forwards.items()}
        require_same_gradients(ways)
        times = median_us(ways, device)
        best = min(time for name, time in times.items() if name != "opweave")
        report.rows.append({"Model": model.name, **times, "Speed-up": best / times["opweave"]})
    report.notes.append("- torch's sort of the tokens is not timed, and ours is.")
    return report


def _in_torch(layer: Layer, step: Step, prepared: Callable[[Any], Any]) -> Callable[[], Tensor]:
    order = step.ids.flatten().argsort(stable=True)
    places, ends = order.argsort(), step.ids.flatten().bincount(minlength=layer.model.experts).cumsum(0).int()
    spread, activated, combined = map(prepared, (_spread, _activated, _combined))

    def forward() -> Tensor:
        rows = _Permuted.apply(spread(step.x, layer.model.top), order, places)  # type: ignore[no-untyped-call]
        each = torch._grouped_mm(activated(torch._grouped_mm(rows, layer.gate_up.mT, ends)), layer.down.mT, ends)
        y: Tensor = combined(_Permuted.apply(each, places, order), step.weights)  # type: ignore[no-untyped-call]
        return y

    return forward


class _Permuted(torch.autograd.Function):
    """The backward of `index_select` would add with atomics, which a permutation does not need."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.inverse), None, None


def _spread(x: Tensor, top: int) -> Tensor:
    return x[:, None].expand(-1, top, -1).flatten(0, 1)


def _activated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, 1)
    return functional.silu(gate) * up


def _combined(each: Tensor, weights: Tensor) -> Tensor:
    return (each.view(*weights.shape, -1) * weights.to(each.dtype)[..., None]).sum(1)
