"""The benchmarks of attention on a paged cache. A time is one call's, in microseconds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from . import paged_workload as ways
from .attention_workload import GROUPS, HEADS, SIZE, Run
from .lora import Bench
from .paged_workload import LATENT, LATENT_VALUES, PAGE, Layer, Sequences
from .report import Report, summary
from .timing import COLD_BYTES, PEAK_OPERATIONS_PER_US, median_us, require_close

_MEANS = (8, 4096), (64, 2048), (256, 1024)  # sequences, and their keys
_DECODE = [
    Sequences.equal(1, 8192),
    *(make(*mean) for mean in _MEANS for make in (Sequences.equal, Sequences.skewed)),
]
_PROMPTS = 2048, 512, 1000, 3000, 96, 1536
_PREFILL = [
    Sequences("Prompts", _PROMPTS, _PROMPTS),
    Sequences("Chunks", (512,) * 4, (4096,) * 4),
    Sequences("Mixed", (1,) * 63 + (1024,), (2048,) * 63 + (4096,)),
]
_LATENT = [
    (heads, sequences)
    for heads in (16, 128)
    for sequences in (Sequences.equal(16, 2048), Sequences.equal(64, 4096), Sequences.skewed(64, 4096))
]
_ON_CPU = Sequences.skewed(4, 256), Sequences("Mixed", (1, 32), (256, 64))
_FLASH_SPLITS = 0, 32  # its own choice, and vLLM's in a graph

Maker = Callable[[Layer], Run]
Row = dict[str, Any]


def _row(bench: Bench, sequences: Sequences, makers: Iterable[tuple[str, Maker]], latent_heads: int = 0) -> Row:
    """Of the contenders with one name, the fastest counts."""
    heads, kept, widths = (
        (latent_heads, LATENT, LATENT + LATENT_VALUES) if latent_heads else (HEADS, 2 * GROUPS * SIZE, 2 * SIZE)
    )
    cache_bytes, tokens = 2 * kept * sum(sequences.lengths), sum(sequences.new)
    count = 2 if bench.device.type == "cpu" else min(32, max(2, math.ceil(2 * COLD_BYTES / cache_bytes)))
    layers = list(itertools.islice(Layer.of_a_model(sequences, bench.device, latent_heads), count))
    expected, names, calls = layers[0].expected(), [], []
    for name, make in makers:
        names.append(name)
        calls.append(list(map(make, layers)))
        require_close(name, calls[-1][0]().float(), expected, 0.1 if name == "FP8" else 2e-2)
    times = median_us({str(at): partial(_run_all, each) for at, each in enumerate(calls)}, bench.device).values()
    by_bytes = (cache_bytes + 2 * tokens * heads * widths) / bench.bandwidth
    floor = max(by_bytes, 2 * sequences.scores * heads * widths / PEAK_OPERATIONS_PER_US)
    row: Row = {"Batch": sequences.name, "Sequences": len(sequences.new), "New": tokens}
    row |= {"Keys": sum(sequences.lengths), "Longest": max(sequences.lengths), "Floor": floor}
    for name, time in zip(names, times):
        row[name] = min(row.get(name, math.inf), time / count)
    return row


def _run_all(calls: Sequence[Run]) -> None:
    for call in calls:
        call()


def _report(title: str, rows: Sequence[Row], ratios: Mapping[str, tuple[str, str]]) -> Report:
    """Each ratio is a column: one time over another."""
    report = Report(title, list(rows))
    for name, (above, below) in ratios.items():
        if absent := {above, below} - rows[0].keys():
            report.notes.append(f"- {absent.pop()} was not found.")
            continue
        for row in rows:
            row[name] = row[above] / row[below]
        report.notes.append(summary(name, (row[name] for row in rows)))
    return report


def _with_flash(bench: Bench) -> list[tuple[str, Maker]]:
    library = bench.peers.flash_attention
    theirs = [("FA3", partial(ways.flash_3, library, splits)) for splits in _FLASH_SPLITS if library]
    return [*theirs, ("opweave", ways.ours), ("FP8", lambda layer: ways.ours(layer.in_fp8()))]


def decode(bench: Bench) -> Report:
    makers = _with_flash(bench)
    rows = [_row(bench, one, makers) for one in bench.track(_ON_CPU[:1] if bench.device.type == "cpu" else _DECODE)]
    ratios = {"Speed-up": ("FA3", "opweave"), "FP8's gain": ("opweave", "FP8")}
    return _report(f"paged_attention in decode, with pages of {PAGE}", rows, ratios)


def prefill(bench: Bench) -> Report:
    cells = _ON_CPU[1:] if bench.device.type == "cpu" else _PREFILL
    rows = [_row(bench, one, _with_flash(bench)) for one in bench.track(cells)]
    return _report(f"paged_attention in prefill, with pages of {PAGE}", rows, {"Speed-up": ("FA3", "opweave")})


def latent(bench: Bench) -> Report:
    library = bench.peers.flash_mla
    makers: list[tuple[str, Maker]] = [("FlashMLA", partial(ways.flash_mla, library))] if library else []
    makers.append(("opweave", ways.ours))
    cells = [(16, _ON_CPU[0])] if bench.device.type == "cpu" else _LATENT
    rows = [{"Heads": heads} | _row(bench, one, makers, heads) for heads, one in bench.track(cells)]
    ratios = {"Speed-up": ("FlashMLA", "opweave"), "Over the floor": ("opweave", "Floor")}
    return _report("latent_attention in decode", rows, ratios)
