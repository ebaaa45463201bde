"""The `opweave` command. Private: its flags are the interface."""

import sys

import typer

from ..errors import OpweaveError
from . import bench, cache, checking, doctor, inspecting, onnx, tuning, warm

app = typer.Typer(
    help="A kernel compiler. OP is a built-in op's name or file.py:name; sizes and dtypes are given as NAME=VALUE.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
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


def main() -> None:
    try:
        app(prog_name="opweave")
    except (OpweaveError, OSError) as error:
        sys.exit(f"error: {error}")
