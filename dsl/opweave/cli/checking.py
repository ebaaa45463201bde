"""`run` and `fuzz`, which check kernels against the evaluator."""

from typing import Annotated

import typer

from .. import testing
from ..runtime.backend import backend_for
from .common import (
    DeviceName,
    GpuForms,
    OpName,
    ScheduleName,
    Settings,
    find_case,
    find_device,
    find_op,
    progress,
    sizes_text,
)

Seed = Annotated[int, typer.Option(min=0, help="Of the random inputs.")]


def run(
    op: OpName,
    settings: Settings = None,
    device: DeviceName = None,
    schedule: ScheduleName = None,
    gpu_forms: GpuForms = False,
    seed: Seed = 0,
) -> None:
    """Run an op on random inputs, and check it against the float64 evaluator."""
    case, chosen = find_case(op, settings), find_device(device)
    with testing.forcing(schedule, gpu_forms=gpu_forms):
        worst = testing.check(case.op, *case.arguments(chosen, seed=seed))
    print(
        f"{case.op.__name__} is right on {backend_for(chosen).device_name} with {sizes_text(case)}: "
        f"the largest error is {worst:.2f} of its bound"
    )


def fuzz(
    op: OpName,
    device: DeviceName = None,
    schedule: ScheduleName = None,
    gpu_forms: GpuForms = False,
    variants: Annotated[int, typer.Option(min=1, help="Kernels to compile; each gets several calls.")] = 30,
    seed: Seed = 0,
) -> None:
    """Check an op over random sizes, dtypes and layouts. A failure is shrunk and printed as a script."""
    found, chosen = find_op(op), find_device(device)
    with progress(f"fuzzing {found.__name__}", variants) as steps:
        calls = testing.fuzz(
            found, chosen, variants=variants, seed=seed, schedule=schedule, gpu_forms=gpu_forms, progress=steps.advance
        )
    print(f"{found.__name__} is right in {calls} calls on {backend_for(chosen).device_name}")
