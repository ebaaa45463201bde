"""`cache`."""

from typing import Annotated

import typer

from ..runtime import cache as disk


def cache(
    prune: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Remove kernels not used for so long.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove all kernels.")] = False,
) -> None:
    """Show or prune the disk cache of compiled kernels."""
    if clear or prune is not None:
        print(f"removed {disk.prune(0 if clear else (prune or 0) * 86400)} entries")
    entries = disk.entries()
    print(f"{disk.folder()}: {len(entries)} entries, {sum(path.stat().st_size for path in entries) / 1e6:.1f} MB")
