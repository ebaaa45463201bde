"""The benchmarks of experts. A time is that of one layer without its router, in microseconds."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.op import overriding
from . import moe_servers as servers
from . import moe_workload as ways
from .lora import Bench
from .lora_workload import MOST_DECODE_TOKENS
from .moe_workload import RANK, Layer, Model, Routing, Step, Way
from .peers import load_humming
from .quant_workload import BITS, most_error
from .report import Report, summary
from .timing import PEAK_OPERATIONS_PER_US, Work, median_us, require_close

QWEN, MIXTRAL = Model("Qwen3-30B-A3B", 128, 8, 2048, 768), Model("Mixtral-8x7B", 8, 2, 4096, 14336)
OLMOE = Model("OLMoE-1B-7B", 64, 8, 2048, 1024)
Row = dict[str, Any]


class Cell(NamedTuple):
    model: Model
    tokens: int
    routing: Routing = "Even"
    scheme: str = ""


_TOKENS, _MOST_FEW_TOKENS, _PEERS = (1, 8, 32, 256, 4096), 32, ("vLLM", "SGLang", "grouped_mm")
_SKEWS: tuple[Routing, ...] = ("Zipf", "One hot set")
GRID = [Cell(model, tokens) for model in (QWEN, MIXTRAL) for tokens in _TOKENS]
UNEVEN = [
    *(Cell(model, tokens, routing) for model in (QWEN, MIXTRAL) for routing in _SKEWS for tokens in _TOKENS[2:]),
    *(Cell(OLMOE, tokens) for tokens in _TOKENS),
]
QUANTIZED = [
    Cell(model, tokens, scheme=scheme)
    for model in (QWEN, MIXTRAL)
    for scheme in ("int4", "mxfp4", "fp8")
    for tokens in (1, 8, 32, 4096)[: 3 + (scheme == "fp8")]
]


@dataclass(frozen=True)
class Entry:
    """A contender. Of those in one column, the fastest counts."""

    column: str
    make: Callable[[], Way]
    has_lora: bool = False
    most_error: float = 2e-2  # as a fraction of the result's norm


def checked(entry: Entry, steps: Sequence[Step], expected: Tensor) -> Work:
    """`expected` is the last step's result."""
    runs = list(map(entry.make(), steps))

    def work() -> Tensor:
        for run in runs[:-1]:
            run()
        return runs[-1]()

    require_close(entry.column, work(), expected, entry.most_error)
    return work


def measure(layer: Layer, steps: Sequence[Step], entries: Sequence[Entry]) -> dict[str, float]:
    expected = {kind: layer.expected(steps[-1], has_lora=kind) for kind in {entry.has_lora for entry in entries}}
    work = {str(at): checked(entry, steps, expected[entry.has_lora]) for at, entry in enumerate(entries)}
    columns = defaultdict(list)
    for at, time in median_us(work, layer.device, rounds=11).items():
        columns[entries[int(at)].column].append(time / len(steps))
    return {column: min(times) for column, times in columns.items()}


def _layers(bench: Bench, cells: Sequence[Cell]) -> Iterator[tuple[Cell, Layer, list[Step]]]:
    """One model's weights at a time. A CPU takes the small cells."""
    if bench.device.type == "cpu":
        cells = [cell for cell in cells if cell.model != MIXTRAL and cell.tokens <= _MOST_FEW_TOKENS]
    layer = None
    for cell in bench.track(cells):
        if layer is None or layer.model != cell.model:
            layer = Layer(cell.model, bench.device)
        yield cell, layer, layer.steps(cell.tokens, cell.routing)


def _floor(bench: Bench, cell: Cell, steps: Sequence[Step], bits: float = 16, *, is_fp8: bool = False) -> float:
    """The weights in use at the speed of a copy, or the arithmetic at an H100's peak."""
    elements, used = cell.model.expert_elements, statistics.mean(len(step.ids.cpu().unique()) for step in steps)
    by_arithmetic = 2 * cell.tokens * cell.model.top * elements / PEAK_OPERATIONS_PER_US / (1 + is_fp8)
    return float(max(used * elements * bits / 8 / bench.bandwidth, by_arithmetic))


def _adapters_floor(bench: Bench, model: Model, steps: Sequence[Step]) -> float:
    used = statistics.mean(len((step.slots[:, None] * model.experts + step.ids).cpu().unique()) for step in steps)
    return float(used * 2 * 3 * RANK * (model.hidden + model.inner) / bench.bandwidth)


def _dense_entries(bench: Bench, layer: Layer, tokens: int, *, with_lora: bool) -> list[Entry]:
    vllm, sglang = bench.peers.vllm_experts, bench.peers.sglang_experts
    generation = torch.cuda.get_device_capability()[0] if bench.device.type == "cuda" else None
    entries = []

    def add(column: str, make: Callable[..., Way], lora_column: str | None = None) -> None:
        entries.append(Entry(column, make))
        if with_lora and lora_column:
            entries.append(Entry(lora_column, partial(make, has_lora=True), has_lora=True))

    for tiles in servers.vllm_tiles(vllm, layer.model, tokens) if vllm else ():
        add("vLLM", partial(servers.vllm, vllm, layer, tiles), "vLLM with LoRA")
    if sglang:
        tiles = servers.sglang_tiles(sglang, vllm, layer.model, tokens)
        add("SGLang", runner := partial(servers.sglang, sglang, layer, tiles))
        if tokens >= MOST_DECODE_TOKENS and generation == 9:
            add("SGLang", partial(servers.sglang_with_tma, sglang, layer, tiles))
        if with_lora:
            add("SGLang sorting", partial(runner, times_sorts=True), "SGLang with LoRA")
    if generation in (None, 9, 10):  # on other GPUs it waits for the host, so no graph can capture it
        add("grouped_mm", partial(ways.grouped_mm, layer))
    add("opweave", partial(ways.ours, layer), "opweave with LoRA")
    return entries


def _beside_the_best(times: Mapping[str, float]) -> Row:
    row = {name: times[name] for name in (*_PEERS, "opweave") if name in times}
    best = min((times[name] for name in _PEERS if name in times), default=None)
    return row | ({"Speed-up": best / times["opweave"]} if best else {})


def _summary(what: str, rows: Sequence[Row], column: str) -> list[str]:
    values = [row[column] for row in rows if column in row]
    return [summary(what, values)] if values else []


def _absent_servers(bench: Bench) -> list[str]:
    found = {"vLLM": bench.peers.vllm_experts, "SGLang": bench.peers.sglang_experts}
    return [
        f"- {name} was not found; its expert kernels need --{name.lower()}."
        for name, peer in found.items()
        if bench.device.type == "cuda" and not peer
    ]


def grid(bench: Bench, cells: Sequence[Cell] = GRID) -> Report:
    rows = []
    for cell, layer, steps in _layers(bench, cells):
        times = measure(layer, steps, _dense_entries(bench, layer, cell.tokens, with_lora=True))
        row = {"Model": cell.model.name, "Tokens": cell.tokens, "Floor": _floor(bench, cell, steps)}
        row |= _beside_the_best(times) | {"Adapters' floor": _adapters_floor(bench, cell.model, steps)}
        for name, base in ("vLLM", "vLLM"), ("SGLang", "SGLang sorting"), ("opweave", "opweave"):
            if {base, f"{name} with LoRA"} <= times.keys():
                row[f"{name}'s tax"] = times[f"{name} with LoRA"] - times[base]
        rows.append(row)
    title = f"moe.experts in bf16, and the tax of {ways.ADAPTERS} adapters of rank {RANK}"
    return Report(title, rows, _absent_servers(bench) + grid_notes(rows))


def grid_notes(rows: Sequence[Row]) -> list[str]:
    notes = _summary("Speed-up over the best peer", rows, "Speed-up")
    for peer in "vLLM", "SGLang":
        if both := [row for row in rows if {f"{peer}'s tax", "opweave's tax"} <= row.keys()]:
            own, theirs = (sum(row[f"{name}'s tax"] for row in both) for name in ("opweave", peer))
            notes.append(f"- Over {len(both)} cells, our taxes sum to {own / theirs:.2f} of {peer}'s.")
    return notes


def uneven(bench: Bench, cells: Sequence[Cell] = UNEVEN) -> Report:
    rows = []
    for cell, layer, steps in _layers(bench, cells):
        with overriding(uses_tables=cell.model != OLMOE):
            times = measure(layer, steps, _dense_entries(bench, layer, cell.tokens, with_lora=False))
        row = {"Model": cell.model.name, "Routing": cell.routing, "Tokens": cell.tokens}
        rows.append(row | {"Floor": _floor(bench, cell, steps)} | _beside_the_best(times))
    title = f"moe.experts with skewed routing, and on {OLMOE.name} with no table"
    return Report(title, rows, _absent_servers(bench) + uneven_notes(rows))


def uneven_notes(rows: Sequence[Row]) -> list[str]:
    return [
        *_summary("Speed-up with skewed routing", [row for row in rows if row["Routing"] != "Even"], "Speed-up"),
        *_summary("Speed-up with no table", [row for row in rows if row["Routing"] == "Even"], "Speed-up"),
    ]


def quantized(bench: Bench, cells: Sequence[Cell] = QUANTIZED) -> Report:
    """Few tokens stay in bf16, on both sides. Many are quantized too, and run beside our own dense experts."""
    rows, is_cuda = [], bench.device.type == "cuda"
    humming, stacks = load_humming() if is_cuda else None, None
    for cell, layer, steps in _layers(bench, cells):
        if stacks != (cell.model, cell.scheme):  # they are rounded once for all token counts
            stacks = cell.model, cell.scheme
            ours = cache(partial(ways.ours_quantized, layer, cell.scheme))
            theirs = cache(partial(servers.humming, humming, layer, cell.scheme))
        activations = None if cell.tokens <= _MOST_FEW_TOKENS else "fp8"
        error = 3**0.5 * most_error(cell.scheme)  # of gate, up and down
        entries = [Entry("Humming", theirs, most_error=error)] if humming and not activations else []
        entries.append(Entry("opweave", partial(ours, activations), most_error=error))
        entries += [Entry("bf16", partial(ways.ours, layer))] if activations else []
        times = measure(layer, steps, entries)
        floor = _floor(bench, cell, steps, BITS[cell.scheme], is_fp8=bool(activations))
        row: Row = {"Model": cell.model.name, "Weights": cell.scheme, "Activations": activations or "bf16"}
        row |= {"Tokens": cell.tokens, "Floor": floor, **times, "Over the floor": times["opweave"] / floor}
        other = times.get("bf16" if activations else "Humming")
        rows.append(row | ({"Speed-up": other / times["opweave"]} if other else {}))
    absent = ["- Humming was not found."] * (is_cuda and not humming)
    return Report("moe.experts on int4, MXFP4 and FP8 in blocks", rows, absent + quantized_notes(rows))


def quantized_notes(rows: Sequence[Row]) -> list[str]:
    few, many = ([row for row in rows if row["Activations"] == kind] for kind in ("bf16", "fp8"))
    return [
        *_summary(f"Time over the floor, up to {_MOST_FEW_TOKENS} tokens", few, "Over the floor"),
        *_summary("Speed-up over Humming", few, "Speed-up"),
        *_summary("Speed-up over our bf16, with activations in FP8", many, "Speed-up"),
    ]
