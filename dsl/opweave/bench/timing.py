"""Times contenders in turns, so that all meet the same clocks."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch

from ..testing import MismatchError

Work = Callable[[], object]
COLD_BYTES = 150e6  # distinct weights that a timed run must touch, to overflow a GPU's L2 or a CPU's L3
PEAK_OPERATIONS_PER_US = 790e6  # an H100's, in bf16


def require_close(name: str, got: torch.Tensor, expected: torch.Tensor, most_error: float = 1e-2) -> None:
    if not (error := float((got - expected).norm() / expected.norm())) < most_error:
        raise MismatchError(f"{name} is off by {error:.3g} of the result's norm, so it was not timed")


@cache
def _capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)


def graph_timer(work: Work) -> Callable[[], float]:
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(torch.cuda.current_device())
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # a peer may route once for each stream, and that must not be captured
        work()
    with torch.cuda.graph(graph, stream=stream):
        work()

    def timed() -> float:
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        graph.replay()  # the timed replay is queued while this one runs, which hides its launch
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3

    return timed


def clock_timer(work: Work, device: torch.device) -> float:
    start = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) * 1e6


def _flushed_timer(work: Work, flushed: torch.Tensor) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    flushed.zero_()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def median_us(contenders: Mapping[str, Work], device: torch.device, rounds: int = 9) -> dict[str, float]:
    """On CUDA these are replays of a graph; elsewhere, eager calls by the wall clock."""
    for work in contenders.values():
        work()
    timers = {
        name: graph_timer(work) if device.type == "cuda" else partial(clock_timer, work, device)
        for name, work in contenders.items()
    }
    return in_turns(timers, rounds)


def eager_us(contenders: Mapping[str, Work], device: torch.device, rounds: int = 15) -> dict[str, float]:
    """For peers that no graph can capture. On CUDA the L2 is flushed before each call, as Triton's do_bench does."""
    if device.type != "cuda":
        return median_us(contenders, device, rounds)
    flushed = torch.empty(2**28, dtype=torch.uint8, device=device)
    for work in contenders.values():
        work()
    return in_turns({name: partial(_flushed_timer, work, flushed) for name, work in contenders.items()}, rounds)


def in_turns(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name in random.sample(list(timers), len(timers)):
            times[name].append(timers[name]())
    return {name: statistics.median(values) for name, values in times.items()}


def copies(sources: torch.Tensor, targets: torch.Tensor) -> dict[str, Work]:
    """Two ways to copy each row, of which the faster counts: in a CUDA graph, copy_ goes to the slower copy engine."""
    return {
        "copy_": lambda: [target.copy_(source) for source, target in zip(sources, targets)],
        "neg": lambda: [torch.neg(source, out=target) for source, target in zip(sources, targets)],
    }


def copy_bytes_per_us(device: torch.device) -> float:
    """The device's memory bandwidth: bytes read and written by a large copy."""
    source, target = torch.ones(2, 1, 2**25 if device.type == "cpu" else 2**28, device=device)
    return 2 * int(source.nbytes) / min(median_us(copies(source, target), device, rounds=3).values())
