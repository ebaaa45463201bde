"""`list`, `gen` and `explain`, which need no device."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Annotated

import typer

from ..codegen.module import KernelSource
from ..codegen.target import Target
from ..errors import ArgumentError, ScheduleError
from ..ir.nodes import evaluate
from ..ir.parameters import Parameter, TensorParameter
from ..ir.text import shape_text, text
from ..ops.built_in import BUILT_IN
from ..planner.floors import floor_microseconds
from ..planner.program import Program
from ..planner.slowness import report_of, slowness_of
from ..runtime.backend import backend_for
from ..runtime.binding import bind
from ..runtime.op import program_for
from ..testing import Case
from ..testing.schedule import overrides_for
from .common import (
    ArchName,
    Backward,
    BatchInvariant,
    DeviceName,
    OpName,
    ScheduleName,
    Settings,
    TargetName,
    Wrt,
    cases_for,
    find_case,
    find_device,
    find_target,
    ops_in,
    sizes_text,
)
from .samples import keep_samples, notes_on


def list_ops(file: Annotated[Path | None, typer.Argument(help="List this file's ops instead.")] = None) -> None:
    """List the ops, with their arguments."""
    for name, op in (ops_in(file) if file else BUILT_IN).items():
        print(f"{name}({', '.join(map(_declared, op._spec.parameters))})")
        if op.__doc__:
            print(f"    {op.__doc__.splitlines()[0]}")


def _declared(parameter: Parameter) -> str:
    if not isinstance(parameter, TensorParameter):
        return parameter.name
    kind = parameter.type
    element = f"{kind.refinement.kind}({text(kind.refinement.limit)})" if kind.refinement else kind.dtype.name
    element = f"{kind.packed.packing.dtype.name} in {element}" if kind.packed else element
    return f"{parameter.name}: {element}{shape_text(kind.shape)}{'?' * kind.optional}"


def _program(case: Case, target: Target, schedule: str | None, batch_invariant: bool = False) -> Program:
    overrides = replace(overrides_for(schedule, gpu_forms=False), batch_invariant=batch_invariant)
    return program_for(case.op, case.arguments("meta"), target, overrides)


def source_of(case: Case, target: Target, schedule: str | None = None) -> str:
    notes = [*notes_on(case), "Its own kernels come last, after what they are built on. They start at `struct Args`."]
    return _program(case, target, schedule).source(notes)


def gen(
    op: Annotated[str | None, typer.Argument(metavar="OP", help="A built-in op, or file.py:name.")] = None,
    settings: Settings = None,
    target: TargetName = None,
    arch: ArchName = None,
    schedule: ScheduleName = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, or the samples' folder.")] = None,
    samples: Annotated[bool, typer.Option("--samples", help="Write the samples of kernels to generated/.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Fail if the samples in generated/ are not current.")] = False,
    backward: Annotated[bool, typer.Option("--backward", help="Write the op's backward.")] = False,
    saving: Annotated[bool, typer.Option("--saving", help="With --backward: write the forward that it needs.")] = False,
    wrt: Wrt = None,
) -> None:
    """Write an op's self-contained source, with its launch recipe."""
    if (op is None) != (samples or check):
        raise ArgumentError("give either an OP, or --samples or --check")
    if (saving and not backward) or (op is None and (backward or wrt)):
        raise ArgumentError("--backward needs an OP, and --saving and --wrt need --backward")
    if op is None:
        keep_samples(output or Path("generated"), only_check=check)
        return
    cases = cases_for(find_case(op, settings), backward, wrt)
    if backward and not (saving or cases[1:]):
        raise ArgumentError("this backward has no kernel, since it only hands on the gradients that it gets")
    source = source_of(cases[0 if saving else -1], find_target(target, arch), schedule)
    if output:
        output.write_text(source)
    else:
        print(source, end="")


def explain(
    op: OpName,
    settings: Settings = None,
    target: TargetName = None,
    arch: ArchName = None,
    device: DeviceName = None,
    schedule: ScheduleName = None,
    batch_invariant: BatchInvariant = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if the plan is slow.")] = False,
    backward: Backward = False,
    wrt: Wrt = None,
) -> None:
    """Show each kernel's schedule, config and vector widths, what chose them, and why other schedules were refused.

    It explains for --target or --arch, by default an H100's sm_90a, or for a --device of this machine.
    """
    if device and (target or arch):
        raise ArgumentError("give --device, or --target and --arch, not both")
    cases = cases_for(find_case(op, settings), backward, wrt)
    chosen, reports = backend_for(find_device(device)).target if device else find_target(target, arch), list[str]()
    for case in cases:
        print(end="\n" * bool(reports))
        reports.append(_explained(case, chosen, schedule, batch_invariant))
        if reports[-1] and not strict:
            print(reports[-1])
    if strict and any(reports):
        raise ScheduleError("\n".join(filter(None, reports)))


def _explained(case: Case, chosen: Target, schedule: str | None, batch_invariant: bool) -> str:
    """Prints the plan, and returns what is slow in it."""
    program, bodies = _program(case, chosen, schedule, batch_invariant), len(case.op._spec.sample_bodies)
    print(f"{program.name} on {chosen.dialect} {chosen.arch}, with {sizes_text(case)}")
    print(f"body {program.body} of {bodies}, " * (bodies > 1) + f"chosen by {program.origin}")
    sizes = bind(case.op._spec, case.arguments("meta")).sizes
    for number, (kernel, step) in enumerate(zip(program.kernels, program.steps)):
        print(f"\nkernel {number}: {kernel.schedule}")
        lines = [*step.citations, *kernel.details] if isinstance(step, KernelSource) else [f"cuBLAS: {step}"]
        lines += [f"config: {kernel.config.FORM} {kernel.config}"] if kernel.config else []
        lines += [f"launch: {step.launch}"] if isinstance(step, KernelSource) else []
        if kernel.microseconds:
            lines.append(f"estimate: {kernel.microseconds:.3g} us, for the typical rows of its bucket")
        if kernel.microseconds and chosen.has_tensor_cores:
            lines.append(f"floor: {floor_microseconds([kernel], sizes, chosen):.3g} us, for these sizes")
        lines += [f"not {name}: {reason}" for name, reason in kernel.refusals.items()]
        print(*(f"  {line}" for line in lines), sep="\n")
    temps = (tensor for tensor in program.arguments.tensors if tensor.role == "temp")
    scratch = sum(prod(evaluate(size, sizes) for size in one.shape) * one.element.size for one in temps)
    print(f"\nscratch: {scratch} bytes")
    return report_of(program, slowness_of(program, sizes))
