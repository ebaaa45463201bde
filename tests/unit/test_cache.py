import errno
import os
from pathlib import Path

import pytest

from opweave.runtime import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_built_once_per_key():
    assert cache.cached(("a",), lambda: b"first") == cache.cached(("a",), lambda: b"second") == b"first"
    assert cache.cached(("b",), lambda: b"second") == b"second"


@pytest.mark.parametrize("damage", [lambda old: old[:-1], lambda old: b"", lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_built_again(damage):
    cache.cached(("a",), lambda: b"first")
    (entry,) = cache.entries()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.cached(("a",), lambda: b"second") == cache.cached(("a",), lambda: b"third") == b"second"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_full_or_read_only_folder_warns_and_leaves_nothing(code, folder, monkeypatch):
    def refuse(path, mode):
        if "w" not in mode:
            raise FileNotFoundError
        path.touch()
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "open", refuse)
    with pytest.warns(UserWarning, match=f"{os.strerror(code)}.*OPWEAVE_CACHE_DIR"):
        assert cache.cached(("a",), lambda: b"built") == b"built"
    assert list(folder.iterdir()) == []


def test_pruning_takes_old_entries_and_nothing_else(folder):
    for key in "ab":
        cache.cached((key,), lambda: b"built")
    for name in ("notes.txt", "left.partial"):
        (folder / name).touch()
    old, new = cache.entries()
    for path in (old, folder / "notes.txt", folder / "left.partial"):
        os.utime(path, (0, 0))
    assert cache.prune(86400) == 1
    assert set(folder.iterdir()) == {new, folder / "notes.txt"}
