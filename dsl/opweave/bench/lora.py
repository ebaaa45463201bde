"""The LoRA benchmarks. A time is that of one layer's four projections, in microseconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import lora_workload as ways
from .lora_workload import MODELS, Batch, Contender, Projection, Shape
from .peers import Peers
from .report import Report, summary
from .timing import COLD_BYTES, copy_bytes_per_us, median_us, require_close

Cell = tuple[int, int, int]  # rank, tokens, adapters
_BATCHES = ((1, 1), (8, 8), (32, 8), (32, 32), (128, 8), (128, 32), (256, 32), (2048, 8), (8192, 8))
GRID = [(rank, tokens, adapters) for rank in (16, 64) for tokens, adapters in _BATCHES]
CPU_GRID = [cell for cell in GRID if cell[0] == 16 and cell[1] <= 128]
_POOL_SLOTS = 64

Layers = list[list[Projection]]


@dataclass(frozen=True)
class Entry:
    """A contender, and the weights that it runs on."""

    run: Contender
    layers: Layers
    ranks: Sequence[int] | None = None


@dataclass
class Bench:
    device: torch.device
    peers: Peers = field(default_factory=Peers)
    track: Callable[[Sequence[Any]], Iterable[Any]] = field(default=iter)

    @cached_property
    def bandwidth(self) -> float:
        return copy_bytes_per_us(self.device)

    @property
    def cells(self) -> Iterable[Cell]:
        return self.track(CPU_GRID if self.device.type == "cpu" else GRID)

    def baseline(self, batch: Batch, slots: int) -> tuple[str, Contender]:
        vllm = self.peers.vllm
        return ("vLLM", ways.vllm(vllm, batch, slots)) if vllm else ("torch loop", ways.torch_loop(batch))

    def peer_contenders(self, batch: Batch, slots: int, rank: int) -> dict[str, Contender]:
        found = dict([self.baseline(batch, slots)])
        return found | ({"triton_v2": ways.sglang(self.peers.sglang, batch, slots, rank)} if self.peers.sglang else {})

    def layers(self, shapes: Sequence[Shape], cell: Cell, slots: int | None = None) -> Layers:
        """Enough distinct layers that each one's weights come from memory."""
        rank, _, adapters = cell
        count = min(64, max(2, math.ceil(COLD_BYTES / weight_bytes(shapes, rank, adapters))))
        if slots is None:
            return [[Projection.random(shape, adapters, rank, self.device) for shape in shapes] for _ in range(count)]
        # Large pools overlap: each layer's first slots, the ones in use, are its own.
        pools = [Projection.random(shape, slots + count * adapters, rank, self.device) for shape in shapes]
        windows = [slice(layer * adapters, layer * adapters + slots) for layer in range(count)]
        return [[replace(pool, a=pool.a[window], b=pool.b[window]) for pool in pools] for window in windows]

    def measure(self, shapes: Sequence[Shape], batch: Batch, entries: Mapping[str, Entry]) -> dict[str, float]:
        """Checks each contender's result, then times them in turns."""

        def randn(width: int) -> Tensor:
            return torch.randn(len(batch.indices), width, dtype=torch.bfloat16, device=self.device)

        xs, ys = [randn(width) for width, _ in shapes], [randn(sum(slices)) for _, slices in shapes]
        for name, entry in entries.items():
            for projection, x, y in zip(entry.layers[0], xs, ys):
                entry.run(projection, x, got := y.clone())
                require_close(name, got, y + projection.delta(x, batch, entry.ranks))

        def run_layers(entry: Entry) -> None:
            for layer in entry.layers:
                for projection, x, y in zip(layer, xs, ys):
                    entry.run(projection, x, y)

        times = median_us({name: partial(run_layers, entry) for name, entry in entries.items()}, self.device)
        return {name: time / len(entries[name].layers) for name, time in times.items()}

    def row(self, shapes: Sequence[Shape], cell: Cell, times: Mapping[str, float]) -> dict[str, object]:
        rank, tokens, adapters = cell
        activations = 2 * tokens * sum(width + 2 * sum(slices) for width, slices in shapes)
        floor = (weight_bytes(shapes, rank, adapters) + activations) / self.bandwidth
        return {"Rank": rank, "Tokens": tokens, "Adapters": adapters, "Floor": floor, **times}

    def report(self, title: str) -> Report:
        return Report(title, notes=self.peers.notes if self.device.type == "cuda" else [])

    def grid(self, model: str) -> Report:
        report, shapes, measured = self.report(f"add_lora, {model}"), MODELS[model], []
        for cell in self.cells:
            rank, tokens, adapters = cell
            batch, layers = Batch.of(tokens, adapters, self.device), self.layers(shapes, cell)
            peers, ours = self.peer_contenders(batch, adapters, rank), ways.add_lora(batch, adapters)
            contenders = {**peers, "opweave": ours, "Invariant": ways.invariant(ours)}
            times = self.measure(shapes, batch, {name: Entry(run, layers) for name, run in contenders.items()})
            measured.append(times)
            speed_up = min(times[name] for name in peers) / times["opweave"]
            report.rows.append(self.row(shapes, cell, times | {"Speed-up": speed_up}))
        report.series = ["Floor", *peers, "opweave"]
        for name in peers:
            report.notes.append(
                summary(f"Speed-up over {name}", (times[name] / times["opweave"] for times in measured))
            )
        slowdowns = (times["Invariant"] / times["opweave"] for times in measured)
        report.notes.append(summary("Time under batch_invariant() over the default's", slowdowns))
        return report

    def pairs(self) -> Report:
        report, shapes, measured = self.report("The shrink and expand pairs, Llama-3-8B"), MODELS["Llama-3-8B"], []
        for cell in self.cells:
            batch, layers = Batch.of(*cell[1:], self.device), self.layers(shapes, cell)
            name, peer = self.baseline(batch, cell[2])
            ours = {
                "bgmv": ways.bgmv(batch),
                "sgmv": ways.sgmv(batch),
                "sgemm": ways.sgemm(batch, cell[2], cell[0], shapes),
            }
            measured.append(
                self.measure(shapes, batch, {key: Entry(run, layers) for key, run in {name: peer, **ours}.items()})
            )
            report.rows.append(self.row(shapes, cell, measured[-1]))
        report.notes += [
            summary(f"{pair} over {name}", (times[name] / times[pair] for times in measured)) for pair in ours
        ]
        return report

    def pools(self) -> Report:
        report, shapes, measured = self.report("add_lora on other pools, Llama-3-8B"), MODELS["Llama-3-8B"], []
        for cell in self.cells:
            rank, _, adapters = cell
            batch, layers = Batch.of(*cell[1:], self.device), self.layers(shapes, cell)
            ranks = [rank >> slot % 3 for slot in range(adapters)]
            name, peer = self.baseline(batch, adapters)
            pools = {
                f"{_POOL_SLOTS} slots": Entry(
                    ways.add_lora(batch, _POOL_SLOTS), self.layers(shapes, cell, _POOL_SLOTS)
                ),
                "Mixed ranks": Entry(ways.add_lora(batch, adapters, ranks=ranks), layers, ranks),
                "Rank-major": Entry(ways.add_lora(batch, adapters, rank_major=True), layers),
                "Tuples": Entry(ways.add_lora(batch, adapters, tuples=True), layers),
            }
            measured.append(
                self.measure(
                    shapes,
                    batch,
                    {name: Entry(peer, layers), "Plain": Entry(ways.add_lora(batch, adapters), layers), **pools},
                )
            )
            report.rows.append(self.row(shapes, cell, measured[-1]))
        for pool in pools:
            report.notes.append(
                summary(f"{pool}, speed-up over {name}", (times[name] / times[pool] for times in measured))
            )
            report.notes.append(
                summary(f"{pool}, time over the plain pool's", (times[pool] / times["Plain"] for times in measured))
            )
        return report

    def idle(self) -> Report:
        report, shapes = Report("add_lora with idle slots and idle ranks, Llama-3-8B"), MODELS["Llama-3-8B"]
        for cell in self.track(
            [(8, tokens, 1) for tokens in (1, 32, 128, 2048)[: 3 if self.device.type == "cpu" else 4]]
        ):
            batch, entries = Batch.of(cell[1], cell[2], self.device), {}
            for slots in (8, 256):
                entries[f"1 of {slots} slots"] = Entry(ways.add_lora(batch, slots), self.layers(shapes, cell, slots))
            count = len(entries["1 of 8 slots"].layers)
            for pool_rank in (8, 256):
                layers = [
                    [Projection.random(shape, 1, pool_rank, self.device) for shape in shapes] for _ in range(count)
                ]
                entries[f"Rank 8 of {pool_rank}"] = Entry(
                    ways.add_lora(batch, 1, ranks=[8], rank_major=True), layers, [8]
                )
            times = self.measure(shapes, batch, entries)
            few_slots, many_slots, low_rank, high_rank = times.values()
            report.rows.append(
                self.row(
                    shapes, cell, times | {"Slots' ratio": many_slots / few_slots, "Ranks' ratio": high_rank / low_rank}
                )
            )
        return report


def weight_bytes(shapes: Sequence[Shape], rank: int, adapters: int) -> int:
    return 2 * rank * adapters * sum(len(slices) * width + sum(slices) for width, slices in shapes)
