"""`onnx`."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Rewrite ONNX models. This needs the onnx extra.", no_args_is_help=True)


@app.command()
def fuse(
    source: Annotated[Path, typer.Argument(metavar="IN", help="The model.")],
    target: Annotated[Path, typer.Argument(metavar="OUT", help="Where to write it. This may be IN.")],
) -> None:
    """Give each GroupQueryAttention the packed tensor that its query, key and value are cut from."""
    from ..integrations.onnx import fuse_file

    count = fuse_file(source, target)
    print(f"fused {count} GroupQueryAttention node{'s' * (count != 1)}, and wrote {target}")
