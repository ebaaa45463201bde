"""The `opweave` command. Private: its flags are the interface."""

import sys
import warnings
from typing import Annotated

import typer

from .. import __version__
from ..errors import OpweaveError
from . import bench, cache, checking, doctor, inspecting, onnx, tuning, warm

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("list")(inspecting.list_ops)
for command in (
    doctor.doctor,
    inspecting.gen,
    inspecting.explain,
    checking.run,
    checking.fuzz,
    bench.bench,
    tuning.tune,
    warm.warm,
    cache.cache,
):
    app.command()(command)
app.add_typer(onnx.app, name="onnx")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"opweave {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """A kernel compiler. OP is a built-in op's name or file.py:name; sizes and dtypes are given as NAME=VALUE."""


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="opweave")
    except (OpweaveError, OSError) as error:
        sys.exit(f"error: {error}")
