"""The tensors in a checkpoint folder's safetensors files."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..runtime.files import read_json
from .files import opened, reading
from .given import Given

INDEX = "model.safetensors.index.json"
# These belong to the layer, and do not change its weight.
BESIDE_THE_WEIGHT = ("bias", "output_scale", "output_zero_point", "k_scale", "v_scale", "kv_scale")
_STACKED_AXES = {"blocks": 4, "scales": 3, "weight": 3, "scale_inv": 3, "activation_scale": 1}
_OF_A_LAYER = re.compile(r"(.*?)\.(weight\.[\w.]+|\w+)")  # bitsandbytes hangs its tensors on the weight
_OF_A_STACK = re.compile(r"(.*)_(blocks|scales|scale_inv|activation_scale)")


def json_object(path: Path) -> Mapping[str, Any]:
    return Given(str(path)).mapping("the file", read_json(path))


class Shards(ExitStack):
    """A file stays open until the `with` ends, since a stack may take thousands of tensors from it."""

    def __init__(self, folder: Path, device: torch.device | str, pattern: str = "[!.]*.safetensors") -> None:
        """`pattern` names the files where no index does."""
        super().__init__()
        self.folder, self.device = folder, device
        self._open: dict[Path, Any] = {}
        self.has_index = (index := folder / INDEX).is_file()
        self._places = _listed(index) if self.has_index else _searched(folder, pattern)
        self.layers: dict[str, dict[str, str]] = {}  # each one's keys, by what follows its name
        for key in self._places:
            for found in filter(None, (_OF_A_LAYER.fullmatch(key), _OF_A_STACK.fullmatch(key))):
                self.layers.setdefault(found[1], {})[found[2]] = key

    def given(self, layer: str) -> Given:
        return Given(f"{layer} in {self.folder}")

    def keys(self, layer: str) -> dict[str, str]:
        is_parameter = layer in self._places and not layer.endswith(".weight")  # as a stack of experts is
        return self.layers.get(layer, {}) | ({"weight": layer} if is_parameter else {})

    def shape(self, key: str) -> list[int]:
        with reading(path := self._path(key)):
            return list(self._file(path).get_slice(key).get_shape())

    def dtype(self, key: str) -> str:
        """By safetensors' name for it."""
        with reading(path := self._path(key)):
            return str(self._file(path).get_slice(key).get_dtype())

    def nbytes(self, layer: str) -> int:
        bits = {key: re.search(r"\d+", self.dtype(key)) for key in self.keys(layer).values()}
        return sum(prod(self.shape(key)) * (int(own[0]) if own else 8) // 8 for key, own in bits.items())

    def open_all(self) -> list[str]:
        """The files' names. One that is missing, cut short or without its tensors is refused now."""
        keys: dict[Path, set[str]] = {}
        for key in self._places:
            keys.setdefault(self._path(key), set()).add(key)
        for path, wanted in sorted(keys.items()):
            for key in sorted(wanted.difference(self._file(path).keys())):
                raise ArgumentError(f"{path} has no {key}, though {INDEX} says so")
        return sorted(path.name for path in keys)

    def tensor(self, key: str) -> Tensor:
        with reading(path := self._path(key)):
            tensor: Tensor = self._file(path).get_tensor(key)
        return tensor

    @property
    def all_keys(self) -> Collection[str]:
        return self._places.keys()

    def stacked(self, layer: str) -> dict[str, int]:
        """The number of experts in each of the layer's tensors that stacks them."""
        keys = self.keys(layer)
        shapes = {
            name: self.shape(key) for name, key in keys.items() if not key.startswith(f"{layer}.") or "blocks" in keys
        }
        return {name: shape[0] for name, shape in shapes.items() if len(shape) == _STACKED_AXES.get(name)}

    def tensors(self, layer: str, expert: int | None) -> dict[str, Tensor]:
        """By what follows the layer's name."""
        if not (keys := self.keys(layer)):
            layers = {re.sub(r"_(blocks|scales|scale_inv)$|\.\w+$", "", key) for key in self._places}
            near = "".join(f"; did you mean {name}?" for name in difflib.get_close_matches(layer, layers, n=1))
            raise ArgumentError(f"{self.folder} has no layer {layer}{near}")
        tensors, counts = {}, self.stacked(layer)
        for name, key in keys.items():
            is_sliced = name not in BESIDE_THE_WEIGHT and (name in counts or expert is not None)
            if is_sliced:
                check_expert(self.given(layer), expert, counts.get(name))
            with reading(path := self._path(key)):
                file = self._file(path)
                tensors[name] = (file.get_slice(key)[expert] if is_sliced else file.get_tensor(key)).to(self.device)
        return tensors

    def _path(self, key: str) -> Path:
        path, *others = self._places[key]
        if others:
            raise Given(str(self.folder)).error(
                f"{key} is in both {path.name} and {others[0].name}, and no index says which counts"
            )
        return path

    def _file(self, path: Path) -> Any:
        if path not in self._open:
            self._open[path] = self.enter_context(opened(path))
        return self._open[path]


def check_expert(given: Given, expert: object, count: int | None) -> None:
    if not (count and type(expert) is int and 0 <= expert < count):
        raise given.error(f"expert is {expert}, expected {f'0 to {count - 1}' if count else None}")


def listed(index: Path) -> dict[str, str]:
    """Each key's file."""
    names = Given(str(index)).mapping("weight_map", json_object(index).get("weight_map"))
    return {key: str(name) for key, name in names.items()}


def _listed(index: Path) -> dict[str, list[Path]]:
    names = listed(index)
    paths = {name: [index.parent / name] for name in set(names.values())}
    return {key: paths[name] for key, name in names.items()}


def _searched(folder: Path, pattern: str) -> dict[str, list[Path]]:
    places: dict[str, list[Path]] = {}
    for path in sorted(folder.glob(pattern)):
        with opened(path) as file:
            for key in file.keys():  # noqa: SIM118
                places.setdefault(key, []).append(path)
    if not places:
        raise ArgumentError(f"{folder} has no .safetensors file")
    return places
