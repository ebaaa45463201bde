"""`tune`."""

import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import tune as tuner
from ..bench.report import Report, summary
from ..codegen.target import Target
from ..errors import ArgumentError, OpweaveError
from ..ir.program import sizes_in
from ..runtime.backend import backend_for
from ..runtime.binding import bind
from ..schedules.choices import NO_OVERRIDES
from ..testing import Case
from ..tune.cells import counts_for_each_bucket, rows_for_each
from .common import (
    Backward,
    DeviceName,
    ExpertParallel,
    Unfused,
    Wrt,
    cases_for,
    find_device,
    find_op,
    progress,
    read_settings,
)


def tune(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OP] [NAME=VALUE]...", help="A size may have several values, as in T=1,8,128."),
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A model's config.json or folder, to tune its layers.")] = None,
    ranks: Annotated[str | None, typer.Option(help="With --config: the pools' ranks. By default 16.")] = None,
    tokens: Annotated[str | None, typer.Option(help="With --config: token counts. By default, one a bucket.")] = None,
    tensor_parallel: Annotated[int | None, typer.Option("--tensor-parallel", "--tp", help="With --config.")] = None,
    expert_parallel: ExpertParallel = None,
    device: DeviceName = None,
    unfused: Unfused = False,
    budget: Annotated[float | None, typer.Option(help="Stop after so many seconds. Run again to go on.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The tables' folder.")] = None,
    width: Annotated[int, typer.Option(help="Candidates to try at each step of the search.")] = 6,
    jobs: Annotated[int | None, typer.Option(help="Compilers to run at once. By default, one a core.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds after which a candidate counts as hung.")] = 20,
    backward: Backward = False,
    wrt: Wrt = None,
) -> None:
    """Sweep schedules and configs, and store the fastest in a tuning table that later calls look up."""
    names = [word for word in words or () if "=" not in word]
    settings = read_settings([word for word in words or () if "=" in word])
    given = {
        "ranks": _numbers("--ranks", ranks),
        "tokens": _numbers("--tokens", tokens),
        "tensor_parallel": tensor_parallel,
        "expert_parallel": expert_parallel,
        "unfused": unfused or None,
    }
    model: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if config:
        model |= {"ops": names} if names else {}
        cases = tuner.model_cases(config, fused=not model.pop("unfused", False), **model, settings=settings)
    elif model:
        raise ArgumentError(
            f"--{next(iter(model)).replace('_', '-')} needs --config; for an op, give sizes such as T=1,8"
        )
    elif len(names) == 1:
        cases = _cases(names[0], settings, backend_for(find_device(device)).target)
    else:
        raise ArgumentError("give one OP with its sizes, or a model's --config")

    cases, chosen = [one for case in cases for one in cases_for(case, backward, wrt)], find_device(device)
    try:
        with progress(f"tuning on {backend_for(chosen).device_name}", None) as steps:
            result = tuner.sweep(
                cases, chosen, budget=budget, folder=output, width=width, jobs=jobs, timeout=timeout,
                progress=lambda now: steps.show(now.finished_cells, now.cells, f"{now.candidates} candidates"),
            )  # fmt: skip
    except KeyboardInterrupt:
        print("interrupted; no table has changed, and the same command resumes", file=sys.stderr)
        raise typer.Exit(130) from None
    _report(result)


def _numbers(option: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")]
    except ValueError:
        raise ArgumentError(f"{option} is {text!r}, expected whole numbers joined by commas") from None


def _cases(name: str, settings: dict[str, Any], target: Target) -> list[Case]:
    """Unless it is given, the first run-time size that counts rows takes a value from each bucket."""
    op = find_op(name)
    sizes = {symbol.name: symbol for symbol in op._spec.sizes}
    options: dict[str, Sequence[Any]] = {
        name: value if name in sizes and isinstance(value, tuple) else [value] for name, value in settings.items()
    }
    example = Case(op, **{name: values[0] for name, values in options.items()})
    variant = op._variants.get(bind(op._spec, example.arguments("meta")), target, NO_OVERRIDES)
    of_rows = sizes_in(*variant.planners[0].row_counts)
    for first in sorted((one for one in sizes.values() if one.runtime), key=lambda one: one not in of_rows)[:1]:
        options.setdefault(first.name, counts_for_each_bucket(rows_for_each(variant, first.name)))
    return [Case(op, **dict(zip(options, values))) for values in itertools.product(*options.values())]


def _report(result: tuner.Sweep) -> None:
    timed = [outcome for outcome in result.outcomes if math.isfinite(outcome.microseconds)]
    report = Report("Microseconds a call")
    for outcome in timed:
        times = {"Cost model": outcome.untuned_microseconds, "Tuned": outcome.microseconds}
        report.rows.append({"Call": outcome.name, "Candidates": outcome.candidates, **times})
    if ratios := [
        one.untuned_microseconds / one.microseconds for one in timed if math.isfinite(one.untuned_microseconds)
    ]:
        report.notes.append(summary("The cost model's time over the tuned one", ratios))
    report.notes += [f"- Dropped for {one.name}: {reason}" for one in result.outcomes for reason in one.dropped]
    print(report.markdown() if timed else "\n".join(report.notes))
    for path in result.tables:
        print(f"wrote {path}")
    if not result.finished:
        done = sum(outcome.finished for outcome in result.outcomes)
        print(f"the budget ran out after {done} of {len(result.outcomes)} cells; the same command goes on")
    for outcome in result.outcomes:
        if outcome.finished and outcome not in timed:
            raise OpweaveError(f"no candidate for {outcome.name} passed its check")
