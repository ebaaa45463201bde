"""The gallery's cases: a spec, its sizes on a GPU, and the arguments for it and for torch."""

from __future__ import annotations

import itertools
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..runtime.op import Op
from ..shipped import shipped
from ..testing import Case
from . import gallery_in_torch

_WORDS, _LENGTHS = 128256, (2048, 512, 1000, 3000, 96, 1536)
# On a CPU no size is larger than these, or than 96.
_SMALL = {"K": 256, "N": 256, "WORDS": 300, "D": 64, "H": 4, "BLOCKS": 3, "CHOSEN": 2, "HEIGHT": 6, "WIDTH": 5, "B": 3}


@cache
def specs() -> dict[str, Op]:
    scopes = (runpy.run_path(str(file)) for file in sorted(shipped("examples/gallery").glob("*.py")))
    return {name: value for scope in scopes for name, value in scope.items() if isinstance(value, Op)}


@dataclass(frozen=True)
class Exhibit:
    spec: str
    note: str
    sizes: Mapping[str, int]  # those that are not the spec's examples
    dtype: str = "bf16"
    is_a_loop: bool = False  # in torch, so that compiling it would unroll every step

    @property
    def name(self) -> str:
        return f"{self.spec}, {self.note}" if self.note else self.spec

    @property
    def in_torch(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(gallery_in_torch, self.spec)
        return function

    def case(self, *, is_small: bool = False) -> Case:
        op = specs()[self.spec]
        sizes = {symbol.name: self.sizes.get(symbol.name, symbol.example) for symbol in op._spec.sizes}
        sizes = {name: min(size, _SMALL.get(name, 96)) if is_small else size for name, size in sizes.items()}
        return Case(op, **sizes, **({} if self.dtype == "bf16" else {"F": self.dtype}))

    def arguments(self, device: torch.device) -> tuple[list[Any], list[Any]]:
        """Ours and torch's. What either side writes is its own."""
        case = self.case(is_small=device.type == "cpu")
        shapes = case.arguments("meta")
        ours = [_drawn(one, device) if isinstance(one, Tensor) else one for one in shapes]
        make: Callable[..., Arguments] = _SPECIAL.get(self.spec, _alike)
        return make(ours, shapes, device)


Arguments = tuple[list[Any], list[Any]]


def _drawn(like: Tensor, device: torch.device) -> Tensor | None:
    return torch.randn(like.shape, device=device).to(like.dtype) if like.is_floating_point() else None


def _alike(ours: list[Any], *_: Any) -> Arguments:
    return ours, ours


def _with_small_weights(ours: list[Any], shapes: list[Tensor], device: torch.device) -> Arguments:
    ours[1] /= ours[1][0].numel() ** 0.5
    ours[2:] = [torch.randint(len(ours[1]), one.shape, device=device) for one in shapes[2:]]
    return ours, ours


def _quantized(ours: list[Any], shapes: list[Tensor], device: torch.device) -> Arguments:
    x, words, scales = ours[0], torch.randint(256, shapes[1].shape, dtype=torch.uint8, device=device), ours[2] / 256
    codes = torch.stack([words & 15, words >> 4], 2).view(*scales.shape, -1)
    return [x, words, scales], [x, ((codes.to(x.dtype) - 8) * scales.unsqueeze(2)).flatten(1)]


def _labelled(ours: list[Any], shapes: list[Tensor], device: torch.device) -> Arguments:
    ours[1] = torch.randint(shapes[0].shape[1], shapes[1].shape, device=device)
    ours[1][::5] = -100
    return ours, ours


def _with_factors(ours: list[Any], *_: Any) -> Arguments:
    return ours, [*ours, (ours[1].float().square().mean(1, keepdim=True) + 1e-6).rsqrt()]


def _positioned(ours: list[Any], shapes: list[Tensor], device: torch.device) -> Arguments:
    ours[1] = torch.randint(len(ours[2]), shapes[1].shape, device=device)
    return ours, ours


def _with_slots(ours: list[Any], shapes: list[Tensor], device: torch.device) -> Arguments:
    ours[2] = torch.randperm(shapes[0].shape[:2].numel(), device=device)[: len(ours[1])]
    return ours, [ours[0].clone(), *ours[1:]]


def _with_state(ours: list[Any], *_: Any) -> Arguments:
    """Keys of length one, and gates in (0, 1), keep the state finite however often it is updated."""
    state, q, k, v, log_decay, rate = ours
    rest = [q, torch.nn.functional.normalize(k, dim=2), v, -log_decay.abs(), rate.sigmoid()]
    return [state, *rest], [state.clone(), *rest]


def _in_sequences(ours: list[Any], _: list[Tensor], device: torch.device) -> Arguments:
    starts = [0, *(end * len(ours[0]) // sum(_LENGTHS) for end in itertools.accumulate(_LENGTHS))]
    return [*ours[:3], torch.tensor(starts, device=device)], [*ours[:3], starts]


def _with_blocks(ours: list[Any], shapes: list[Tensor], device: torch.device) -> Arguments:
    heads, blocks, chosen = shapes[3].shape
    ours[3] = torch.rand(heads, blocks, blocks, device=device).topk(chosen).indices
    return ours, ours


def _without_ties(ours: list[Any], *_: Any) -> Arguments:
    """Among the best, since torch leaves the order of equal scores open."""
    logits = ours[0].clamp_(max=3.9)
    places = torch.rand_like(logits, dtype=torch.float32).topk(min(128, logits.shape[1])).indices
    logits.scatter_(1, places, (4 + torch.arange(places.shape[1]) / 32).to(logits).expand_as(places))
    ours[1:] = [torch.rand_like(one) if isinstance(one, Tensor) else one for one in ours[1:]]
    return ours, ours


def _decaying(ours: list[Any], *_: Any) -> Arguments:
    ours[1:3] = torch.nn.functional.softplus(ours[1] - 3), -ours[2].exp()
    return ours, ours


def _with_gates(ours: list[Any], *_: Any) -> Arguments:
    q, k, v, log_decay, rate, state = ours
    rest = [q, torch.nn.functional.normalize(k, dim=3), v, -log_decay.abs() / 16, rate.sigmoid()]
    return [*rest, state], [*rest, state.clone()]


_SPECIAL: dict[str, Callable[..., Arguments]] = {
    **dict.fromkeys(["linear", "swiglu", "head_loss", "conv2d"], _with_small_weights),
    "int4_geglu": _quantized,
    "cross_entropy": _labelled,
    "rms_backward": _with_factors,
    "rotary": _positioned,
    "append_to_cache": _with_slots,
    "causal_conv1d": lambda ours, *_: (ours, [ours[0].mT.contiguous(), *ours[1:]]),
    "gated_delta_step": _with_state,
    "packed_sequences": _in_sequences,
    "block_sparse": _with_blocks,
    **dict.fromkeys(["router", "best_words", "greedy", "sample"], _without_ties),
    "selective_scan": _decaying,
    "gated_delta_rule": _with_gates,
}


def _both(spec: str, decode: int = 16, **sizes: int) -> list[Exhibit]:
    return [Exhibit(spec, "decode", {**sizes, "T": decode}), Exhibit(spec, "prefill", sizes)]


EXHIBITS = [
    Exhibit("linear", "decode", {"B": 64, "S": 1}),
    Exhibit("linear", "prefill", {}),
    *_both("swiglu"),
    *_both("int4_geglu"),
    Exhibit("head_loss", "", {"T": 64}),
    Exhibit("conv2d", "", {"B": 32}),
    Exhibit("softmax", "", {}),
    Exhibit("softmax", "8 rows of words", {"T": 8, "N": _WORDS}),
    Exhibit("softmax", "1024 rows of words", {"T": 1024, "N": _WORDS}),
    *_both("layer_norm"),
    *_both("rms_to_fp8"),
    *_both("rms_to_fp8_groups"),
    Exhibit("cross_entropy", "", {"T": 4096, "N": _WORDS}),
    Exhibit("column_sums", "", {}),
    Exhibit("rms_backward", "", {"T": 2048}),
    *_both("silu_and_multiply", N=14336),
    Exhibit("transpose", "", {}),
    *_both("rotary"),
    *_both("append_to_cache", 64, H=8),
    Exhibit("causal_conv1d", "", {"T": 4096, "N": 8192}),
    Exhibit("gated_delta_step", "", {"B": 64}),
    Exhibit("causal", "", {}),
    Exhibit("causal_with_logsumexp", "", {}),
    Exhibit("packed_sequences", "", {}),
    Exhibit("block_sparse", "", {}),
]
IN_ORDER = [
    *(Exhibit("router", f"{tokens} tokens", {"T": tokens}) for tokens in (16, 2048)),
    *(Exhibit("best_words", f"top {k}", {"T": 8, "K": k}) for k in (8, 50)),
    *(Exhibit("greedy", f"{rows} rows", {"T": rows}) for rows in (8, 256)),
    Exhibit("sample", "", {"T": 8, "K": 50}),
    Exhibit("cumsum", "256 rows", {"B": 256}, "f32"),
    Exhibit("cumsum", "one row of words", {"B": 1, "D": _WORDS}, "f32"),
    *(Exhibit("selective_scan", f"{length} tokens", {"S": length}, is_a_loop=True) for length in (1024, 4096)),
    Exhibit("gated_delta_rule", "64 x 1", {"B": 64, "S": 1}),
    Exhibit("gated_delta_rule", "4 x 512", {"B": 4, "S": 512}, is_a_loop=True),
]
