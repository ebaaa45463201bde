"""`list`, `gen` and `explain`, which need no device."""

from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Annotated

import typer

from ..codegen.module import KernelSource
from ..codegen.target import TARGETS, Target
from ..errors import ArgumentError, OpweaveError, ScheduleError
from ..ir.nodes import evaluate
from ..ir.parameters import Parameter, TensorParameter
from ..ir.text import shape_text, text
from ..ops.built_in import BUILT_IN
from ..runtime.backend import backend_for
from ..runtime.binding import bind
from ..runtime.op import program_for
from ..schedules.program import Program
from ..schedules.slowness import report_of, slowness_of
from ..testing import Case
from ..testing.schedule import overrides_for
from .common import (
    ArchName,
    BatchInvariant,
    DeviceName,
    OpName,
    ScheduleName,
    Settings,
    TargetName,
    find_case,
    find_device,
    find_target,
    ops_in,
    sizes_text,
)

_SUFFIXES = {"cuda": ".cu", "sycl": ".cpp"}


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
    runtime = ", ".join(symbol.name for symbol in case.op._spec.sizes if symbol.runtime)
    notes = [
        "",
        *case.op._spec.doc.splitlines(),
        f"Planned for {sizes_text(case)}." + f" It is right for any {runtime}." * bool(runtime),
    ]
    return _program(case, target, schedule).source(notes)


def gen(
    op: Annotated[str | None, typer.Argument(metavar="OP", help="A built-in op, or file.py:name.")] = None,
    settings: Settings = None,
    target: TargetName = None,
    arch: ArchName = None,
    schedule: ScheduleName = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, or the samples' folder.")] = None,
    samples: Annotated[
        bool, typer.Option("--samples", help="Write a sample of each built-in op to generated/.")
    ] = False,
    check: Annotated[bool, typer.Option("--check", help="Fail if the samples in generated/ are not current.")] = False,
) -> None:
    """Write an op's self-contained source, with its launch recipe."""
    if (op is None) != (samples or check):
        raise ArgumentError("give either an OP, or --samples or --check")
    if op is None:
        _keep_samples(output or Path("generated"), only_check=check)
    elif output:
        output.write_text(source_of(find_case(op, settings), find_target(target, arch), schedule))
    else:
        print(source_of(find_case(op, settings), find_target(target, arch), schedule), end="")


def _keep_samples(folder: Path, only_check: bool) -> None:
    wanted = {
        folder / target.dialect / f"{name}{_SUFFIXES[target.dialect]}": source_of(Case(op), target)
        for name, op in BUILT_IN.items()
        for target in (TARGETS["sm_90a"], TARGETS["xpu"])
    }
    stale = [path for path, source in wanted.items() if not path.is_file() or path.read_text() != source]
    if only_check and stale:
        raise OpweaveError(f"not current: {', '.join(map(str, stale))}. Run `opweave gen --samples`")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(wanted[path])
    print(f"{len(wanted)} samples in {folder} are current")


def explain(
    op: OpName,
    settings: Settings = None,
    target: TargetName = None,
    arch: ArchName = None,
    device: DeviceName = None,
    schedule: ScheduleName = None,
    batch_invariant: BatchInvariant = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if the plan is slow.")] = False,
) -> None:
    """Show each kernel's schedule, config and vector widths, what chose them, and why other schedules were refused.

    It explains for --target or --arch, by default an H100's sm_90a, or for a --device of this machine.
    """
    if device and (target or arch):
        raise ArgumentError("give --device, or --target and --arch, not both")
    case, chosen = (
        find_case(op, settings),
        backend_for(find_device(device)).target if device else find_target(target, arch),
    )
    program, bodies = _program(case, chosen, schedule, batch_invariant), len(case.op._spec.sample_bodies)
    print(f"{program.name} on {chosen.dialect} {chosen.arch}, with {sizes_text(case)}")
    print(f"body {program.body} of {bodies}, " * (bodies > 1) + f"chosen by {program.origin}")
    for number, (kernel, step) in enumerate(zip(program.kernels, program.steps)):
        print(f"\nkernel {number}: {kernel.schedule}")
        lines = [*step.citations, *kernel.details] if isinstance(step, KernelSource) else [f"cuBLAS: {step}"]
        lines += [f"config: {kernel.config.FORM} {kernel.config}"] if kernel.config else []
        lines += [f"launch: {step.launch}"] if isinstance(step, KernelSource) else []
        lines += [f"estimate: {kernel.microseconds:.3g} us"] * bool(kernel.microseconds)
        lines += [f"not {name}: {reason}" for name, reason in kernel.refusals.items()]
        print(*(f"  {line}" for line in lines), sep="\n")
    sizes = bind(case.op._spec, case.arguments("meta")).sizes
    temps = (tensor for tensor in program.arguments.tensors if tensor.role == "temp")
    scratch = sum(prod(evaluate(size, sizes) for size in one.shape) * one.element.size for one in temps)
    print(f"\nscratch: {scratch} bytes")
    slow = report_of(program, slowness_of(program, sizes))
    if slow and strict:
        raise ScheduleError(slow)
    print(slow, end="\n" * bool(slow))
