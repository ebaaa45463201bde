"""safetensors files, and opweave's own format in one. docs/quant.md describes it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import ArgumentError, BackendError
from ..ops import quant_weights
from ..runtime.binding import bind
from ..runtime.files import write_atomically
from .given import Given, refusing_deep_nesting
from .stored import Stored

FORMAT, VERSION = "opweave-quant-weight", 1
_SIZES = ("columns", "depth", "group", "block")


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise BackendError(
            'weights in files need safetensors; install it with `pip install ".[quant]"` in an opweave checkout'
        ) from error
    return safetensors


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    library = _safetensors()
    try:
        with library.safe_open(path, "pt") as file:
            yield file
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except library.SafetensorError as error:
        raise ArgumentError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None


def save(stored: Stored, path: Path) -> None:
    description = {"version": VERSION, "scheme": stored.scheme, **{name: getattr(stored, name) for name in _SIZES}}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in stored.tensors.items()}
    if stored.scheme == "mxfp4":  # not every safetensors has E8M0
        tensors["weight_scales"] = tensors["weight_scales"].view(torch.uint8)
    try:
        write_atomically(path, _safetensors().torch.save(tensors, {FORMAT: json.dumps(description)}), durable=True)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> Stored:
    with refusing_deep_nesting(f"the metadata of {path}"):
        return _load(path)


def _load(path: Path) -> Stored:
    given = Given(str(path))
    if path.is_dir():
        raise given.error("this is a folder; read a model's with from_checkpoint")
    with opened(path) as file:
        try:
            description = dict(json.loads((file.metadata() or {})[FORMAT]))
        except (KeyError, TypeError, ValueError):
            raise given.error("QuantWeight.save did not write this; read a model's with from_checkpoint") from None
        given.choice("version", description.get("version"), [VERSION])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    given.choice("scheme", scheme := description.get("scheme", ""), list(quant_weights.VIEWS))
    columns, depth, group, block = (given.count(name, description.get(name)) for name in _SIZES)
    if scheme == "mxfp4":
        powers = given.tensor("weight_scales", tensors.get("weight_scales"), [torch.uint8], ["K / 32", columns])
        tensors["weight_scales"] = powers.view(torch.float8_e8m0fnu)
    _check(given, stored := Stored(scheme, columns, depth, group, block, tensors))
    return stored


def _check(given: Given, stored: Stored) -> None:
    """The op's own types say what each tensor must be."""
    spec, tensors = quant_weights.LINEAR[stored.scheme]._spec, stored.tensors
    for name in tensors.keys() - {parameter.name for parameter in spec.parameters[1:]}.difference(["bias"]):
        raise given.error(f"a weight of {stored.scheme} has no tensor {name}")
    x, order = torch.empty(0, stored.depth), tensors.get("order")
    try:
        bind(spec, (x, *stored.arguments, order, None, tensors.get("input_scale"), "none"))
    except ArgumentError as error:
        raise given.error(str(error).removeprefix(f"{spec.name}: ").replace("(from x)", "(its depth)")) from None
    if len(tensors["codes"]) != stored.columns:
        raise given.error(f"codes has {len(tensors['codes'])} rows, expected {stored.columns}")
    if order is not None and not torch.equal(order.sort().values.long(), torch.arange(stored.depth)):
        raise given.error("order does not hold each depth once")
