"""An expert layer's weights, adapters for it, and what it must return, in float64."""

from dataclasses import dataclass
from functools import cached_property

from bare import DEVICE, DTYPE

import torch
from torch.nn import functional

from block import Adapter, signed

GATE, UP, DOWN = "experts.gate_proj", "experts.up_proj", "experts.down_proj"
TILE = 128  # of FP8's scales


def _swigluoai(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_GATED = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "swigluoai": _swigluoai,
}


def _spread(scales):
    return scales.repeat_interleave(TILE, -2).repeat_interleave(TILE, -1)


def _through_fp8(x):
    groups = x.unflatten(1, (-1, TILE))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).double() * scales).flatten(1)


@dataclass(eq=False)
class Mixture:
    experts: int = 8
    top: int = 2
    hidden: int = 128
    inner: int = 256
    activation: str = "silu"
    limit: float | None = None  # of silu, which we lack
    has_bias: bool = False
    routed_scale: float = 1.0
    shares_outer: bool = False  # all experts have one A for gate, one for up, and one B for down
    shares_a: bool = False  # gate and up have one A, as PEFT's target_parameters gives
    is_fp8: bool = False
    splits_experts: bool = False  # shards hold whole experts, and not a part of each

    @property
    def parts(self):
        return (GATE, DOWN) if self.activation == "relu2" else (GATE, UP, DOWN)

    def shape(self, part):
        return (self.hidden, self.inner) if part == DOWN else (self.inner, self.hidden)

    @cached_property
    def weights(self):
        """With `is_fp8`, the codes."""
        made = {part: signed(self.experts, *self.shape(part), scale=self.shape(part)[1] ** -0.5) for part in self.parts}
        return {part: (256 * one).to(torch.float8_e4m3fn) for part, one in made.items()} if self.is_fp8 else made

    @cached_property
    def scales(self):
        tiles = {part: [size // TILE for size in self.shape(part)] for part in self.parts}
        return {part: (0.5 + torch.rand(self.experts, *own, device=DEVICE)) / 256 for part, own in tiles.items()}

    @cached_property
    def biases(self):
        """Large enough to reach swigluoai's limit."""
        return {part: signed(self.experts, self.shape(part)[0], scale=4) for part in self.parts}

    def joined(self, gate, up):
        """As rows of gate_up."""
        return torch.stack([gate, up], 2).flatten(1, 2) if self.activation == "swigluoai" else torch.cat([gate, up], 1)

    def shard(self, stacks, shard, shards):
        """A shard's gate_up and down, from `weights`, `scales` or `biases`."""
        *rows, down = (stacks[part] for part in self.parts)
        rows = [one.chunk(shards, int(not self.splits_experts))[shard] for one in rows]
        if self.splits_experts:
            down = down.chunk(shards)[shard]
        else:  # the first shard alone adds down's bias
            down = down.chunk(shards, 2)[shard] if down.dim() == 3 else down * (shard == 0)
        return (self.joined(*rows) if len(rows) == 2 else rows[0]).contiguous(), down.contiguous()

    def adapter(self, rank, scale=1.0):
        pairs = {}
        for part in self.parts:
            outputs, inputs = self.shape(part)
            a = signed(1 if self.shares_outer and part != DOWN else self.experts, rank, inputs, scale=inputs**-0.5)
            b = signed(1 if self.shares_outer and part == DOWN else self.experts, outputs, rank, scale=rank**-0.5 / 2)
            pairs[part] = pairs[GATE][0] if self.shares_a and part == UP else a.cpu(), b.cpu()
        return Adapter(rank, scale, pairs)

    def inputs(self, rows):
        """x, and the router's ids and weights."""
        scores, ids = torch.randn(rows, self.experts, device=DEVICE).topk(self.top)
        return signed(rows, self.hidden), ids.int(), scores.softmax(1)

    def expected(self, x, ids, shares, adapters):
        """`adapters` has one for each of the first rows."""
        used = [adapter for adapter in dict.fromkeys(adapters) if adapter and GATE in adapter.pairs]
        numbers = [adapter.number if adapter else 0 for adapter in adapters] + [0] * (len(x) - len(adapters))
        numbers, y = torch.tensor(numbers, device=DEVICE), torch.zeros_like(x, dtype=torch.float64)
        pairs = {one: {part: [side.to(DEVICE) for side in one.pairs[part]] for part in self.parts} for one in used}

        def product(part, expert, rows, x):
            weight = self.weights[part][expert].double()
            total = _through_fp8(x) @ (weight * _spread(self.scales[part][expert])).T if self.is_fp8 else x @ weight.T
            for adapter in used:
                a, b = (side[expert % len(side)].double() for side in pairs[adapter][part])
                total += (numbers[rows] == adapter.number)[:, None] * adapter.scale * (x @ a.T @ b.T)
            return total + self.biases[part][expert] if self.has_bias else total

        for expert in ids[ids >= 0].unique().tolist():
            rows, choice = (ids == expert).nonzero(as_tuple=True)
            halves = [product(part, expert, rows, x[rows].double()) for part in self.parts[:-1]]
            h = halves[0].relu() ** 2 if self.activation == "relu2" else _GATED[self.activation](*halves)
            y.index_add_(0, rows, shares[rows, choice, None] * product(DOWN, expert, rows, h))
        return self.routed_scale * y

    def assert_right(self, got, expected):
        """A value near the middle of two FP8 codes may take either."""
        error = 5e-2 if self.is_fp8 else 1e-5 if torch.float32 == DTYPE else 2e-2
        torch.testing.assert_close(got.double(), expected, atol=error * expected.abs().max().item(), rtol=0)
