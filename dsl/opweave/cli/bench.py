"""`bench`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..bench import any_op, overhead, vllm_peer
from ..bench.lora import Bench, Cell
from ..bench.report import Report
from ..errors import ArgumentError, BackendError
from ..runtime.backend import backend_for
from .common import DeviceName, Settings, find_case, find_device, progress

_SUITES: dict[str, Callable[[Bench], Report]] = {
    "lora": partial(Bench.grid, model="Llama-3-8B"),
    "lora-qwen": partial(Bench.grid, model="Qwen2.5-7B"),
    "lora-2049": partial(Bench.grid, model="width 2049"),
    "lora-pairs": Bench.pairs,
    "lora-pools": Bench.pools,
    "lora-idle": Bench.idle,
    "host": lambda bench: overhead.host_time(bench.device),
    "first-call": lambda bench: overhead.first_calls(bench.device),
}


def bench(
    what: Annotated[
        str, typer.Argument(help=f"An OP, `all`, or suites joined by commas: {', '.join(_SUITES)}.")
    ] = "lora",
    settings: Settings = None,
    device: DeviceName = None,
    vllm: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A folder with vLLM's wheel unpacked.")
    ] = None,
) -> None:
    """Time ops beside their peers and the floor, and print Markdown tables."""
    chosen = find_device(device)
    names = list(_SUITES) if what == "all" else what.split(",")
    is_suite = set(names) <= _SUITES.keys()
    if is_suite and settings:
        raise ArgumentError(f"a suite has its own sizes; to give {settings[0]}, name an op")
    case = None if is_suite else find_case(what, settings)
    threads = f", {torch.get_num_threads()} threads" * (chosen.type == "cpu")
    print(f"{backend_for(chosen).device_name}{threads}, torch {torch.__version__}\n")
    with torch.no_grad(), torch.accelerator.device_index(chosen.index):
        if case:
            print(any_op.against_copy(case, chosen).markdown())
            return
        try:
            peer = vllm_peer.load(vllm) if chosen.type == "cuda" else None
        except ImportError as error:
            raise BackendError(f"cannot load vLLM's kernels from {vllm}: {error}") from error
        for name in names:
            print(_SUITES[name](Bench(chosen, peer, partial(_tracked, name))).markdown(), flush=True)


def _tracked(suite: str, cells: Sequence[Cell]) -> Iterator[Cell]:
    with progress(suite, len(cells)) as steps:
        for cell in cells:
            yield cell
            steps.advance()
