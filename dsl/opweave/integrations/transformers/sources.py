"""Finds a quantized checkpoint, in a folder or on the hub, and refuses what it can before any weight is fetched."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from ...errors import ArgumentError
from ...quant.checkpoint import OLDER_CONFIGS, Checkpoint, NotQuantized
from ...quant.shards import INDEX, listed
from .files import is_hub_id

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_NO_GGUF = "opweave does not read GGUF; take the model's safetensors checkpoint in GPTQ, AWQ or compressed-tensors"


def find_checkpoint(source: str | os.PathLike[str], hub_options: Mapping[str, Any]) -> tuple[Path, Checkpoint]:
    if os.fspath(source).lower().endswith(".gguf"):
        raise ArgumentError(f"{source}: {_NO_GGUF}")
    if isinstance(source, str) and is_hub_id(source):
        return _download(source, hub_options)
    folder = Path(source).expanduser() / (hub_options.get("subfolder") or "")
    if not folder.is_dir():
        raise ArgumentError(f"{folder} is not a folder; give the one that holds {CONFIG}, or a hub id")
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
        raise ArgumentError(f"{folder}: {_NO_GGUF}")
    return folder, _checked(folder)


def _checked(folder: Path) -> Checkpoint:
    try:
        checkpoint = Checkpoint(folder)
    except NotQuantized as error:
        raise ArgumentError(f"{error}; load a dense model with transformers, and then call quantize") from None
    checkpoint.check()
    return checkpoint


def _download(repository: str, hub_options: Mapping[str, Any]) -> tuple[Path, Checkpoint]:
    def fetch(name: str, *, is_needed: bool = True) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(repository, name, **hub_options))
        except Exception as error:  # the hub's client raises those of its HTTP library too
            if not is_needed and isinstance(error, EntryNotFoundError):
                return None
            if "gguf" in repository.lower():
                raise ArgumentError(f"{repository} has no {name}, and {_NO_GGUF}") from error
            cause = " ".join(str(error).split())
            raise ArgumentError(f"{repository} is not a folder, and the hub gave no {name}: {cause}") from error

    config = fetch(CONFIG)
    assert config
    try:
        Checkpoint(config.parent)
    except NotQuantized:
        any(fetch(name, is_needed=False) for name in OLDER_CONFIGS)
    checkpoint, index = _checked(config.parent), fetch(INDEX, is_needed=False)
    for name in sorted(set(listed(index).values())) if index else [WEIGHTS]:
        fetch(name)
    return config.parent, checkpoint
