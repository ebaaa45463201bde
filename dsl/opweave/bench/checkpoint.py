"""An int4 model from `from_pretrained`: what loading it takes, and its tokens a second for one row beside bf16."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from ..integrations.transformers import from_pretrained, quantize, save_pretrained
from . import timing
from .models import Contender, allocated, described, random_llama, sharing_weights
from .report import Report

_PROMPT = 32


def loaded_int4(device: torch.device) -> Report:
    dense, is_gpu = random_llama(device), device.type != "cpu"
    report = Report(f"An int4 checkpoint of {described(dense)}, in tokens a second for one row")
    quantize(rounded := sharing_weights(dense), "int4")
    with TemporaryDirectory() as folder:
        save_pretrained(rounded, folder)
        size, before = sum(path.stat().st_size for path in Path(folder).iterdir()), allocated(device)
        if is_gpu:
            torch.accelerator.reset_peak_memory_stats(device)
        began = time.perf_counter()
        model = from_pretrained(folder, device_map=device)
        report.notes.append(
            f"- Its {size / 1e9:.2f} GB load from the page cache in {time.perf_counter() - began:.1f} s."
        )
    if is_gpu:
        peak, kept = torch.accelerator.max_memory_allocated(device) - before, allocated(device) - before
        report.notes.append(
            f"- Loading takes at most {peak / size:.3f}x that of the GPU, and {kept / size:.3f}x stays."
        )
    ids = torch.randint(1000, (1, _PROMPT), device=device)
    contenders = {"bf16": Contender(dense), "int4": Contender(model)}
    timing.require_close("from_pretrained", contenders["int4"].logits(ids), Contender(rounded).logits(ids), 0.02)
    timers: dict[str, dict[str, Callable[[], float]]] = {
        "Eager": {name: partial(one.eager_us, ids) for name, one in contenders.items()}
    }
    if device.type == "cuda":
        timers["In a graph"] = {name: one.graph_timer(ids) for name, one in contenders.items()}
    for way, each in timers.items():
        rates = {name: 1e6 / us for name, us in timing.in_turns(each, 3 if way == "Eager" else 15).items()}
        report.rows.append({"Way": way, **rates, "Speed-up": rates["int4"] / rates["bf16"]})
    return report
