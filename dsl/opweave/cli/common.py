"""What the commands share: finding an op, reading NAME=VALUE, choosing a device, showing progress."""

import ast
import difflib
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ..codegen.target import TARGETS, Target
from ..errors import ArgumentError, BackendError
from ..ops.built_in import BUILT_IN
from ..runtime.op import Op
from ..testing import Case, training_cases

OpName = Annotated[str, typer.Argument(metavar="OP", help="A built-in op, or file.py:name.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=VALUE]...", help="Sizes, dtypes and arguments, as in T=8 F=f16 slices=64,32 b=tuple."
    ),
]
DeviceName = Annotated[
    str | None, typer.Option("--device", help="cuda, xpu or cpu. By default, a GPU if there is one.")
]
ScheduleName = Annotated[
    str | None, typer.Option("--schedule", help="Force chain, tiled, stream, scatter, gather or loops.")
]
GpuForms = Annotated[bool, typer.Option("--gpu-forms", help="On the CPU, emulate the schedules' GPU forms.")]
BatchInvariant = Annotated[bool, typer.Option("--batch-invariant", help="As under opweave.batch_invariant().")]
ExpertParallel = Annotated[
    int | None,
    typer.Option("--expert-parallel", "--ep", min=1, help="With --config: the shards that the experts are dealt to."),
]
Unfused = Annotated[bool, typer.Option("--unfused", help="With --config: transformers' own layers.")]
Backward = Annotated[
    bool, typer.Option("--backward", help="Take the ops of a training call: a forward that saves, and its backward.")
]
Wrt = Annotated[
    str | None,
    typer.Option("--wrt", help="With --backward: the arguments that need a gradient, as in x,a,b. By default, all."),
]
TargetName = Annotated[str | None, typer.Option("--target", help="cuda or sycl.")]
ArchName = Annotated[
    str | None, typer.Option("--arch", help="sm_80, sm_90a (cuda's default), sm_100, sm_120, xpu (sycl's) or cpu.")
]


def _check_source(file: Path) -> None:
    try:
        ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        # Python blames no line when it cannot take the file for text at all.
        advice = "" if getattr(error, "lineno", None) else ". If it is saved as UTF-16, save it as UTF-8"
        raise ArgumentError(f"{file} is not Python source in UTF-8: {error}{advice}") from None


def ops_in(file: Path) -> dict[str, Op]:
    if not file.is_file():
        raise ArgumentError(f"there is no file {file}")
    _check_source(file)
    sys.path.insert(0, str(file.parent.resolve()))  # as when Python runs it
    return {
        name: value for name, value in runpy.run_path(str(file), run_name=file.stem).items() if isinstance(value, Op)
    }


def find_op(name: str) -> Op:
    file, _, wanted = name.rpartition(":")
    if not file and name.endswith(".py"):
        raise ArgumentError(f"name an op in the file, as in {name}:{next(iter(ops_in(Path(name))), 'name')}")
    ops = ops_in(Path(file)) if file else BUILT_IN
    if wanted not in ops:
        near = difflib.get_close_matches(wanted, ops, n=1)
        advice = f"did you mean {near[0]}?" if near else f"there are: {', '.join(ops) or 'none'}"
        raise ArgumentError(f"there is no op {wanted!r} {f'in {file}' if file else 'built in'}; {advice}")
    return ops[wanted]


def read_settings(words: Sequence[str] | None) -> dict[str, Any]:
    settings = {}
    for word in words or ():
        name, equals, value = word.partition("=")
        if not (name and equals and value):
            raise ArgumentError(f"expected NAME=VALUE, got {word!r}")
        try:
            settings[name] = ast.literal_eval(value.title() if value in ("true", "false") else value)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):  # all that it raises for no literal
            settings[name] = value
    return settings


def find_case(name: str, settings: Sequence[str] | None) -> Case:
    return Case(find_op(name), **read_settings(settings))


def read_wanted(backward: bool, wrt: str | None) -> list[str] | None:
    if wrt is not None and not backward:
        raise ArgumentError("--wrt needs --backward")
    return None if wrt is None else [name.strip() for name in wrt.split(",")]


def cases_for(case: Case, backward: bool, wrt: str | None) -> list[Case]:
    wanted = read_wanted(backward, wrt)
    return training_cases(case, wanted) if backward else [case]


def sizes_text(case: Case) -> str:
    return " ".join(f"{name}={value}" for name, value in case.sizes.items())


def available_devices() -> list[torch.device]:
    gpus = [
        torch.device(kind, index) for kind in ("cuda", "xpu") for index in range(getattr(torch, kind).device_count())
    ]
    return [*gpus, torch.device("cpu")]


def find_device(name: str | None) -> torch.device:
    devices = available_devices()
    for device in devices:
        if name in (None, device.type, str(device)):
            return device
    raise BackendError(f"torch has no device {name}; it has {', '.join(map(str, devices))}")


def find_target(dialect: str | None, arch: str | None) -> Target:
    defaults = {"cuda": "sm_90a", "sycl": "xpu"}
    if dialect not in (None, *defaults):
        raise ArgumentError(f"--target is {dialect!r}, expected cuda or sycl")
    fitting = {
        name: target
        for name, target in TARGETS.items()
        if dialect in (None, target.dialect) and not target.emulates_warps
    }
    arch = arch or defaults[dialect or "cuda"]
    if arch not in fitting:
        raise ArgumentError(f"--arch is {arch!r}, expected one of {', '.join(fitting)}")
    return fitting[arch]


class Steps:
    """A bar on a terminal, and a line per tenth of the work in a log."""

    def __init__(self, bar: Progress, what: str, total: int | None) -> None:
        self._bar, self._what, self._total, self._done = bar, what, total or 0, 0
        self._task = bar.add_task(what, total=total)

    def advance(self) -> None:
        self.show(self._done + 1, self._total)

    def show(self, done: int, total: int, detail: str = "") -> None:
        what = ", ".join(filter(None, (self._what, detail)))
        self._bar.update(self._task, description=what, completed=done, total=total)
        if self._bar.disable and self._done < done <= total and done % max(1, total // 10) == 0:
            print(f"{what}: {done}/{total}", file=sys.stderr, flush=True)
        self._done = done


@contextmanager
def progress(what: str, total: int | None) -> Iterator[Steps]:
    console = Console(stderr=True)
    description = TextColumn("{task.description}", markup=False)  # it holds the user's names
    columns = description, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        yield Steps(bar, what, total)
