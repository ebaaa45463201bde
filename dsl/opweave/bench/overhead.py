"""What a call costs besides its kernels: the host's time, and the first call of a variant."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch

from .. import lora
from ..ops.built_in import BUILT_IN
from ..runtime.backend import backend_for
from ..testing import Case
from .report import Report

_CALLS = 200  # few enough that the GPU's queue never fills


def host_time(device: torch.device) -> Report:
    y, x, a, b, plan, slices, *_ = Case(BUILT_IN["add_lora"], T=1, L=1, K=64, N=64, S=1).arguments(device)
    h, indices, other = x.new_zeros(1, 16), torch.zeros(1, dtype=torch.int32, device=device), y.clone()
    calls: dict[str, Callable[[], object]] = {
        "torch.Tensor.add_": lambda: y.add_(other),
        "bgmv_shrink (one kernel)": lambda: lora.bgmv_shrink(x, a, h, indices),
        "bgmv_expand (one kernel)": lambda: lora.bgmv_expand(h, b, y, indices),
        "add_lora (two kernels and scratch)": lambda: lora.add_lora(y, x, a, b, plan, slices=slices),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(25):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            times[name].append((time.perf_counter() - start) / _CALLS * 1e6)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
    medians = {name: statistics.median(values) for name, values in times.items()}
    rows = [
        {"Call": name, "Microseconds": value, "Over add_": value / medians["torch.Tensor.add_"]}
        for name, value in medians.items()
    ]
    notes = ["- On the CPU a call also checks its indices and runs its kernels before it returns."] * (
        device.type == "cpu"
    )
    return Report("Host time of an eager call", rows, notes)


def first_calls(device: torch.device) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        command, environment = [sys.executable, "-m", __name__, str(device)], os.environ | {"OPWEAVE_CACHE_DIR": folder}
        cold, warm = (
            json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
            for _ in range(2)
        )
    return Report(
        "First calls in a new process, in seconds",
        [{"Step": step, "Cold": cold[step], "From the disk cache": warm[step]} for step in cold],
    )


def _time_first_calls(device: torch.device) -> dict[str, float]:
    def seconds(work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    op = BUILT_IN["add_lora"]
    calls = {
        "add_lora, 32 tokens": Case(op, plan="bare").arguments(device),
        "add_lora, 2048 tokens, rank 64, with its sort": Case(op, T=2048, R=64, plan="bare").arguments(device),
    }
    steps = {"Opening the back end, once": seconds(lambda: backend_for(device))}
    for name, arguments in calls.items():
        call = partial(op, *arguments)
        steps[name] = seconds(call) - seconds(call)  # less the kernels' own time, which on a CPU is not small
    return steps


if __name__ == "__main__":
    print(json.dumps(_time_first_calls(torch.device(sys.argv[1]))))
