"""Runs an op on calls drawn from its own types."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import ArgumentError, BackendError, ScheduleError
from ..lang.spec import Spec
from ..runtime.op import Op
from .cases import Case
from .compare import MismatchError, check, evaluate
from .schedule import forcing
from .training import gradient_names, training_cases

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
    backward: bool | Sequence[str] = False,
) -> int:
    """Check so many variants against the evaluator, and return the number of calls checked.

    A failure is shrunk, and raised as a MismatchError that holds a script to repeat it. With `backward`, it checks
    the ops of `training_cases` instead; a list names the arguments that need a gradient.
    """
    try:
        import hypothesis
    except ImportError as error:
        raise BackendError(
            'fuzzing needs Hypothesis; install it with `pip install ".[fuzz]"` in an opweave checkout'
        ) from error
    from .strategies import runtime_settings, variant_settings

    spec, most_work, checked = op._spec, _MOST_EMULATED_WORK if gpu_forms else _MOST_WORK, 0
    wanted = None if isinstance(backward, bool) else gradient_names(spec, backward)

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
            try:
                cases = training_cases(case, wanted) if backward else [case]
            except ArgumentError:
                continue
            for at, own in enumerate(cases):
                with forcing(gpu_forms=gpu_forms):
                    try:
                        evaluate(own.op, *(arguments := own.arguments(device, **options)))  # type: ignore[arg-type]
                    except ArgumentError:  # these sizes or values are not a call that the spec allows
                        if at:  # the forward has allowed them
                            raise
                        break
                try:
                    with forcing(schedule, gpu_forms=gpu_forms):
                        check(own.op, *arguments)
                except ScheduleError:
                    if not (backward and schedule):  # a schedule may fit one of the two
                        hypothesis.reject()
                    continue
                except Exception as error:
                    made = f"training_cases({case!r}, {wanted})[{at}]" if backward else repr(case)
                    script = _script(spec, made, str(device), options, schedule, gpu_forms)
                    raise MismatchError(f"{error}\n\n{script}") from error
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


def _script(spec: Spec, case: str, device: str, options: dict[str, Any], schedule: str | None, gpu_forms: bool) -> str:
    if spec.module.startswith("opweave."):
        load = f"from opweave.ops.built_in import BUILT_IN\n{spec.name} = BUILT_IN[{spec.name!r}]"
    else:
        load = f"import runpy\n{spec.name} = runpy.run_path({spec.line.file!r})[{spec.name!r}]"
    keywords = ", ".join(f"{name}={value}" for name, value in options.items())
    return (
        f"from opweave.testing import Case, check, forcing, training_cases\n{load}\n\n"
        f"case = {case}\narguments = case.arguments({device!r}, {keywords})\n"
        f"with forcing({schedule!r}, gpu_forms={gpu_forms}):\n    check(case.op, *arguments)\n"
    )
