"""Times any op beside a copy that moves the same bytes."""

import math

import torch

from ..runtime.binding import bind
from ..testing import Case, check
from .report import Report
from .timing import COLD_BYTES, copies, median_us


def against_copy(case: Case, device: torch.device) -> Report:
    op, arguments = case.op, case.arguments(device)
    check(op, *arguments)
    binding = bind(op._spec, arguments)
    passes = {"in": 1, "inout": 2, "out": 1, "temp": 0}
    moved = sum(
        passes[tensor.role] * math.prod(binding.shape(tensor.shape)) * binding.dtype(tensor.dtype).size
        for tensor in binding.body.tensors
    )
    count = min(64, max(2, math.ceil(COLD_BYTES / max(moved, 1))))
    calls = [case.arguments(device, seed=seed) for seed in range(count)]
    sources, targets = torch.ones(2, count, -(-moved // 32) * 4, device=device)
    measured = median_us({**copies(sources, targets), "opweave": lambda: [op(*call) for call in calls]}, device)
    ours = measured.pop("opweave")
    times = {"Copy": min(measured.values()) / count, "opweave": ours / count}
    row = {**case.sizes, "MB": moved / 1e6, **times, "Ratio": times["opweave"] / times["Copy"]}
    return Report(
        op.__name__,
        [dict(row)],
        ["- The copy reads and writes as many bytes as the op's tensors hold. Times are microseconds."],
    )
