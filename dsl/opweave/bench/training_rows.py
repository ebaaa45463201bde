"""The derived backwards of ops on rows, beside torch's, torch.compile's and Liger's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import DType, In, Out, Size, empty, f32, grid, index, logsumexp, op, rsqrt, sigmoid, softmax, span, sum, where
from .report import Report, summary
from .timing import Work, eager_us, median_us
from .training import require_same_gradients, trained

T, N, F = Size(runtime=True), Size(), DType()
_EPSILON = 1e-5


@op
def rms_norm(x: In = F[T, N], gain: In = F[N]) -> Out:
    y = empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = x[t, n] * rsqrt(sum(x[t, k] ** 2 for k in span(N)) / N + _EPSILON) * gain[n]
    return y


@op
def layer_norm(x: In = F[T, N], gain: In = F[N], bias: In = F[N]) -> Out:
    y = empty(F[T, N])
    for t, n in grid(T, N):
        mean = sum(x[t, k] for k in span(N)) / N
        variance = sum((x[t, k] - mean) ** 2 for k in span(N)) / N
        y[t, n] = (x[t, n] - mean) * rsqrt(variance + _EPSILON) * gain[n] + bias[n]
    return y


@op
def swiglu(gate: In = F[T, N], up: In = F[T, N]) -> Out:
    y = empty(F[T, N])
    for t, n in grid(T, N):
        y[t, n] = gate[t, n] * sigmoid(gate[t, n]) * up[t, n]
    return y


@op
def row_softmax(x: In = F[T, N]) -> Out:
    y = empty(F[T, N])
    for t in span(T):
        for n, share in softmax(lambda n: x[t, n], N):
            y[t, n] = share
    return y


@op
def cross_entropy(logits: In = F[T, N], labels: In = index(N, none=-100)[T]) -> Out:
    loss = empty(f32[T])
    for t in span(T):
        loss[t] = where(labels[t] < 0, 0, logsumexp(logits[t, n] for n in span(N)) - logits[t, labels[t]])
    return loss


Function = Callable[..., Tensor]


@dataclass(frozen=True)
class RowOp:
    name: str
    shape: tuple[int, int]
    others: str  # its further arguments: a matrix, a vector along a row, or a label for each row
    ours: Function
    in_torch: Function
    liger: tuple[Any, ...]  # the module, the function, and its last arguments

    def arguments(self, device: torch.device) -> list[Tensor]:
        rows, width = self.shape if device.type != "cpu" else (8, 64)
        torch.manual_seed(0)
        return [
            torch.randint(width, (rows,), device=device)
            if kind == "l"
            else torch.randn((rows, width)[kind == "v" :], dtype=torch.bfloat16, device=device, requires_grad=True)
            for kind in "m" + self.others
        ]

    def in_liger(self, *arguments: Tensor) -> Tensor:
        module, function, *last = self.liger
        result = getattr(import_module(f"liger_kernel.ops.{module}"), function).apply(*arguments, *last)
        y: Tensor = result[0] if isinstance(result, tuple) else result
        return y


ROW_OPS = [
    RowOp("RMSNorm", (8192, 4096), "v", rms_norm, lambda x, gain: functional.rms_norm(x, gain.shape, gain, _EPSILON),
          ("rms_norm", "LigerRMSNormFunction", _EPSILON)),
    RowOp("LayerNorm", (8192, 4096), "vv", layer_norm, lambda x, *rest: functional.layer_norm(x, x.shape[1:], *rest),
          ("layer_norm", "LigerLayerNormFunction", _EPSILON)),
    RowOp("SwiGLU", (8192, 14336), "m", swiglu, lambda gate, up: functional.silu(gate) * up,
          ("swiglu", "LigerSiLUMulFunction")),
    RowOp("Softmax", (8192, 8192), "", row_softmax, lambda x: x.softmax(1), ("softmax", "LigerSoftmaxFunction")),
    RowOp("Cross-entropy", (4096, 128256), "l", lambda *given: cross_entropy(*given).mean(),
          lambda logits, labels: functional.cross_entropy(logits.float(), labels),
          ("cross_entropy", "LigerCrossEntropyFunction", None)),
]  # fmt: skip


def against_peers(device: torch.device, row_ops: Sequence[RowOp] = ROW_OPS) -> Report:
    report = Report("Ops on rows in bf16, forward and backward, in us", [_row(one, device) for one in row_ops])
    for column in ("Speed-up", "Of the backward alone"):
        ratios = [ratio for row in report.rows if isinstance(ratio := row.get(column), float)]
        report.notes += [summary(column, ratios)] if ratios else []
    report.notes += ["- liger-kernel was not found."] * (not find_spec("liger_kernel"))
    return report


def _row(row_op: RowOp, device: torch.device) -> dict[str, object]:
    functions = {"Eager": row_op.in_torch, "opweave": row_op.ours}
    if device.type == "cuda":
        functions["Compiled"] = torch.compile(row_op.in_torch, dynamic=False)
        functions |= {"Liger": row_op.in_liger} if find_spec("liger_kernel") else {}
    ways, forwards = {}, dict[str, Work]()
    for name, function in functions.items():  # Liger overwrites its arguments, so each has its own
        given = row_op.arguments(device)
        upstream = None if "l" in row_op.others else torch.randn_like(given[0])
        ways[name] = partial(trained, partial(function, *given), [one for one in given if one.requires_grad], upstream)
        forwards[f"{name} forward"] = torch.enable_grad()(partial(function, *given))
    require_same_gradients(ways)
    # Liger's cross-entropy waits for the device, and finds the gradient in its forward.
    is_a_loss, peers = "l" in row_op.others, [name for name in ways if name != "opweave"]
    times = eager_us(ways, device) if is_a_loss else median_us({**ways, **forwards}, device)
    row: dict[str, object] = {"Op": row_op.name, "Shape": "{} x {}".format(*given[0].shape)}
    row |= {name: times[name] for name in (*peers, "opweave")}
    row["Speed-up"] = min(times[name] for name in peers) / times["opweave"]
    if not is_a_loss:
        backwards = {name: times[name] - times[f"{name} forward"] for name in ways}
        row["Of the backward alone"] = min(backwards[name] for name in peers) / backwards["opweave"]
    return row
