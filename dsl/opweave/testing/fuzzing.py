"""Runs an op on calls drawn from its own types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..errors import ArgumentError, BackendError, ScheduleError
from ..runtime.op import Op
from .cases import Case
from .compare import MismatchError, check, evaluate
from .schedule import forcing

_CALLS_PER_VARIANT = 4  # a new variant compiles for a second or two, and a new call of it takes milliseconds
_MOST_WORK, _MOST_EMULATED_WORK = 4_000_000, 150_000


def fuzz(
    op: Op,
    device: torch.device | str = "cpu",
    *,
    variants: int = 20,
    seed: int = 0,
    schedule: str | None = None,
    gpu_forms: bool = False,
    shrink: bool = True,
    progress: Callable[[], object] = lambda: None,
) -> int:
    """Check so many variants against the evaluator, and return the number of calls checked.

    A failure is shrunk, and raised as a MismatchError that holds a script to repeat it.
    """
    try:
        import hypothesis
    except ImportError as error:
        raise BackendError(
            'fuzzing needs Hypothesis; install it with `pip install ".[fuzz]"` in an opweave checkout'
        ) from error
    from .strategies import runtime_settings, variant_settings

    spec, most_work, checked = op._spec, _MOST_EMULATED_WORK if gpu_forms else _MOST_WORK, 0

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=variants,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(hypothesis.strategies.data())
    def one_variant(data: Any) -> None:
        nonlocal checked
        variant, before = data.draw(variant_settings(spec, most_work)), checked
        for call in range(_CALLS_PER_VARIANT):
            case = Case(op, **variant, **data.draw(runtime_settings(spec, variant, most_work)))
            options = {"seed": seed + call, "integers": call % 2 == 0, "poison": True}
            with forcing(gpu_forms=gpu_forms):
                try:
                    evaluate(op, *(arguments := case.arguments(device, **options)))  # type: ignore[arg-type]
                except ArgumentError:  # these sizes or values are not a call that the spec allows
                    continue
            try:
                with forcing(schedule, gpu_forms=gpu_forms):
                    check(op, *arguments)
            except ScheduleError:
                hypothesis.reject()
            except Exception as error:
                raise MismatchError(f"{error}\n\n{_script(case, str(device), options, schedule, gpu_forms)}") from error
            checked += 1
        hypothesis.assume(checked > before)
        progress()

    try:
        one_variant()
    except hypothesis.errors.Unsatisfiable:
        raise ScheduleError(
            f"{spec.name}: found no call that the spec allows{f' and {schedule} fits' if schedule else ''}"
        ) from None
    return checked


def _script(case: Case, device: str, options: dict[str, Any], schedule: str | None, gpu_forms: bool) -> str:
    spec = case.op._spec
    if spec.module.startswith("opweave."):
        load = f"from opweave.ops.built_in import BUILT_IN\n{spec.name} = BUILT_IN[{spec.name!r}]"
    else:
        load = f"import runpy\n{spec.name} = runpy.run_path({spec.line.file!r})[{spec.name!r}]"
    keywords = ", ".join(f"{name}={value}" for name, value in options.items())
    return (
        f"from opweave.testing import Case, check, forcing\n{load}\n\n"
        f"arguments = {case!r}.arguments({device!r}, {keywords})\n"
        f"with forcing({schedule!r}, gpu_forms={gpu_forms}):\n    check({spec.name}, *arguments)\n"
    )
