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

FORMAT = "opweave-quant-weight"
MATRIX_VERSION, STACK_VERSION = 1, 2  # a matrix keeps the first, so that older releases open it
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
    with reading(path), _safetensors().safe_open(path, "pt") as file:
        yield file


@contextmanager
def reading(path: Path) -> Iterator[None]:
    library = _safetensors()
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except library.SafetensorError as error:
        raise ArgumentError(f"{path} is truncated, damaged or not a safetensors file: {error}") from None


def save(stored: Stored, path: Path) -> None:
    description = {"version": MATRIX_VERSION, **{name: getattr(stored, name) for name in ("scheme", *_SIZES)}}
    if stored.experts is not None:
        description |= {"version": STACK_VERSION, "experts": stored.experts}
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
        given.choice("version", description.get("version"), [MATRIX_VERSION, STACK_VERSION])
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    given.choice("scheme", scheme := description.get("scheme", ""), list(quant_weights.VIEWS))
    columns, depth, group, block = (given.count(name, description.get(name)) for name in _SIZES)
    stack = [given.count("experts", description.get("experts"))] if description["version"] == STACK_VERSION else []
    if scheme == "mxfp4":
        powers = given.tensor("weight_scales", tensors.get("weight_scales"), [torch.uint8], [*stack, "K / 32", columns])
        tensors["weight_scales"] = powers.view(torch.float8_e8m0fnu)
    stored = Stored(scheme, columns, depth, group, block, tensors, stack[0] if stack else None)
    (_check_stack if stack else _check)(given, stored)
    return stored


def _check_stack(given: Given, stored: Stored) -> None:
    for name, tensor in stored.tensors.items():
        if name in ("order", "input_scale"):
            raise given.error(f"a stack has no tensor {name}")
        if tensor.shape[:1] != (stored.experts,):
            raise given.error(f"{name} has shape {list(tensor.shape)}, expected a first axis of {stored.experts}")
    _check(given, stored.matrix(0))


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
