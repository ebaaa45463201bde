"""`bench`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..bench import (
    any_op,
    attention,
    gallery,
    linear,
    lsh,
    matmul,
    moe,
    moe_peers,
    overhead,
    paged,
    peers,
    plot,
    quant,
    training,
    training_attention,
    training_rows,
    untuned,
)
from ..bench.gallery_workload import IN_ORDER
from ..bench.lora import Bench
from ..bench.report import Report
from ..errors import ArgumentError
from ..runtime.backend import backend_for
from .common import Backward, DeviceName, Settings, Wrt, cases_for, find_case, find_device, progress


def _in_transformers(module: str, suite: str, bench: Bench) -> Report:
    """It needs extras, and importing them takes seconds."""
    if missing := [name for name in ("transformers", "safetensors") if not find_spec(name)]:
        return Report("Whole models", notes=[f"- {missing[0]} was not found."])
    report: Report = getattr(import_module(f"..bench.{module}", __package__), suite)(bench.device)
    return report


_SUITES: dict[str, Callable[[Bench], Report]] = {
    "lora": partial(Bench.grid, model="Llama-3-8B"),
    "lora-qwen": partial(Bench.grid, model="Qwen2.5-7B"),
    "lora-2049": partial(Bench.grid, model="width 2049"),
    "lora-linear": partial(linear.lora_linear, model="Llama-3-8B"),
    "lora-linear-qwen": partial(linear.lora_linear, model="Qwen2.5-7B"),
    "lora-untuned": untuned.grid,
    "lora-pairs": Bench.pairs,
    "lora-pools": Bench.pools,
    "lora-idle": Bench.idle,
    "quant": quant.grid,
    "quant-spaced": partial(quant.grid, is_spaced=True),
    "quant-blocks": quant.in_blocks,
    "quant-ops": quant.unpacked_ops,
    "quant-lora": quant.with_lora,
    "moe": moe.grid,
    "moe-uneven": moe.uneven,
    "moe-quant": moe.quantized,
    "attention": attention.grid,
    "attention-window": attention.window,
    "attention-plain": attention.plain,
    "paged-decode": paged.decode,
    "paged-prefill": paged.prefill,
    "latent": paged.latent,
    "lsh": lsh.grid,
    "lsh-extremes": lsh.extremes,
    "adapters": partial(_in_transformers, "adapters", "per_token"),
    "adapters-moe": partial(_in_transformers, "adapters", "experts_per_token"),
    "checkpoint": partial(_in_transformers, "checkpoint", "loaded_int4"),
    "training": lambda bench: training.grid(bench.device),
    "training-moe": lambda bench: training.experts(bench.device),
    "training-rows": lambda bench: training_rows.against_peers(bench.device),
    "training-attention": lambda bench: training_attention.against_cudnn(bench.device),
    "training-variants": lambda bench: training_attention.variants(bench.device),
    "training-steps": partial(_in_transformers, "training_steps", "whole_steps"),
    "matmul": lambda bench: matmul.against_torch(bench.device),
    "gallery": lambda bench: gallery.against_torch(bench.device),
    "gallery-ordered": lambda bench: gallery.against_torch(bench.device, IN_ORDER),
    "host": lambda bench: overhead.host_time(bench.device),
    "first-call": lambda bench: overhead.first_calls(bench.device),
}
_PLOTTED = ("lora", "lora-qwen", "lora-2049", "lora-linear", "lora-linear-qwen")


def bench(
    what: Annotated[
        str, typer.Argument(help=f"An OP, `all`, or suites joined by commas: {', '.join(_SUITES)}.")
    ] = "lora",
    settings: Settings = None,
    device: DeviceName = None,
    vllm: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder with vLLM's wheel unpacked.")
    ] = None,
    sglang: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="Likewise for SGLang's.")] = None,
    draws: Annotated[bool, typer.Option("--plot", help="Also draw time against tokens.")] = False,
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The plot's file.")] = Path(
        "bench.png"
    ),
    yoso: Annotated[Path | None, typer.Option(exists=True, file_okay=False, help="A folder with YOSO's CUDA.")] = None,
    backward: Backward = False,
    wrt: Wrt = None,
) -> None:
    """Time ops beside their peers and the floor, and print Markdown tables."""
    chosen = find_device(device)
    names = list(_SUITES) if what == "all" else what.split(",")
    is_suite = set(names) <= _SUITES.keys()
    if is_suite and settings:
        raise ArgumentError(f"a suite has its own sizes; to give {settings[0]}, name an op")
    if is_suite and (backward or wrt):
        raise ArgumentError("--backward and --wrt go with an op, and not with a suite")
    if draws:
        _check_plot(names, output)
    cases = [] if is_suite else cases_for(find_case(what, settings), backward, wrt)
    threads = f", {torch.get_num_threads()} threads" * (chosen.type == "cpu")
    print(f"{backend_for(chosen).device_name}{threads}, torch {torch.__version__}\n")
    with torch.no_grad(), torch.accelerator.device_index(chosen.index):
        if cases:
            for case in cases:
                print(any_op.against_copy(case, chosen).markdown())
            return
        found = _peers(names, vllm, sglang, yoso) if chosen.type == "cuda" else peers.Peers()
        reports = []
        for name in names:
            reports.append(_SUITES[name](Bench(chosen, found, partial(_tracked, name))))
            print(reports[-1].markdown(), flush=True)
    if draws:
        plot.draw([report for report in reports if report.series], backend_for(chosen).device_name, output)
        print(f"wrote {output}")


def _peers(names: Sequence[str], vllm: Path | None, sglang: Path | None, yoso: Path | None) -> peers.Peers:
    has_experts = bool({"moe", "moe-uneven"} & set(names))
    return peers.Peers(
        peers.load_vllm(vllm),
        peers.load_sglang(sglang),
        peers.load_flash_attention(vllm) if any(name.startswith(("attention", "paged")) for name in names) else None,
        peers.build_yoso(yoso) if yoso and any(name.startswith("lsh") for name in names) else None,
        moe_peers.load_vllm(vllm) if vllm and has_experts else None,
        moe_peers.load_sglang(sglang) if sglang and has_experts else None,
        peers.load_flash_mla(vllm) if "latent" in names else None,
    )


def _check_plot(names: Sequence[str], output: Path) -> None:
    """Before the minutes of timing."""
    if not set(names) & set(_PLOTTED):
        raise ArgumentError(f"--plot needs a suite with tokens to plot: {', '.join(_PLOTTED)}")
    if output.suffix not in (".png", ".svg", ".pdf") or not output.parent.is_dir():
        raise ArgumentError(f"--output is {output}, expected a .png, .svg or .pdf file in a folder that exists")
    plot.figure_type()


def _tracked(suite: str, cells: Sequence[object]) -> Iterator[object]:
    with progress(suite, len(cells)) as steps:
        for cell in cells:
            yield cell
            steps.advance()
