"""`route`: sort a batch's rows by slot once, for all the calls that follow."""

from __future__ import annotations

import torch

from ..errors import ArgumentError
from ..ir import groups
from ..lang.control import group_rows, require
from ..lang.types import In, InOut, Int, i32, index
from ..lang.values import Size, Value
from .op import op
from .sorted_rows import SortedRows

T, L, CAPACITY, WORDS = (Size(runtime=True) for _ in range(4))


@op
def route_rows(
    indices: In = index(L, none=-1)[T], buffer: InOut = i32[WORDS], num_slots: Int = L, capacity: Int = CAPACITY
) -> None:
    require(T <= CAPACITY)
    require(Value(groups.buffer_words(CAPACITY._node, L._node)) <= WORDS)
    group_rows(indices, buffer, num_slots, capacity)


class Plan(SortedRows):
    """Which slot each row uses, in buffers that keep their addresses. Make one with `route`."""

    @property
    def num_slots(self) -> int:
        return self._num_slots

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def padded(self) -> bool:
        return self._padded

    @property
    def length(self) -> int:
        return self._length

    @property
    def device(self) -> torch.device:
        return self._buffer.device

    def update(self, indices: torch.Tensor) -> None:
        """Route a new batch in place, of any length up to the capacity. A captured graph follows it."""
        _check_indices("update", indices, self._capacity)
        if indices.device != self.device:
            raise ArgumentError(f"update: indices is on {indices.device}, expected {self.device} (from the plan)")
        route_rows(indices, self._buffer, self._num_slots, self._capacity)
        self._length = indices.shape[0]

    def __repr__(self) -> str:
        return (
            f"<Plan of {self._length} rows over {self._num_slots} slots, capacity {self._capacity}, on {self.device}>"
        )


def route(indices: torch.Tensor, num_slots: int, capacity: int | None = None, *, padded: bool = False) -> Plan:
    """Group rows by slot on the device. `indices` is [T], with -1 for a row that uses none.

    `capacity` is the most rows that `update` will take, by default T. With `padded`, a call may have more rows than
    the plan, and those use no slot.
    """
    _check_indices("route", indices, None)
    capacity = indices.shape[0] if capacity is None else capacity
    for name, value in (("num_slots", num_slots), ("capacity", capacity)):
        if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)) or value < 0:
            raise ArgumentError(f"route: {name} is {value!r}, expected an int of 0 or more")
    _check_indices("route", indices, capacity)
    # More than the layout needs, in arithmetic that torch.compile can trace.
    tiles = sum(num_slots + capacity // height for height in groups.TILE_HEIGHTS)
    buffer = torch.empty(4 * tiles + 2 * capacity + num_slots + 1, dtype=torch.int32, device=indices.device)
    plan = Plan(buffer, num_slots, capacity, bool(padded), 0)
    plan.update(indices)
    return plan


def _check_indices(caller: str, indices: torch.Tensor, capacity: int | None) -> None:
    if not isinstance(indices, torch.Tensor) or indices.dim() != 1:
        given = (
            f"has shape {list(indices.shape)}"
            if isinstance(indices, torch.Tensor)
            else f"is a {type(indices).__name__}"
        )
        raise ArgumentError(f"{caller}: indices {given}, expected a tensor [T]")
    if capacity is not None and indices.shape[0] > capacity:
        raise ArgumentError(f"{caller}: indices has {indices.shape[0]} rows, expected at most the capacity, {capacity}")
