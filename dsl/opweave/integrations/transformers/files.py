"""Finds an adapter's two files, in a folder or on the hub, reads its tensors, and writes both."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub.errors import EntryNotFoundError
from torch import Tensor

from ...errors import ArgumentError
from ...runtime.files import PARTIAL, write_atomically

CONFIG, WEIGHTS = ["adapter_config.json"], ["adapter_model.safetensors", "adapter_model.bin"]


def is_hub_id(name: str) -> bool:
    return 0 < len(Path(name).parts) <= 2 and not name.startswith(("/", ".", "~")) and not os.path.exists(name)


def find(source: str | os.PathLike[str], names: Sequence[str], hub_options: Mapping[str, Any]) -> Path:
    """The first of those files that the source has."""
    if isinstance(source, str) and is_hub_id(source):
        return _download(source, names, hub_options)
    folder = Path(source).expanduser() / (hub_options.get("subfolder") or "")
    if not folder.is_dir():
        raise ArgumentError(f"{folder} is not a folder; give the one that holds {CONFIG[0]}, or a hub id")
    for name in names:
        if (folder / name).is_file():
            return folder / name
    inner = [path.parent.name for path in folder.glob(f"*/{names[0]}")]
    raise ArgumentError(f"{folder} has no {' or '.join(names)}" + (f", but its folder {inner[0]} has" if inner else ""))


def _download(repository: str, names: Sequence[str], hub_options: Mapping[str, Any]) -> Path:
    for name in names:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, **hub_options))
        except Exception as error:  # the hub's client raises those of its HTTP library too
            if name is names[-1] or not isinstance(error, EntryNotFoundError):
                cause = " ".join(str(error).split())
                raise ArgumentError(f"{repository} is not a folder, and the hub gave no {name}: {cause}") from error
    raise AssertionError("no names")


def read_tensors(path: Path) -> dict[str, Tensor]:
    is_pickle = path.suffix == ".bin"
    try:
        tensors = torch.load(path, "cpu", weights_only=True) if is_pickle else safetensors.torch.load_file(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        kind = "a torch file of tensors alone" if is_pickle else "a whole safetensors file"
        raise ArgumentError(f"{path} is not {kind}: {type(error).__name__}: {_first_line(error)}") from error
    if not (
        isinstance(tensors, dict) and all(type(key) is str and torch.is_tensor(one) for key, one in tensors.items())
    ):
        raise ArgumentError(f"{path} holds more than tensors by their names")
    return tensors


def write(folder: Path, config: Mapping[str, Any], tensors: dict[str, Tensor]) -> None:
    """Both files or neither. The rest of the folder is left alone.

    Unlike `folders.replacing` it never takes a file away, so several processes of one training run may save at once.
    """
    missing = [one for one in (folder, *folder.parents) if not os.path.exists(one)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(PARTIAL, ".", folder) as scratch:
            settings = f"{json.dumps(config, indent=2, sort_keys=True)}\n".encode()
            write_atomically(Path(scratch, CONFIG[0]), settings, durable=True)
            write_atomically(Path(scratch, WEIGHTS[0]), safetensors.torch.save(tensors, {"format": "pt"}), durable=True)
            _move_both(Path(scratch), folder)
    except BaseException as error:
        for made in missing:
            with suppress(OSError):
                made.rmdir()
        if isinstance(error, OSError):
            raise ArgumentError(f"cannot save to {folder}: {error.strerror or error}") from error
        raise


def _move_both(scratch: Path, folder: Path) -> None:
    """The config goes first, since it is small enough to put back."""
    config, old = folder / CONFIG[0], scratch / "old"
    if os.path.lexists(config):
        shutil.copy2(config, old, follow_symlinks=False)
    os.replace(scratch / CONFIG[0], config)
    try:
        os.replace(scratch / WEIGHTS[0], folder / WEIGHTS[0])
    except BaseException:
        if os.path.lexists(old):
            os.replace(old, config)
        else:
            config.unlink()
        raise


def _first_line(error: Exception) -> str:
    """torch's own message goes on to suggest loading without `weights_only`."""
    return str(error).partition("\n")[0].partition(". ")[0]
