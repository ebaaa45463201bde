"""What a sweep has measured so far, on disk, so that it resumes after an interruption."""

from __future__ import annotations

import hashlib
import json
import warnings
from contextlib import suppress
from typing import Any

from .. import __version__
from ..ir.fingerprint import fingerprint
from ..runtime import cache
from ..runtime.files import parse_json
from .cells import Cell


class Journal:
    """One cell's results by their keys, a line each. It is as disposable as the kernel cache that it lies in."""

    def __init__(self, cell: Cell, device: str) -> None:
        subject = __version__, device, fingerprint(cell.op._spec.sample_bodies), repr(cell.cases)
        self._path = cache.folder() / "sweeps" / f"{hashlib.sha256(repr(subject).encode()).hexdigest()[:32]}.jsonl"
        self._results: dict[str, Any] = {}
        with suppress(OSError):
            for line in self._path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a killed sweep may leave half a line
                    key, result = parse_json(line)
                    self._results[json.dumps(key)] = result

    def get(self, key: object) -> Any:
        return self._results.get(json.dumps(key))

    def add(self, key: object, result: object) -> None:
        self._results[json.dumps(key)] = result
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a") as file:
                file.write(f"\n{json.dumps([key, result])}")
        except OSError as error:
            warnings.warn(f"this sweep cannot resume, since {self._path.parent} fails: {error.strerror}", stacklevel=1)

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
