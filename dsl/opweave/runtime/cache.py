"""Compiled kernels on disk. An entry is its checksum and then its bytes, and appears by a rename or not at all."""

import hashlib
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from .files import PARTIAL, write_atomically

_SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32
_ABANDONED_SECONDS = 3600


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(os.environ.get("OPWEAVE_CACHE_DIR") or Path(base) / "opweave")


def cached(key: tuple[str, ...], build: Callable[[], bytes]) -> bytes:
    """`key` must name everything that the result depends on."""
    name = hashlib.sha256("\0".join(key).encode()).hexdigest()
    path = folder() / f"{name}{_SUFFIX}"
    with suppress(OSError):
        entry = path.read_bytes()
        # A driver may crash on a damaged binary, so none reaches it.
        if entry[:_CHECKSUM_BYTES] == _checksum(name, entry[_CHECKSUM_BYTES:]):
            with suppress(OSError):
                path.touch()
            return entry[_CHECKSUM_BYTES:]
    built = build()
    try:
        write_atomically(path, _checksum(name, built) + built)
    except OSError as error:
        warnings.warn(
            f"opweave cannot write to its kernel cache {path.parent} ({error.strerror}), so every process compiles "
            "again. Set OPWEAVE_CACHE_DIR to a writable folder",
            stacklevel=1,
        )
    return built


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()


def entries() -> list[Path]:
    return sorted(folder().glob(f"*{_SUFFIX}"))


def prune(unused_seconds: float) -> int:
    """Remove entries not used for so long, and what killed writers left. Returns the entries removed."""
    removed = 0
    for path in [*entries(), *folder().glob(f"*{PARTIAL}")]:
        is_entry = path.suffix == _SUFFIX
        with suppress(FileNotFoundError):  # another process was first
            if time.time() - path.stat().st_mtime >= (unused_seconds if is_entry else _ABANDONED_SECONDS):
                path.unlink()
                removed += is_entry
    return removed
