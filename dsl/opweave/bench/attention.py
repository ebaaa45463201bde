"""The attention benchmarks: 32 query heads over 8, of size 128, causal. A time is one call's, in microseconds."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from . import attention_workload as ways
from .attention_workload import GROUPS, HEADS, SIZE, Layer
from .lora import Bench, Cell
from .report import Report, summary
from .timing import COLD_BYTES, PEAK_OPERATIONS_PER_US, median_us, require_close

# Sequences, new tokens, and all tokens.
_DECODE = [(1, 1, 1024), (1, 1, 8192), (1, 1, 32768), (16, 1, 2048), (64, 1, 4096)]
_PREFILL = [(1, 512, 512), (4, 2048, 2048), (1, 8192, 8192)]
_ON_CPU = [(1, 1, 1024), (1, 1, 8192), (16, 1, 2048)]
_WINDOW, _PAST_THE_WINDOW = 1024, 32768

Maker = Callable[[Layer], Callable[[], Tensor]]


@dataclass(frozen=True)
class _Entry:
    make: Maker
    layers: Sequence[Layer]
    window: int = -1


def _layers(cell: Cell, dtype: torch.dtype, device: torch.device, size: int = SIZE) -> list[Layer]:
    """Enough of them that each one's cache comes from memory."""
    batch, tokens, total = cell
    cache_bytes = 2 * batch * total * GROUPS * size * dtype.itemsize
    count = 4 if tokens > 1 else min(64, max(2, math.ceil(1.75 * COLD_BYTES / cache_bytes)))
    return Layer.of_a_model(count, *cell, dtype, device, size)


def _measure(entries: Mapping[str, _Entry], device: torch.device) -> dict[str, float]:
    calls = {name: list(map(entry.make, entry.layers)) for name, entry in entries.items()}
    for name, entry in entries.items():
        require_close(name, calls[name][0]().flatten(2).float(), entry.layers[0].expected(entry.window), 2e-2)

    def run_all(each: Sequence[Callable[[], Tensor]]) -> None:
        for call in each:
            call()

    times = median_us({name: partial(run_all, each) for name, each in calls.items()}, device)
    return {name: time / len(calls[name]) for name, time in times.items()}


def _row(bench: Bench, cell: Cell, dtype: torch.dtype, size: int = SIZE) -> dict[str, object]:
    batch, tokens, total = cell
    moved = 2 * batch * size * (GROUPS * total + HEADS * tokens) * dtype.itemsize
    floor = max(moved / bench.bandwidth, 2 * batch * HEADS * tokens * total * size / PEAK_OPERATIONS_PER_US)
    return {"Sequences": batch, "New": tokens, "Total": total, "Floor": floor}


def _peers(bench: Bench) -> dict[str, Maker]:
    flash = bench.peers.flash_attention
    return {"cuDNN": ways.cudnn} | ({"FA3": partial(ways.flash_3, flash)} if flash else {})


def _absent(peers: Mapping[str, Maker]) -> list[str]:
    return ["- FlashAttention-3 was not found."] * ("FA3" not in peers)


def plain(bench: Bench) -> Report:
    title = "attention, causal, by the heads' size"
    if bench.device.type != "cuda":
        return Report(title, notes=["- Its peers need a CUDA device."])
    peers, speed_ups = _peers(bench), []
    report = Report(title, notes=_absent(peers))
    for size, cell in bench.track([(size, cell) for size in (64, 128, 256) for cell in _PREFILL[1:]]):
        layers = _layers(cell, torch.bfloat16, bench.device, size)
        makers = peers | {"opweave": ways.ours_plain}
        times = _measure({name: _Entry(make, layers) for name, make in makers.items()}, bench.device)
        speed_ups.append(min(times[name] for name in peers) / times["opweave"])
        report.rows.append(
            {"Size": size, **_row(bench, cell, torch.bfloat16, size), **times, "Speed-up": speed_ups[-1]}
        )
    report.notes.append(summary("Speed-up", speed_ups))
    return report


def grid(bench: Bench) -> Report:
    """In decode, rotary and the append are in our time and not in the peers'. In prefill, "Alone" leaves them out."""
    if bench.device.type != "cuda":
        return _beside_onnxruntime(bench)
    peers = _peers(bench)
    report = Report("group_query_attention", notes=_absent(peers))
    speed_ups: dict[str, list[float]] = {"Decode": [], "Prefill": []}
    for cell in bench.track(_DECODE + _PREFILL):
        layers, is_decode = _layers(cell, torch.bfloat16, bench.device), cell in _DECODE
        makers = peers | {"opweave": ways.ours} | ({} if is_decode else {"Alone": ways.ours_alone})
        times = _measure({name: _Entry(make, layers) for name, make in makers.items()}, bench.device)
        speed_up = min(times[name] for name in peers) / times.get("Alone", times["opweave"])
        speed_ups["Decode" if is_decode else "Prefill"].append(speed_up)
        report.rows.append(_row(bench, cell, torch.bfloat16) | {"Speed-up": speed_up} | times)
    report.notes += [summary(phase, each) for phase, each in speed_ups.items() if each]
    return report


def _beside_onnxruntime(bench: Bench) -> Report:
    peer = ways.load_onnxruntime() if bench.device.type == "cpu" else None
    report = Report("group_query_attention, decode", notes=["- onnxruntime was not found."] * (not peer))
    for dtype in (torch.float32, torch.float16):
        makers: dict[str, Maker] = {"onnxruntime": peer(dtype)} if peer else {}
        for cell in bench.track(_ON_CPU):
            layers = _layers(cell, dtype, bench.device)
            entries = {name: _Entry(make, layers) for name, make in (makers | {"opweave": ways.ours}).items()}
            times = _measure(entries, bench.device)
            times |= {"Speed-up": times["onnxruntime"] / times["opweave"]} if peer else {}
            report.rows.append({"Dtype": str(dtype).removeprefix("torch."), **_row(bench, cell, dtype), **times})
    return report


def window(bench: Bench) -> Report:
    report = Report(f"Decode with a window of {_WINDOW} over {_PAST_THE_WINDOW} keys")
    for batch in (1, 4) if bench.device.type == "cuda" else (1,):
        short = _layers((batch, 1, _WINDOW), torch.bfloat16, bench.device)
        long = Layer.of_a_model(len(short), batch, 1, _PAST_THE_WINDOW, torch.bfloat16, bench.device)
        entries = {
            f"{_WINDOW} keys": _Entry(ways.ours, short),
            "The window": _Entry(partial(ways.ours, window=_WINDOW), long, _WINDOW),
        }
        plain, windowed = (times := _measure(entries, bench.device)).values()
        report.rows.append({"Sequences": batch, **times, "Ratio": windowed / plain})
    return report
