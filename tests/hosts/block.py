"""A Llama block's weights, adapters for it, and what its layers must return, in float64."""

import itertools
import random
from dataclasses import dataclass, field
from functools import cached_property

from bare import DEVICE, DTYPE

import torch

PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "o_proj": ("o_proj",),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}
BY_ROWS = ("o_proj", "down_proj")
LINEAR = tuple(itertools.chain(*PARTS.values()))
MOST_DECODE_TOKENS = 256
STEP = 2**-10  # weights are int8 multiples of it, so quantizing them loses nothing
_numbers = itertools.count(1)


def signed(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(DTYPE)


@dataclass(eq=False)
class Adapter:
    rank: int
    scale: float
    pairs: dict  # A and B by the module's name, on the CPU
    number: int = field(default_factory=_numbers.__next__)


@dataclass(eq=False)
class Block:
    hidden: int = 128
    heads: int = 4
    key_heads: int = 2
    inner: int = 256
    vocabulary: int = 512
    has_bias: bool = True
    _weights: dict = field(default_factory=dict)

    @property
    def config(self):
        return {
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "intermediate_size": self.inner,
            "vocab_size": self.vocabulary,
            "dtype": str(DTYPE).removeprefix("torch."),
        }

    def shape(self, part):
        """Its outputs and its inputs."""
        keys = self.hidden // self.heads * self.key_heads
        outputs = {"k_proj": keys, "v_proj": keys, "gate_proj": self.inner, "up_proj": self.inner}
        inputs = {"down_proj": self.inner, "embed_tokens": self.vocabulary}
        return (outputs | {"lm_head": self.vocabulary}).get(part, self.hidden), inputs.get(part, self.hidden)

    def weight(self, part):
        if part not in self._weights:
            self._weights[part] = (torch.randint(-127, 128, self.shape(part), device=DEVICE) * STEP).to(DTYPE)
        return self._weights[part]

    @cached_property
    def biases(self):
        """On attention alone."""
        return {part: signed(self.shape(part)[0]) for part in LINEAR[:4] if self.has_bias}

    def shard(self, name, shard, shards):
        """The weight and the bias of a layer."""
        parts, by_rows = PARTS[name], name in BY_ROWS
        weight = torch.cat([self.weight(part).chunk(shards, int(by_rows))[shard] for part in parts])
        if parts[0] not in self.biases:
            return weight, None
        return weight, torch.cat(
            [self.biases[part] if by_rows else self.biases[part].chunk(shards)[shard] for part in parts]
        )

    def adapter(self, rank, scale=1.0, parts=LINEAR):
        def pair(outputs, inputs):
            return signed(rank, inputs, scale=inputs**-0.5).cpu(), signed(outputs, rank, scale=rank**-0.5).cpu()

        return Adapter(rank, scale, {part: pair(*self.shape(part)) for part in parts})

    def product(self, part, x, adapters):
        """`adapters` has one for each of the first rows."""
        x = x.double()
        y = x @ self.weight(part).double().T + (self.biases[part].double() if part in self.biases else 0)
        for adapter in set(adapters) - {None}:
            if part in adapter.pairs:
                a, b = (matrix.to(x) for matrix in adapter.pairs[part])
                rows = [row for row, own in enumerate(adapters) if own is adapter]
                y[rows] += adapter.scale * (x[rows] @ a.T @ b.T)
        return y

    def expected(self, name, x, adapters, shard=0, shards=1):
        results = [self.product(part, x, adapters) for part in PARTS[name]]
        return results[0] if name in BY_ROWS else torch.cat([y.chunk(shards, 1)[shard] for y in results], 1)

    def inputs(self, name, rows):
        return signed(rows, self.shape(PARTS[name][0])[1])


class Int8Method:
    """A quantization method that needs no compiled kernel."""

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.weight.to(x.dtype) * STEP, bias)


def fill(layer, weight, bias, quantized=False):
    layer.weight.requires_grad_(False).data = (weight / STEP).to(torch.int8) if quantized else weight
    if quantized:
        layer.quant_method = Int8Method()
    if bias is not None:
        layer.bias.requires_grad_(False).data = bias


def rows_of(requests):
    """A request is an adapter or None, and its number of tokens."""
    return [adapter for adapter, tokens in requests for _ in range(tokens)]


def requests_for(adapters, tokens):
    """Decode comes in shuffled order, and prefill as one run for each adapter."""
    if tokens > MOST_DECODE_TOKENS:
        return [(adapter, tokens // len(adapters)) for adapter in adapters]
    return random.Random(0).sample([(adapters[row % len(adapters)], 1) for row in range(tokens)], tokens)


def assert_right(got, expected):
    most = expected.abs().max().item() * (1e-5 if torch.float32 == DTYPE else 1.5e-2)
    torch.testing.assert_close(got.double(), expected, atol=most, rtol=0)
