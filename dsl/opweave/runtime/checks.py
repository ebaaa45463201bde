"""Checks of a call that need its addresses or its data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ..errors import ArgumentError, BadValueError
from ..ir.nodes import Symbol, evaluate, find
from ..ir.program import Body, Refinement, Store, Tensor
from ..reference.evaluator import Evaluator
from .binding import Binding

_MOST_OVERLAP_WORK = 100_000


def extent_bytes(tensor: torch.Tensor) -> int:
    """From the first element to the end of the last."""
    if not tensor.numel():
        return 0
    return (1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))) * tensor.element_size()


def _addresses(tensor: torch.Tensor) -> Any:
    """An array at the tensor's addresses, which may be a GPU's. It is compared and never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_memory(first: Any, second: Any) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MOST_OVERLAP_WORK))  # type: ignore[call-overload,unused-ignore,arg-type]
    except np.exceptions.TooHardError:
        return True


def check_apart(op: str, written: str, output: torch.Tensor, name: str, other: torch.Tensor) -> None:
    if output.numel() and other.numel() and _share_memory(_addresses(output), _addresses(other)):
        raise ArgumentError(f"{op}: {written} is written and overlaps {name} in memory, expected separate tensors")


def check_elements_apart(op: str, name: str, output: torch.Tensor) -> None:
    if output.is_contiguous():
        return
    rest = _addresses(output)
    for _ in range(output.dim()):
        if _share_memory(rest[:1], rest[1:]):
            raise ArgumentError(f"{op}: {name} is written and has strides {output.stride()}, so its elements overlap")
        rest = rest[0, ...]


def check_values(
    op: str,
    sizes: Mapping[Symbol, int],
    tensors: Iterable[tuple[str, Refinement, torch.Tensor]],
    bound: Callable[[], Binding],
) -> None:
    """Raise if an index, extent, lengths or offsets tensor breaks its promise. A list may be padded with anything."""
    padded = []
    for name, refinement, tensor in tensors:
        values, limit = tensor.cpu().numpy(), evaluate(refinement.limit, sizes)
        if not (mistake := _broken_promise(name, refinement, values, limit)):
            continue
        if not (listed := _as_list(bound().body, name)):
            raise BadValueError(f"{op}: {mistake}")
        padded.append((listed, refinement, values, limit))
    for listed, refinement, values, limit in padded:  # now that the lengths are known to be right
        try:
            read = evaluator_for(bound()).entries_read(listed).cpu().numpy()
        except BadValueError as error:
            raise BadValueError(f"{op}: {error}") from None
        counted = read.reshape(values.shape) if read.size == values.size else True
        if mistake := _broken_promise(listed.name, refinement, values, limit, counted):
            raise BadValueError(f"{op}: {mistake}")


def _broken_promise(name: str, refinement: Refinement, values: Any, limit: int, counted: Any = True) -> str:
    low, high = refinement.lowest, limit - (refinement.kind == "index")
    if not values.size:
        return ""
    if (values.min() < low or values.max() > high) and (
        outside := np.argwhere(((values < low) | (values > high)) & (values != refinement.none) & counted)
    ).shape[0]:
        at, other = tuple(map(int, outside[0])), f", or {refinement.none}" * bool(refinement.far_none)
        return f"{name}{list(at)} is {values[at]}, expected a value from {low} to {high}{other}"
    if refinement.kind == "lengths" and values.sum() > limit:
        return f"{name} sums to {values.sum()}, expected at most {limit}"
    if refinement.kind == "offsets" and (drops := np.flatnonzero(np.diff(values) < 0)).size:
        return f"{name} falls from {values[drops[0]]} to {values[drops[0] + 1]}, expected no decrease"
    return ""


def _as_list(body: Body, name: str) -> Tensor | None:
    """An index tensor that is read only along reductions whose lengths the data decide, as a block table is."""
    tensor = next(one for one in body.tensors if one.name == name)
    roots = [root for stage in body.stages for root in stage.inputs]
    along = {total.args[0] for total in find("reduce", *roots) if not total.args[1].is_data_free}
    loads = [load for load in find("load", *roots) if load.payload is tensor]
    is_index = tensor.role == "in" and tensor.refinement is not None and tensor.refinement.kind == "index"
    is_plain = all(isinstance(stage, Store) for stage in body.stages)
    return tensor if is_index and is_plain and loads and all(load.free & along for load in loads) else None


def evaluator_for(binding: Binding, body: int = 0) -> Evaluator:
    return Evaluator(
        binding.bodies[body], binding.sizes, binding.dtypes, binding.logical_tensors(), binding.scalars, binding.device
    )


def check_accesses(op: str, binding: Binding) -> None:
    try:
        evaluator_for(binding).check_accesses()
    except BadValueError as error:
        raise BadValueError(f"{op}: {error}") from None
