"""What LoRA adds to a layer's four base products, in microseconds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from .. import lora
from . import lora_workload as ways
from .lora import Bench, Cell, Entry, weight_bytes
from .lora_workload import MODELS, MOST_DECODE_TOKENS, Batch, Projection
from .report import Report, summary
from .timing import PEAK_OPERATIONS_PER_US, median_us, require_close

Linear = Callable[[Projection, Tensor, Tensor], Tensor]  # of the adapters, x and the base weight


def lora_linear(bench: Bench, model: str) -> Report:
    shapes, device = MODELS[model], bench.device
    base = "cuBLAS" if device.type == "cuda" else "torch"
    report = bench.report(f"lora_linear, {model}")
    report.relative_to = base
    weights = [
        [torch.randn(sum(slices), width, dtype=torch.bfloat16, device=device) * width**-0.5 for width, slices in shapes]
        for _ in range(2 if device.type == "cuda" else 1)
    ]
    taxes: dict[Cell, tuple[float, float]] = {}
    slowdowns = []
    for cell in bench.cells:
        rank, tokens, adapters = cell
        batch = Batch.of(tokens, adapters, device)
        # The base weights flush the caches, so a few layers will do.
        count = len(weights) * (4 if tokens <= MOST_DECODE_TOKENS and device.type == "cuda" else 1)
        layers = [[Projection.random(shape, adapters, rank, device) for shape in shapes] for _ in range(count)]
        adders = bench.peer_contenders(batch, adapters, rank)
        peers = {name: on_dense(ways.after_base(add)) for name, add in adders.items()}
        if bench.peers.sglang:
            peers["triton_v2"] = on_dense(ways.sglang_linear(bench.peers.sglang, batch, adapters, rank))
        own = ours(batch, adapters)
        contenders = {**peers, "opweave": own, "Invariant": ways.invariant(own)}
        times = measure_layers(layers, weights, batch, base, contenders)
        tax = min(times[name] for name in peers) - times[base]
        if tokens > MOST_DECODE_TOKENS:  # there a peer may cost less alone than it adds
            alone = bench.measure(shapes, batch, {name: Entry(add, layers) for name, add in adders.items()})
            tax = min(tax, *alone.values())
        taxes[cell] = tax, times["opweave"] - times[base]
        slowdowns.append(times["Invariant"] / times["opweave"])
        base_bytes = sum(weight.nbytes for weight in weights[0])
        floor = (base_bytes + weight_bytes(shapes, rank, adapters)) / bench.bandwidth
        floor = max(floor, tokens * base_bytes / PEAK_OPERATIONS_PER_US)
        head = {"Rank": rank, "Tokens": tokens, "Adapters": adapters, "Floor": floor}
        report.rows.append({**head, **times, "Best peer's tax": tax, "Our tax": taxes[cell][1]})
        report.series = ["Floor", *(name for name in times if name != "Invariant")]
    report.notes += [*_tax_notes(taxes), summary("Time under batch_invariant() over the default's", slowdowns)]
    return report


def ours(batch: Batch, slots: int) -> Linear:
    plan = lora.route(batch.indices, slots)
    return lambda pool, x, weight: lora.lora_linear(x, weight, pool.a, pool.b, plan, slices=pool.slices)


def on_dense(run: ways.WithBase) -> Linear:
    return lambda pool, x, weight: run(pool, x, lambda rows: rows @ weight.T)


def measure_layers(
    layers: Sequence[Sequence[Projection]],
    weights: Sequence[Sequence[Tensor]],
    batch: Batch,
    base: str,
    contenders: Mapping[str, Linear],
) -> dict[str, float]:
    xs = [weight.new_empty(len(batch.indices), weight.shape[1]).normal_() for weight in weights[0]]
    for projection, x, weight in zip(layers[0], xs, weights[0]):
        expected = x.float() @ weight.float().T + projection.delta(x, batch)
        for name, run in contenders.items():
            require_close(name, run(projection, x, weight), expected)
    spacer = xs[0][:MOST_DECODE_TOKENS].clone()

    def run_layers(run: Linear) -> None:
        for number, layer in enumerate(layers):
            for projection, x, weight in zip(layer, xs, weights[number % len(weights)]):
                spacer.neg_()  # as in a model, where no product overlaps the one before it
                run(projection, x, weight)

    everyone: dict[str, Linear] = {base: lambda _, x, weight: x @ weight.T, **contenders}
    work = {name: partial(run_layers, run) for name, run in everyone.items()}
    times = median_us(work, spacer.device, rounds=15 if spacer.is_cuda else 3)
    return {name: time / len(layers) for name, time in times.items()}


def _tax_notes(taxes: Mapping[Cell, tuple[float, float]]) -> list[str]:
    parts: dict[str, list[tuple[float, float]]] = {}
    for (rank, tokens, _), pair in taxes.items():
        parts.setdefault(f"Decode at rank {rank}" if tokens <= MOST_DECODE_TOKENS else "Prefill", []).append(pair)
    sums = {name: [sum(column) for column in zip(*pairs)] for name, pairs in parts.items()}
    return [
        f"- {name}: our taxes sum to {ours:.0f}, which is {ours / theirs:.2f} of the best peer's {theirs:.0f}."
        for name, (theirs, ours) in sums.items()
    ]
