"""Replaces several files of a folder together, or none of them."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import ArgumentError
from .files import PARTIAL


@contextmanager
def writing(what: object, *errors: type[Exception]) -> Iterator[None]:
    errors += (OSError,)
    try:
        yield
    except errors as error:
        raise ArgumentError(f"cannot write {what}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def replacing(folder: Path, is_outdated: Callable[[str], bool], *, last: str) -> Iterator[Path]:
    """Gives an empty folder, whose files then replace their namesakes and those that are outdated.

    Readers start at the file `last`. It is away while the others move, so not even a crash shows old and new together.
    """
    with writing(folder), ExitStack() as undo:
        for missing in reversed([one for one in (folder, *folder.parents) if not os.path.lexists(one)]):
            missing.mkdir()
            undo.callback(_remove_if_empty, missing)
        with tempfile.TemporaryDirectory(PARTIAL, ".", folder) as scratch, ExitStack() as moves:
            (new := Path(scratch, "new")).mkdir()
            (old := Path(scratch, "old")).mkdir()
            yield new
            names = sorted(os.listdir(new), key=last.__eq__)
            for name in names:
                with writing(folder / name), (new / name).open("rb") as file:
                    os.fsync(file.fileno())
            leaving = [name for name in os.listdir(folder) if name in names or is_outdated(name)]
            steps = [(folder / name, old / name) for name in sorted(leaving, key=last.__ne__)]
            for source, target in [*steps, *((new / name, folder / name) for name in names)]:
                if source.is_dir():
                    raise ArgumentError(f"cannot write {source}: it is a folder")
                os.replace(source, target)
                moves.callback(os.replace, target, source)
            moves.pop_all()
        undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
