"""Reads a user's JSON, and writes files that appear whole or not at all."""

import json
import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import ArgumentError

PARTIAL = ".partial"
_MOST_LEVELS = 64  # what parses may still be too deep to print or copy


def parse_json(data: bytes | str) -> Any:
    """Raises ValueError, with the cause."""
    with suppress(RecursionError):
        level = [value := json.loads(data)]
        for _ in range(_MOST_LEVELS):
            lists = (one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list))
            if not (level := [inner for items in lists for inner in items]):
                return value
    raise ValueError(f"it is nested too deeply, over {_MOST_LEVELS} levels")


def read_json(path: Path) -> Any:
    try:
        return parse_json(path.read_bytes())
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from None


def write_atomically(path: Path, data: bytes, *, durable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.stem}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
