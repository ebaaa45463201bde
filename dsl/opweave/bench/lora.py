"""The LoRA benchmarks. A time is that of one layer's four projections, in microseconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..testing import MismatchError
from . import lora_workload as ways
from .lora_workload import MODELS, Batch, Contender, Projection, Shape
from .report import Report, summary
from .timing import COLD_BYTES, copy_bytes_per_us, median_us
from .vllm_peer import Vllm

Cell = tuple[int, int, int]  # rank, tokens, adapters
_BATCHES = ((1, 1), (8, 8), (32, 8), (32, 32), (128, 8), (128, 32), (256, 32), (2048, 8), (8192, 8))
GRID = [(rank, tokens, adapters) for rank in (16, 64) for tokens, adapters in _BATCHES]
CPU_GRID = [cell for cell in GRID if cell[0] == 16 and cell[1] <= 128]
_MOST_RELATIVE_ERROR = 1e-2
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
    peer: Vllm | None = None
    track: Callable[[Sequence[Cell]], Iterable[Cell]] = field(default=iter)

    @cached_property
    def bandwidth(self) -> float:
        return copy_bytes_per_us(self.device)

    @property
    def cells(self) -> Iterable[Cell]:
        return self.track(CPU_GRID if self.device.type == "cpu" else GRID)

    def baseline(self, batch: Batch, slots: int) -> tuple[str, Contender]:
        return ("vLLM", ways.vllm(self.peer, batch, slots)) if self.peer else ("torch", ways.torch_loop(batch))

    def layers(self, shapes: Sequence[Shape], cell: Cell, slots: int | None = None) -> Layers:
        """Enough distinct layers that each one's weights come from memory."""
        rank, _, adapters = cell
        count = min(64, max(2, math.ceil(COLD_BYTES / _weight_bytes(shapes, rank, adapters))))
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
                expected = y + projection.delta(x, batch, entry.ranks)
                if not (error := float((got - expected).norm() / expected.norm())) < _MOST_RELATIVE_ERROR:
                    raise MismatchError(f"{name} is off by {error:.3g} of the result's norm, so it was not timed")

        def run_layers(entry: Entry) -> None:
            for layer in entry.layers:
                for projection, x, y in zip(layer, xs, ys):
                    entry.run(projection, x, y)

        times = median_us({name: partial(run_layers, entry) for name, entry in entries.items()}, self.device)
        return {name: time / len(entries[name].layers) for name, time in times.items()}

    def row(self, shapes: Sequence[Shape], cell: Cell, times: Mapping[str, float]) -> dict[str, object]:
        rank, tokens, adapters = cell
        activations = 2 * tokens * sum(width + 2 * sum(slices) for width, slices in shapes)
        floor = (_weight_bytes(shapes, rank, adapters) + activations) / self.bandwidth
        return {"Rank": rank, "Tokens": tokens, "Adapters": adapters, "Floor": floor, **times}

    def _report(self, title: str) -> Report:
        missing = self.device.type == "cuda" and not self.peer
        return Report(title, notes=["- vLLM was not found, so the peer is a torch loop over the adapters."] * missing)

    def grid(self, model: str) -> Report:
        report, shapes, ratios = self._report(f"add_lora, {model}"), MODELS[model], []
        for cell in self.cells:
            batch, layers = Batch.of(*cell[1:], self.device), self.layers(shapes, cell)
            name, peer = self.baseline(batch, cell[2])
            times = self.measure(
                shapes, batch, {name: Entry(peer, layers), "opweave": Entry(ways.add_lora(batch, cell[2]), layers)}
            )
            ratios.append(times[name] / times["opweave"])
            report.rows.append(self.row(shapes, cell, times | {"Speed-up": ratios[-1]}))
        report.notes.append(summary(f"Speed-up over {name}", ratios))
        return report

    def pairs(self) -> Report:
        report, shapes, measured = self._report("The shrink and expand pairs, Llama-3-8B"), MODELS["Llama-3-8B"], []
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
        report, shapes, measured = self._report("add_lora on other pools, Llama-3-8B"), MODELS["Llama-3-8B"], []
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
            batch, entries = Batch.of(*cell[1:], self.device), {}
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


def _weight_bytes(shapes: Sequence[Shape], rank: int, adapters: int) -> int:
    return 2 * rank * adapters * sum(len(slices) * width + sum(slices) for width, slices in shapes)
