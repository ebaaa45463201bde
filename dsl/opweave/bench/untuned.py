"""LoRA in decode on models, ranks and traffic that no table covers. A time is a layer's, in microseconds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..runtime.op import overriding
from . import linear
from . import lora_workload as ways
from .lora import Bench, Cell, Entry
from .lora_workload import MODELS, Batch, Projection
from .report import Report, summary

NAMES = ("Qwen3-0.6B", "Llama-3.2-3B", "Qwen3-4B", "Gemma-2-9B", "Qwen3-14B", "Llama-3-70B / 8")
_RANKS, _BATCHES = (8, 16, 32, 64, 128), ((1, 1), (8, 8), (32, 8), (32, 32), (128, 8), (128, 32), (256, 32))
GRID = [(rank, *batch) for rank in _RANKS for batch in _BATCHES]
_BASE_BYTES, _APART = 150e6, "cuBLAS and add_lora"


def grid(bench: Bench, names: Sequence[str] = NAMES, cells: Sequence[Cell] = GRID) -> Report:
    report = bench.report("LoRA in decode, with no tuning table")
    if bench.device.type != "cuda":
        return Report(report.title, notes=["- It needs a CUDA device."])
    with overriding(uses_tables=False):
        for name in names:
            weights = _weights(name, bench.device)
            for cell in bench.track(cells):
                # With a token or so for each adapter, no traffic is very skewed.
                for is_skewed in (False, True)[: 1 + (cell[1] >= 4 * cell[2])]:
                    report.rows.append(_row(bench, name, weights, cell, is_skewed))
    report.notes += _notes(report.rows)
    return report


def _weights(name: str, device: torch.device) -> list[list[Tensor]]:
    """Of enough layers to overflow the L2."""
    shapes = [(sum(slices), width) for width, slices in MODELS[name]]
    count = max(2, round(_BASE_BYTES / sum(2 * rows * width for rows, width in shapes)))
    return [
        [torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[1] ** -0.5) for shape in shapes]
        for _ in range(count)
    ]


def _row(bench: Bench, name: str, weights: list[list[Tensor]], cell: Cell, is_skewed: bool) -> dict[str, object]:
    (rank, tokens, adapters), device = cell, bench.device
    batch = Batch.of(tokens, adapters, device, is_skewed=is_skewed)
    layers = [[Projection.random(shape, adapters, rank, device) for shape in MODELS[name]] for _ in weights]
    # Of the peers, triton_v2 is the faster in every cell of the other suites.
    peer, add = list(bench.peer_contenders(batch, adapters, rank).items())[-1]
    beside = (
        ways.sglang_linear(bench.peers.sglang, batch, adapters, rank) if bench.peers.sglang else ways.after_base(add)
    )
    own = ways.add_lora(batch, adapters)
    contenders = {peer: linear.on_dense(beside), _APART: linear.on_dense(ways.after_base(own))}
    times = linear.measure_layers(
        layers, weights, batch, "cuBLAS", contenders | {"opweave": linear.ours(batch, adapters)}
    )
    layers = bench.layers(MODELS[name], cell)
    alone = bench.measure(MODELS[name], batch, {peer: Entry(add, layers), "opweave": Entry(own, layers)})
    return {
        "Model": name, "Rank": rank, "Tokens": tokens, "Adapters": adapters, "Traffic": "Zipf" if is_skewed else "Even",
        **times, "Peer's tax": times[peer] - times["cuBLAS"], "Our tax": times["opweave"] - times["cuBLAS"],
        "Over the peer": times["opweave"] / times[peer], "Over apart": times["opweave"] / times[_APART],
        "add_lora's speed-up": alone[peer] / alone["opweave"],
    }  # fmt: skip


def _notes(rows: Sequence[dict[str, Any]]) -> list[str]:
    parts = defaultdict(list)
    for row in rows:
        parts[row["Model"], row["Rank"]].append(row)
    taxes = {
        part: sum(row["Our tax"] for row in own) / sum(row["Peer's tax"] for row in own) for part, own in parts.items()
    }
    return [
        *(
            f"- {name} at rank {rank}: our taxes sum to {share:.2f} of the peer's."
            for (name, rank), share in taxes.items()
        ),
        *(
            summary(name, [row[name] for row in rows])
            for name in ("Over the peer", "Over apart", "add_lora's speed-up")
        ),
    ]
