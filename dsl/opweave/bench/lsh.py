"""The YOSO benchmarks: fp32, 32 hashes of 9 bits, 32 weights. A time is one eager call's, in microseconds."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import lsh
from ..testing import MismatchError
from .lora import Bench, Cell
from .report import Report, summary
from .timing import eager_us, require_close

_HASHES, _BITS, _WEIGHTS = 32, 9, 32
_GRID = [(2, 128, 64), (4, 512, 128), (12, 4096, 64)]  # sequences, their length, and a vector's size
_CHECKED_QUERIES = 64


@dataclass(frozen=True)
class _Inputs:
    mask: Tensor
    vectors: tuple[Tensor, ...]  # queries, keys and values
    weights: tuple[Tensor, ...]
    codes: list[Tensor]

    @staticmethod
    def random(cell: Cell, device: torch.device, *, in_one_bucket: bool = False) -> _Inputs:
        batch, length, size = cell
        mask = torch.ones(batch, length, dtype=torch.int32, device=device)
        vectors, weights = (
            torch.randn(count, batch, length, width, device=device).unbind()
            for count, width in ((3, size), (2, _WEIGHTS))
        )
        codes = lsh.fast_hash(mask, vectors[0], mask, vectors[1], _HASHES, _BITS)
        return _Inputs(mask, vectors, weights, [each * (not in_one_bucket) for each in codes])

    def hash(self, kernels: Any) -> Tensor:
        codes: Tensor = kernels.fast_hash(
            self.mask, self.vectors[0], self.mask, self.vectors[1], _HASHES, _BITS, True, 1
        )[1]
        return codes

    def cumulate(self, kernels: Any, version: int) -> Tensor:
        """Version 0 is the plain cumulation."""
        queries, keys = ((self.mask, self.codes[side], *[self.weights[side]] * bool(version)) for side in (0, 1))
        run = kernels.lsh_weighted_cumulation if version else kernels.lsh_cumulation
        out: Tensor = run(*queries, *keys, self.vectors[2], 2**_BITS, True, max(version, 1))
        return out

    def dense(self, is_weighted: bool, queries: int | None = None, *, by_distance: bool = False) -> Tensor:
        """Which way of counting equal codes is the faster depends on the size."""
        own, others = self.codes[0][:, :queries].float(), self.codes[1].float()
        if by_distance:
            hits = _HASHES - torch.cdist(own, others, p=0)
        else:
            hits, equal = own.new_zeros(2, len(own), own.shape[1], others.shape[1])
            for column, row in zip(own.permute(2, 0, 1).contiguous(), others.permute(2, 0, 1).contiguous()):
                hits += torch.eq(column[:, :, None], row[:, None], out=equal)
        shares = hits * (self.mask[:, :queries, None] * self.mask[:, None] / _HASHES)
        return (shares * (self.weights[0][:, :queries] @ self.weights[1].mT) if is_weighted else shares) @ self.vectors[
            2
        ]


def _cumulations(inputs: _Inputs, authors: Any, is_weighted: bool, notes: list[str]) -> dict[str, float]:
    ways: dict[str, Callable[[], Tensor]] = {"opweave": partial(inputs.cumulate, lsh, int(is_weighted))}
    if authors:
        versions = (1, 2, 3, 4) if is_weighted else (0,)
        ways |= {f"version {version}": partial(inputs.cumulate, authors, version) for version in versions}
    elif inputs.mask.is_cpu:
        ways |= {f"dense form {way}": partial(inputs.dense, is_weighted, by_distance=way == 2) for way in (1, 2)}
    expected = inputs.dense(is_weighted, _CHECKED_QUERIES)
    for name, run in list(ways.items()):
        try:
            require_close(name, run()[:, :_CHECKED_QUERIES], expected, 1e-4)
        except MismatchError as error:
            if not name.startswith("version"):
                raise
            notes.append(f"- The authors' {error}.")
            del ways[name]
    return _beside_the_best(eager_us(ways, inputs.mask.device), "Authors" if authors else "Dense")


def _beside_the_best(times: Mapping[str, float], peers: str) -> dict[str, float]:
    own, best = times["opweave"], min((time for name, time in times.items() if name != "opweave"), default=None)
    return {peers: best, "opweave": own, "Speed-up": best / own} if best else {"opweave": own}


def _hashes(inputs: _Inputs, authors: Any) -> dict[str, float]:
    ways = {"opweave": partial(inputs.hash, lsh)} | ({"Authors": partial(inputs.hash, authors)} if authors else {})
    codes = []
    for run in ways.values():
        torch.manual_seed(0)
        codes.append(run().double())
    require_close("our hash, beside the authors' with the same seed,", codes[0], codes[-1], 1e-12)
    return _beside_the_best(eager_us(ways, inputs.mask.device), "Authors")


def _row(function: str, cell: Cell, times: Mapping[str, float]) -> dict[str, object]:
    return {"Function": function, **dict(zip(("Sequences", "Length", "Size"), cell)), **times}


def grid(bench: Bench) -> Report:
    authors, is_cpu = bench.peers.yoso, bench.device.type == "cpu"
    report = Report("LSH attention", notes=["- The authors' kernels were not given."] * (not authors and not is_cpu))
    speed_ups = []
    for cell in bench.track(_GRID[: 2 if is_cpu else 3]):
        inputs = _Inputs.random(cell, bench.device)
        measured = {
            "Hash": _hashes(inputs, authors),
            "Cumulation": _cumulations(inputs, authors, False, report.notes),
            "Weighted": _cumulations(inputs, authors, True, report.notes),
        }
        report.rows += [_row(function, cell, times) for function, times in measured.items()]
        speed_ups += [times["Speed-up"] for times in measured.values() if "Speed-up" in times]
    report.notes += [summary("Speed-up", speed_ups)] if speed_ups else []
    return report


def extremes(bench: Bench) -> Report:
    report, device = Report("LSH attention in one bucket, and on long sequences"), bench.device
    batch, length, size = _GRID[2] if device.type != "cpu" else (1, *_GRID[2][1:])
    crowded = _Inputs.random((batch, length, size), device, in_one_bucket=True)
    for function, is_weighted in (("Cumulation", False), ("Weighted", True)):
        times = _cumulations(crowded, bench.peers.yoso, is_weighted, report.notes)
        report.rows.append(_row(f"{function}, one bucket", (batch, length, size), times))
    for cell in ((batch, length, size), (batch, 10 * length, size)):
        run = partial(_Inputs.random(cell, device).cumulate, lsh, 0)
        report.rows.append(_row("Cumulation", cell, eager_us({"opweave": run}, device)))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before, _ = torch.cuda.memory_allocated(), run()
            report.rows[-1]["MiB"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return report
