"""Causal attention's forward and derived backward: 32 query heads over 8, in bf16. A time is in microseconds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import DType, In, Out, Size, Value, cast, empty, grid, maximum, op, sigmoid, softmax, span, sum
from ..attention import attention
from .attention_workload import GROUPS, HEADS, SIZE
from .report import Report, summary
from .timing import median_us
from .training import require_same_gradients, trained

_SHAPES = [(4, 2048), (1, 8192)]  # sequences and tokens
_ON_CPU, _CHECKED = (1, 32), (1, 512)
_WINDOW, _SOFTCAP, _SCALE = 1024, 30.0, SIZE**-0.5
B, S, F = Size(runtime=True), Size(runtime=True), DType()
_QUERIES, _KEYS, _SHARING = F[B, S, HEADS, SIZE], F[B, S, GROUPS, SIZE], HEADS // GROUPS

Function = Callable[[Tensor, Tensor, Tensor], Tensor]


def _score(q: In, k: In, b: Value, s: Value, h: Value, j: Value) -> Value:
    score: Value = _SCALE * sum(q[b, s, h, i] * k[b, j, h // _SHARING, i] for i in span(SIZE))
    return score


@op
def alibi_in_a_window(q: In = _QUERIES, k: In = _KEYS, v: In = _KEYS) -> Out:
    out = empty(_QUERIES)
    for b, s, h in grid(B, S, HEADS):

        def score(j: Value) -> Value:
            return _score(q, k, b, s, h, j) + (h + 1) / 1024 * (j - s)

        for d in span(SIZE):
            weights = softmax(score, maximum(s - _WINDOW + 1, 0), s + 1)
            out[b, s, h, d] = sum(cast(F, p) * v[b, j, h // _SHARING, d] for j, p in weights)
    return out


@op
def sigmoid_attention(q: In = _QUERIES, k: In = _KEYS, v: In = _KEYS) -> Out:
    out = empty(_QUERIES)
    for b, s, h, d in grid(B, S, HEADS, SIZE):
        terms = (cast(F, sigmoid(_score(q, k, b, s, h, j))) * v[b, j, h // _SHARING, d] for j in span(s + 1))
        out[b, s, h, d] = sum(terms)
    return out


@dataclass(frozen=True)
class _Variant:
    ours: Function
    weights: Callable[[Tensor, Tensor], Tensor]  # from the scores [B, heads, S, S], and how far back each key is

    def in_torch(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (one.float().repeat_interleave(_SHARING, 2) for one in (k, v))
        at = torch.arange(q.shape[1], device=q.device)
        scores, back = torch.einsum("bshd,bjhd->bhsj", q.float(), keys) * _SCALE, at[:, None] - at
        return torch.einsum("bhsj,bjhd->bshd", self.weights(scores, back), values).to(q.dtype)


def _alibi(scores: Tensor, back: Tensor) -> Tensor:
    slopes = torch.arange(1, HEADS + 1, device=back.device)[:, None, None] / 1024
    return (scores - slopes * back).masked_fill((back < 0) | (back >= _WINDOW), -inf).softmax(3)


def _causal(q: Tensor, k: Tensor, v: Tensor, softcap: float = 0) -> Tensor:
    out = attention(q, k, v, causal=True, softcap=softcap)
    assert isinstance(out, Tensor)
    return out


_VARIANTS = {
    f"ALiBi in a window of {_WINDOW}": _Variant(alibi_in_a_window, _alibi),
    "Softcap": _Variant(
        partial(_causal, softcap=_SOFTCAP),
        lambda scores, back: (_SOFTCAP * (scores / _SOFTCAP).tanh()).masked_fill(back < 0, -inf).softmax(3),
    ),
    "Sigmoid": _Variant(sigmoid_attention, lambda scores, back: scores.sigmoid() * (back >= 0)),
}


def _by_torch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.MATH):
        q, k, v = (one.transpose(1, 2) for one in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


class _Layer:
    def __init__(self, shape: tuple[int, int], size: int, device: torch.device) -> None:
        torch.manual_seed(0)
        randn = partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.device, self.upstream = device, randn(*shape, HEADS, size)
        self.inputs = [randn(*shape, heads, size, requires_grad=True) for heads in (HEADS, GROUPS, GROUPS)]

    def require_same(self, **functions: Function) -> None:
        require_same_gradients({name: self._both(function) for name, function in functions.items()})

    def _both(self, function: Function) -> Callable[[], list[Tensor]]:
        return lambda: [*trained(partial(function, *self.inputs), self.inputs, self.upstream)]

    def times(self, **functions: Function) -> dict[str, float]:
        forwards = {
            f"{name} forward": torch.enable_grad()(partial(one, *self.inputs)) for name, one in functions.items()
        }
        return median_us({**{name: self._both(one) for name, one in functions.items()}, **forwards}, self.device)


def against_cudnn(device: torch.device) -> Report:
    report, speed_ups = Report("Causal attention in bf16, forward and backward, in us"), []
    peer = "cuDNN" if device.type == "cuda" else "torch"
    cells = [(size, shape) for size in (128, 64, 256) for shape in _SHAPES] if peer == "cuDNN" else [(64, _ON_CPU)]
    for size, shape in cells:
        layer, functions = _Layer(shape, size, device), {peer: _by_torch, "opweave": _causal}
        layer.require_same(**functions)
        times = layer.times(**functions)
        speed_ups.append(times[peer] / times["opweave"])
        report.rows.append(
            {"Size": size, "Sequences": shape[0], "Tokens": shape[1], **times, "Speed-up": speed_ups[-1]}
        )
    report.notes.append(summary("Speed-up", speed_ups))
    return report


def variants(device: torch.device) -> Report:
    """No library has these, so each is checked against plain torch on a short sequence."""
    report, is_small = Report("Other causal attention in bf16, forward and backward, in us"), device.type == "cpu"
    for name, variant in _VARIANTS.items():
        _Layer(_ON_CPU if is_small else _CHECKED, SIZE, device).require_same(
            torch=variant.in_torch, opweave=variant.ours
        )
        for shape in [_ON_CPU] if is_small else _SHAPES:
            times = _Layer(shape, SIZE, device).times(opweave=variant.ours)
            report.rows.append({"Spec": name, "Sequences": shape[0], "Tokens": shape[1], **times})
    return report
