"""The quantized benchmarks. A time is that of one Llama-3-8B layer's four projections, in microseconds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import lora
from ..quant import QuantWeight
from ..runtime.backend import backend_for
from . import quant_workload as ways
from .lora import Bench
from .lora_workload import MODELS, Batch, Projection, after_base, sglang_linear
from .peers import load_humming
from .quant_workload import BITS, Maker, Product
from .report import Report, summary
from .timing import PEAK_OPERATIONS_PER_US, median_us, require_close

_SHAPES = MODELS["Llama-3-8B"]
_MOST_FEW_ROWS, _FEWEST_INT_MM_ROWS = 64, 17


def _weights(device: torch.device) -> list[Tensor]:
    """Those of one layer, or of two: even in 4 bits they overflow the caches."""
    shapes = _SHAPES * (2 if device.type == "cuda" else 1)
    return [
        torch.randn(sum(slices), width, dtype=torch.bfloat16, device=device).mul_(width**-0.5)
        for width, slices in shapes
    ]


def _measure(
    weights: Sequence[Tensor],
    contenders: Mapping[str, Sequence[Product]],
    rows: int,
    deltas: Sequence[Callable[[Tensor], Tensor]] = (),
) -> dict[str, float]:
    xs = [weight.new_empty(rows, weight.shape[1]).normal_() for weight in weights[: len(_SHAPES)]]
    expected, work = [x.float() @ weight.float().T for x, weight in zip(xs, weights)], {}
    for result, x, delta in zip(expected, xs, deltas):
        result += delta(x)
    for name, products in contenders.items():
        inputs = [product.prepare(x) for product, x in zip(products, xs)]
        for product, x, result in zip(products, inputs, expected):
            require_close(name, product.run(x), result, product.most_error)
        work[name] = partial(_run_all, products, inputs)
    times = median_us(work, weights[0].device, rounds=15)
    return {name: time * len(_SHAPES) / len(weights) for name, time in times.items()}


def _run_all(products: Sequence[Product], inputs: Sequence[object]) -> None:
    for at, product in enumerate(products):
        product.run(inputs[at % len(inputs)])


def grid(bench: Bench, *, is_spaced: bool = False) -> Report:
    is_cuda, weights, humming = bench.device.type == "cuda", _weights(bench.device), load_humming()
    title, spacer = "quant.linear, Llama-3-8B" + ", after a small kernel" * is_spaced, weights[0].new_ones(1024)
    report = Report(title, notes=["- Humming was not found."] * (is_cuda and not humming))
    elements = sum(weight.numel() for weight in weights[: len(_SHAPES)])
    for scheme in ways.SCHEMES if is_cuda else ["int4"]:
        makers: dict[str, Maker | None] = {
            "Humming": partial(ways.humming, humming, scheme) if humming and is_cuda else None,
            "torch": {"int4": ways.torch_int4, "int8": ways.torch_int8, "fp8": ways.torch_fp8}.get(scheme),
            "opweave": partial(ways.ours, scheme),
            "bf16": ways.dense,
        }
        made = {name: list(map(make, weights)) for name, make in makers.items() if make}
        if is_spaced:
            made = {name: [ways.after_a_kernel(one, spacer) for one in each] for name, each in made.items()}
        speed_ups: dict[str, list[float]] = {}
        for rows in (1, 16, 64, 256, 4096) if is_cuda else (1, 16):
            has_torch = rows >= _FEWEST_INT_MM_ROWS if scheme == "int8" else scheme != "int4" or rows <= _MOST_FEW_ROWS
            times = _measure(weights, {name: each for name, each in made.items() if name != "torch" or has_torch}, rows)
            by_arithmetic = 2 * rows * elements / PEAK_OPERATIONS_PER_US / (1 + (BITS[scheme] == 8))
            floor = max(elements * BITS[scheme] / 8 / bench.bandwidth, by_arithmetic)
            report.rows.append({"Scheme": scheme, "Rows": rows, "Floor": floor, **times})
            if peers := [times[name] for name in ("Humming", "torch") if name in times]:
                report.rows[-1]["Speed-up"] = speed_up = min(peers) / times["opweave"]
                speed_ups.setdefault("up to" if rows <= _MOST_FEW_ROWS else "over", []).append(speed_up)
        report.notes += [summary(f"{scheme}, {side} {_MOST_FEW_ROWS} rows", each) for side, each in speed_ups.items()]
    return report


def in_blocks(bench: Bench) -> Report:
    report = Report("FP8 in blocks of 128 x 128, Llama-3-8B")
    if not backend_for(bench.device).target.has_warpgroups:
        return replace(report, notes=["- Its peer needs compute capability 9.0."])
    makers: dict[str, Maker] = {
        "bf16": ways.dense,
        "torch": ways.torch_in_blocks,
        "opweave": ways.ours_in_blocks,
        "Weights only": partial(ways.ours_in_blocks, activations=None),
    }
    weights = _weights(bench.device)
    made = {name: list(map(make, weights)) for name, make in makers.items()}
    for rows in (1, 16, 64, 256, 4096):
        times = _measure(weights, made, rows)
        ratios = {"Speed-up": times["torch"] / times["opweave"], "Over bf16": times["bf16"] / times["Weights only"]}
        report.rows.append({"Rows": rows, **times, **ratios})
    return report


def unpacked_ops(bench: Bench) -> Report:
    report, weights = Report("The four ops on weights as they come, Llama-3-8B"), _weights(bench.device)
    makers: dict[str, Maker] = {
        "bf16": ways.dense,
        "static_quant_linear": ways.static_int8,
        "With offsets": partial(ways.static_int8, has_offsets=True),
        "static_quant_linear_int4": ways.static_int4,
        "fp8_linear": ways.static_fp8,
        "mxfp4_linear": ways.static_mxfp4,
    }
    made = {name: list(map(make, weights)) for name, make in makers.items()}
    report.rows += [{"Rows": rows, **_measure(weights, made, rows)} for rows in (1, 16)]
    return report


def with_lora(bench: Bench) -> Report:
    report, device = bench.report("lora_linear on int4, Llama-3-8B"), bench.device
    weights, humming = _weights(device), load_humming() if device.type == "cuda" else None
    packed = [QuantWeight.quantize(weight) for weight in weights]
    bases = [ways.humming(humming, "int4", weight) if humming else ways.torch_int4(weight) for weight in weights]
    spacer, speed_ups = torch.ones(1024, device=device), []

    for rank, tokens, adapters in (cell for cell in bench.cells if cell[0] == 16 and cell[1] <= 32):
        batch = Batch.of(tokens, adapters, device)
        pools = [Projection.random(shape, adapters, rank, device) for shape in _SHAPES * (len(weights) // len(_SHAPES))]
        plan, (adder, add) = lora.route(batch.indices, adapters), bench.baseline(batch, adapters)
        if bench.peers.sglang:
            adder, beside = "triton_v2", sglang_linear(bench.peers.sglang, batch, adapters, rank)
        else:
            beside = after_base(add)
        runs = {
            f"{'Humming' if humming else 'torch'} and {adder}": [
                partial(beside, pool, base=base.run) for pool, base in zip(pools, bases)
            ],
            "opweave": [
                partial(lora.lora_linear, weight=weight, a=pool.a, b=pool.b, plan=plan, slices=pool.slices)
                for pool, weight in zip(pools, packed)
            ],
        }
        contenders = {
            name: [ways.after_a_kernel(Product(run, bases[0].most_error), spacer) for run in each]
            for name, each in runs.items()
        }
        times = _measure(weights, contenders, tokens, [partial(pool.delta, batch=batch) for pool in pools])
        peer, own = times.values()
        speed_ups.append(peer / own)
        report.rows.append({"Rank": rank, "Tokens": tokens, "Adapters": adapters, **times, "Speed-up": speed_ups[-1]})
    report.notes.append(summary("Speed-up", speed_ups))
    return report
