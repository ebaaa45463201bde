"""The kernel that sorts each batch point's items into buckets."""

from __future__ import annotations

from functools import partial

from ...analysis.bounds import Facts
from ...analysis.safety import validity
from ...codegen.arguments import Arguments
from ...codegen.function import Function, bare
from ...codegen.module import KernelSource, Launch, Skeleton
from ...codegen.row_hooks import simple_hook, unflatten
from ...codegen.target import Target
from ...ir.dtypes import I32
from ...ir.nodes import all_of, const, make, mul
from ...ir.program import Layout, Sorting, Tensor
from ..expected import ExpectedSizes
from ..kernel import Kernel

_ON_A_GPU = Skeleton("SortBuckets", ("common/sort_buckets.h",))
_ON_A_CPU = Skeleton("SortBucketsCpu", ("sycl/sort_buckets_cpu.h",))
_DIGITS, _STAGED_ITEMS = 1024, 8192  # in a block's shared memory: those of a pass, and the most of an order
# Estimates, counted from the code and not fitted: a kernel, and the items or buckets of a microsecond on one processor.
_GPU_MICROSECONDS, _GPU_RATE, _CPU_MICROSECONDS, _CPU_RATE = 4.0, 500, 30.0, 300


def sorting_kernel(stage: Sorting, target: Target, rows: int, schedule: str) -> Kernel:
    *batch, item = stage.loops
    batches, is_one_pass = mul(*(loop.extent for loop in batch)), _is_one_digit(stage) or target.is_cpu
    spares = 1 if is_one_pass else 3
    words = mul(batches, item.extent, const(spares))
    spare = Tensor(f"{stage.tensor.name}_spare", I32, (words,), "temp", layout=Layout(0, 4))
    expected = ExpectedSizes(stage.loops, item.extent, rows)
    start, rate = (_CPU_MICROSECONDS, _CPU_RATE) if target.is_cpu else (_GPU_MICROSECONDS, _GPU_RATE)
    work = (expected(item.extent) + expected(stage.capacity)) * max(1, expected(batches) / target.processors)
    return Kernel(
        schedule, (stage,), partial(_render, stage, target, spare, spares), start + work * spares / rate,
        details=["sorts the items into buckets"], scratch=(stage.starts, spare),
    )  # fmt: skip


def _is_one_digit(stage: Sorting) -> bool:
    return stage.capacity.op == "const" and stage.capacity.payload <= _DIGITS


def _window(stage: Sorting) -> int:
    """The values of a digit. The capacity is a key too, that of the items in no bucket."""
    return max(2, stage.capacity.payload + 1) if _is_one_digit(stage) else _DIGITS


def _render(
    stage: Sorting, target: Target, spare: Tensor, spares: int, name: str, arguments: Arguments
) -> KernelSource:
    *batch, item = stage.loops
    batches, function = mul(*(loop.extent for loop in batch)), Function(arguments, Facts().within(*stage.loops))
    unflatten(function, batch, "batch")
    function.know(item.var, "item")
    key = make("where", all_of(validity(stage.key, function.facts)), stage.key, stage.capacity)
    function.line(f"return {bare(function.value(key))};")
    counts = {"batches": batches, "items": item.extent, "capacity": stage.capacity}
    hooks = [simple_hook(arguments, f"int {what}", count) for what, count in counts.items()]
    for what, tensor in {"order": stage.tensor, "starts": stage.starts, "spare": spare}.items():
        hooks.append(f"OW_FN static int* {what}(const Args& args) {{ return {arguments.field(tensor)}; }}")
    hooks.append(function.render("int key(const Args& args, int batch, int item)"))
    threads, window = 1 if target.is_cpu else 64 if target.emulates_warps else 256, _window(stage)
    staged = 2 if target.is_cpu or spares > 1 else 256 if target.emulates_warps else _STAGED_ITEMS
    blocks = make("min", batches, const(target.processors * (4 if target.is_cpu else 64)))
    return KernelSource(
        name,
        _ON_A_CPU if target.is_cpu else _ON_A_GPU,
        {"THREADS": threads, "WINDOW": window, "SPARES": spares, "STAGED": staged},
        "\n".join(hooks),
        Launch(blocks, threads, threads // 8 * (window + 1) + 2 * staged + 16, tiles=make("max", batches, item.extent)),
        [stage.line.text],
    )
