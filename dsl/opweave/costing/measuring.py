"""Times samples in a process for each core. They compile side by side, and take turns on the GPU."""

from __future__ import annotations

import gc
import multiprocessing
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from ..codegen.target import Target
from ..runtime.backend import backend_for, compile_unit
from ..runtime.op import overriding, program_for
from ..schedules.choices import Choice, Config, Overrides
from ..schedules.contraction.traffic import Traffic
from ..schedules.kernel import Kernel
from ..tune.search import proposals
from ..tune.station import warm_up
from ..tune.timer import Timer
from .samples import Sample
from .timings import Timing, traffics

_SHARED = ("x", "y", "plan", "ranks", "ids")
_ROUNDS, _USUAL_RANK, _MOST_DECODE_TOKENS = 5, 16, 256
_WORTH_A_DRAW = 2.0  # times the best estimate
_CONFIGS, _CONFIGS_BESIDE_A_LIBRARY = (12, 6), (2, 2)  # for a body's longest kernel, and for the next
_CONFIGS_OF_EXPERTS = (9, 9, 6, 6)
_SECONDS_TO_FINISH = 20
Draw = Callable[[int], Iterator[Sample]]  # from a seed


def measure(path: Path, drawn: Draw, seconds: float, seed: int, jobs: int) -> None:
    """Appends to the file for about so long."""
    context = multiprocessing.get_context("spawn")
    turn, end = context.Lock(), time.time() + seconds
    workers = [context.Process(target=_work, args=(path, drawn, end, seed * jobs + at, turn)) for at in range(jobs)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, end + _SECONDS_TO_FINISH - time.time()))
        worker.kill()


def _work(path: Path, drawn: Draw, end: float, seed: int, turn: AbstractContextManager[Any]) -> None:
    warm_up(device := torch.device("cuda", 0))
    target, chance = backend_for(device).target, random.Random(seed)
    for sample in drawn(seed):
        choices, case = [], sample.case
        for choice in candidates(sample, target, chance):
            if time.time() > end:
                return
            for source in program_for(case.op, case.arguments("meta"), target, Overrides(choice=choice)).units:
                compile_unit(source, target)
            choices.append(choice)
        with turn, path.open("a") as file:
            file.write(Timing(sample, target, _times(sample, choices, device)).line())
            gc.collect()  # a timer refers to itself, and holds gigabytes of experts
            torch.cuda.empty_cache()


def candidates(sample: Sample, target: Target, chance: random.Random) -> Iterator[Choice]:
    """Each body as the cost model has it, and with one kernel changed. Half of the changes are drawn at random."""
    case = sample.case
    for body in range(len(case.op._spec.sample_bodies)):
        program = program_for(case.op, case.arguments("meta"), target, Overrides(choice=Choice(body)))
        yield program.choice
        kernels = [kernel for kernel in program.kernels if kernel.counted and kernel.options]
        has_library = any(one.schedule == "library" for one in program.kernels)
        counts = _CONFIGS_OF_EXPERTS if sample.has_experts else _CONFIGS_BESIDE_A_LIBRARY if has_library else _CONFIGS
        for kernel, count in zip(sorted(kernels, key=lambda kernel: -kernel.microseconds), counts):
            yield from (program.choice.having(kernel.number, config) for config in _others(kernel, count, chance))


def _others(kernel: Kernel, count: int, chance: random.Random) -> list[Config]:
    assert kernel.options
    ranked = sorted((pair for ranking in kernel.options.rankings() for pair in ranking), key=lambda pair: pair[0])
    close = [config for microseconds, config in ranked if microseconds <= _WORTH_A_DRAW * ranked[0][0]]
    random_ones = chance.choices(close, [1 / (8 + place) for place in range(len(close))], k=count)
    found = dict.fromkeys([kernel.config, *proposals(kernel, 1 + count // 3), *random_ones])
    return [config for config in found if config][1 : 1 + count]


def _times(sample: Sample, choices: Sequence[Choice], device: torch.device) -> dict[Choice, list[float]]:
    case = sample.case
    timer = Timer(case, device, _SHARED)
    given = dict(zip((parameter.name for parameter in case.op._spec.parameters), timer.arguments))
    runs, standard = {}, None
    for choice in choices:
        with overriding(choice=choice):
            own = given | ({"y": torch.zeros_like(given["y"])} if "y" in given else {})
            result = own.get("y", case.op(**own)).double()
            standard = result if standard is None else standard
            if (result - standard).norm() <= 0.02 * standard.norm():
                runs[choice] = timer.prepared()
            else:
                print(f"{case} differs from its first choice with {choice}", file=sys.stderr)
    times: dict[Choice, list[float]] = {choice: [] for choice in runs}
    for traffic in traffics(sample):
        (_route_to_experts if sample.has_experts else _route)(given, traffic)
        rounds = [{choice: runs[choice]() for choice in random.sample(list(runs), len(runs))} for _ in range(_ROUNDS)]
        for choice, found in times.items():
            found.append(round(statistics.median(one[choice] for one in rounds), 2))
    return times


def _keys(traffic: Traffic, *, is_shuffled: bool) -> torch.Tensor:
    keys = torch.arange(len(traffic.counts), dtype=torch.int32).repeat_interleave(torch.tensor(traffic.counts))
    return keys[torch.randperm(len(keys))] if is_shuffled else keys


def _route_to_experts(given: dict[str, Any], traffic: Traffic) -> None:
    given["ids"].copy_(_keys(traffic, is_shuffled=True).view_as(given["ids"]))
    if "plan" in given:
        _route(given, Traffic.even(len(given["ids"]), len(given["down_a"])))


def _route(given: dict[str, Any], traffic: Traffic) -> None:
    if "plan" not in given:
        return
    slots = _keys(traffic, is_shuffled=sum(traffic.counts) <= _MOST_DECODE_TOKENS)
    given["plan"].update(slots.to(given["plan"].device))
    if given["ranks"] is not None and not traffic.is_full:
        given["ranks"].clamp_(max=_USUAL_RANK)
