"""A layer of experts with its batches and adapters, what it should give, and the ways to run it that need no server."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import In, Out, Size, Static, bf16, empty, f32, grid, index, lora, moe, op, optional, sigmoid
from ..quant import QuantWeight
from .lora_workload import Batch
from .quant_workload import GROUP

Routing = Literal["Even", "Zipf", "One hot set"]
ADAPTERS, RANK = 8, 16
_TIMED_BYTES, _MOST_STEPS = 2e9, 16
T, PAIRS, TOP, N = Size(runtime=True), Size(runtime=True), Size(), Size()


@dataclass(frozen=True)
class Model:
    name: str
    experts: int
    top: int
    hidden: int
    inner: int

    @property
    def expert_elements(self) -> int:
        return 3 * self.hidden * self.inner


@dataclass(frozen=True)
class Step:
    """One call's tokens, as the router left them."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    slots: Tensor


Way = Callable[[Step], Callable[[], Tensor]]  # the outer call is not timed


@dataclass(frozen=True)
class Layer:
    model: Model
    device: torch.device

    def _random(self, *shape: int, gain: float = 1) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(std=gain * shape[-1] ** -0.5)

    @cached_property
    def gate_up(self) -> Tensor:
        return self._random(self.model.experts, 2 * self.model.inner, self.model.hidden)

    @cached_property
    def down(self) -> Tensor:
        return self._random(self.model.experts, self.model.hidden, self.model.inner)

    @cached_property
    def pool(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """A and B of gate_up and of down. Their term is half the size of the base product, so no check misses it."""
        each, hidden, inner = partial(self._random, ADAPTERS, self.model.experts), self.model.hidden, self.model.inner
        return each(2 * RANK, hidden), each(2 * inner, RANK, gain=0.5), each(RANK, inner), each(hidden, RANK, gain=0.5)

    def steps(self, tokens: int, routing: Routing) -> list[Step]:
        """The steps take the experts in rotation, so that none finds its weights in a cache."""
        model, slots = self.model, Batch.of(tokens, ADAPTERS, self.device).indices
        generator = torch.Generator().manual_seed(0)
        rotation = itertools.cycle(torch.randperm(model.experts, generator=generator).tolist())
        steps: list[Step] = []
        read = 0
        while len(steps) < 2 or (read < _TIMED_BYTES and len(steps) < _MOST_STEPS):
            chosen = _popularity(model, routing).expand(tokens, -1).multinomial(model.top, generator=generator)
            used, places = chosen.unique(return_inverse=True)
            ids = torch.tensor(list(itertools.islice(rotation, len(used))), dtype=torch.int32)[places]
            weights = torch.rand(ids.shape, generator=generator).softmax(1)
            x = self._random(tokens, model.hidden, gain=math.sqrt(model.hidden))
            steps.append(Step(x, ids.to(self.device), weights.to(self.device), slots))
            read += 2 * model.expert_elements * len(used)
        return steps

    def expected(self, step: Step, *, has_lora: bool) -> Tensor:
        """In f32, one expert at a time."""
        result = torch.zeros_like(step.x, dtype=torch.float32)
        for expert, pairs in _pairs_by_expert(step.ids):
            tokens = pairs // self.model.top
            pool = [part[:, expert].float() for part in self.pool] if has_lora else []
            x, slots = step.x[tokens].float(), step.slots[tokens]
            gate, up = _product(x, self.gate_up[expert], pool[:2], slots).chunk(2, 1)
            y = _product(torch.nn.functional.silu(gate) * up, self.down[expert], pool[2:], slots)
            result.index_add_(0, tokens, y * step.weights.view(-1, 1)[pairs])
        return result


def _popularity(model: Model, routing: Routing) -> Tensor:
    places = torch.arange(1.0, model.experts + 1)
    return {"Even": torch.ones_like(places), "Zipf": 1 / places, "One hot set": (places <= model.top).float()}[routing]


def _pairs_by_expert(ids: Tensor) -> Iterator[tuple[int, Tensor]]:
    owners, pairs = ids.flatten().sort(stable=True)
    experts, counts = owners.cpu().unique_consecutive(return_counts=True)
    return zip(experts.tolist(), pairs.split(counts.tolist()))


def _product(x: Tensor, weight: Tensor, pool: Sequence[Tensor], slots: Tensor) -> Tensor:
    y = x @ weight.float().T
    if not pool:
        return y
    a, b = pool
    is_own = slots[:, None] == torch.arange(ADAPTERS, device=x.device)
    h = (torch.einsum("tk,lrk->tlr", x, a) * is_own[..., None]).unflatten(2, (-1, RANK))
    return y + torch.einsum("tlsr,lsnr->tsn", h, b.unflatten(1, (h.shape[2], -1))).flatten(1)


def ours(layer: Layer, *, has_lora: bool = False) -> Way:
    """A batch is routed to its adapters once for all layers. The grouping by expert is timed."""

    def way(step: Step) -> Callable[[], Tensor]:
        pool = moe.ExpertLora(*layer.pool, lora.route(step.slots, ADAPTERS)) if has_lora else None
        return partial(moe.experts, step.x, layer.gate_up, layer.down, step.ids, step.weights, lora=pool)

    return way


def ours_quantized(layer: Layer, scheme: Any, activations: Any = None) -> Way:
    blocks = (GROUP, GROUP) if scheme == "fp8" else None
    gate_up, down = (QuantWeight.quantize(stack, scheme, block_size=blocks) for stack in (layer.gate_up, layer.down))
    return lambda step: partial(moe.experts, step.x, gate_up, down, step.ids, step.weights, activations=activations)


def grouped_mm(layer: Layer) -> Way:
    def way(step: Step) -> Callable[[], Tensor]:
        order = step.ids.flatten().argsort(stable=True)
        tokens, rows = order // layer.model.top, order.argsort().view_as(step.ids)
        ends = step.ids.flatten().bincount(minlength=layer.model.experts).cumsum(0).int()

        def run() -> Tensor:
            hidden = swiglu(torch._grouped_mm(step.x.index_select(0, tokens), layer.gate_up.mT, ends))
            y: Tensor = _gathered_sum(torch._grouped_mm(hidden, layer.down.mT, ends), rows, step.weights, rows.shape[1])
            return y

        return run

    return way


# The servers do the steps around their products in C++, which is not unpacked. Each is one pass over its operands here.
def swiglu(gate_up: Tensor) -> Tensor:
    hidden: Tensor = _swiglu(*gate_up.flatten(0, -2).chunk(2, 1))
    return hidden


def summed(each: Tensor, weights: Tensor | None = None) -> Tensor:
    y: Tensor = _sum(each, weights, each.shape[1])
    return y


@op
def _swiglu(gate: In = bf16[PAIRS, N], up: In = bf16[PAIRS, N]) -> Out:
    hidden = empty(bf16[PAIRS, N])
    for p, n in grid(PAIRS, N):
        hidden[p, n] = gate[p, n] * sigmoid(gate[p, n]) * up[p, n]
    return hidden


@op
def _sum(each: In = bf16[T, TOP, N], weights: In = optional(f32[T, TOP]), top: Static = TOP) -> Out:
    y = empty(bf16[T, N])
    for t, n in grid(T, N):
        y[t, n] = sum(each[t, j, n] * (1 if weights is None else weights[t, j]) for j in range(top))
    return y


@op
def _gathered_sum(
    each: In = bf16[PAIRS, N], rows: In = index(PAIRS)[T, TOP], weights: In = f32[T, TOP], top: Static = TOP
) -> Out:
    y = empty(bf16[T, N])
    for t, n in grid(T, N):
        y[t, n] = sum(each[rows[t, j], n] * weights[t, j] for j in range(top))
    return y
