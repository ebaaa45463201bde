"""Finds and stores tuning tables. The user's own come before those that ship with the package."""

from __future__ import annotations

import fcntl
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..shipped import shipped
from .files import write_atomically
from .table_format import CallKey, Entry, Table, Unreadable, decode, encode

_HOPPER = re.compile(r"\bG?H[128]00\b")  # one chip, with other memories and numbers of SMs


class TuningWarning(UserWarning):
    """A tuning table, or an entry of one, was ignored."""


def user_folder() -> Path:
    base = os.environ.get("XDG_DATA_HOME") or Path("~/.local/share").expanduser()
    return Path(os.environ.get("OPWEAVE_TUNING_DIR") or Path(base) / "opweave/tuning")


def ignore(path: Path, reason: str) -> None:
    warnings.warn(f"opweave ignores the tuning table {path}: {reason}", TuningWarning, stacklevel=1)


@cache
def tables_in(folder: Path) -> dict[Path, Table]:
    """Read once in a process."""
    found = {}
    for path in sorted(folder.glob("[!.]*.json")):
        try:
            found[path] = decode(path.read_bytes())
        except (OSError, Unreadable) as error:
            ignore(path, str(error))
    return found


class Found(NamedTuple):
    path: Path
    entry: Entry
    relative: str  # the device that it was tuned on, if that is another


def entries_for(op: str, specs: Sequence[str], device: str, call: CallKey) -> list[Found]:
    """In the order in which they count. `specs` are the op's fingerprints, today's last."""

    def serves(table: Table) -> bool:
        return table.spec in specs and (table.device == device or all(map(_HOPPER.search, (table.device, device))))

    own = tables_in(user_folder())
    for path, table in () if any(map(serves, own.values())) else own.items():
        if table.spec in specs:
            ignore(path, f"it is for {table.device}, and this device is {device}")
        elif (table.op, table.device) == (op, device):
            ignore(path, f"the spec of {op} has changed since it was tuned")
    newest_first = sorted(own.items(), key=lambda pair: pair[1].spec != specs[-1])
    found = [
        Found(path, entry, table.device * (table.device != device))
        for path, table in (dict(newest_first) | tables_in(shipped("generated/tuning"))).items()
        if serves(table)
        for entry in table.entries
        if entry.call.main == call.main
    ]
    return sorted(found, key=lambda one: (bool(one.relative), one.entry.call != call))


def store(folder: Path, table: Table) -> Path:
    """Add a table's entries to the folder's file for its spec and device. A damaged file is kept beside it."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two sweeps may end at once
        path, old = _existing(folder, table)
        write_atomically(path, encode(replace(table, entries=_merged(old, table.entries))), durable=True)
    finally:
        os.close(lock)
    tables_in.cache_clear()
    return path


def _existing(folder: Path, new: Table) -> tuple[Path, tuple[Entry, ...]]:
    for path, table in tables_in.__wrapped__(folder).items():
        if (table.spec, table.device) == (new.spec, new.device):
            return path, table.entries
    words = (re.sub(r"\W+", "-", part).strip("-") for part in (new.op, new.device, new.spec))
    path = folder / f"{'.'.join(words)}.json"
    if path.exists():
        path.rename(path.with_suffix(f".{path.stat().st_mtime_ns}.ignored"))
    return path, ()


def _merged(old: Iterable[Entry], new: Iterable[Entry]) -> tuple[Entry, ...]:
    by_place = {(entry.call, entry.rows[0]): entry for entry in (*old, *new)}
    return tuple(by_place[place] for place in sorted(by_place))
