"""`run` and `fuzz`, which check kernels against the evaluator."""

from typing import Annotated

import typer

from .. import testing
from ..runtime.backend import backend_for
from .common import (
    Backward,
    DeviceName,
    GpuForms,
    OpName,
    ScheduleName,
    Settings,
    Wrt,
    cases_for,
    find_case,
    find_device,
    find_op,
    progress,
    read_wanted,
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
    backward: Backward = False,
    wrt: Wrt = None,
) -> None:
    """Run an op on random inputs, and check it against the float64 evaluator."""
    cases, chosen = cases_for(find_case(op, settings), backward, wrt), find_device(device)
    for case in cases:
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
    backward: Backward = False,
    wrt: Wrt = None,
) -> None:
    """Check an op over random sizes, dtypes and layouts. A failure is shrunk and printed as a script."""
    found, chosen, wanted = find_op(op), find_device(device), read_wanted(backward, wrt)
    with progress(f"fuzzing {found.__name__}", variants) as steps:
        calls = testing.fuzz(
            found, chosen, variants=variants, seed=seed, schedule=schedule, gpu_forms=gpu_forms,
            progress=steps.advance, backward=wanted or backward,
        )  # fmt: skip
    what = "the training of " * backward + found.__name__
    print(f"{what} is right in {calls} calls on {backend_for(chosen).device_name}")
